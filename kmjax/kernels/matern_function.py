"""The Matern function of any order, for which JAX has no Bessel function.

It is the mean of `exp(-r^2 / 2g)` over a gamma variable g of shape nu and mean 1. Quadrature for
every pair would be slow, so it fills a table of Chebyshev pieces once. The table holds
`log(-log k)` against `log r^2`, which is nearly straight and keeps both `1 - k` for near points
and `log k` for far ones to a relative error.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.special import Elementwise, log1p_minus, with_slope
from kmjax._runtime.precision import is_single
from kmjax._runtime.transforms import safe_rsqrt, safe_sqrt


class ClosedForm(NamedTuple):
    """A Matern function of `r^2` and of its root `r`, and its logarithm as one of `r^2` alone.

    The root is given so that several kernels can share it. All derivatives are taken in `r^2`.
    """

    value: Callable[[Array, Array], Array]
    log: Elementwise


def _damped(polynomial: Elementwise, slope: Callable[[Array, Array], Array]) -> jax.custom_jvp:
    """`polynomial(x) * exp(-x)` as a function of `y = x^2` and `x`, with this slope in `y`."""
    fn = jax.custom_jvp(lambda _, x: polynomial(jnp.minimum(x, 1e3)) * jnp.exp(-x))
    fn.defjvp(lambda primals, tangents: (fn(*primals), slope(*primals) * tangents[0]))
    return fn


def _log_five_halves(y: Array) -> Array:
    x = jnp.sqrt(y)
    return jnp.where(x < 1, log1p_minus(x + y / 3) + y / 3, jnp.log1p(x + y / 3) - x)


# Each half order is a function of y = x^2 = 2 nu r^2, and its slope in y is the order below.
_half: jax.custom_jvp = _damped(jnp.ones_like, lambda y, x: -_half(y, x) * safe_rsqrt(y) / 2)
_three = _damped(lambda x: 1 + x, lambda y, x: -_half(y, x) / 2)
_five = _damped(lambda x: 1 + x * (1 + x / 3), lambda y, x: -_three(y, x) / 6)
_log_three = with_slope(lambda y: log1p_minus(jnp.sqrt(y)), lambda y: -0.5 / (1 + safe_sqrt(y)))
_log_five = with_slope(_log_five_halves, lambda y: -1 / (6 + 2 * y / (1 + safe_sqrt(y))))

CLOSED_FORMS = {
    0.5: ClosedForm(_half, lambda r2: -safe_sqrt(r2)),
    1.5: ClosedForm(lambda r2, r: _three(3 * r2, 3**0.5 * r), lambda r2: _log_three(3 * r2)),
    2.5: ClosedForm(lambda r2, r: _five(5 * r2, 5**0.5 * r), lambda r2: _log_five(5 * r2)),
}


class _Sizes(NamedTuple):
    reach: int  # the table covers log r^2 from -reach to reach, in pieces of width 2
    terms: int
    nodes: int
    depth: float  # integrands are cut off this far below their peak, in logs


def _sizes() -> _Sizes:
    return _Sizes(40, 8, 128, 20.0) if is_single() else _Sizes(64, 15, 288, 38.0)


def _log_weight(nu: Array, s: Array) -> Array:
    """The log-density of `s = log g`, less its peak."""
    return -nu * (jnp.expm1(s) - s)


def _steep_reach(rate: Array) -> Array:
    """An `s > 0` at which `rate * (exp(s) - 1 - s)` has passed the depth."""
    fall = _sizes().depth / rate
    return jnp.log1p(fall + jnp.sqrt(2 * fall))


def _gentle_reach(rate: Array) -> Array:
    """An `s > 0` at which `rate * (exp(-s) - 1 + s)` has passed the depth."""
    fall = _sizes().depth / rate
    return fall + jnp.sqrt(2 * fall)


def _grid(start: Array, stop: Array) -> tuple[Array, Array]:
    step = (stop - start) / _sizes().nodes
    return jax.lax.stop_gradient((start + step * jnp.arange(_sizes().nodes), step))


def _log_matern(nu: Array, r2: Array) -> Array:
    """The log of the Matern function by the trapezoid rule in `log g`, for a column `r2`."""
    q = r2 / 2
    deepest = jnp.minimum(_gentle_reach(jnp.maximum(nu - 1, 1e-3)), _sizes().reach + 6)
    s, step = _grid(-deepest, _steep_reach(nu))
    weights = jnp.exp(_log_weight(nu, s))
    # To the left of the grid the weights are a geometric series.
    weights = weights.at[0].divide(-jnp.expm1(-nu * step))
    fallen = -jnp.expm1(-q * jnp.exp(-s)) @ weights / weights.sum()

    peak = (1 + jnp.sqrt(1 + 4 * q / nu)) / 2
    left = jnp.minimum(_gentle_reach(nu * peak), _steep_reach(q / peak))
    t, width = _grid(jnp.log(peak) - left, jnp.log(peak) + _steep_reach(nu * peak))
    far = jax.nn.logsumexp(_log_weight(nu, t) - q * jnp.exp(-t), axis=1)
    far += jnp.log(width[:, 0] / (step * weights.sum()))
    return jnp.where(fallen < 0.7, jnp.log1p(-jnp.minimum(fallen, 0.8)), far)


@jax.jit
def matern_table(nu: Array) -> Array:
    """The Chebyshev coefficients that `log_matern` reads, a column for each piece."""
    reach, terms = _sizes()[:2]
    x = np.polynomial.chebyshev.chebpts1(terms)
    r2 = np.exp(x[:, None] + np.arange(1 - reach, reach, 2))
    values = jnp.log(-_log_matern(nu, jnp.asarray(r2.reshape(-1, 1)))).reshape(r2.shape)
    fit = np.linalg.inv(np.polynomial.chebyshev.chebvander(x, terms - 1))
    middle = values[terms // 2]
    return (jnp.asarray(fit) @ (values - middle)).at[0].add(middle)


@jax.checkpoint
def log_matern(table: Array, nu: Array, r2: Array) -> Array:
    """The log of the Matern function at squared distances `r2`."""
    reach = table.shape[1]
    zero = r2 <= 0
    v = jnp.log(jnp.where(zero, 1, r2))
    inside = jnp.clip(v, -reach, reach)
    piece = jnp.clip((inside + reach) // 2, 0, reach - 1)
    x, index = inside - (2 * piece + 1 - reach), piece.astype(jnp.int32)
    read = lambda row: row.at[index].get(mode="clip", wrap_negative_indices=False)
    b = later = jnp.zeros_like(x)
    for row in table[:0:-1]:
        b, later = read(row) + 2 * x * b - later, b
    beyond = (v - inside) * jnp.where(v > 0, 0.5, jnp.minimum(nu, 1))
    value = -jnp.exp(read(table[0]) + x * b - later + beyond)

    # At 0 only the derivatives matter: those that exist, and otherwise 0.
    first = jnp.where(nu > 1, nu / (2 * jnp.where(nu > 1, nu - 1, 1)), 0)
    second = jnp.where(nu > 2, first**2 / (2 * jnp.where(nu > 2, nu - 2, 1)), 0)
    near = jnp.where(zero, r2, 0)
    return jnp.where(zero, near * (second * near - first), value)
