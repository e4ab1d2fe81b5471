"""Descent on a vector: the steps, when to stop, and what may then be claimed.

The loop runs on the host around one compiled evaluation of the loss. So the loss is compiled once,
where a compiled line search would hold a second copy of it, and Ctrl-C works.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from kmjax.fit.curvature import (
    FEW,
    LONGEST_PROBE,
    LimitedMetric,
    Metric,
    Survey,
    Surveyor,
    round_off,
)
from kmjax.fit.kinks import across_kinks
from kmjax.fit.search import TRIALS, Landscape, Point, line_search

# The most doubtful directions that are walked along one by one. Each costs some 20 evaluations.
_WALKS = 32
# A log that has moved this far has changed its value by nine orders of magnitude.
_FAR = 20.0


class Stop(NamedTuple):
    """Why descent ended. `obstacle` is a nearby position where the loss is not finite."""

    converged: bool
    reason: str
    obstacle: np.ndarray | None = None


# Gives the step from a point and the optimiser's next state. A state of None is a fresh start.
Propose = Callable[[Point, Any], tuple[np.ndarray, Any]]
Descent = Generator[Point, None, Stop]

_SETTLED = "No direction lowers the loss any further."
_BLOCKED = "The loss or its gradient is not finite just beyond this point."


class _Walk(NamedTuple):
    """What ever longer multiples of a step have met.

    Attributes:
        lowest: the lowest point.
        level_until: the multiple up to which the loss stayed level; infinite if it always did.
        rises_at: the multiple at which it had clearly risen; infinite if it never did.
        sloped: whether the level stretch had any slope, as a tail has and a hinge has not.
    """

    lowest: Point
    level_until: float
    rises_at: float
    sloped: bool


class QuasiNewton:
    """BFGS, restarted from the measured curvature until such a restart gains nothing.

    A quasi-Newton model knows only the directions that it has tried, so its stalling proves
    nothing. A measured Hessian covers the rest, and where that shows no bowl, long walks decide.
    """

    def __init__(self, landscape: Landscape, start: Point, tolerance: float):
        self.landscape, self.start, self.point = landscape, start, start
        self.tolerance = max(tolerance, landscape.epsilon)
        self.rng = np.random.default_rng(0)
        self.lengths = 1e-5 * np.where(landscape.axes.logarithmic | (start.x == 0), 1, abs(start.x))
        self.surveyed, self.noise, self.roughness = start, landscape.epsilon * abs(start.loss), 0.0
        self.least_size, self.vanishing = 1e-200, 1e-9 * start.loss
        self.obstacle: np.ndarray | None = None

    @property
    def size(self) -> float:
        """The scale of the loss, which is never 0."""
        fallen = self.landscape.epsilon * abs(self.start.loss)
        return max(abs(self.point.loss), self.least_size) if self.point.loss else fallen or 1.0

    @property
    def negligible(self) -> float:
        """The gain that counts as none. Round-off is taken to shrink as the loss does."""
        shrunk = min(1, self.size / (abs(self.surveyed.loss) or self.size))
        return max(self.tolerance * self.size, 4 * self.noise * shrunk)

    @property
    def level(self) -> float:
        """A change of the loss so small that the last survey still holds."""
        return max(1e-10 * self.size, 10 * self.negligible)

    def run(self) -> Descent:
        count, gradient = len(self.point.x), np.abs(self.point.gradient).max()
        survey = (
            self._survey() if count <= self.landscape.surveyed_at_once or not gradient else None
        )
        metric = survey.metric if survey else LimitedMetric(np.full(count, 1 / gradient))
        budget = int(np.clip(2 * count, 15, 300))
        while True:
            promised = -self.point.slope(metric.direction(self.point.gradient)) / 2
            stalled = yield from self._steps(metric, budget)
            if isinstance(stalled, Stop):
                return stalled
            gain = self.surveyed.loss - self.point.loss
            if survey and gain <= (self.level if self.obstacle is None else 1e-5 * self.size):
                stop = yield from self._judge(survey, promised)
                if stop:
                    return stop
            budget = budget if stalled else int(1.5 * budget)
            survey = self._survey()
            # Differences across kinks say less than BFGS has learned from its steps.
            if stalled or not survey.kinked or isinstance(metric, LimitedMetric):
                metric = survey.metric

    def _survey(self) -> Survey:
        self.surveyed, self.noise = self.point, round_off(self.landscape, self.point, self.rng)
        surveyor = Surveyor(self.landscape, self.point, self.size, self.noise)
        if len(self.lengths) <= FEW:
            survey = surveyor.whole(self.lengths)
        else:
            survey = surveyor.partial(self.lengths, self.rng)
        self.lengths = np.where(survey.flat, self.lengths, survey.lengths)
        self.roughness = survey.roughness
        return survey

    def _steps(self, metric: Metric, budget: int) -> Generator[Point, None, Stop | bool]:
        """Up to `budget` steps. Gives whether they stalled, unless the outcome is plain already."""
        idle, self.obstacle = 0, None
        for _ in range(budget):
            before = self.point
            direction = metric.direction(before.gradient)
            if not 0 < (promised := -before.slope(direction) / 2) < math.inf:
                return True
            noise = max(self.negligible, self.landscape.epsilon**0.75 * self.size)
            found, obstacle = line_search(self.landscape, before, direction, noise)
            if obstacle is not None or (found and before.loss - found.loss > self.level):
                self.obstacle = obstacle
            if found is None:
                return True
            metric.update(before, found)
            self.point = found
            yield found
            if stop := self._overflow() or self._along_the_ray():
                return stop
            self._note_zero(before)
            if ahead := self._leap(before):
                self.point = ahead
                yield ahead
            least = self.negligible if self.obstacle is None else 1e-5 * self.size
            gain = before.loss - found.loss
            idle = idle + 1 if gain <= least else 0
            is_exact = len(found.x) <= FEW and max(promised, gain) <= self.negligible
            if is_exact or idle == metric.patience:
                return True
        return False

    def _overflow(self) -> Stop | None:
        """The verdict if the position is about to overflow while the loss still falls."""
        (x, _, gradient), axes = self.point, self.landscape.axes
        pull = -gradient * np.where(axes.logarithmic, np.sign(x), x)
        if (beyond := (np.abs(x) >= axes.limit) & (pull > 1e-6 * self.size)).any():
            return Stop(False, self._unbounded("is", beyond))
        return None

    def _leap(self, before: Point) -> Point | None:
        """The end of the tails that logs are sliding down, if the loss still falls outwards there.

        Near a bound the loss is exponential in the log, and each step only halves what is left.
        """
        x, loss, gradient = self.point
        step, left = x - before.x, np.abs(gradient)
        rate = np.log(before.gradient / gradient) / np.abs(step)
        sliding = self.landscape.axes.logarithmic & (np.abs(step) > 0.4) & (step * gradient < 0)
        sliding &= (rate > 0.7) & (rate < 2.5) & (self.negligible < left) & (left < self.size / 300)
        if not sliding.any():
            return None
        leap = np.where(sliding, np.sign(step) * np.log(10 * left / self.negligible) / rate, 0)
        ahead = self.landscape.evaluate(x + leap)
        is_end = ahead.finite and ahead.loss < loss and (ahead.gradient * leap <= 0).all()
        return ahead if is_end else None

    def _note_zero(self, before: Point) -> None:
        """Give a loss that falls to 0 a scale, as its gains never grow small beside itself."""
        (x, loss, _), epsilon = self.point, self.landscape.epsilon
        still = np.abs(x - before.x) <= epsilon**0.75 * np.maximum(np.abs(x), np.abs(self.start.x))
        if still.all() and loss <= min(epsilon**4 * abs(self.start.loss), 0.9 * before.loss):
            self.least_size = max(self.least_size, 100 * loss / self.tolerance)

    def _unbounded(self, verb: str, chosen: np.ndarray) -> str:
        return (
            f"The loss {verb} unbounded: it keeps falling as {self.landscape.name(chosen)} runs to "
            "the end of its range, as when a variance collapses. Bound it, or add a penalty."
        )

    def _escape(self, direction: np.ndarray) -> Stop | None:
        """The verdict on a loss that stays level along `direction`, unless that leads to bounds."""
        axes = self.landscape.axes
        scale = np.where(axes.logarithmic, 1, np.maximum(np.abs(self.point.x), 1e3 * self.lengths))
        share = np.abs(direction) / scale
        running = (share >= share.max() / 10) & np.where(
            direction > 0, axes.open_above, axes.open_below
        )
        if not running.any():
            return None
        return Stop(
            False,
            f"The optimum lies at infinity: the loss only levels out as the size of "
            f"{self.landscape.name(running)} grows unbounded, as with separated classes. Add a "
            "penalty or a bound, or drop that term.",
        )

    def _along_the_ray(self) -> Stop | None:
        """The verdict if a vanishing loss goes on vanishing, straight ahead and without end."""
        x, loss, _ = self.point
        if not 0 < loss < self.vanishing:
            return None
        self.vanishing = loss / 100
        for ray in (x - self.start.x, np.where(self.landscape.axes.logarithmic, 0, x)):
            ahead = (self.landscape.evaluate(x + t * ray).loss for t in (1, 8, 64, 512))
            if all(0 <= b <= a for a, b in itertools.pairwise(itertools.chain([loss / 2], ahead))):
                return self._escape(ray)
        return None

    def _walk(self, step: np.ndarray) -> _Walk:
        """Go along `step` in growing strides, then look for a dip before the loss rises."""
        start, least, room = self.point, self.negligible, self.landscape.axes.room
        # Along a log that showed no curvature, strides below 1 would show nothing either.
        t = room(step, 1) if room(step, LONGEST_PROBE) < 1.01 else 1.0
        lowest, level_until, rises_at, furthest = start, 0.0, math.inf, room(step, 100)
        sloped, falling, near = start.slope(step) != 0, start.slope(step) <= 0, 0.0
        far = math.inf
        for _ in range(12):
            trial = self.landscape.evaluate(start.x + t * step)
            rise = trial.loss - start.loss if trial.finite else math.inf
            if rise <= self.level and far == math.inf:
                level_until, near, falling = t, t, trial.slope(step) <= 0
                sloped |= trial.slope(step) != 0
            else:
                far = min(far, t)
            if trial.finite and trial.loss < lowest.loss - least:
                lowest = trial
            elif rise > 1e3 * self.level or lowest.loss < start.loss - self.level:
                rises_at = t if trial.finite else math.inf
                break
            if t >= furthest:
                break
            t = min(4 * t, furthest)
        for _ in range(6 if falling and lowest is start and far < math.inf else 0):
            trial = self.landscape.evaluate(start.x + (t := (near + far) / 2) * step)
            if trial.finite and trial.loss < start.loss - least:
                lowest = trial
                break
            is_level = trial.finite and trial.loss <= start.loss + least
            sloped |= is_level and trial.slope(step) != 0
            near, far = (t, far) if is_level and trial.slope(step) <= 0 else (near, t)
        # Far along a direction that the loss ignores, round-off grows and can pass for a gain.
        if 0 < (gain := start.loss - lowest.loss) < 1e-3 * self.size:
            lowest = lowest if gain > 4 * round_off(self.landscape, lowest, self.rng) else start
        return _Walk(lowest, math.inf if far == math.inf else level_until, rises_at, sloped)

    def _directions(self, survey: Survey) -> list[np.ndarray]:
        """The doubtful steps, led by joint moves that none of them makes alone."""
        if len(survey.doubtful) < 2:
            return survey.doubtful
        span = np.array(survey.doubtful).T / survey.lengths[:, None]
        joint = []
        for aim in (1.0 * self.landscape.axes.logarithmic, self.point.x - self.start.x):
            weights = np.linalg.lstsq(span, aim / survey.lengths, rcond=1e-12)[0]
            if weights.any():
                joint.append(survey.lengths * (span @ weights) / np.abs(weights).max())
        return joint + survey.doubtful[:_WALKS]

    def _judge(self, survey: Survey, promised: float) -> Generator[Point, None, Stop | None]:
        """The verdict where Newton's step has gained nothing, or None if a walk leads further."""
        escape, before = None, self.point
        if self.obstacle is not None and promised > self.negligible:
            return self._failure()
        if survey.kinked or promised > 10 * self.level:
            found = across_kinks(
                self.landscape, before, 10 * survey.lengths, 10 * self.level, self.negligible
            )
            if found is None and promised > 10 * max(self.level, self.roughness):
                return self._failure()
            if found is not None and found is not before:
                self.point = found
                yield found
        for step in self._directions(survey):
            ahead, back = self._walk(step), self._walk(-step)
            lowest = min(ahead.lowest, back.lowest, key=lambda point: point.loss)
            for sign, one, other in ((1, ahead, back), (-1, back, ahead)):
                if other.sloped and 4 * other.rises_at < min(one.level_until * 1.01, 1e300):
                    escape = escape or self._escape(sign * step)
            if lowest is not self.point:
                self.point = lowest
                yield lowest
                if stop := self._overflow():
                    return stop
        if before.loss - self.point.loss > self.level:
            return None
        # A log-likelihood that round-off swamps has a scale that has shrunk to the last digits.
        swamped = self.point.loss < 0 and self.noise > 1e-4 * max(self.size, 1)
        if swamped:
            return self._failure()
        if survey.flat.all() and self.point is self.start:
            return Stop(False, "The loss is flat far around the start. Start elsewhere.")
        note = f" It is flat in {self.landscape.name(survey.flat)}." if survey.flat.any() else ""
        return escape or Stop(True, _SETTLED + note)

    def _failure(self) -> Stop:
        """The verdict where the gradient promises a gain that no step delivers."""
        far = self.landscape.axes.logarithmic & (np.abs(self.point.x - self.start.x) > _FAR)
        if far.any():
            return Stop(False, self._unbounded("seems", far), self.obstacle)
        if self.obstacle is not None:
            return Stop(False, f"{_BLOCKED} It still falls, and may be unbounded.", self.obstacle)
        return Stop(
            False,
            "The loss does not fall along its gradient, which is not zero. The gradient is "
            "wrong, or the loss is noisy, jumps, or is unbounded at a spike.",
        )


def _trial_descent(landscape: Landscape, point: Point, tolerance: float) -> tuple[float, Stop]:
    """The loss that a short run of the default method reaches from `point`, and its verdict."""
    method = QuasiNewton(landscape, point, tolerance)
    descent = method.run()
    try:
        for _ in range(100):
            next(descent)
    except StopIteration as end:
        return method.point.loss, end.value
    return method.point.loss, Stop(False, "The steps have stalled where the loss still falls.")


def with_given_steps(
    landscape: Landscape, propose: Propose, point: Point, tolerance: float
) -> Descent:
    """An optimiser's own steps, halved where the loss is not finite, until the loss levels out.

    Steps that have stalled level out too, so the default method checks what is left to gain.
    """
    floor, state, steepest = tolerance * abs(point.loss), None, 0.0
    recent, checked = deque([point.loss], maxlen=10), None
    while True:
        steepest = max(steepest, np.abs(point.gradient).max())
        step, state = propose(point, state)
        trials = (landscape.evaluate(point.x + step / 2**halvings) for halvings in range(TRIALS))
        found = next((trial for trial in trials if trial.finite), None)
        if found is None:
            return Stop(False, _BLOCKED, point.x + step)
        point = found
        yield point
        recent.append(point.loss)
        margin = 10 * tolerance * max(abs(point.loss), floor)
        level = len(recent) == 10 and max(recent) - min(recent) <= margin
        if level and np.abs(point.gradient).max() <= 1e-3 * steepest:
            lowest, verdict = checked = checked or _trial_descent(landscape, point, tolerance)
            if point.loss - lowest <= 100 * margin:
                return verdict
            if max(recent) == min(recent):
                reason = f"The optimiser has stalled, but the loss can fall to {lowest:.8g}."
                return Stop(False, f"{reason} Try the default optimiser.")
