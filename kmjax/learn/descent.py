"""Descent on a vector: the steps, their lengths, and when to stop.

The loop runs on the host around one compiled evaluation of the loss. So the loss is compiled once,
where a compiled line search would hold a second copy of it, and Ctrl-C works.
"""

import math
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from kmjax._runtime.precision import epsilon

_TRIALS = 25
_LONGEST = 5.0  # the longest step in a log or a logit, whose far ends are flat traps


class Point(NamedTuple):
    """A position, with the loss and its gradient there."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray

    @property
    def finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self)


class Stop(NamedTuple):
    """Why descent ended. `obstacle` is a nearby position where the loss is not finite."""

    converged: bool
    reason: str
    obstacle: np.ndarray | None = None


Evaluate = Callable[[np.ndarray], Point]
# Gives the step from a point and the optimiser's next state. A state of None is a fresh start.
Propose = Callable[[Point, Any], tuple[np.ndarray, Any]]
Descent = Generator[Point, None, Stop]

_SETTLED = Stop(True, "The loss has stopped falling.")


def _blocked(obstacle: np.ndarray) -> Stop:
    return Stop(False, "The loss or its gradient is not finite just beyond this point.", obstacle)


def _slope(point: Point, direction: np.ndarray) -> float:
    return float(point.gradient @ direction)


def _search(
    evaluate: Evaluate, start: Point, direction: np.ndarray, t: float, longest: float
) -> tuple[Point | None, Stop]:
    """A lower point along `direction`, if any, and the verdict should descent end here.

    The point meets Wolfe's conditions. Where round-off hides the fall in the loss, the slope
    decides, as in Hager and Zhang's approximate conditions.
    """
    slope = _slope(start, direction)
    low, high, t = 0.0, math.inf, min(t, longest)
    found, obstacle, explained = None, None, False
    for _ in range(_TRIALS):
        trial = evaluate(start.x + t * direction)
        if np.array_equal(trial.x, start.x) and high < math.inf:
            break
        if not trial.finite:
            obstacle = trial.x if obstacle is None else obstacle
            high, t = t, low + (t - low) / 4
            if found:
                break
            continue
        rise, ratio = trial.loss - start.loss, _slope(trial, direction) / slope
        flatter = ratio < 0.9
        explained |= flatter or (t < 0.01 and abs(rise) > -0.1 * slope)
        fell = rise < 1e-4 * t * slope
        if fell or (rise <= epsilon() ** 0.6 * abs(start.loss) and ratio > -0.8):
            low, found = t, trial if fell or flatter else found
            if flatter or obstacle is not None or t == longest:
                break
            t = min(4 * t, longest, (t + high) / 2)
        else:
            parabola = -slope * t * t / (2 * (rise - slope * t)) if rise > slope * t else t
            high, t = t, min(max(parabola, low + (t - low) / 10), (low + t) / 2)
    if obstacle is not None:
        return found, _blocked(obstacle)
    if found or explained:
        return found, _SETTLED
    return None, Stop(False, "The loss does not fall along its gradient, which is not zero.")


def with_line_search(
    evaluate: Evaluate, propose: Propose, point: Point, tolerance: float, logarithmic: np.ndarray
) -> Descent:
    """Quasi-Newton descent, until three steps in a row gain next to nothing."""
    floor, lowest, state = epsilon() ** 2 * abs(point.loss), point.loss, None
    idle: list[Stop] = []
    while point.gradient.any():
        fresh = state is None
        direction, state = propose(point, state)
        if fresh or not -math.inf < _slope(point, direction) < 0:
            direction = -point.gradient / np.abs(point.gradient).max()
            state = propose(point, None)[1]
        reach = np.abs(direction[logarithmic]).max(initial=0)
        found, verdict = _search(
            evaluate, point, direction, 1.0, _LONGEST / reach if reach else math.inf
        )
        gain = 0.0
        if found:
            # By the gradients as well, which resolve far smaller gains than the loss does.
            by_slopes = (point.gradient + found.gradient) @ (point.x - found.x) / 2
            gain, lowest = max(lowest - found.loss, by_slopes), min(lowest, found.loss)
            point = found
            yield point
        least = tolerance if verdict.obstacle is None else max(tolerance, 1e-5)
        idle = [*idle, verdict] if gain <= least * max(abs(point.loss), floor) else []
        if len(idle) == 3 or (fresh and not found):
            return min(idle, key=lambda stop: (stop.obstacle is None, not stop.converged))
        if not found:
            state = None
    return Stop(True, "The gradient is zero.")


def with_given_steps(
    evaluate: Evaluate, propose: Propose, point: Point, tolerance: float
) -> Descent:
    """An optimiser's own steps, halved where the loss is not finite, until the loss levels out."""
    floor, state, steepest = tolerance * abs(point.loss), None, 0.0
    recent = deque([point.loss], maxlen=10)
    while True:
        steepest = max(steepest, np.abs(point.gradient).max())
        step, state = propose(point, state)
        trials = (evaluate(point.x + step / 2**halvings) for halvings in range(_TRIALS))
        found = next((trial for trial in trials if trial.finite), None)
        if found is None:
            return _blocked(point.x + step)
        point = found
        yield point
        recent.append(point.loss)
        level = max(recent) - min(recent) <= 10 * tolerance * max(abs(point.loss), floor)
        if len(recent) == 10 and level and np.abs(point.gradient).max() <= 1e-3 * steepest:
            return _SETTLED
