"""The default method: Newton's steps on the absolute Hessian, with BFGS steps between them.

The loop runs on the host around one compiled evaluation of the loss. So the loss is compiled once,
where a compiled line search would hold a second copy of it, and Ctrl-C works.
"""

import itertools
import math
from collections.abc import Generator, Iterator

import numpy as np

from kmjax.fit.curvature import DenseMetric, LimitedMetric, Metric, Shape, Surveyor
from kmjax.fit.kinks import across_kinks
from kmjax.fit.objective import Objective, Point
from kmjax.fit.search import LONGEST, Search, straight
from kmjax.fit.verdict import Stop, failure, judge, runaway, unbounded

Descent = Generator[Point, None, Stop]
# Up to this many parameters, a Hessian by differences is worth taking at the start, and at every
# step once so many spells of BFGS have not sufficed.
_HANDFUL, _SPELLS = 16, 3
# BFGS takes over once so many of Newton's steps in a row have gained far less than they promised.
_PATIENCE = 3


class Newton(Search):
    """Descent to a verdict.

    Each round takes a Hessian and a step within a trust region, which is a ball of some `radius`
    in the `scales` of the largest curvatures so far. A spell of BFGS follows where Hessians are
    costly or mislead, as on kinks. BFGS knows only the directions that it has tried, so a verdict
    always rests on a fresh Hessian.
    """

    def __init__(self, objective: Objective, start: Point, tolerance: float):
        super().__init__(objective, start, tolerance)
        self.surveyor, self.vanishing = Surveyor(self), 1e-9 * start.loss
        self.scales, self.radius = np.zeros_like(start.x), 0.0

    def run(self) -> Descent:
        count, is_costly = len(self.point.x), not self.objective.has_cheap_hessian
        spell, rounds, setbacks = int(np.clip(2 * count, 15, 300)), 0, 0
        learned: Metric | None = None
        if count > _HANDFUL and is_costly and (steepest := abs(self.point.gradient).max()):
            yield from self._bfgs(LimitedMetric(np.full(count, 1 / steepest)), spell)
        while not (stop := self._out_of_range()):
            before, shape, rounds = self.point, self.surveyor.shape(), rounds + 1
            promised = -before.slope(shape.metric.direction(before.gradient)) / 2
            promised, is_kinked = math.inf if math.isnan(promised) else promised, shape.rough.any()
            if is_kinked or promised > 1e-20 * self.size:
                # Across kinks, a Hessian says less than BFGS has learned from its steps.
                if not (is_kinked and learned):
                    yield from self._leap(shape)
                    yield from self._newton_step(shape)
                has_delivered = before.loss - self.point.loss > promised / 100 and not is_kinked
                setbacks, learned = (0, None) if has_delivered else (setbacks + 1, learned)
                is_misled = is_kinked or setbacks > _PATIENCE or self.point is before
                saves_work = is_costly and (count > _HANDFUL or rounds <= _SPELLS)
                if is_misled or (saves_work and promised > self.level):
                    budget = spell << max(setbacks - _PATIENCE, 0)
                    if learned:
                        learned = yield from self._bfgs(learned, budget)
                    if not learned:
                        learned = yield from self._bfgs(shape.metric, budget)
            if self._has_settled(before):
                stalled, stop = self.point, self._verdict(shape, promised)
                if self.point is not stalled:
                    yield self.point
                if stop:
                    break
        return stop

    def _has_settled(self, before: Point) -> bool:
        """Whether a round gained nothing, or next to nothing by moves that were short too."""
        axes, gain = self.objective.axes, before.loss - self.point.loss
        is_far = ~axes.logarithmic & (abs(self.point.x - before.x) > abs(before.x) / 100)
        return gain <= self._least(self.negligible if is_far.any() else self.level)

    def _verdict(self, shape: Shape, promised: float) -> Stop | None:
        """The verdict where steps have gained nothing, or None if a further search has."""
        stalled = self.point
        if promised > self.negligible:
            if self.obstacle is not None:
                return failure(self)
            self.noise = max(self.noise, self.round_off(stalled))
        if shape.rough.any() or promised > 10 * self.level:
            is_stationary = across_kinks(self, 10 * self.surveyor.lengths)
            if stalled.loss - self.point.loss > self.level:
                return None
            if not is_stationary:
                return failure(self)
            # The Hessian has proved wrong, so it clears no axis of doubt.
            shape = shape._replace(rough=np.ones_like(shape.rough))
        return judge(self, shape)

    def _leap(self, shape: Shape) -> Iterator[Point]:
        """Take logs to the end of the tails that they slide down, if the loss still falls there.

        Near a bound the loss is exponential in the log, and a step gains only a share of the rest.
        """
        (x, loss, gradient), axes = self.point, self.objective.axes
        left, rate = np.abs(gradient), shape.diagonal / np.abs(gradient)
        sliding = axes.logarithmic & ~axes.escape(x, -gradient) & (rate > 0.7) & (rate < 2.5)
        if (sliding := sliding & (self.level < left) & (left < self.size / 300)).any():
            leap = np.where(sliding, -np.sign(gradient) * np.log(left / self.negligible) / rate, 0)
            end = self.objective.evaluate(x + leap)
            is_lower = end.finite and end.loss < loss
            if is_lower and (end.gradient * leap <= 0).all() and self.is_real(end):
                self.move_to(end)
                yield end

    def _newton_step(self, shape: Shape) -> Iterator[Point]:
        """Step within the trust region, and adapt that to the gain."""
        before, metric = self.point, shape.metric
        if not isinstance(metric, DenseMetric):
            return
        self.scales = np.maximum(self.scales, np.sqrt(np.abs(shape.diagonal)))
        logs = self.objective.axes.logarithmic
        # A fresh region lets the parameters change by about a third of their size.
        radius = self.radius or 0.3 * np.linalg.norm(self.scales * np.where(logs, 1, before.x))
        # No coordinate may leap onto a far plateau just because its curvature is slight.
        extent = np.where(self.start.x == 0, np.inf, np.maximum(abs(before.x), abs(self.start.x)))
        scales = np.maximum(self.scales, radius / np.where(logs, LONGEST, 100 * extent))
        norm = lambda step: float(np.linalg.norm(scales * step))
        whole = metric.direction(before.gradient)
        share = radius / norm(whole) if 0 < radius < norm(whole) else 1

        def path(t: float) -> np.ndarray:
            if t * share >= 1:
                return t * share * whole
            return metric.damped(before.gradient, scales, t * share * norm(whole))

        # On an exponential, a whole step leaves 1 / e of the slope, and is worth extending.
        self.along(path, steep=0.3 if share == 1 else 0.9)
        step = self.point.x - before.x
        ratio = np.divide(self.point.loss - before.loss, before.slope(step) / 2)
        self.radius = norm(step) * (3 if ratio > 0.9 else 1 if ratio > 0.3 else 0.5)
        if self.point is not before:
            yield self.point

    def _least(self, gain: float) -> float:
        """The least gain worth going on for. Steps only creep up to an obstacle."""
        return gain if self.obstacle is None else 1e-5 * self.size

    def _bfgs(self, metric: Metric, budget: int) -> Generator[Point, None, Metric | None]:
        """Take up to `budget` steps. Gives `metric`, updated, unless the steps have stalled."""
        idle = 0
        for _ in range(budget):
            before = self.point
            direction = metric.direction(before.gradient)
            if not 0 < (promised := -before.slope(direction) / 2) < math.inf:
                return None
            if flatter := self.along(straight(direction)):
                metric.update(before, flatter)
            if self.point is not before:
                yield self.point
            gain = before.loss - self.point.loss
            is_wild = not flatter or self.objective.axes.room(direction, LONGEST) < 0.1
            idle = idle + 1 if is_wild or gain <= self._least(self.negligible) else 0
            is_done = isinstance(metric, DenseMetric) and max(promised, gain) <= self.negligible
            if is_done or idle == metric.patience or not (gain or flatter) or self._out_of_range():
                return None
        return metric

    def _out_of_range(self) -> Stop | None:
        """The verdict if a value is about to leave its type, or the loss vanishes without end."""
        (x, loss, gradient), axes = self.point, self.objective.axes
        pull = -gradient * np.where(axes.logarithmic, np.sign(x), x) / self.size
        beyond = (np.abs(x) >= axes.limit) & (pull > 1e-6)
        vanished = ~axes.logarithmic & (np.abs(x) < np.maximum(1 / axes.limit, 1e-150))
        beyond |= vanished & (pull < -1e-6) & (loss < 0)
        if beyond.any():
            return unbounded(self, beyond)
        if 0 < loss < self.vanishing:
            for ray in (x - self.start.x, np.where(axes.logarithmic, 0, x)):
                ahead = (self.objective.evaluate(x + t * ray).loss for t in (1, 8, 64, 512))
                losses = itertools.pairwise(itertools.chain([loss], ahead))
                is_tail = all(0 <= b <= a / 2 for a, b in losses)
                # A squared hinge vanishes too, but it ends just ahead.
                is_tail = is_tail and self.objective.evaluate(x + ray / 1e4).loss > loss / 2
                if is_tail and (stop := runaway(self, ray)):
                    return stop
            self.vanishing = loss / 100
        return None
