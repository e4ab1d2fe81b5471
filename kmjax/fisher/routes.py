"""What a Fisher kernel is asked for, and the one table that picks how it is computed."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.limits import fits_in_memory, require_memory
from kmjax._runtime.operations import operation_in
from kmjax.density.model import SMALL, Model
from kmjax.density.source import FromData, Located, Source, Streamed
from kmjax.fisher.metrics.base import Builder
from kmjax.fisher.metrics.dense import ByProducts, ByQR
from kmjax.fisher.metrics.diagonal import SumOfSquares
from kmjax.fisher.metrics.iterative import ByIteration
from kmjax.fisher.metrics.kronecker import ByKronecker
from kmjax.fisher.metrics.woodbury import ByReference
from kmjax.fisher.rows import Rows
from kmjax.fisher.scores.records import Scores
from kmjax.fisher.sources.given import Given
from kmjax.params.domains import Domain, check_concrete, hyperparameter
from kmjax.params.printing import call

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


class Relative(eqx.Module):
    """A damping that is this `share` of the mean diagonal entry of the information."""

    share: Array = hyperparameter(Domain(lower=0.0, positive=True, trained="if marked"))

    def __check_init__(self) -> None:
        check_concrete(self)

    def __repr__(self) -> str:
        return call("Relative", self.share)


class Problem(eqx.Module):
    """A Fisher kernel without its marks. `given_damping` is None for none."""

    model: Model
    source: Source
    given_damping: Array | Relative | None
    structure: str = eqx.field(static=True)
    normalized: bool = eqx.field(static=True)

    @property
    def damped(self) -> bool:
        return self.given_damping is not None

    @property
    def damping(self) -> Array:
        """The multiple of the identity. A relative one must have been `resolved`."""
        assert not isinstance(self.given_damping, Relative)
        return jnp.zeros(()) if self.given_damping is None else self.given_damping

    def resolved(self, trace: Callable[[], Array]) -> "Problem":
        """The problem with its damping as a number, for an information that has this trace."""
        if not isinstance(self.given_damping, Relative):
            return self
        damping = self.given_damping.share * trace() / self.model.size
        return dataclasses.replace(self, given_damping=damping)

    @property
    def streamed(self) -> Streamed | None:
        return self.source.streamed if isinstance(self.source, FromData) else None

    @property
    def has_roundoff(self) -> bool:
        """Whether the round-off in the scores is measured, to find what is redundant."""
        is_outweighed = self.is_large and isinstance(self.given_damping, Relative)
        return not (is_outweighed or (self.damped and self.model.is_16_bit))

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


def choose_route(problem: Problem, located: Located) -> Route:
    """The route, which follows from the options and the sizes."""
    size, large, damped = problem.model.size, problem.is_large, problem.damped
    if isinstance(problem.source, Given):
        return Route(None, not large or problem.source.is_matrix(problem.model))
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
    return Rows(problem.model, measure, factored=True, compact=compact).tile(jnp.arange(1)).scores
