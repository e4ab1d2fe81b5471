"""What a Fisher kernel is asked for, and the one table that picks how it is computed."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.limits import require_memory
from kmjax.fisher.metrics.base import Builder
from kmjax.fisher.metrics.dense import ByProducts, ByQR
from kmjax.fisher.metrics.diagonal import SumOfSquares
from kmjax.fisher.metrics.woodbury import ByReference
from kmjax.fisher.model import SMALL, Model
from kmjax.fisher.sources.base import Source
from kmjax.fisher.sources.given import Given

# Up to this many points times P squared, QR takes about as long as the rest of the work.
_QR_WORK = 2**28
# The dense information, its spectrum and the derivatives of both take this many P x P arrays.
_DENSE_COPIES = 12

_TOO_LARGE = (
    'Use structure="diagonal", or damping > 0 with an information from fewer points than '
    "parameters, which needs no such matrix; km.project shortens the features of either."
)


class Problem(eqx.Module):
    """A Fisher kernel without its marks. `given_damping` is None for none."""

    model: Model
    source: Source
    given_damping: Array | None
    structure: str = eqx.field(static=True)
    normalized: bool = eqx.field(static=True)

    @property
    def damped(self) -> bool:
        return self.given_damping is not None

    @property
    def damping(self) -> Array:
        return jnp.zeros(()) if self.given_damping is None else self.given_damping

    @property
    def centres_each_point(self) -> bool:
        """Whether each point has its own mean score, which is that at its covariate."""
        return not self.normalized and self.source.support is not self.source

    @property
    def is_large(self) -> bool:
        """Whether the scores stay factored and in the caller's precision, if the metric allows."""
        return self.model.size > SMALL and not self.centres_each_point


class Route(NamedTuple):
    """The builder of the metric, or None for a given one, and whether it works in float64."""

    builder: Builder | None
    float64: bool


def choose_route(problem: Problem, length: int) -> Route:
    """The route for a measure of `length` points. It follows from the options and the sizes."""
    size, large = problem.model.size, problem.is_large
    if isinstance(problem.source, Given):
        return Route(None, not large or problem.source.is_matrix(problem.model))
    # The nodes of an adaptive rule need float64, whatever the size of the model.
    float64 = not large or problem.source.num_points() is None
    if problem.structure == "diagonal":
        return Route(SumOfSquares(factored=large), float64)
    if large and problem.damped and length < size:
        what = "The Gram matrix of the information's points"
        require_memory((length, length), what, "Use fewer points. " + _TOO_LARGE, copies=4)
        return Route(ByReference(), float64)
    require_memory((size, size), "The full information", _TOO_LARGE, _DENSE_COPIES, np.float64)
    if length * size**2 <= _QR_WORK:
        return Route(ByQR(), True)
    return Route(ByProducts(single=problem.source.is_random, damped=problem.damped), True)
