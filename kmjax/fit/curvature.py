"""The curvature of a loss: measured by differences of its gradient, and updated from steps.

A difference is only as good as its length, and no length suits all units. So each probe is
stretched or shrunk until its curvature changes the loss by one small, set amount.
"""

import math
from collections import deque
from typing import NamedTuple

import numpy as np

from kmjax.fit.search import Landscape, Point

# Up to this many parameters, a fit measures the whole Hessian and works in float64.
FEW = 1024
# The longest probe of a log or a logit. Its error is about half its length.
LONGEST_PROBE = 1 / 32
# The share of the loss that a probe aims at. Its differences then have five good digits.
_PROBE_SHARE = 1e-10
# Directions are probed up to this many times further than their axes are, which resolves
# curvatures down to 1e-14 of the diagonal. Weaker ones are lost in the round-off of float64.
_FURTHEST = 1e7
# The most downward directions that a survey names, and the size of its Krylov space.
_DIRECTIONS = 32


def _affordable(vectors: int, size: int) -> int:
    """How many of these pairs of `vectors` to keep: half a gigabyte of them, but at least 5."""
    return int(np.clip(2**25 // size, 5, vectors))


class DenseMetric:
    """BFGS, with the inverse Hessian as `basis @ basis.T`, which halves the digits it needs."""

    # Steps in a row that must gain nothing before this metric is taken to have stalled.
    patience = 3

    def __init__(self, basis: np.ndarray):
        self.basis = basis

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        return -self.basis @ (gradient @ self.basis)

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
        memory = _affordable(30, len(diagonal))
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=memory)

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


Metric = DenseMetric | LimitedMetric


class Survey(NamedTuple):
    """The shape of the loss around a point.

    Attributes:
        metric: the inverse of the absolute value of the Hessian.
        lengths: the length of a probe along each axis.
        doubtful: short steps along which the loss is flat, curves down, or is no parabola.
        roughness: how far the loss strays from a parabola within a probe, as it does at a kink.
        kinked: whether it does stray so.
        flat: the axes along which nothing changed at all.
    """

    metric: Metric
    lengths: np.ndarray
    doubtful: list[np.ndarray]
    roughness: float
    kinked: bool
    flat: np.ndarray


class _Probes(NamedTuple):
    """Steps from a point as rows, and the change of the gradient over each.

    `sizes` is the curvature over each step, or a safe stand-in where it is not `measured`.
    """

    steps: np.ndarray
    changes: np.ndarray
    sizes: np.ndarray
    measured: np.ndarray
    misfits: np.ndarray


def round_off(landscape: Landscape, point: Point, rng: np.random.Generator) -> float:
    """The noise in the loss, from positions that differ from `point` in their last digits."""
    shift = landscape.epsilon**0.8 * point.x * rng.normal(size=len(point.x))
    near = (landscape.evaluate(point.x + sign * shift) for sign in (1, -1))
    misfits = [point.misfit(other) for other in near if other.finite]
    return max([landscape.epsilon * abs(point.loss), *misfits])


class Surveyor:
    """Measures the curvature at one point, where the loss has this `size` and `noise`."""

    def __init__(self, landscape: Landscape, point: Point, size: float, noise: float):
        self.landscape, self.point, self.noise = landscape, point, noise
        self.target = max(_PROBE_SHARE * size, 1e3 * noise)
        # An eigenvalue this far below the diagonal is within ten times the error of a probe.
        self.resolved = float(np.clip(10 * math.sqrt(self.target / size), 1e-3, 0.3))

    def _probe(self, guesses: np.ndarray, furthest: np.ndarray | float = math.inf) -> _Probes:
        """Probes along the rows of `guesses`. They go uphill, away from walls and plateaus."""
        landscape, point, target = self.landscape, self.point, self.target
        steps = guesses * np.where(guesses @ point.gradient < 0, -1, 1)[:, None]
        most = np.minimum(furthest, [landscape.axes.room(s, LONGEST_PROBE) for s in steps])
        digits = np.where(steps != 0, np.abs(point.x / steps), np.inf).min(axis=1)
        least = np.minimum(landscape.epsilon**0.7 * digits, most)
        t, short, long = np.clip(1, least, most), np.zeros(len(steps)), np.full(len(steps), np.inf)
        ends, pending = [point] * len(steps), np.arange(len(steps))
        for _ in range(12):
            trials = landscape.evaluate_all([point.x + t[i] * steps[i] for i in pending])
            again = []
            for i, trial in zip(pending, trials, strict=True):
                excess = math.inf
                if trial.finite:
                    ends[i] = trial
                    curvature = abs((trial.x - point.x) @ (trial.gradient - point.gradient))
                    # On a straight slope, a probe ends once it has changed the loss by 0.1%.
                    excess = max(curvature, 1e-7 * abs(trial.loss - point.loss)) / target
                if 0.03 < excess < 100 or t[i] == (most if excess < 1 else least)[i]:
                    continue
                (short if excess < 1 else long)[i] = t[i]
                t[i] = np.clip(t[i] / np.sqrt(np.clip(excess, 1e-6, 1e12)), least[i], most[i])
                if not 2 * short[i] < t[i] < long[i] / 2 and 0 < short[i] < long[i] < math.inf:
                    t[i] = math.sqrt(short[i] * long[i])
                again.append(i)
            if not len(pending := np.array(again)):
                break
        moved = np.array([(end.x != point.x).any() for end in ends])
        steps = np.where(moved[:, None], [end.x - point.x for end in ends], t[:, None] * steps)
        changes = np.array([end.gradient - point.gradient for end in ends])
        curvatures = np.abs(np.sum(steps * changes, axis=1))
        measured = curvatures > 0.03 * target
        # Where no curvature shows, Newton's step is to be at most a hundred probes long.
        sizes = np.where(measured, curvatures, np.maximum(target, steps @ point.gradient / 100))
        return _Probes(steps, changes, sizes, measured, np.array([point.misfit(e) for e in ends]))

    def _is_doubtful(self, probes: _Probes) -> np.ndarray:
        return self._is_rough(probes) | ~probes.measured

    def _is_rough(self, probes: _Probes) -> np.ndarray:
        return probes.misfits > self.resolved * probes.sizes + 10 * self.noise

    def _is_kinked(self, probes: _Probes) -> bool:
        return bool(self._is_rough(probes).any())

    def whole(self, lengths: np.ndarray) -> Survey:
        """The Hessian along the axes, then again along the directions that this left unresolved."""
        axes = self._probe(np.diag(lengths))
        lengths = np.abs(np.diagonal(axes.steps))
        doubtful = list(axes.steps[self._is_doubtful(axes)])
        probes, strong, signs = axes, np.zeros((0, len(lengths))), np.zeros(0)
        combined: list[np.ndarray] = []
        for _ in range(4):
            roots = np.sqrt(probes.sizes)[:, None]
            rows, images = probes.steps / roots, probes.changes / roots
            across = images @ strong.T
            # Less their parts along the strong directions, the rows are conjugate to those.
            rows = rows - across * signs @ strong
            block = _symmetric(images @ rows.T, ~probes.measured)
            values, vectors = np.linalg.eigh(block)
            if probes is not axes:
                combined = list((rows * roots)[self._is_doubtful(probes)])
            rows = vectors.T @ rows / np.sqrt(np.maximum(np.abs(values), 1e-10))[:, None]
            excess = math.sqrt(self.target) * np.abs(rows / lengths).max(axis=1) / _FURTHEST
            rows /= np.maximum(excess, 1)[:, None]
            weak = (np.abs(values) < self.resolved) | (excess > 4)
            strong, signs = np.vstack([strong, rows[~weak]]), np.r_[signs, np.sign(values[~weak])]
            guesses = math.sqrt(self.target) * rows[weak]
            if not weak.any():
                break
            probes = self._probe(guesses, _FURTHEST / np.abs(guesses / lengths).max(axis=1))
        downward = list(math.sqrt(self.target) * strong[signs < 0][:_DIRECTIONS])
        doubtful = sorted([*doubtful, *combined, *guesses], key=lambda s: -abs(self.point.slope(s)))
        return Survey(
            DenseMetric(np.vstack([strong, rows[weak]]).T),
            lengths,
            downward + doubtful,
            float(np.minimum(axes.misfits, 1e4 * self.target).max()),
            self._is_kinked(axes),
            ~axes.changes.any(axis=1) & (self.point.gradient == 0),
        )

    def partial(self, lengths: np.ndarray, rng: np.random.Generator) -> Survey:
        """For many parameters: a scale for each, and the Hessian on a Krylov space."""
        for _ in range(8):
            # Each round halves the logarithm of the imbalance between the rows of the Hessian.
            probes = self._probe(lengths * rng.choice([-1, 1], (4, len(lengths))))
            lengths = np.abs(probes.steps).mean(axis=0)
            changes = np.sqrt(np.mean(probes.changes**2, axis=0))
            # The slope stands in where a probe is too short to change it, or the loss is straight.
            rows = lengths * (changes + np.abs(self.point.gradient) / 100)
            if rows.any():
                share = np.where(rows > 0, rows / np.sqrt(np.mean(rows**2)), 1)
                lengths = lengths / np.sqrt(np.maximum(share, 1e-8))
            logs = self.landscape.axes.logarithmic
            lengths = np.where(logs, np.minimum(lengths, LONGEST_PROBE), lengths)
        basis, images = np.zeros((2, _affordable(_DIRECTIONS, len(lengths)), len(lengths)))
        vector, stretch = rng.normal(size=len(lengths)), math.sqrt(len(lengths))
        for i in range(len(basis)):
            vector = vector + 1e-6 * vector.std() * rng.normal(size=len(vector))
            for _ in range(2):
                vector = vector - basis @ vector @ basis
            basis[i] = vector / np.linalg.norm(vector)
            probe = self._probe((stretch * lengths * basis[i])[None])
            stretch = probe.steps[0] / lengths @ basis[i]
            images[i] = lengths * probe.changes[0] / stretch
            vector = images[i] if images[i].any() else rng.normal(size=len(vector))
        values, vectors = np.linalg.eigh(_symmetric(images @ basis.T, np.zeros(len(basis), bool)))
        largest = np.abs(values).max() or self.target
        weakest = vectors.T[values < self.resolved * largest][:3] @ basis
        return Survey(
            LimitedMetric(lengths**2 / largest),
            lengths,
            list(lengths * weakest * math.sqrt(self.target / largest)),
            float(np.minimum(probes.misfits, 1e4 * self.target).max()),
            self._is_kinked(probes),
            (rows == 0) & (self.point.gradient == 0),
        )


def _symmetric(block: np.ndarray, unknown: np.ndarray) -> np.ndarray:
    """A measured Hessian made symmetric, with 1 on the diagonal where that is `unknown`."""
    block = np.nan_to_num(block + block.T, posinf=0, neginf=0) / 2
    block[unknown, unknown] = 1
    return block
