"""The angles of points on a circle, right to a rounding however many turns they have made.

The remainder of one float by another is exact, so the values come from that. The derivatives come
from offsets to one of the points `near`, which shifts all angles alike and does not cancel. So does
the drift that is due to `lost`, the digits that rounding took from the period or the frequency.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.distances import Coordinates, difference
from kmjax._runtime.precision import float_type
from kmjax._runtime.transforms import tangent_only


def _remainder(A: Coordinates, period: Array) -> Array:
    """The points less a whole number of periods, within half a period of 0."""
    rest = jnp.fmod(A.high, period)
    rest -= period * jnp.round(rest / period)
    return rest if A.low is None else rest + jnp.fmod(A.low, period)


def _moving(
    angle: Array, A: Coordinates, near: Coordinates, frequency: Array, drift: Array | None
) -> Array:
    """`angle` with its derivatives, and with the `drift` by which the frequency is really more."""
    origin = jax.lax.stop_gradient(jnp.nan_to_num(near.high[:1], posinf=0, neginf=0).sum(axis=0))
    offsets = difference(A, Coordinates(origin))
    if drift is not None:
        angle += jax.lax.stop_gradient(offsets * drift)
    return angle + tangent_only(offsets * frequency)


def angles_of_period(A: Coordinates, near: Coordinates, period: Array, lost: Array | None) -> Array:
    """`2 pi A / (period + lost)`, less whole turns and a shift that depends on `near` alone."""
    frequency = 2 * math.pi / period
    fixed = jax.lax.stop_gradient
    drift = None if lost is None else -frequency * (lost / period)
    return _moving(_remainder(*fixed((A, period))) * fixed(frequency), A, near, frequency, drift)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two numbers that sum to `x`, short enough for their products to be exact."""
    info = jnp.finfo(x.dtype)
    top = jax.lax.reduce_precision(x, info.nexp, (info.nmant - 1) // 2)
    return top, x - top


def angles(A: Coordinates, near: Coordinates, frequency: Array, lost: Array | None) -> Array:
    """`(frequency + lost) * A`, less whole turns and a shift that depends on `near` alone."""
    points, rate = jax.lax.stop_gradient((A, frequency))
    # The period is rounded, so each turn overshoots by an angle, which exact products give.
    period = 2 * math.pi / rate
    (p, q), (a, b) = _halves(period), _halves(rate)
    two_pi = np.asarray(2 * math.pi, float_type())
    missing = (2 * math.pi - float(two_pi)) - math.sin(2 * math.pi)
    overshoot = (((p * a - two_pi) + p * b + q * a) + q * b) - missing
    rest = _remainder(points, period)
    wound = rate * rest + overshoot * ((points.high - rest) / period)
    # A frequency of 0 makes no turns, so there the plain product is exact.
    return _moving(jnp.where(period < jnp.inf, wound, rate * points.high), A, near, frequency, lost)
