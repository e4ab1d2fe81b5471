"""Working out an information: scores, from a source, summed into a metric, and checked.

It takes up to three programs. `Source.locate` places the nodes, and `_examine` sums and checks
the metric. Neither has derivatives, so a gradient reuses both. `_move` attaches the derivatives,
and runs only under a transformation.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kmjax._runtime.operations import float64_operation, operation
from kmjax._runtime.precision import Wide, in_working_precision
from kmjax._runtime.tiling import fold_tiles
from kmjax._runtime.transforms import branch, fixed, is_traced
from kmjax.fisher.checks import Findings, Moments, examine
from kmjax.fisher.kinks import Kink, find_kink
from kmjax.fisher.metrics.base import Builder, Metric
from kmjax.fisher.metrics.dense import Full
from kmjax.fisher.metrics.known import known_metric
from kmjax.fisher.routes import Problem, choose_route
from kmjax.fisher.rows import Rows
from kmjax.fisher.sources.base import Located
from kmjax.fisher.sources.given import Given


class Information(NamedTuple):
    """The metric, the mean score to take from every score if there is one, and the findings."""

    metric: Metric
    centre: Array | None
    findings: Findings


def work_out(problem: Problem) -> Wide[Information]:
    """The information of a problem. Its findings hold the checks, which have not been read."""
    still = fixed(problem)
    located = fixed(still.source.locate(still.model))
    builder, float64 = choose_route(problem, problem.source.length(located))
    if builder is None:
        return _compiled(_given, float64)(problem)
    examine_by = functools.partial(_compiled(_examine, float64), still, located)
    found, doubtful = quick = examine_by(builder)
    if (fallback := builder.fallback) is not None:
        found, _ = branch(doubtful, lambda: examine_by(fallback), lambda: quick)
    # A log-density may close over traced values, which show only in the result.
    if is_traced((problem, found)):
        moved, kink = _compiled(_move, float64)(problem, located, builder, fixed(found))
        return moved if kink is None else kink.guard(moved)
    if isinstance(metric := found.value.metric, Full):
        return Wide(found.value._replace(metric=dataclasses.replace(metric, spectrum=None)))
    return found


def _given(problem: Problem) -> Wide[Information]:
    assert isinstance(problem.source, Given)
    value, diagonal = problem.source.resolve(problem.model), problem.structure == "diagonal"
    metric, rank, checks = known_metric(
        value, problem.model.size, diagonal, problem.damping, problem.source.has_all_digits
    )
    return Wide(Information(metric, None, Findings(rank.astype(float), checks=checks)))


def _rows(problem: Problem, located: Located, builder: Builder) -> Rows:
    rows = Rows(problem.model, problem.source.measure(problem.model, located))
    return builder.rows(rows if problem.normalized else rows.centred())


def _centre(problem: Problem, rows: Rows, mean: Callable[[], Array]) -> Array | None:
    """The one vector to take from the score of every point, if there is one.

    An exact mean score that passes its check is the error in the derivatives of the normaliser,
    as those of `betaln` and `log_ndtr` have. Taking it off cancels that error.
    """
    if rows.centres is not None:
        return None if problem.centres_each_point else rows.centres[0]
    is_exact = rows.measure.kind == "exact" and problem.source.support is problem.source
    return mean() if is_exact and not rows.factored else None


def _examine(
    problem: Problem, located: Located, builder: Builder
) -> tuple[Wide[Information], Array]:
    rows = _rows(problem, located, builder)
    length = rows.measure.length

    def step(state: tuple[Any, Moments], indices: Array, real: Array) -> tuple[Any, Moments]:
        tile = fixed(rows.tile(indices, real))
        means = [tile.scores.moment(tile.weights * x, 1) for x in rows.multipliers(indices)]
        bad_row = state[1].bad_row
        # A builder with a fallback doubts sums that are not finite, and the fallback finds the row.
        if builder.fallback is None:
            is_good = jnp.isfinite(tile.scores.squares(jnp.ones(())) + tile.weights)
            bad_row = jnp.minimum(bad_row, jnp.where(is_good, length, indices).min())
        return builder.update(state[0], tile, rows), Moments(
            state[1].means + jnp.stack(means), bad_row
        )

    means = jnp.zeros((len(rows.multipliers(jnp.arange(1))), problem.model.size))
    start = builder.init(rows, problem.damping), Moments(means, jnp.asarray(length, int))
    state, moments = fold_tiles(step, start, length, builder.tile_rows(rows))
    metric, summary = builder.finish(state, rows, problem.damping, moments.means)
    findings = examine(problem, rows.measure, moments, summary)
    centre = _centre(problem, rows, lambda: moments.means[0])
    return fixed((Wide(Information(metric, centre, findings)), summary.doubtful))


def _move(
    problem: Problem, located: Located, builder: Builder, found: Wide[Information]
) -> tuple[Wide[Information], Kink | None]:
    rows = _rows(problem, located, builder)
    metric = builder.moving(in_working_precision(found.value.metric), rows, problem.damping)
    term = lambda tile: tile.scores.moment(tile.weights, 1)
    centre = _centre(problem, rows, lambda: rows.sum(term, jnp.zeros(problem.model.size)))
    return Wide(Information(metric, centre, found.value.findings)), find_kink(problem, rows)


@functools.cache
def _compiled(program: Callable[..., Any], float64: bool) -> Callable[..., Any]:
    return float64_operation(program) if float64 else operation(program)
