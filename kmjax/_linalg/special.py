"""Elementary functions whose values and derivatives stay right near 0."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.transforms import full_precision, safe_rsqrt, safe_sqrt, tangent_only

Elementwise = Callable[[Array], Array]


def with_slope(value: Elementwise, slope: Elementwise) -> Elementwise:
    """The elementwise function `value`, with `slope` as its derivative."""
    fn = jax.custom_jvp(value)
    fn.defjvp(lambda x, dx: (fn(x[0]), slope(x[0]) * dx[0]))
    return fn


def horner(coefficients: list[float], x: Array) -> Array:
    """The polynomial with these coefficients, constant term first."""
    total = jnp.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def log1p_minus(x: Array) -> Array:
    """`log(1 + x) - x`, to a relative error."""
    small = jnp.abs(x) < 0.1
    z = jnp.where(small, x / (2 + x), 0)
    series = 2 * z**3 * horner([1 / n for n in range(3, 15, 2)], z * z) - x * z
    return jnp.where(small, series, jnp.log1p(x) - x)


def magnitude(x: Array) -> Array:
    """`abs(x)`, with slope 0 at 0."""
    return jnp.where(x == 0, 0, jnp.abs(x))


def one_minus_sinc(x: Array) -> Array:
    """`1 - sin(x) / x`, to a relative error."""
    small = jnp.abs(x) < 1
    near, far = jnp.square(jnp.where(small, x, 0)), jnp.where(small, 1, x)
    series = near * horner([(-1) ** n / math.factorial(2 * n + 3) for n in range(8)], near)
    return jnp.where(small, series, 1 - jnp.sin(far) / far)


def sinc(x: Array) -> Array:
    """`sin(x) / x`."""
    small = jnp.abs(x) < 1
    far = jnp.where(small, 1, x)
    return jnp.where(small, 1 - one_minus_sinc(x), jnp.sin(far) / far)


@jax.custom_jvp
def root(c: Array) -> Array:
    """The square root of a weight on features, such that their products have a slope at 0.

    While it is differentiated, 0 is replaced by a number too small to matter. The root's large
    slope then cancels against the root itself.
    """
    return jnp.sqrt(c)


def _lifted(c: Array) -> Array:
    """`c`, with a number too small to matter in place of 0."""
    return c + jnp.where(c == 0, jnp.finfo(c.dtype).tiny ** 0.5, 0)


root.defjvp(lambda c, dc: jax.jvp(lambda c: jnp.sqrt(_lifted(c)), c, dc))


def _matrix_root(matrix: Array, lift: Elementwise) -> Array:
    fixed = jax.lax.stop_gradient(matrix)
    size = jnp.sqrt(jnp.where(jnp.diag(fixed) > 0, jnp.diag(fixed), 1))[:, None]
    values, basis = jnp.linalg.eigh(fixed / size / size.T)
    lengths = jnp.sqrt(lift(jnp.maximum(values, 0)))
    inverse = basis / size / jnp.where(lengths > 0, lengths, 1)
    moved = jnp.eye(len(matrix)) + inverse.T @ tangent_only(matrix) @ inverse
    return (size * basis * lengths) @ jnp.linalg.cholesky(moved)


@jax.custom_jvp
def matrix_root(matrix: Array) -> Array:
    """An `L` with `L @ L.T == matrix`, whose derivatives allow repeated and zero eigenvalues."""
    return _matrix_root(matrix, lambda values: values)


matrix_root.defjvp(full_precision(lambda m, dm: jax.jvp(lambda m: _matrix_root(m, _lifted), m, dm)))


def polar(F: Array) -> tuple[Array, Array]:
    """The length and the direction of each row, without overflow. Both are 0 for a zero row."""
    size = jax.lax.stop_gradient(jnp.max(jnp.abs(F), axis=1, keepdims=True, initial=0))
    F = F / jnp.where(size > 0, size, 1)
    square = jnp.sum(F * F, axis=1, keepdims=True)
    return (size * safe_sqrt(square))[:, 0], F * safe_rsqrt(square)
