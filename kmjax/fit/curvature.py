"""The curvature of a loss: exact or from differences of its gradient, and updated from steps."""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from kmjax.fit.objective import Point
from kmjax.fit.search import Search

# Up to this many parameters, a fit takes the whole Hessian and works in float64.
FEW = 1024
# The longest probe of a log or a logit. Its error is about half its length.
_LONGEST_PROBE = 1 / 32
# Curvatures at unit diagonal are resolved down to these shares: by one round of differences, and
# by the exact Hessian or all rounds.
_ONE_ROUND, _FINEST = 1e-4, 1e-15


class DenseMetric:
    """BFGS, with the inverse Hessian as `basis @ basis.T`, which halves the digits it needs."""

    # So many steps in a row must gain nothing before the metric is taken to have stalled.
    patience = 3

    def __init__(self, basis: np.ndarray):
        self.basis = basis

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        return -self.basis @ (gradient @ self.basis)

    def damped(self, gradient: np.ndarray, scales: np.ndarray, length: float) -> np.ndarray:
        """Levenberg's step, which times `scales` has a norm of at most `length`.

        It shortens the directions of least curvature first, and so stays on the floor of a valley.
        """
        _, spans, turn = np.linalg.svd(_finite(scales[:, None] * self.basis), full_matrices=False)
        slopes, damping = turn @ (gradient @ self.basis), 0.0
        for _ in range(30):
            shares = 1 / (1 + damping * spans**2)
            squares = (shares * slopes * spans) ** 2
            if not (excess := np.sqrt(squares.sum()) / length) > 1.05:
                break
            damping += (excess - 1) / (squares / squares.sum() @ (shares * spans**2))
        return -self.basis @ (shares * slopes @ turn)

    def update(self, before: Point, after: Point) -> None:
        step, change = after.x - before.x, after.gradient - before.gradient
        white, curvature = -before.gradient @ self.basis, step @ change
        if curvature > 0:
            kept = white / (np.linalg.norm(white) * math.sqrt(curvature))
            self.basis = self.basis + np.outer(step, kept - change @ self.basis / curvature)


class LimitedMetric:
    """L-BFGS, around an inverse Hessian that is a multiple of `diagonal`."""

    patience = 10

    def __init__(self, diagonal: np.ndarray):
        self.diagonal = diagonal
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_memory(diagonal))

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        direction, weights = -gradient, []
        for step, change, curvature in reversed(self.pairs):
            weights.append(step @ direction / curvature)
            direction -= weights[-1] * change
        direction *= self.diagonal
        for step, change, curvature in self.pairs:
            direction += (weights.pop() - change @ direction / curvature) * step
        return direction

    def update(self, before: Point, after: Point) -> None:
        step, change = after.x - before.x, after.gradient - before.gradient
        if (curvature := float(step @ change)) > 0:
            self.pairs.append((step, change, curvature))
            self.diagonal = self.diagonal * (curvature / (change @ (self.diagonal * change)))


def _memory(vector: np.ndarray) -> int:
    """How many pairs of such vectors to keep: half a gigabyte of them, but from 5 to 30."""
    return int(np.clip(2**25 // len(vector), 5, 30))


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)


Metric = DenseMetric | LimitedMetric


class Shape(NamedTuple):
    """The shape of the loss around a point.

    Attributes:
        metric: the inverse of the absolute value of the Hessian.
        basis: conjugate directions as columns, each of curvature 1 or less in size.
        bends: those curvatures, which are negative where the loss curves down.
        diagonal: the diagonal of the Hessian, with a positive stand-in where the loss is straight.
        ignored: the axes along which nothing changed at all.
        rough: the axes along which the loss was no parabola within a probe, as at a kink.
    """

    metric: Metric
    basis: np.ndarray
    bends: np.ndarray
    diagonal: np.ndarray
    ignored: np.ndarray
    rough: np.ndarray


class _Probe(NamedTuple):
    """What a difference of gradients says about a step.

    Attributes:
        change: the Hessian times the step.
        size: the size of its curvature, or a stand-in if the loss is straight.
        stretch: the multiple of the step that would make the best probe.
        is_smooth: whether the loss was a parabola within the probe.
    """

    change: np.ndarray
    size: float
    stretch: float
    is_smooth: bool


class Surveyor:
    """Finds the shape of the loss at the lowest point of a search.

    A difference is only as good as its length, and no length suits all units. So the `lengths` of
    the probes are adapted until their curvature changes the loss by about the `target`.
    """

    def __init__(self, search: Search):
        self.search, self.lengths = search, 1e-5 * search.objective.axes.units(search.start.x)

    @property
    def target(self) -> float:
        return max(1e-10 * self.search.size, 1e3 * self.search.noise)

    def shape(self) -> Shape:
        search, point = self.search, self.search.point
        hessian = search.objective.hessian(point.x)
        # The exact Hessian gives no scale where the loss is straight, as it is between kinks.
        if hessian is not None and np.isfinite(hessian).all():
            sizes = np.abs(np.diag(hessian))
            if ((sizes > 0) | (point.gradient == 0)).all():
                return self._whole(hessian, sizes, _FINEST, np.zeros(len(sizes), bool))
        search.noise = search.round_off(point)
        if len(point.x) > FEW:
            return self._partial()
        lengths, probes = self.lengths, map(self._probe, np.diag(self.lengths))
        changes, sizes, stretches, smooth = map(np.array, zip(*probes, strict=True))
        self.lengths = lengths * np.where(sizes > 0, stretches, 1)
        # A difference across a kink says nothing about the other axes.
        hessian = (
            changes / lengths[:, None] * (np.outer(smooth, smooth) | np.eye(len(sizes), dtype=bool))
        )
        return self._whole(hessian, sizes / lengths**2, _ONE_ROUND, ~smooth)

    def _difference(self, step: np.ndarray) -> tuple[np.ndarray, float]:
        """The change of the gradient over `step` and the misfit, taken uphill, away from walls."""
        point = self.search.point
        side = math.copysign(1, point.slope(step))
        end = self.search.objective.evaluate(point.x + side * step)
        return side * (end.gradient - point.gradient), point.misfit(end)

    def _probe(self, step: np.ndarray) -> _Probe:
        point, objective = self.search.point, self.search.objective
        most = objective.axes.room(step, _LONGEST_PROBE)
        least = min(objective.epsilon**0.7 / np.nanmax(np.abs(step / point.x)), most)
        better = min(max(1, least), most)
        for _ in range(8):
            change, misfit = self._difference((t := better) * step)
            bend = abs(t * step @ change) if math.isfinite(misfit) else math.inf
            # On a straight slope, a probe is long enough once it changes the loss by 0.1%.
            size = max(bend, 1e-7 * abs(t * point.slope(step)))
            better = min(max(t / np.clip(size / self.target, 1e-8, 1e8) ** 0.5, least), most)
            if not size or 0.01 < better / t < 100:
                break
        # The longest probe of a log that has nearly reached a bound shows little but noise.
        noise = self.search.level if t == most else 10 * self.search.noise
        is_straight = size > bend and abs(t * point.slope(step)) > noise
        is_smooth = not is_straight and misfit <= bend / 10 + noise < math.inf
        return _Probe(_finite(change / t), size / t / t, better, is_smooth)

    def _whole(
        self, hessian: np.ndarray, sizes: np.ndarray, resolution: float, rough: np.ndarray
    ) -> Shape:
        """The eigenvectors at unit diagonal. Those below the `resolution` are probed afresh."""
        search, gradient = self.search, self.search.point.gradient
        ignored = ~hessian.any(axis=1) & (gradient == 0)
        is_known = (sizes > 1e-300) & (sizes < math.inf)
        basis = np.diag(np.where(is_known, sizes, self.target / self.lengths**2) ** -0.5)[
            :, ~ignored
        ]
        block, finest = basis.T @ hessian @ basis, 1.0
        while True:
            values, vectors = np.linalg.eigh(_finite(block + block.T) / 2)
            basis, finest = basis @ vectors, finest * resolution
            # No direction may promise a gain of many times the loss.
            held = np.maximum(np.abs(values), (gradient @ basis) ** 2 / (10 * search.size))
            weak, held = held < resolution, np.maximum(held, resolution)
            basis, values = _finite(basis / np.sqrt(held)), values / held
            if finest <= _FINEST or not weak.any():
                break
            block = np.diag(values)
            for i in np.flatnonzero(weak):
                t = min(
                    math.sqrt(self.target), search.objective.axes.room(basis[:, i], _LONGEST_PROBE)
                )
                block[i] = block[:, i] = self._difference(t * basis[:, i])[0] @ basis / t
        # Along a direction without curvature, a slope of round-off would lead far for nothing.
        gains = (gradient @ basis) ** 2
        idle = weak & (gains < max(search.negligible, 1e-6 * gains.sum()))
        metric = DenseMetric(basis[:, ~idle])
        diagonal = np.copysign(_finite(sizes), np.diag(hessian))
        return Shape(metric, basis, values, diagonal, ignored, rough)

    def _partial(self) -> Shape:
        """For many parameters: a scale for each, and the Hessian on a Krylov space."""
        gradient, rng, lengths = self.search.point.gradient, self.search.rng, self.lengths
        for _ in range(8):
            # Each round halves the logarithm of the imbalance between the rows of the Hessian.
            signs = rng.choice([-1, 1], (4, len(lengths)))
            changes, _, stretches, smooth = zip(*map(self._probe, lengths * signs), strict=True)
            # The slope stands in where a probe is too short to change it, or the loss is straight.
            rows = lengths * (np.linalg.norm(changes, axis=0) * stretches[0] + abs(gradient) / 50)
            shares = np.where(rows > 0, rows / np.sqrt(np.mean(rows**2)), 1)
            lengths = (
                lengths * (stretches[0] if rows.any() else 1) / np.maximum(shares, 1e-8) ** 0.5
            )
        self.lengths, vectors, images = lengths, list[np.ndarray](), list[np.ndarray]()
        for _ in range(_memory(lengths)):
            vector = rng.normal(size=len(lengths))
            vector = images[-1] + 1e-6 * (images[-1].std() or 1) * vector if images else vector
            for earlier in 2 * vectors:
                vector -= (earlier @ vector) * earlier
            vectors.append(vector / np.linalg.norm(vector))
            images.append(lengths * self._probe(lengths * vectors[-1]).change)
        block = np.array(images) @ np.array(vectors).T
        values, turn = np.linalg.eigh((block + block.T) / 2)
        largest = np.abs(values).max() or self.target
        held = np.maximum(np.abs(values[:3]), _ONE_ROUND * largest)
        basis = (lengths * (turn.T[:3] @ vectors)).T / np.sqrt(held)
        metric, diagonal = LimitedMetric(lengths**2 / largest), largest / lengths**2
        return Shape(
            metric,
            basis,
            values[:3] / held,
            diagonal,
            rows == 0,
            np.full(len(rows), not all(smooth)),
        )
