"""The compiled operations on any kernel."""

from kmjax.ops.dense import diag, distance, features, gram
from kmjax.ops.freezing import freeze

__all__ = ["diag", "distance", "features", "freeze", "gram"]
