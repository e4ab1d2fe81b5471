"""A search that only ever moves downhill, and that tells a gain from round-off."""

import math
from collections.abc import Callable

import numpy as np

from kmjax.fit.objective import Objective, Point

TRIALS = 25
# The longest step in a log or a logit, whose far ends are flat traps.
LONGEST = 5.0


def straight(direction: np.ndarray) -> Callable[[float], np.ndarray]:
    """The path of a plain line search."""
    return lambda t: t * direction


class Search:
    """The lowest `point` so far, and which gains beyond it would count.

    `obstacle` is a position where the last line search met a loss that is not finite, if any.
    """

    def __init__(self, objective: Objective, start: Point, tolerance: float):
        self.objective, self.start, self.point = objective, start, start
        self.tolerance = max(tolerance, objective.epsilon)
        self.noise, self.least_size = 0.0, 1e-200
        self.obstacle: np.ndarray | None = None
        self.rng = np.random.default_rng(0)

    @property
    def size(self) -> float:
        """The scale of the loss, which is never 0."""
        fallen = self.objective.epsilon * abs(self.start.loss)
        return max(abs(self.point.loss), self.least_size) if self.point.loss else fallen or 1.0

    @property
    def negligible(self) -> float:
        """The gain that counts as none."""
        return max(self.tolerance * self.size, 4 * self.noise)

    @property
    def level(self) -> float:
        """A change of the loss so small that its measured curvature still holds."""
        return max(1e-10 * self.size, 10 * self.negligible)

    def round_off(self, point: Point, shift: np.ndarray | None = None, slight: float = 0) -> float:
        """The noise in the loss at `point`, from a tiny `shift`, by default in its last digits.

        Noise shows on both sides of the point, and a jump of the loss on only one. A first measure
        of at most `slight` is not repeated.
        """
        if shift is None:
            shift = self.objective.epsilon**0.8 * point.x * self.rng.normal(size=len(point.x))

        def misfit(t: float) -> float:
            near = self.objective.evaluate(point.x + t * shift)
            return point.misfit(near) if near.finite else 0

        noise = misfit(1)
        if noise > max(self.tolerance * self.size, slight):
            noise = min(max(noise, misfit(0.7)), max(misfit(-1), misfit(-0.7)))
        return max(noise, self.objective.epsilon * abs(point.loss))

    def is_real(self, other: Point, is_suspect: bool = False) -> bool:
        """Whether the loss at `other` differs from the lowest by more than its own round-off.

        Unless it `is_suspect`, a change that the two gradients explain is taken on trust.
        """
        change = abs(other.loss - self.point.loss)
        if change <= self.level or (self.point.misfit(other) < change / 8 and not is_suspect):
            return True
        units = self.objective.axes.units(other.x)
        shift = 1e-3 * np.clip(other.x - self.point.x, -units, units)
        return change > 30 * self.round_off(other, shift, slight=1e-6 * change)

    def move_to(self, lower: Point) -> None:
        """Take a lower point. The noise is taken to shrink as the loss does."""
        before, self.point, epsilon = self.point, lower, self.objective.epsilon
        self.noise *= min(1, abs(lower.loss / (before.loss or 1)))
        # The gains of a loss that falls to 0 never grow small beside it, so it gets a least size.
        if 0 < lower.loss <= epsilon**4 * self.start.loss:
            extent = np.maximum(np.abs(lower.x), np.abs(self.start.x))
            if (np.abs(lower.x - before.x) <= epsilon**0.75 * extent).all():
                self.least_size = max(self.least_size, 100 * lower.loss / self.tolerance)

    def along(self, path: Callable[[float], np.ndarray], steep: float = 0.9) -> Point | None:
        """Move by `path(t)` to the lowest point that some trials meet, if it is lower at all.

        t starts at 1, and grows while a share `steep` of the slope is left. Gives a trial at which
        the slope has flattened, if any. BFGS learns from that, even if it lies beyond a kink.
        """
        start, self.obstacle = self.point, None
        low, high, t, best, flatter = 0.0, math.inf, 1.0, start, None
        rounding = 4 * self.objective.epsilon * abs(start.loss)
        for _ in range(TRIALS):
            step = path(t)
            share = min(self.objective.axes.room(step, LONGEST), 1)
            step, t = share * step, share * t
            trial, fall = self.objective.evaluate(start.x + step), -start.slope(step)
            rise, steepness = trial.loss - start.loss, np.divide(-trial.slope(step), fall)
            if not trial.finite:
                self.obstacle, high, t = trial.x, t, low + (t - low) / 4
            elif not low and abs(rise) <= rounding and abs(steepness) < 0.5:
                # The last digit of the loss hides the gain, but the slope shows it.
                self.move_to(trial._replace(loss=min(trial.loss, start.loss)))
                return trial
            elif trial.loss < best.loss or (rise == 0 and steepness > 0.9 and high == math.inf):
                low, best, flatter = t, trial, trial if steepness < 0.9 else flatter
                if steepness < (steep if -rise > self.level else 0.9) or share < 1:
                    break
                t = min(4 * t, (t + high) / 2)
            else:
                flatter = trial if steepness < 0.9 and flatter is not best else flatter
                parabola = t * fall / (2 * (rise + fall)) if rise + fall > 0 and not low else t
                high, t = t, min(max(low + (t - low) / 10, parabola), (low + t) / 2)
            is_enough = low and (flatter is not None or self.obstacle is not None)
            if high < math.inf and (is_enough or fall < rounding):
                break
        if best.loss < start.loss and self.is_real(best):
            self.move_to(best)
        return flatter
