"""A user's sample with its scores, checked. Another number of points compiles nothing."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require, require_rows
from kmjax._runtime.host import float64_on_host, host_tiles, is_direct_call
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide
from kmjax._runtime.small import small_operation
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import detached, is_traced, nan_unless
from kmjax.data.batches import Batch
from kmjax.data.points import Points, holds_nan
from kmjax.density.closed_form import ClosedForm
from kmjax.density.source import FromData
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import admit, points_of
from kmjax.fisher.routes.whitened import own_centres, scores_on_host
from kmjax.fisher.rows import Rows

T = TypeVar("T")
Weights = Any  # A NumPy or traced array with one frequency for each point, or None for all 1.


class Sample(NamedTuple):
    """Checked points, their centred scores, and their weights."""

    points: Points
    scores: Any
    weights: Any


def weights_of(X: Batch, weights: Weights) -> Any:
    return np.ones(count(X)) if weights is None else weights


@small_operation
def shares_of(weights: Wide[Any]) -> Wide[Any]:
    return Wide(weights.value / weights.value.sum())


def over_tiles(fn: Callable[[Batch, Any], T], X: Batch, weights: Wide[Any], rows: int) -> list[T]:
    """`fn(tile, weights)` for tiles of so many `rows`, or under a transformation for all at once.

    A row that only fills a tile up has no weight.
    """
    if not is_direct_call(X, weights):
        return [fn(X, weights)]
    with float64_on_host():
        return [
            fn(tile, Wide(shares.value * (np.arange(rows) < real)))
            for (tile, shares), real in host_tiles((X, weights), rows)
        ]


def without_data(problem: Problem) -> Problem:
    """The problem with only one of its source's points, which is enough to check others."""
    source = problem.source
    if isinstance(source, FromData):
        source = source.on(take(source.batch, slice(1))) if is_traced(source) else source.stand_in()
    return dataclasses.replace(problem, source=source, given_damping=None, structure="full")


def scored(problem: Problem, X: Batch, weights: Weights) -> Wide[Sample]:
    """The sample of a batch. A point that holds NaN or lies outside the support is an error."""
    problem, weights = without_data(problem), weights_of(X, weights)
    if problem.normalized and is_direct_call(problem, X, weights):
        found = scores_on_host(problem, X)
        if found and not any(np.isnan(x).any() for x in jax.tree.leaves(found[0])):
            return Wide(Sample(found[0], found[2], weights))
    return _scored(problem, X, weights)


@float64_operation
def _scored(problem: Problem, X: Batch, weights: Array) -> Wide[Sample]:
    model, X = problem.model, points_of(problem, X)
    whole = require_whole(X)
    log_probs, scores = map_tiles(model.scores, X, rows_per_tile(model.size))
    factor = admit(problem, X, log_probs, jnp.isfinite(scores).all(axis=1))
    # Under `jit` a bad row raises no error above, and must spoil all that follows from the sample.
    require(jnp.isfinite(factor * whole), "A point of the sample is not valid.")
    return Wide(Sample(X, scores - centres(problem, X), weights))


def require_whole(X: Points) -> Array:
    """Fail at a point that holds NaN. Gives a factor for each row: 1, or NaN for such a point."""
    require_rows(~holds_nan(X), "The point at row {} holds NaN. Drop it, or fill it in.")
    return nan_unless(~holds_nan(X))


def centres(problem: Problem, X: Points) -> Array:
    """The part of each point's score that a missing normaliser would cancel: one row, or many."""
    model, source = problem.model, problem.source
    if problem.normalized:
        return jnp.zeros((1, model.size))
    if problem.centres_each_point:
        return own_centres(problem, X[0], same_draws=False)
    if isinstance(source, ClosedForm):
        return source.expectations(model, (), jnp.eye(model.size)).mean_score[None]
    located = detached(source).locate(detached(model))
    return Rows(model, source.measure(model, located)).group_means()[1]
