"""The steps that sum scores into a metric and check it. Each takes rows, and is traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import fold_tiles
from kmjax._runtime.transforms import detached
from kmjax.density.source import Measure
from kmjax.fisher.checks import NO_ROW, Findings, Moments, examine
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import Builder, Metric
from kmjax.fisher.rows import Rows


class Information(NamedTuple):
    """The metric, the mean score to take from every score if there is one, and the findings."""

    metric: Metric
    centre: Array | None
    findings: Findings


class Sums(NamedTuple):
    """The state of a builder, and what the checks need beside it."""

    state: Any
    moments: Moments


def rows_of(problem: Problem, measure: Measure, centre: Array | None = None) -> Rows:
    """The rows of a measure. Without a normaliser they are centred, on `centre` if it is given."""
    rows = Rows(problem.model, measure, has_roundoff=problem.has_roundoff)
    if problem.normalized:
        return rows
    return rows.centred() if centre is None else rows._replace(centres=centre[None])


def passes(builder: Builder) -> list[Builder]:
    """The builder of each pass over the points."""
    return [builder] if builder.earlier is None else [*passes(builder.earlier), builder]


def begin(builder: Builder, rows: Rows, earlier: Sums | None) -> Sums:
    """The sums before the first tile, given those of the pass before, if there was one."""
    means = jnp.zeros((len(rows.multipliers(jnp.arange(1))), rows.model.size))
    state = builder.init(builder.rows(rows), earlier and earlier.state)
    return Sums(state, Moments(means, jnp.asarray(NO_ROW, int)))


def add(builder: Builder, rows: Rows, sums: Sums) -> Sums:
    """The sums with all of these rows added."""
    rows = builder.rows(rows)

    def step(sums: Sums, indices: Array, real: Array) -> Sums:
        tile, (means, bad_row) = detached(rows.tile(indices, real)), sums.moments
        weights = tile.weights * jnp.stack(rows.multipliers(indices))
        means += tile.scores.sums(weights.astype(np.float32 if rows.single else float))
        # A builder with a fallback doubts sums that are not finite, and the fallback finds the row.
        if builder.fallback is None:
            is_good = tile.scores.are_finite() & jnp.isfinite(tile.weights)
            bad_row = jnp.where(is_good, bad_row, rows.measure.first + indices).min(initial=bad_row)
        return Sums(builder.update(sums.state, tile, rows), Moments(means, bad_row))

    return fold_tiles(step, sums, rows.measure.length, builder.tile_rows(rows))


def conclude(
    problem: Problem, builder: Builder, rows: Rows, sums: Sums
) -> tuple[Wide[Information], Array]:
    """The information, and whether the builder's fallback must do the work again."""
    rows, means = builder.rows(rows), sums.moments.means
    problem = problem.resolved(lambda: builder.trace(sums.state))
    metric, summary = builder.finish(sums.state, rows, problem.damping, means)
    findings = examine(problem, rows.measure, sums.moments, summary)
    found = Information(metric, centre_of(problem, rows, lambda: means[0]), findings)
    return detached((Wide(found), summary.doubtful))


def centre_of(problem: Problem, rows: Rows, mean: Callable[[], Array]) -> Array | None:
    """The one vector to take from the score of every point, if there is one.

    An exact mean score that passes its check is the error in the derivatives of the normaliser,
    as those of `betaln` and `log_ndtr` have. Taking it off cancels that error.
    """
    if rows.centres is not None:
        return None if problem.centres_each_point else rows.centres[0]
    is_exact = rows.measure.kind == "exact" and problem.source.support is problem.source
    return mean() if is_exact and not rows.factored else None
