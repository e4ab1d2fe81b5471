"""The compiled operations on any kernel."""

from kmjax.ops.approximations import choose, nystrom, random_features
from kmjax.ops.dense import diag, distance, features, gram
from kmjax.ops.derivatives import gradient_gram
from kmjax.ops.logs import log_gram
from kmjax.ops.neighbours import nearest
from kmjax.ops.products import matvec
from kmjax.ops.projection import project
from kmjax.ops.solving import Iterative, solve
from kmjax.ops.spacing import median_distance

__all__ = [
    "Iterative",
    "choose",
    "diag",
    "distance",
    "features",
    "gradient_gram",
    "gram",
    "log_gram",
    "matvec",
    "median_distance",
    "nearest",
    "nystrom",
    "project",
    "random_features",
    "solve",
]
