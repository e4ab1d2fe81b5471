"""Working out an information: scores, from a source, summed into a metric, and checked.

It takes up to three programs. `Source.locate` places the nodes, and `_examine` sums and checks
the metric. Neither has derivatives, so a gradient reuses both. `_move` attaches the derivatives,
and runs only under a transformation. A stream takes the steps of `_examine` batch by batch.
"""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.operations import float64_operation, operation_in
from kmjax._runtime.precision import Wide, in_working_precision, is_single
from kmjax._runtime.transforms import branch, detached, is_traced
from kmjax.data.streams import gather
from kmjax.density.model import SMALL, Model
from kmjax.density.source import FromData, Located
from kmjax.fisher import streaming, summing
from kmjax.fisher.checks import Findings
from kmjax.fisher.moving_kinks import Kink, find_kink
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import Builder
from kmjax.fisher.routes.choice import choose_route
from kmjax.fisher.routes.direct import direct_information, is_direct
from kmjax.fisher.routes.known import known_metric
from kmjax.fisher.routes.woodbury import ByReference
from kmjax.fisher.sources.given import Given
from kmjax.fisher.summing import Information

# Float32 rounds by this share, which may move the model by this many standard deviations.
_ROUNDING, _MOST_SHIFT = 2.0**-24, 1e-2
_ROUNDED_THETA = (
    "Under a transformation theta is rounded to float32, which for entry {} may move the model by "
    "{:.2g} standard deviations. Subtract an offset from it and from the data, or turn on x64."
)


def work_out(problem: Problem) -> Wide[Information]:
    """The information of a problem. Its findings hold the checks, which have not been read."""
    if is_direct(problem.source):
        return direct_information(problem)
    still, source = detached(problem), problem.source
    located = detached(still.source.locate(still.model))
    builder, float64 = choose_route(still, located)
    if builder is None:
        return operation_in(float64, _given)(problem)
    examine_by = functools.partial(operation_in(float64, _examine), still, located)
    if isinstance(source, FromData) and source.streamed is not None:
        streaming.require_concrete(problem)
        if isinstance(builder, ByReference):
            whole = source.on(gather(source.streamed.stream))
            return work_out(dataclasses.replace(problem, source=whole))
        examine_by = functools.partial(streaming.examine, float64, problem, located)
    found, doubtful = quick = examine_by(builder)
    if (fallback := builder.fallback) is not None:
        found, _ = branch(doubtful, lambda: examine_by(fallback), lambda: quick)
    # A log-density may close over traced values, which show only in the result.
    if is_traced((problem, found)):
        moved, kink = operation_in(float64, _move)(problem, located, builder, detached(found))
        if is_single() and is_traced(problem.model.theta) and problem.model.size <= SMALL:
            _require_fine_theta(still.model, detached(found))
        return moved if kink is None else kink.guard(moved)
    return Wide(found.value._replace(metric=found.value.metric.settled()))


@float64_operation
def _require_fine_theta(model: Model, found: Wide[Information]) -> None:
    """Fail if a transformation has rounded theta too coarsely, unless the suite fails anyway."""
    metric, _, findings = found.value
    shifts = jnp.abs(model.flat()[0]) * _ROUNDING * jnp.sqrt(jnp.diag(metric.matrix(model)))
    is_sound = jnp.array([check.ok for check in findings.checks]).all()
    require(~(is_sound & (shifts > _MOST_SHIFT)), _ROUNDED_THETA, shifts.argmax(), shifts.max())


def _given(problem: Problem) -> Wide[Information]:
    source, size = problem.source, problem.model.size
    assert isinstance(source, Given)
    value = source.resolve(problem.model)
    trace = lambda: jnp.trace(value) if value.ndim == 2 else size * value.mean()
    metric, rank, checks = known_metric(
        value, size, problem.structure, problem.resolved(trace).damping, source.has_all_digits
    )
    return Wide(Information(metric, None, Findings(rank.astype(float), checks=checks)))


def _examine(
    problem: Problem, located: Located, builder: Builder
) -> tuple[Wide[Information], Array]:
    rows, sums = summing.rows_of(problem, problem.source.measure(problem.model, located)), None
    for stage in summing.passes(builder):
        sums = summing.add(stage, rows, summing.begin(stage, rows, sums))
    assert sums is not None
    return summing.conclude(problem, builder, rows, sums)


def _move(
    problem: Problem, located: Located, builder: Builder, found: Wide[Information]
) -> tuple[Wide[Information], Kink | None]:
    measure = problem.source.measure(problem.model, located)
    rows = builder.rows(summing.rows_of(problem, measure)).held()
    trace = lambda: rows.sum(lambda tile: tile.weights @ tile.scores.squares(), jnp.zeros(()))
    problem = problem.resolved(trace)
    metric = builder.moving(in_working_precision(found.value.metric), rows, problem.damping)
    term = lambda tile: tile.scores.sums(tile.weights[None])[0]
    centre = summing.centre_of(problem, rows, lambda: rows.sum(term, jnp.zeros(problem.model.size)))
    return Wide(Information(metric, centre, found.value.findings)), find_kink(problem, rows)
