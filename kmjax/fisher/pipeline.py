"""Working out an information: scores, from a source, summed into a metric, and checked.

`summing.sum_and_check` takes the steps, in one of three ways. On the host they run in NumPy around
the one compiled scorer. For a stream, each step is a program. Otherwise `Source.locate` places the
nodes in one program, and `_examine` takes all the steps in another. None of these has derivatives,
so a gradient reuses them. `_move` attaches the derivatives, and runs only under a transformation.
"""

import contextlib
import dataclasses
import functools
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.cheap import Doubt
from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.checks import require
from kmjax._runtime.holding import decode
from kmjax._runtime.host import float64_on_host, has_values, is_untransformed, to_host
from kmjax._runtime.operations import float64_operation, operation_in
from kmjax._runtime.precision import Wide, in_working_precision, is_single, with_all_digits
from kmjax._runtime.transforms import branch, detached, is_traced, tangent_only
from kmjax.data.streams import gather
from kmjax.density.model import SMALL, Model
from kmjax.density.scorer import moving_scores
from kmjax.density.source import FromData, Located, Measure
from kmjax.fisher import streaming, summing
from kmjax.fisher.moving_kinks import Kink, find_kink
from kmjax.fisher.problem import Problem, theta_alone
from kmjax.fisher.routes.base import Builder
from kmjax.fisher.routes.choice import choose_route, host_builder
from kmjax.fisher.routes.direct import direct_information, is_direct
from kmjax.fisher.routes.known import given_information
from kmjax.fisher.rows import Rows, Tile
from kmjax.fisher.scores.records import Dense, Scores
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
    # Rules look at points without mass on purpose, and the checks say when NaN matters.
    with jax.debug_nans(False), jax.debug_infs(False):
        if is_direct(problem.source):
            return direct_information(problem)
        if isinstance(problem.source, Given):
            return given_information(problem)
        found = _on_host(problem) or _compiled(problem)
        if is_single() and is_traced(problem.model.theta) and problem.model.size <= SMALL:
            _require_fine_theta(theta_alone(detached(problem.model)), detached(found))
        return found


def _settled(found: Wide[Information]) -> Wide[Information]:
    return Wide(found.value._replace(metric=found.value.metric.settled()))


def _on_host(problem: Problem) -> Wide[Information] | None:
    """The information of a small model whose values are concrete, as they are under `grad` too."""
    builder = host_builder(problem) if has_values(problem, constant=problem.source) else None
    if builder is None:
        return None
    # A log-density may close over a value that `vmap` traces, which shows only in its result.
    with contextlib.suppress(Doubt, jax.errors.TracerArrayConversionError):
        return _by_portions(problem, builder, cheaply=True)
    # The derivatives of a model that is not smooth need the adaptive rule and `find_kink`.
    return None if is_traced(problem) else _by_portions(problem, builder, cheaply=False)


def _by_portions(problem: Problem, builder: Builder, cheaply: bool) -> Wide[Information] | None:
    still, moves = decode(detached(problem)), is_traced(problem)
    with float64_on_host():
        portions = still.source.portions(still.model, cheaply)
        if portions is None or (moves and portions.sample.share < 1):
            return None
        scorer, sample, parts = portions
        damping = to_host(jax.tree.map(with_all_digits, still.given_damping))
        still = dataclasses.replace(still, model=cast(Model, scorer), given_damping=damping)
        run = lambda step, measure, *rest: step(still, Rows(still.model, measure), *rest)
        found = summing.sum_and_check(builder, sample, lambda: parts, run)[0].value
        # The checks are read on the host, and the rest must keep its digits in later programs.
        kept = jax.device_put(found._replace(findings=found.findings._replace(checks=())))
    found = kept._replace(findings=kept.findings._replace(checks=found.findings.checks))
    if not moves:
        return _settled(Wide(found))
    X, weights = sample.weighted(np.arange(sample.length))
    source, model = problem.source.stand_in(), theta_alone(problem.model)
    scored = moving_scores(problem.model, X), weights.reshape(sample.groups, -1), sample.kind
    return _move_scored(
        dataclasses.replace(problem, model=model, source=source), builder, Wide(found), *scored
    )


def _compiled(problem: Problem) -> Wide[Information]:
    if is_untransformed() and problem.model.size <= SMALL:
        problem = dataclasses.replace(problem, source=problem.source.rounded_up())
    still = detached(problem)
    located = detached(still.source.locate(still.model))
    builder, float64 = choose_route(still, located)
    examine_by = functools.partial(operation_in(float64, _examine), still, located)
    if problem.streamed is not None:
        streaming.require_concrete(problem)
        if builder.holds_points:
            whole = cast(FromData, problem.source).on(gather(problem.streamed.stream))
            return _compiled(dataclasses.replace(problem, source=whole))
        examine_by = functools.partial(streaming.examine, float64, problem, located)
    found, doubtful = quick = examine_by(builder)
    if (fallback := builder.fallback) is not None:
        found, _ = branch(doubtful, lambda: examine_by(fallback), lambda: quick)
    if is_untransformed():
        return _settled(found)
    if not is_traced((problem, found)):
        # A log-density may close over a value that `grad` traces, which shows only in its trace.
        traced = jax.make_jaxpr(lambda: operation_in(float64, _examine)(still, located, builder))()
        if not is_traced(traced.consts):
            return _settled(found)
        if problem.streamed is not None:
            streaming.require_concrete(traced.consts)
    moved, kink = operation_in(float64, _move)(problem, located, builder, detached(found))
    return moved if kink is None else kink.guard(moved)


@float64_operation
def _require_fine_theta(model: Model, found: Wide[Information]) -> None:
    """Fail if a transformation has rounded theta too coarsely, unless the suite fails anyway."""
    metric, _, findings = found.value
    shifts = jnp.abs(model.flat()[0]) * _ROUNDING * jnp.sqrt(jnp.diag(metric.matrix(model)))
    is_sound = jnp.array([check.ok for check in findings.checks]).all()
    require(~(is_sound & (shifts > _MOST_SHIFT)), _ROUNDED_THETA, shifts.argmax(), shifts.max())


def _examine(
    problem: Problem, located: Located, builder: Builder
) -> tuple[Wide[Information], Array]:
    rows = summing.rows_of(problem, problem.source.measure(problem.model, located))
    run = lambda step, *arguments: step(problem, *arguments)
    return summing.sum_and_check(builder, rows, lambda: [rows], run)


def _move(
    problem: Problem, located: Located, builder: Builder, found: Wide[Information]
) -> tuple[Wide[Information], Kink | None]:
    measure = problem.source.measure(problem.model, located)
    rows = builder.rows(summing.rows_of(problem, measure)).held()
    return _with_derivatives(problem, builder, found, rows), find_kink(problem, rows)


@float64_operation
def _move_scored(
    problem: Problem,
    builder: Builder,
    found: Wide[Information],
    scored: Any,
    weights: Array,
    kind: Any,
) -> Wide[Information]:
    """`_move`, given the moving scores of the points, and their weights in a row for each group."""
    log_probs, S = scored.value
    ratios = jnp.exp(tangent_only(log_probs)).reshape(weights.shape)
    if kind == "exact":
        before, after = (x.sum(axis=1, keepdims=True) for x in (weights, weights * ratios))
        weights *= ratios * before * reciprocal(after)
    scores, indices = Scores((Dense(S),)), jnp.arange(len(S))
    tile = Tile(indices, None, scores, weights.ravel(), scores)
    measure = Measure(len(S), lambda i: (None, tile.weights[i]), kind)
    return _with_derivatives(problem, builder, found, Rows(problem.model, measure, whole=tile))


def _with_derivatives(
    problem: Problem, builder: Builder, found: Wide[Information], rows: Rows
) -> Wide[Information]:
    trace = lambda: rows.sum(lambda tile: tile.weights @ tile.scores.squares(), jnp.zeros(()))
    problem = problem.resolved(trace)
    metric = builder.moving(in_working_precision(found.value.metric), rows, problem.damping)
    centre = summing.centre_of(problem, rows, rows.mean_score)
    return Wide(Information(metric, centre, found.value.findings))
