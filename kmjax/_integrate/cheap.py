"""Cheap rules for smooth densities with one bulk, which raise `Doubt` at any other.

An adaptive rule takes seconds to compile. These run on the host, and only call `evaluate`, so they
compile nothing. Each sums several densities at once, such as those of y at many covariates.

The first density is searched as widely as an adaptive rule would search it. The others are not
searched, and are trusted only if they have the same mass as the first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from kmjax._integrate.refinement import Rule

# From (densities, nodes) points to the log-density at each, and the probe along one more axis.
Evaluate = Callable[[Any], tuple[Any, Any]]

# Two masses whose logs differ by at most this much are the same.
SAME_LOG_MASS = 1e-7
# A rule covers the terms whose logs lie within this of the largest, and ignores those far below.
_DROP, _FAR_DROP = 36, 200
# The nodes in each attempt at the first interval, and at the others.
_FIRST_SIZES, _LATER_SIZES = (1000,) * 5 + (4000,), (17, 17, 64, 96, 160, 320, 640)
# An attempt with fewer nodes only looks for the mass.
_LEAST_SIZE = 64
# The largest error that is accepted.
_TARGET = 1e-10
# The wave that shows the error of a trapezoid rule is only about its 2.5th root for a smooth
# density. So it counts for this much once the first density has shown the model to be smooth.
_SMOOTH_SHARE = 1e-6
# The first attempt reaches this far on the line, or in the log of the distance from a bound.
_REACH, _LOG_REACH = 1e17, 230.0
# So many counts are listed at most, and the first sum looks at these beyond them.
_MOST_COUNTS = 768
_FAR_COUNTS = np.geomspace(_MOST_COUNTS, 2**30, 256).astype(int)
# A point that tops the nodes on both sides by this much is a spike between them.
_LEAST_RISE = 0.05


class Doubt(Exception):
    """A cheap rule cannot vouch for its result, so the adaptive one must run."""


class Sheet(NamedTuple):
    """A rule and what it has found, in arrays with a row for each density and a column per node.

    A node without mass repeats the heaviest one, with a share of 0.

    Attributes:
        shares: each node's share of its row's mass.
        figures: the mass of the first row, and the scales and the largest error of all rows.
        placement: what the rule for the other densities takes over from that of the first.
    """

    nodes: Any
    log_f: np.ndarray
    probe: np.ndarray
    shares: np.ndarray
    log_masses: np.ndarray
    figures: Rule
    placement: Any = None

    def agrees_with(self, first: "Sheet | None") -> bool:
        """Whether every row has the mass of the `first` density, if there is one."""
        return first is None or np.abs(self.log_masses - first.log_masses).max() <= SAME_LOG_MASS


def summed(
    nodes: Any, log_weights: Any, log_f: np.ndarray, probe: np.ndarray, null: np.ndarray
) -> Sheet:
    """The sheet of these values. Applied to the terms of a sum, the rows of `null` give its error.

    An error is NaN or infinite if there is no mass, or if the probe is not finite where some is.
    """
    terms = log_weights + log_f
    peak = terms.max(axis=1, keepdims=True)
    shares = np.exp(terms - peak)
    masses = shares.sum(axis=1, keepdims=True)
    shares /= masses
    if (is_empty := shares == 0).any():
        heaviest = np.arange(len(terms))[:, None], terms.argmax(axis=1)[:, None]
        stand_in = lambda x: np.where(
            is_empty.reshape(*terms.shape, *[1] * (x.ndim - 2)), x[heaviest], x
        )
        nodes, log_f = jax.tree.map(stand_in, (nodes, log_f))
        probe = probe if np.isfinite(probe).all() else stand_in(probe)
    factors = shares[:, None] * np.vstack([np.ones(terms.shape[1]), null])
    first, second = factors[:, 1:] @ probe, factors @ probe**2
    moments = np.where(second[:, :1] == 0, 1, second[:, :1])
    residuals = factors[:, 1:].sum(axis=2), first / np.sqrt(moments), second[:, 1:] / moments
    error = np.max([np.linalg.norm(x, axis=1).max() for x in residuals])
    log_masses = (peak + np.log(masses))[:, 0]
    none: Any = np.zeros(1 + probe.shape[2])
    scales = np.sqrt(second[:, 0].mean(axis=0))
    figures = Rule(none[:0], none[:0], log_masses[0], scales, none + error, none, none[0])
    return Sheet(nodes, log_f, probe, shares, log_masses, figures)


def _heights(log_f: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(log_f), log_f, -np.inf)


def _require_falling(heights: np.ndarray) -> None:
    """Doubt if a tail rises again, however low it seems, since a mode lies near."""
    if (heights[1:] > heights[:-1] + 1e-9 * np.abs(heights[1:])).any():
        raise Doubt


def count_sheet(evaluate: Evaluate, dtype: Any, rows: int, first: Sheet | None) -> Sheet:
    """The sums over 0, 1, 2, ... of so many densities, from a list of the first counts."""
    needed = _MOST_COUNTS if first is None else (first.shares > np.exp(-_DROP)).nonzero()[1].max()
    for size in _MOST_COUNTS >> np.arange(6, -1, -1):
        if size < needed:
            continue
        counts = np.append(np.arange(size), _FAR_COUNTS[: 0 if first else None]).astype(dtype)
        log_f, probe = evaluate(nodes := np.tile(counts, (rows, 1)))
        log_f, last = _heights(log_f), size * np.eye(1, size, size - 1)
        _require_falling(log_f[0, size - 1 :])
        sheet = summed(nodes[:, :size], 0, log_f[:, :size], probe[:, :size], last)
        if sheet.figures.errors[0] <= _TARGET and sheet.agrees_with(first):
            return sheet
    raise Doubt


class _Frame(NamedTuple):
    """Nodes from `low` to `high` at `centre + width * sinh(t)`, for evenly spaced t.

    Each field is a column with one entry for each density.
    """

    centre: np.ndarray
    width: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def nodes(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The nodes, and the logs of their weights in the trapezoid rule."""
        start, stop = (np.arcsinh((end - self.centre) / self.width) for end in self[2:])
        step = (stop - start) / (size - 1)
        offsets = np.sinh(start + step * np.arange(size))
        return self.centre + self.width * offsets, np.log(self.width * step * np.hypot(1, offsets))

    def refitted(self, u: np.ndarray, heights: np.ndarray, terms: np.ndarray) -> "_Frame":
        """The frame that suits the log-density and the terms that these nodes `u` have shown."""
        last, rows = u.shape[1] - 1, np.arange(len(u))[:, None]
        top = np.clip(heights.argmax(axis=1), 1, last - 1)[:, None] + np.arange(-1, 2)
        near = u[rows, top]
        span, slopes = near[:, 2:] - near[:, :1], np.diff(heights[rows, top]) / np.diff(near)
        bend = -2 * np.diff(slopes) / span
        is_curved = np.isfinite(bend) & (bend > 0)
        vertex = near[:, :2].mean(axis=1, keepdims=True) + slopes[:, :1] / bend

        drops = terms.max(axis=1, keepdims=True) - terms
        before = (drops < _DROP).argmax(axis=1, keepdims=True) - 1
        after = last + 1 - (drops < _DROP)[:, ::-1].argmax(axis=1, keepdims=True)
        # An end that clearly matters moves out to about the square of its distance in widths.
        farther = lambda end: end + (end - self.centre) * np.abs(end - self.centre) / self.width
        low = np.where(drops[:, :1] < _DROP - 3, farther(self.low), u[rows, before.clip(0)])
        high = np.where(drops[:, -1:] < _DROP - 3, farther(self.high), u[rows, after.clip(0, last)])
        centre = np.clip(np.where(is_curved, vertex, near[:, 1:2]), low, high)
        width = np.minimum(np.where(is_curved, 2 / np.sqrt(bend), span / 8), (high - low) / 4)
        return _Frame(centre, width, low, high)


def _between(u: np.ndarray, lower: float, upper: float) -> tuple[np.ndarray, Any]:
    """The point between the bounds for each real u, and the log of its slope in u."""
    if np.isinf(lower) and np.isinf(upper):
        return u, 0.0
    # The slope comes from the rounded point, so that it cancels a density that is singular there.
    if np.isinf(upper):
        return (x := lower + np.exp(u)), np.log(x - lower)
    if np.isinf(lower):
        return (x := upper - np.exp(-u)), np.log(upper - x)
    inward = (upper - lower) / (1 + np.exp(np.abs(u)))
    x = np.where(u < 0, lower + inward, upper - inward)
    return x, np.log(x - lower) + np.log((upper - x) / (upper - lower))


def _null_rules(size: int, share: float) -> np.ndarray:
    """What shows the error of a trapezoid rule: its ends, and the wave of `grids.roughness`."""
    index = np.arange(size)
    angle, is_end = 0.8 * np.pi * index, (index == 0) | (index == size - 1)
    return np.stack([share * np.cos(angle), share * np.sin(angle), size * is_end])


def interval_sheet(
    evaluate: Evaluate,
    bounds: tuple[float, float],
    rows: int,
    first: Sheet | None,
    hints: np.ndarray,
) -> Sheet:
    """The integrals between the bounds of so many densities, by the trapezoid rule.

    The `hints` are points at which to look for a spike of the first density.
    """
    if first is None:
        reach = _REACH if np.isinf(bounds).all() else _LOG_REACH
        frame = _Frame(*np.array([0, 1, -reach, reach])[:, None, None])
    else:
        centre, width, _, _ = first.placement
        frame = _Frame(
            *np.tile([centre, width, centre - 200 * width, centre + 200 * width], (1, rows, 1))
        )
    seen = []
    for attempt, size in enumerate(_LATER_SIZES if first else _FIRST_SIZES):
        u, log_steps = frame.nodes(size)
        x, log_slopes = _between(u, *bounds)
        log_f, probe = evaluate(x)
        heights = _heights(log_f + log_slopes)
        seen.append((x[0], log_f[0], heights[0]))
        if attempt and size >= _LEAST_SIZE:
            # Far beyond the mass, a step in theta may take a log-density out of its range.
            log_f = np.where(
                heights > heights.max(axis=1, keepdims=True) - _FAR_DROP, log_f, -np.inf
            )
            null = _null_rules(size, _SMOOTH_SHARE if first else 1)
            sheet = summed(x, _heights(log_steps + log_slopes), log_f, probe, null)
            if sheet.figures.errors[0] <= _TARGET and sheet.agrees_with(first):
                if first is None:
                    _require_one_bulk(evaluate, seen, hints)
                return sheet._replace(placement=frame)
        frame = frame.refitted(u, heights, heights + log_steps)
        if first and size < _LEAST_SIZE:
            # So few nodes take a peak with heavy tails for a wide one.
            frame = frame._replace(width=np.minimum(frame.width, first.placement.width))
        if not np.isfinite(frame).all():
            break
    raise Doubt


def _require_one_bulk(evaluate: Evaluate, seen: list[Any], hints: np.ndarray) -> None:
    """Doubt if a tail rises beyond the last attempt, or if the density has a spike at a hint."""
    low, high = seen[-1][0][[0, -1]]
    for x, _, heights in seen[:-1]:
        _require_falling(heights[x <= low][::-1])
        _require_falling(heights[x >= high])
    x, log_f, _ = map(np.concatenate, zip(*seen, strict=True))
    order = np.argsort(x)
    right = np.clip(np.searchsorted(x[order], hints), 1, len(x) - 1)
    beside = _heights(log_f)[order[np.stack([right - 1, right])]].max(axis=0)
    is_inside = (x.min() < hints) & (hints < x.max())
    if (is_inside & (_heights(evaluate(hints[None])[0][0]) > beside + _LEAST_RISE)).any():
        raise Doubt
