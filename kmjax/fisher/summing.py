"""The steps that sum scores into a metric and check it, for rows that come in portions."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import jax
import numpy as np
from jax import Array

from kmjax._integrate.refinement import Rule
from kmjax._runtime.host import namespace
from kmjax._runtime.precision import Wide
from kmjax._runtime.transforms import detached
from kmjax.density.source import Measure
from kmjax.fisher.checks import NO_ROW, Findings, Moments, examine
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import Builder, Metric
from kmjax.fisher.rows import Rows

T = TypeVar("T")


class Information(NamedTuple):
    """The metric, the mean score to take from every score if there is one, and the findings."""

    metric: Metric
    centre: Array | None
    findings: Findings


class Sums(NamedTuple):
    """The state of a builder, and what the checks need beside it."""

    state: Any
    moments: Moments
    figures: tuple[Array | None, Rule | None]  # The `log_mass` and the `rule` of all portions.


def rows_of(problem: Problem, measure: Measure, centre: Array | None = None) -> Rows:
    """The rows of a measure. Without a normaliser they are centred, on `centre` if it is given."""
    rows = Rows(problem.model, measure, has_roundoff=problem.has_roundoff)
    if problem.normalized:
        return rows
    return rows.centred() if centre is None else rows._replace(centres=centre[None])


def sum_and_check(
    builder: Builder, sample: T, portions: Callable[[], Iterable[T]], run: Callable[..., Any]
) -> tuple[Wide[Information], Array]:
    """The information, and whether the builder's fallback must do the work again.

    Args:
        builder: that of the metric.
        sample: a portion from all over, which the steps before and after a pass see.
        portions: gives the portions of one pass.
        run: `run(step, portion, *rest)` is `step(problem, rows, *rest)` for the portion's rows.
    """
    sums = None
    for stage in _passes(builder):
        sums = run(_begin, sample, stage, sums)
        for portion in portions():
            sums = run(_add, portion, stage, sums)
    return run(_conclude, sample, builder, sums)


def _passes(builder: Builder) -> list[Builder]:
    """The builder of each pass over the points."""
    return [builder] if builder.earlier is None else [*_passes(builder.earlier), builder]


def _begin(_: Problem, rows: Rows, builder: Builder, earlier: Wide[Sums] | None) -> Wide[Sums]:
    """The sums before the first tile, given those of the pass before, if there was one."""
    rows, xp, size, measure = builder.rows(rows), rows.xp, rows.model.size, rows.measure
    means = xp.zeros((len(rows.multipliers(xp.arange(1))), size))
    scatter = xp.zeros(size) if measure.kind == "sampled" and not rows.is_factored else None
    state = builder.init(rows, earlier and earlier.value.state)
    moments = Moments(means, xp.asarray(NO_ROW, int), scatter)
    return Wide(Sums(state, moments, (measure.log_mass, measure.rule)))


def _add(_: Problem, rows: Rows, builder: Builder, sums: Wide[Sums]) -> Wide[Sums]:
    """The sums with all of these rows added."""
    rows, xp = builder.rows(rows), rows.xp

    def step(so_far: tuple[Any, Moments], indices: Array, real: Array) -> tuple[Any, Moments]:
        tile, (state, (means, bad_row, scatter)) = detached(rows.tile(indices, real)), so_far
        weights = tile.weights * xp.stack(rows.multipliers(indices))
        means += tile.scores.sums(weights.astype(np.float32 if rows.form == "float32" else float))
        # A builder with a fallback doubts sums that are not finite, and the fallback finds the row.
        if builder.fallback is None:
            is_good = tile.scores.are_finite() & xp.isfinite(tile.weights)
            bad_row = xp.where(is_good, bad_row, rows.measure.first + indices).min(initial=bad_row)
        if scatter is not None:
            scatter += xp.sum(tile.weighted.astype(float) ** 4, axis=0)
        return builder.update(state, tile, rows), Moments(means, bad_row, scatter)

    state, moments = rows.fold(step, sums.value[:2], rows.measure.length, builder.tile_rows(rows))
    return Wide(Sums(state, moments, _worse(*sums.value.figures, rows.measure)))


def _worse(log_mass: Any, rule: Rule | None, measure: Measure) -> tuple[Array | None, Rule | None]:
    """The figures so far, with those of one more portion wherever they are worse."""
    if log_mass is measure.log_mass:
        return log_mass, rule
    xp, own = namespace(log_mass), cast(Array, measure.log_mass)
    log_mass = xp.where(abs(own) > abs(log_mass), own, log_mass)
    if rule is None or measure.rule is None:
        return log_mass, rule or measure.rule
    # An error counts as far as its portion has a share in the moment of that score.
    moments = xp.stack([xp.append(1, x.scales**2) for x in (rule, measure.rule)])
    shares = xp.nan_to_num(moments / moments.max(axis=0))
    first, second = (
        x._replace(errors=xp.where(share > 0, share * x.errors, 0), truncation=share * x.truncation)
        for x, share in zip((rule, measure.rule), shares, strict=True)
    )
    return log_mass, jax.tree.map(xp.fmax, first, second)._replace(log_mass=log_mass)


def _conclude(
    problem: Problem, rows: Rows, builder: Builder, sums: Wide[Sums]
) -> tuple[Wide[Information], Array]:
    rows, (state, moments, (log_mass, rule)) = builder.rows(rows), sums.value
    problem = problem.resolved(lambda: builder.trace(state))
    metric, summary = builder.finish(state, rows, problem.damping, moments.means)
    measure = rows.measure._replace(log_mass=log_mass, rule=rule)
    findings = examine(problem, measure, moments, summary)
    found = Information(metric, centre_of(problem, rows, lambda: moments.means[0]), findings)
    return detached((Wide(found), summary.doubtful))


def centre_of(problem: Problem, rows: Rows, mean: Callable[[], Array]) -> Array | None:
    """The one vector to take from the score of every point, if there is one.

    An exact mean score that passes its check is the error in the derivatives of the normaliser,
    as those of `betaln` and `log_ndtr` have. Taking it off cancels that error.
    """
    if rows.centres is not None:
        return None if problem.centres_each_point else rows.centres[0]
    is_exact = rows.measure.kind == "exact" and not problem.source.is_conditional
    return mean() if is_exact and not rows.is_factored else None
