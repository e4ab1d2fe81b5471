"""A user's sample in tiles of one size, so that another number of points compiles nothing."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require, require_rows
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import policy
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import detached, is_traced, nan_unless
from kmjax._tracing.programs import equations
from kmjax.data.batches import Batch
from kmjax.data.points import Points, as_points, holds_nan
from kmjax.density.closed_form import ClosedForm
from kmjax.density.model import Model
from kmjax.density.source import FromData
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import admit, points_of
from kmjax.fisher.routes.whitened import own_centres
from kmjax.fisher.rows import Rows

T = TypeVar("T")
Weights = Any  # A NumPy or traced array with one frequency for each point, or None for all 1.


class Tile(NamedTuple):
    """Checked points, their centred scores, and their weights, which are 0 in rows that fill up."""

    points: Points
    scores: Array
    weights: Array


def total_weight(X: Batch, weights: Weights) -> Any:
    """The number of points that a weighted batch stands for."""
    return np.float64(count(X)) if weights is None else weights.sum()


def rows_of(X: Batch, rows: Any) -> Batch:
    """`take`, which for concrete points compiles nothing."""
    return jax.tree.map(lambda x: x[rows] if is_traced(x) else to_device(np.asarray(x)[rows]), X)


def over_tiles(fn: Callable[[Batch, Any], T], X: Batch, weights: Weights, rows: int) -> list[T]:
    """`fn(tile, weights)` for each tile of so many `rows`. With 0 rows, all points are one tile."""
    weights = np.ones(count(X)) if weights is None else weights
    if not rows or is_traced((X, weights)):
        return [fn(X, weights)]
    indices = np.arange(-(-count(X) // rows) * rows).reshape(-1, rows)
    # The last tile repeats a real point, as zeros may lie outside a model's support.
    return [
        fn(rows_of(X, real := np.minimum(i, count(X) - 1)), weights[real] * (i == real))
        for i in indices
    ]


def numbers_computed(fn: Callable[..., Any], *args: Any) -> int:
    """The size of all the intermediate results of a call, as a measure of its memory and work."""
    steps = equations(jax.make_jaxpr(fn)(*args).jaxpr)
    return sum(math.prod(getattr(x.aval, "shape", ())) for step in steps for x in step.outvars)


def rows_per_call(model: Model, X: Points) -> int:
    """How many points like those of `X` make a tile whose derivatives take a few milliseconds."""
    one, two = (numbers_computed(model.log_probs, take(X, np.zeros(n, int))) for n in (1, 2))
    rows = 4 * policy().tile_entries // (two - one + model.size)
    return min(max(rows, 1), policy().tile_rows)


@float64_operation
def _tile_shape(model: Model, X: Batch) -> Array:
    return jnp.zeros((rows_per_call(model, as_points(X)), 0))


def without_data(problem: Problem) -> Problem:
    """The problem with only one of its source's points, which is enough to check others."""
    source = problem.source
    if isinstance(source, FromData):
        source = source.on(rows_of(source.batch, slice(1)))
    return dataclasses.replace(problem, source=source, given_damping=None, structure="full")


def scored_tiles(problem: Problem, X: Batch, weights: Weights) -> list[Wide[Tile]]:
    """The tiles of a sample. A point that holds NaN or lies outside the support is an error."""
    problem = without_data(problem)
    score = lambda X, weights: _scored(problem, X, weights)
    # Without a normaliser, each tile would repeat the work and the draws for the mean score.
    if is_traced((problem, X, weights)) or not problem.normalized:
        return over_tiles(score, X, weights, 0)
    first = problem.source.accept(rows_of(X, slice(1)))
    rows = len(jax.eval_shape(lambda: _tile_shape(problem.model, first)))
    try:
        return over_tiles(score, X, weights, rows)
    except ValueError:
        if count(X) <= rows:
            raise
    # The whole sample raises the error again, with its own number for the row.
    return over_tiles(score, X, weights, 0)


@float64_operation
def _scored(problem: Problem, X: Batch, weights: Array) -> Wide[Tile]:
    model, X = problem.model, points_of(problem, X)
    require_whole(X)
    log_probs, scores = map_tiles(model.scores, X, rows_per_call(model, X))
    factor = admit(problem, X, log_probs, jnp.isfinite(scores).all(axis=1))
    # Under `jit` a bad row raises no error above, and must spoil all that follows from the sample.
    require(jnp.isfinite(factor) & ~holds_nan(X), "A point of the sample is not valid.")
    return Wide(Tile(X, scores - centres(problem, X), weights))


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
