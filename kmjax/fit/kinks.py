"""Whether a point on kinks of the loss is a minimum, which no single gradient can tell."""

import numpy as np

from kmjax.fit.search import Search, straight


def _shortest_blend(rows: np.ndarray) -> np.ndarray:
    """The point of the convex hull of `rows` that is nearest to 0."""
    from scipy.optimize import nnls  # It is slow to import, and smooth losses never need it.

    system = np.vstack([rows.T, np.ones(len(rows))])
    weights = nnls(system, np.eye(len(system))[-1], maxiter=100 * len(rows))[0]
    return weights @ rows / weights.sum()


def across_kinks(search: Search, lengths: np.ndarray) -> bool:
    """Whether the gradients close by cancel. If they lead along a ridge, the search moves there.

    This is Wolfe's bundle method. Close means within `lengths`, and nearly level in the loss.
    """
    point, radius = search.point, 10 * search.level
    gradients = point.gradient[None]
    for _ in range(min(10 * len(point.x) + 10, 300)):
        scale = np.minimum(radius / np.abs(gradients).max(axis=0), lengths)
        blend = _shortest_blend(gradients * scale / radius)
        if (length := np.linalg.norm(blend)) < 1e-8:
            return True
        step = -scale * blend / length
        trial = search.objective.evaluate(point.x + step)
        if not trial.finite:
            return False
        if trial.slope(step) < -radius * length / 2:
            search.point = trial
            search.along(straight(4 * step))
            if search.point.loss >= point.loss:
                search.point = point
            return bool(length < 0.1)
        gradients = np.vstack([gradients, trial.gradient])
    return False
