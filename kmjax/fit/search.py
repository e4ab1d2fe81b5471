"""A loss as a function of one vector, and the search for a lower point along a line."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

TRIALS = 25
# The longest step in a log or a logit, whose far ends are flat traps.
_LONGEST = 5.0


class Point(NamedTuple):
    """A position, with the loss and its gradient there."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray

    @property
    def finite(self) -> bool:
        return all(np.isfinite(part).all() for part in self)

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


class Landscape(Protocol):
    """All that descent knows of a loss.

    Attributes:
        axes: the meaning of the coordinates.
        epsilon: that of the type in which the loss is computed.
        surveyed_at_once: the most parameters for which a Hessian at the start pays for itself.
    """

    axes: Axes
    epsilon: float
    surveyed_at_once: int

    def evaluate(self, x: np.ndarray) -> Point: ...

    def evaluate_all(self, xs: Sequence[np.ndarray]) -> list[Point]: ...

    def name(self, chosen: np.ndarray) -> str: ...


def line_search(
    landscape: Landscape, start: Point, direction: np.ndarray, noise: float
) -> tuple[Point | None, np.ndarray | None]:
    """A lower point along `direction`, if any, and a position where the loss is not finite, if any.

    The point meets Wolfe's conditions. Where `noise` hides the fall in the loss, the slope
    decides, as in Hager and Zhang's approximate conditions.
    """
    slope, longest = start.slope(direction), landscape.axes.room(direction, _LONGEST)
    low, high, t = 0.0, math.inf, min(1.0, longest)
    found, obstacle = None, None
    for _ in range(TRIALS):
        trial = landscape.evaluate(start.x + t * direction)
        if np.array_equal(trial.x, start.x) and high < math.inf:
            break
        if not trial.finite:
            obstacle = trial.x
            high, t = t, low + (t - low) / 4
            if found:
                break
            continue
        rise, ratio = trial.loss - start.loss, trial.slope(direction) / slope
        flatter, fell = ratio < 0.9, rise < 1e-4 * t * slope
        if fell or (rise <= noise and ratio > -0.8):
            low, found = t, trial if fell or flatter else found
            if flatter or obstacle is not None or t == longest:
                break
            t = min(4 * t, longest, (t + high) / 2)
        else:
            parabola = -slope * t * t / (2 * (rise - slope * t)) if rise > slope * t else t
            high, t = t, min(max(low + (t - low) / 10, parabola), (low + t) / 2)
    return found, obstacle
