"""Working out an information: scores, from a source, summed into a metric, and checked.

`summing.sum_and_check` takes the steps, in one of three ways. On the host they run in NumPy around
the one compiled scorer. For a stream, each step is a program. Otherwise `Source.locate` places the
nodes in one program, and `_examine` takes all the steps in another. None of these has derivatives,
so a gradient reuses them. `_move` attaches the derivatives, and runs only under a transformation.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._integrate.cheap import Doubt
from kmjax._runtime.checks import require
from kmjax._runtime.holding import decode
from kmjax._runtime.host import float64_on_host, is_local, is_untransformed, to_host
from kmjax._runtime.operations import float64_operation, operation_in
from kmjax._runtime.precision import Wide, in_working_precision, is_single, with_all_digits
from kmjax._runtime.transforms import branch, detached, is_traced
from kmjax.data.streams import gather
from kmjax.density.model import SMALL, Model
from kmjax.density.source import FromData, Located
from kmjax.fisher import streaming, summing
from kmjax.fisher.moving_kinks import Kink, find_kink
from kmjax.fisher.problem import Problem, theta_alone
from kmjax.fisher.routes.base import Builder
from kmjax.fisher.routes.choice import Route, choose_route, host_route
from kmjax.fisher.routes.direct import direct_information, is_direct
from kmjax.fisher.routes.known import given_information
from kmjax.fisher.rows import Rows
from kmjax.fisher.sources.given import Given
from kmjax.fisher.summing import Information

# Float32 rounds by this share, which may move the model by this many standard deviations.
_ROUNDING, _MOST_SHIFT = 2.0**-24, 1e-2
_ROUNDED_THETA = (
    "Under a transformation theta is rounded to float32, which for entry {} may move the model by "
    "{:.2g} standard deviations. Subtract an offset from it and from the data, or turn on x64."
)


class _Found(NamedTuple):
    """An information without derivatives, and what `_move` needs to attach them."""

    information: Wide[Information]
    route: Route
    located: Callable[[], Located]


def work_out(problem: Problem) -> Wide[Information]:
    """The information of a problem. Its findings hold the checks, which have not been read."""
    # Rules look at points without mass on purpose, and the checks say when NaN matters.
    with jax.debug_nans(False), jax.debug_infs(False):
        if is_direct(problem.source):
            return direct_information(problem)
        if isinstance(problem.source, Given):
            return given_information(problem)
        found, (builder, float64), located = _on_host(problem) or _compiled(problem)
        # A log-density may close over traced values, which show only in the result.
        if not is_traced((problem, found)):
            return Wide(found.value._replace(metric=found.value.metric.settled()))
        if problem.streamed is not None:
            streaming.require_concrete(found)
        moved, kink = operation_in(float64, _move)(problem, located(), builder, detached(found))
        if is_single() and is_traced(problem.model.theta) and problem.model.size <= SMALL:
            _require_fine_theta(theta_alone(detached(problem.model)), detached(found))
        return moved if kink is None else kink.guard(moved)


def _on_host(problem: Problem) -> _Found | None:
    """The information of a small model whose values are concrete, as they are under `grad` too."""
    still = decode(detached(problem))
    if not ((is_untransformed() or is_traced(problem)) and is_local(still)):
        return None
    if (route := host_route(still)) is None:
        return None
    with contextlib.suppress(Doubt):
        return _by_portions(still, route, cheaply=True)
    # A derivative needs the adaptive rule for all points at once, so that is compiled instead.
    return None if is_traced(problem) else _by_portions(still, route, cheaply=False)


def _by_portions(problem: Problem, route: Route, cheaply: bool) -> _Found | None:
    with float64_on_host():
        if (portions := problem.source.portions(problem.model, cheaply)) is None:
            return None
        scorer, (sample, parts, located) = portions
        damping = to_host(jax.tree.map(with_all_digits, problem.given_damping))
        problem = dataclasses.replace(problem, model=cast(Model, scorer), given_damping=damping)
        run = lambda step, measure, *rest: step(problem, Rows(problem.model, measure), *rest)
        found = summing.sum_and_check(route.builder, sample, lambda: parts, run)[0].value
        # The checks are read on the host, and the rest must keep its digits in later programs.
        kept = jax.device_put(found._replace(findings=found.findings._replace(checks=())))
    findings = kept.findings._replace(checks=found.findings.checks)
    return _Found(Wide(kept._replace(findings=findings)), route, located)


def _compiled(problem: Problem) -> _Found:
    still = detached(problem)
    located = detached(still.source.locate(still.model))
    builder, float64 = route = choose_route(still, located)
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
    return _Found(found, route, lambda: located)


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
    trace = lambda: rows.sum(lambda tile: tile.weights @ tile.scores.squares(), jnp.zeros(()))
    problem = problem.resolved(trace)
    metric = builder.moving(in_working_precision(found.value.metric), rows, problem.damping)
    centre = summing.centre_of(problem, rows, rows.mean_score)
    return Wide(Information(metric, centre, found.value.findings)), find_kink(problem, rows)
