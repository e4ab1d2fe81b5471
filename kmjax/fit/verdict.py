"""What may be claimed where steps gain nothing: a minimum, or why there is none."""

import enum
import math
from typing import NamedTuple

import numpy as np

from kmjax.fit.curvature import Shape
from kmjax.fit.objective import Objective, Point
from kmjax.fit.search import Search

# The most directions that are walked along one by one. Each costs from 2 to 120 evaluations.
_WALKS = 32
# A log that has moved this far has changed its value by nine orders of magnitude.
_FAR = 20.0


class Verdict(enum.StrEnum):
    """How a fit ended. Only `MINIMUM` counts as converged."""

    MINIMUM = "minimum"
    RUNAWAY = "runaway"
    UNBOUNDED = "unbounded"
    FLAT = "flat"
    NOT_FINITE = "not finite"
    STALLED = "stalled"
    OUT_OF_STEPS = "out of steps"


class Stop(NamedTuple):
    """Why descent ended. `obstacle` is a nearby position where the loss is not finite."""

    verdict: Verdict
    reason: str
    obstacle: np.ndarray | None = None


def blocked(obstacle: np.ndarray) -> Stop:
    reason = "The loss or its gradient is not finite just beyond this point, where it still falls."
    return Stop(Verdict.NOT_FINITE, reason, obstacle)


def out_of_steps(objective: Objective, halfway: Point, last: Point, steps: int) -> Stop:
    """The verdict after `steps`. It names what still grew in a long run's level second half."""
    reason, move = f"The loss was still moving after {steps} steps.", last.x - halfway.x
    least = np.where(objective.axes.logarithmic, 0.4, abs(halfway.x) / 2)
    running = (abs(move) > least) & objective.axes.escape(last.x, move)
    if steps >= 100 and running.any() and abs(halfway.loss - last.loss) < 1e-3 * abs(last.loss):
        reason += f" It is nearly level while {objective.name(running)} grows, perhaps unbounded."
    return Stop(Verdict.OUT_OF_STEPS, f"{reason} Allow more steps.")


def unbounded(search: Search, chosen: np.ndarray) -> Stop:
    """The verdict where the loss still falls as the `chosen` coordinates near their ends."""
    (x, loss, gradient), axes = search.point, search.objective.axes
    has_vanished = 0 <= loss < 1e-12 * min(search.start.loss, 1)
    if has_vanished and not (chosen & axes.escape(x, -gradient)).any():
        return Stop(
            Verdict.MINIMUM, f"The loss is 0 at the bound of {search.objective.name(chosen)}."
        )
    reason = (
        f"The loss seems unbounded: it keeps falling as {search.objective.name(chosen)} runs to "
        "the end of its range, as when a variance collapses. Bound it, or add a penalty."
    )
    return Stop(Verdict.UNBOUNDED, reason, search.obstacle)


def failure(search: Search) -> Stop:
    """The verdict where the gradient promises a gain that no step delivers."""
    far = search.objective.axes.logarithmic & (np.abs(search.point.x - search.start.x) > _FAR)
    if far.any():
        return unbounded(search, far)
    if search.obstacle is not None:
        return blocked(search.obstacle)
    return Stop(
        Verdict.STALLED,
        "The loss does not fall along its gradient, which is not zero. The gradient is wrong, or "
        "the loss is noisy, jumps, or is unbounded at a spike.",
    )


def runaway(search: Search, direction: np.ndarray) -> Stop | None:
    """The verdict on a loss that stays level along `direction`, unless that leads to bounds."""
    axes, (x, loss, _) = search.objective.axes, search.point
    shares = np.abs(direction) / axes.units(x)
    running = (shares >= shares.max() / 10) & axes.escape(x, direction)
    # Values that could as well be 0 have not run away, however level the loss is.
    if (real := running & ~axes.logarithmic).any():
        at_zero = search.objective.evaluate(np.where(real, 0, x))
        running &= axes.logarithmic | (not at_zero.loss < loss + 1e3 * search.level)
    if not running.any():
        return None
    return Stop(
        Verdict.RUNAWAY,
        "The optimum lies at infinity: the loss only levels out as the size of "
        f"{search.objective.name(running)} grows unbounded, as with separated classes. Add a "
        "penalty or a bound, or drop that term.",
    )


def _doubtful(search: Search, shape: Shape) -> list[np.ndarray]:
    """Steps along which the loss curves down, is no parabola, or hardly changes in a long move."""
    point, axes, travelled = search.point, search.objective.axes, search.point.x - search.start.x
    units, reach = axes.units(point.x), math.sqrt(1e3 * search.level) * shape.basis
    downward = [step * min(1, axes.room(step, 1)) for step in reach.T[shape.bends < -0.1]]
    # A log that slides down a convex tail towards a bound has arrived there.
    is_leaving = axes.escape(point.x, -point.gradient) | axes.escape(point.x, travelled)
    on_bound = axes.logarithmic & (shape.diagonal > 0) & (point.gradient != 0) & ~is_leaving
    spans, lengths, _ = np.linalg.svd(reach * (~on_bound / units)[:, None], full_matrices=False)
    flat = list(spans.T[: max(np.sum(lengths > 1), np.sum(abs(shape.bends) < 0.1))])
    unknown = np.flatnonzero(shape.ignored | (shape.rough & ~on_bound))
    alone = [np.eye(1, len(units), i)[0] for i in unknown[:_WALKS]]
    # Joint moves come first: along the way that the search came, and up all logs at once.
    aims = travelled / units, 1.0 * axes.logarithmic
    joint = [np.array(part) @ aim @ part for part in (flat, alone) if part[1:] for aim in aims]
    level = [units * v / abs(v).max() for v in joint + flat[:_WALKS] + alone if v.any()]
    return downward[:_WALKS] + level


class _Walk(NamedTuple):
    """What ever longer multiples of a step have met.

    Attributes:
        level_until: the last multiple at which the loss was level.
        still_falls: whether it was no higher, or had no upward slope, a whole step on or further.
        rises_at: the first multiple at which it had risen. It is infinite if there was none.
        sloped: whether the level stretch had any slope, as a tail has and a hinge has not.
    """

    level_until: float
    still_falls: bool
    rises_at: float
    sloped: bool

    def is_tail(self, back: "_Walk") -> bool:
        """Whether the loss rises on the way `back`, and stays level far further on this side."""
        is_long = self.rises_at == math.inf or self.level_until >= max(back.rises_at, 4)
        return (is_long or self.still_falls) and back.sloped and back.rises_at < math.inf


def _walk(search: Search, step: np.ndarray) -> _Walk:
    """Go along `step` in growing strides, look for a dip before the loss rises, and take it."""
    start, furthest = search.point, min(search.objective.axes.room(step, 100), 1e7)
    t, near, far, slope = 1.0, 0.0, math.inf, start.slope(step)
    falling = sloped = False
    for _ in range(60):
        trial = search.objective.evaluate(start.x + t * step)
        change = trial.loss - start.loss if trial.finite else math.inf
        # Where the loss turns to round-off or overflows, the walk has seen all that there is.
        if change < 1e4 * search.level and not search.is_real(trial, is_suspect=change < 0):
            break
        if not trial.finite and near > 0 and far == math.inf:
            break
        if change < -search.level:
            search.move_to(trial)
            break
        if change <= search.level:
            near, slope = t, trial.slope(step)
            falling |= t >= 1 and (slope <= 0 or change < 0)
        else:
            far = t
        is_gentle = search.level < change < 1e3 * search.level
        sloped |= is_gentle or slope != 0
        is_rising = is_gentle or (far < math.inf and slope > 0)
        if is_rising or near >= furthest or far - near < (0.01 if slope else 1e-12):
            break
        t = min(4 * t, furthest) if far == math.inf else (near + far) / 2
    return _Walk(near, falling, far, sloped)


def judge(search: Search, shape: Shape) -> Stop | None:
    """The verdict where Newton's step promises nothing, or None if a walk has led further."""
    before, escape = search.point, None
    if steps := _doubtful(search, shape):
        search.noise = max(search.noise, search.round_off(before))
    for step in steps:
        ahead = _walk(search, step)
        back = _walk(search, -step) if search.point is before else ahead
        if search.point is not before:
            return None
        if ahead.is_tail(back) or back.is_tail(ahead):
            escape = escape or runaway(search, step if ahead.is_tail(back) else -step)
    # A log-likelihood that round-off swamps has a scale that has shrunk to the last digits.
    if search.noise > 1e-4 * max(search.size, 1):
        return failure(search)
    if shape.ignored.all() and before is search.start:
        return Stop(Verdict.FLAT, "The loss is flat far around the start. Start elsewhere.")
    note = f" It is flat in {search.objective.name(shape.ignored)}." if shape.ignored.any() else ""
    return escape or Stop(Verdict.MINIMUM, f"No direction lowers the loss any further.{note}")
