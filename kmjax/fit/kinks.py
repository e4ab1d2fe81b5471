"""Whether a point on kinks of the loss is a minimum, which no single gradient can tell."""

import numpy as np

from kmjax.fit.search import Landscape, Point, line_search

# Gradients have cancelled once their blend is this share of their size.
_CANCELLED = 1e-8


def _shortest_blend(rows: np.ndarray) -> np.ndarray:
    """The point of the convex hull of `rows` that is nearest to 0."""
    from scipy.optimize import nnls  # It is slow to import, and smooth losses never need it.

    system = np.vstack([rows.T, np.ones(len(rows))])
    weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(rows))[0]
    return weights @ rows / weights.sum()


def across_kinks(
    landscape: Landscape, point: Point, lengths: np.ndarray, radius: float, negligible: float
) -> Point | None:
    """`point` if it is a minimum, a lower point if there is one, and None if neither shows.

    This is Wolfe's bundle method. The gradients close by either cancel, or their shortest blend
    leads along the ridge. Close means within `lengths`, and within `radius` in the loss.
    """
    gradients = point.gradient[None]
    for _ in range(min(10 * len(point.x) + 10, 300)):
        scale = np.minimum(radius / np.abs(gradients).max(axis=0), lengths)
        blend = _shortest_blend(gradients * scale / radius)
        if (length := np.linalg.norm(blend)) < _CANCELLED:
            return point
        step = -scale * blend / length
        trial = landscape.evaluate(point.x + step)
        if not trial.finite:
            return None
        if trial.slope(step) < -radius * length / 2:
            found = line_search(landscape, trial, 4 * step, negligible)[0]
            if found is None or found.loss >= point.loss - negligible:
                return None if found is None or length > 0.1 else point
            return found
        gradients = np.vstack([gradients, trial.gradient])
    return None
