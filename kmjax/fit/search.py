"""A loss as a function of one vector, and a search over it that only ever moves downhill."""

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

TRIALS = 25
# The longest step in a log or a logit, whose far ends are flat traps.
LONGEST = 5.0


class Point(NamedTuple):
    """A position, with the loss and its gradient there."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite((self.x, self.gradient)).all())

    def slope(self, direction: np.ndarray) -> float:
        return float(self.gradient @ direction)

    def misfit(self, other: "Point") -> float:
        """The change in loss that the two gradients do not explain. It is 0 on a parabola."""
        explained = (self.gradient + other.gradient) @ (other.x - self.x) / 2
        return abs(other.loss - self.loss - float(explained))


class Axes(NamedTuple):
    """What the coordinates of a position stand for, with one entry for each.

    Attributes:
        logarithmic: whether it is a log or a logit.
        limit: the size beyond which its value would overflow or underflow.
        open_below: whether it is an escape, and no value or bound, if it runs to minus infinity.
        open_above: the same for plus infinity.
    """

    logarithmic: np.ndarray
    limit: np.ndarray
    open_below: np.ndarray
    open_above: np.ndarray

    def room(self, direction: np.ndarray, longest: float) -> float:
        """The multiple of `direction` that moves some log or logit by `longest`."""
        move = np.abs(direction[self.logarithmic]).max(initial=0)
        return longest / move if move else math.inf

    def units(self, x: np.ndarray) -> np.ndarray:
        """A long move from `x` in each coordinate: its own size, or 1 for a log."""
        return np.where(self.logarithmic | (x == 0), 1, np.abs(x))

    def escape(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Which coordinates `direction` takes from `x` towards an open end."""
        is_outward = self.logarithmic | (x * direction > 0)
        return is_outward & np.where(direction > 0, self.open_above, self.open_below)


class Landscape(Protocol):
    """All that descent knows of a loss. `epsilon` is that of the type in which it is computed."""

    axes: Axes
    epsilon: float

    @property
    def has_cheap_hessian(self) -> bool: ...

    def evaluate(self, x: np.ndarray) -> Point: ...

    def hessian(self, x: np.ndarray) -> np.ndarray | None: ...

    def name(self, chosen: np.ndarray) -> str: ...


def straight(direction: np.ndarray) -> Callable[[float], np.ndarray]:
    """The path of a plain line search."""
    return lambda t: t * direction


class Search:
    """The lowest `point` so far, and which gains beyond it would count.

    `obstacle` is a position where the last line search met a loss that is not finite, if any.
    """

    def __init__(self, landscape: Landscape, start: Point, tolerance: float):
        self.landscape, self.start, self.point = landscape, start, start
        self.tolerance = max(tolerance, landscape.epsilon)
        self.noise, self.least_size = 0.0, 1e-200
        self.obstacle: np.ndarray | None = None
        self.rng = np.random.default_rng(0)

    @property
    def size(self) -> float:
        """The scale of the loss, which is never 0."""
        fallen = self.landscape.epsilon * abs(self.start.loss)
        return max(abs(self.point.loss), self.least_size) if self.point.loss else fallen or 1.0

    @property
    def negligible(self) -> float:
        """The gain that counts as none."""
        return max(self.tolerance * self.size, 4 * self.noise)

    @property
    def level(self) -> float:
        """A change of the loss so small that its measured curvature still holds."""
        return max(1e-10 * self.size, 10 * self.negligible)

    def round_off(self, point: Point, shift: np.ndarray | None = None) -> float:
        """The noise in the loss at `point`, from a tiny `shift`, by default in its last digits.

        Noise shows on both sides of the point, and a jump of the loss on only one.
        """
        if shift is None:
            shift = self.landscape.epsilon**0.8 * point.x * self.rng.normal(size=len(point.x))

        def misfit(t: float) -> float:
            near = self.landscape.evaluate(point.x + t * shift)
            return point.misfit(near) if near.finite else 0

        noise = misfit(1)
        if noise > self.tolerance * self.size:
            noise = min(max(noise, misfit(0.7)), max(misfit(-1), misfit(-0.7)))
        return max(noise, self.landscape.epsilon * abs(point.loss))

    def is_real(self, other: Point) -> bool:
        """Whether the loss at `other` differs from the lowest by more than its own round-off."""
        change = abs(other.loss - self.point.loss)
        if change <= self.level or self.point.misfit(other) < change / 8:
            return True
        units = self.landscape.axes.units(other.x)
        shift = 1e-3 * np.clip(other.x - self.point.x, -units, units)
        return change > 30 * self.round_off(other, shift)

    def move_to(self, lower: Point) -> None:
        """Take a lower point. The noise is taken to shrink as the loss does."""
        before, self.point, epsilon = self.point, lower, self.landscape.epsilon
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
        rounding = 4 * self.landscape.epsilon * abs(start.loss)
        for _ in range(TRIALS):
            step = path(t)
            share = min(self.landscape.axes.room(step, LONGEST), 1)
            step, t = share * step, share * t
            trial, fall = self.landscape.evaluate(start.x + step), -start.slope(step)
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
