"""The tail of a weighted sum of chi-squared variables, to many digits however far out."""

import numpy as np

# The path leaves the real axis at this angle. Along it, no factor of the integrand grows.
_TURN = np.exp(1j * np.pi / 3)
# The trapezoid rule in the log of the distance along the path errs by about 1e-14 at this spacing.
_SPACING = 0.05


def mixture_tail(weights: np.ndarray, level: float) -> float:
    """The probability that `sum(weights * z**2)` exceeds `level`, for standard Normal z.

    The moment generating function is inverted along a path through the saddle point of the
    integrand. Nothing cancels there, whereas Davies's path has an absolute error.
    """
    from scipy.optimize import brentq  # It is slow to import.

    if not level > 1e-30 * weights.max():
        return 1.0
    weights, level = weights / weights.max(), level / weights.max()
    slope = lambda s: np.sum(weights / (1 - 2 * weights * s)) - level - 1 / s
    # Left of the pole at 0, the same integral is minus the other tail, which is then the smaller.
    is_upper = level > weights.sum()
    ends = (1e-12, 0.5 - 0.1 / (level + 4)) if is_upper else (-(len(weights) + 2) / level, -1e-12)
    saddle = brentq(slope, *ends)
    curvature = 2 * np.sum((weights / (1 - 2 * weights * saddle)) ** 2) + saddle**-2
    steps = _TURN * np.exp(np.arange(-30, 8, _SPACING)) / np.sqrt(curvature)
    s = saddle + steps
    logs = -np.log1p(-2 * np.outer(s, weights)).sum(axis=1) / 2 - s * level
    integral = np.sum(np.exp(logs) / s * steps).imag * _SPACING / np.pi
    return float(integral if is_upper else 1 + integral)
