"""The one table that picks how an information is computed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kmjax._runtime.host import MOST_POINTS
from kmjax._runtime.limits import fits_in_memory, require_memory
from kmjax._runtime.operations import operation_in
from kmjax.density.model import SMALL
from kmjax.density.source import Located
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import Builder
from kmjax.fisher.routes.dense import ByProducts, ByQR
from kmjax.fisher.routes.diagonal import SumOfSquares
from kmjax.fisher.routes.iterated import ByIteration
from kmjax.fisher.routes.kronecker import ByKronecker
from kmjax.fisher.routes.woodbury import ByReference
from kmjax.fisher.rows import Rows
from kmjax.fisher.scores.records import Scores

# Up to this many points times P squared, QR takes about as long as the rest of the work.
_QR_WORK = 2**28
# The dense information, its spectrum and the derivatives of both take this many P x P arrays.
_DENSE_COPIES = 12

# Woodbury's identity needs room for this many M x M arrays, and copies of its reference scores.
_WOODBURY_COPIES, _REFERENCE_COPIES = 3, 3

_TOO_LARGE = (
    'Add damping, such as km.Relative(0.1), or use structure="kronecker" or structure="diagonal". '
    "None of these needs such a matrix, and km.project shortens the features."
)


class Route(NamedTuple):
    """The builder of the metric, and whether it works in float64."""

    builder: Builder
    float64: bool


def host_builder(problem: Problem) -> Builder | None:
    """The builder of a concrete problem that the host takes with one compiled scorer, if any."""
    size, rows = problem.model.size, problem.source.num_points() or 0
    is_plain = problem.structure == "full" and problem.normalized and problem.streamed is None
    is_small = size <= SMALL and rows <= MOST_POINTS and rows * size**2 <= _QR_WORK
    if is_plain and is_small and not problem.model.is_16_bit:
        return ByQR(problem.damped)
    return None


def choose_route(problem: Problem, located: Located) -> Route:
    """The route, which follows from the options and the sizes."""
    size, large, damped = problem.model.size, problem.is_large, problem.damped
    # The nodes of an adaptive rule need float64, whatever the size of the model.
    float64, length = (
        not large or problem.source.num_points() is None,
        problem.source.length(located),
    )
    if problem.structure == "diagonal":
        return Route(SumOfSquares(factored=large), float64)
    if problem.structure == "kronecker":
        return Route(ByKronecker(damped), float64 or not damped)
    if large and damped:
        if length < size and _holds_reference(problem, located, length, float64):
            return Route(ByReference(), float64)
        if not fits_in_memory((size, size), _DENSE_COPIES, np.float64):
            return Route(ByIteration(damped, keeps_points=problem.streamed is None), float64)
    require_memory((size, size), "The full information", _TOO_LARGE, _DENSE_COPIES, np.float64)
    if length * size**2 <= _QR_WORK:
        return Route(ByQR(damped), True)
    return Route(ByProducts(damped, single=problem.source.is_random), True)


def _holds_reference(problem: Problem, located: Located, length: int, float64: bool) -> bool:
    """Whether there is room for the scores of so many points, and for their Gram matrix."""
    fits = lambda entries: fits_in_memory(
        (length, entries), _REFERENCE_COPIES, np.float64 if float64 else None
    )
    if not fits_in_memory((length, length), _WOODBURY_COPIES, np.float64):
        return False
    if fits(problem.model.size) or not problem.normalized:
        return fits(problem.model.size)
    return fits(jax.eval_shape(lambda: first_score(problem, located)).entries)


def first_score(problem: Problem, located: Located, compact: bool = True) -> Scores:
    """The factored score of one of the information's points. Only its shapes are of use."""
    return operation_in(located is not None, _first_score)(problem, located, compact)


def _first_score(problem: Problem, located: Located, compact: bool) -> Scores:
    measure = problem.source.measure(problem.model, located)
    return (
        Rows(problem.model, measure, form="short factors" if compact else "factors")
        .tile(jnp.arange(1))
        .scores
    )
