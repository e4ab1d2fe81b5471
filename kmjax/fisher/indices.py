"""The check on the entries of a point that a log-density uses as whole numbers."""

from collections.abc import Callable

from jax import Array

from kmjax.data import integers
from kmjax.data.points import Points


def require_in_range(log_prob: Callable[[Points], Array], X: Points) -> None:
    """Fail if the log-density at a point depends on an index or an integer that is out of range."""
    integers.require_in_range(log_prob, X, "the model's support")
