"""The compiled operations on any kernel."""

from kmjax.ops.approximations import nystrom, random_features
from kmjax.ops.dense import diag, distance, features, gram
from kmjax.ops.freezing import freeze
from kmjax.ops.products import matvec
from kmjax.ops.projection import project
from kmjax.ops.solving import Iterative, solve

__all__ = [
    "Iterative",
    "diag",
    "distance",
    "features",
    "freeze",
    "gram",
    "matvec",
    "nystrom",
    "project",
    "random_features",
    "solve",
]
