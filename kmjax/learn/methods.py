"""The choice of how to solve `gram + noise`, and the way that never holds the matrix."""

from typing import Any, Literal

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax.core.holding import hold, release
from kmjax.core.kernel import Kernel
from kmjax.learn.systems import TOLERANCE, Dense, Features, Predictor, System, embed_finite
from kmjax.numerics.krylov import Preconditioner
from kmjax.ops.products import feature_count, multiply
from kmjax.ops.solving import Iterative, MatrixFree, noise_vector

Method = Literal["direct", "iterative"] | Iterative


def as_method(method: Method) -> Iterative | None:
    """The settings of the iterative method, or None for the direct one."""
    if isinstance(method, Iterative):
        return method
    if method not in ("direct", "iterative"):
        raise ValueError(f"method must be 'direct', 'iterative' or km.Iterative(), got {method!r}.")
    return Iterative() if method == "iterative" else None


def build_system(
    k: Kernel,
    X: Any,
    y: Array,
    noise: Array,
    noiseless: int,
    method: Iterative | None = None,
    tolerance: float = TOLERANCE,
) -> System:
    """The cheapest system for a prepared kernel. `noiseless` points are known to have no noise."""
    A, noise = embed_finite(k, X), noise_vector(noise, len(y))
    m = feature_count(k, A)
    if m < len(y) and not 0 < noiseless <= m and (method is None or m <= method.rank):
        return Features(k, A, y, noise, tolerance)
    if method is None:
        return Dense(k, A, y, noise, tolerance)
    return Krylov(MatrixFree.build(k, A, noise, method), y)


class Krylov(System):
    """By products with the matrix: O(n^2) time for each step, and O(n) memory."""

    def __init__(self, matrix: MatrixFree, y: Array):
        self.matrix, self.y, self.weights = matrix, y, matrix.solve(y)

    def log_determinant(self) -> Array:
        return self.matrix.log_determinant()

    def quadratic(self) -> Array:
        return jnp.sum(self.y * self.weights)

    def predictor(self) -> Predictor:
        C = self.matrix
        return _KrylovPredictor(self.weights, hold(C.points), C.noise, C.preconditioner, C.settings)


class _KrylovPredictor(Predictor):
    points: Any
    noise: Array
    preconditioner: Preconditioner
    settings: Iterative = eqx.field(static=True)

    @property
    def tile_rows(self) -> int:
        return 64  # a variance holds several vectors of length n

    def mean(self, k: Kernel, B: Any) -> Array:
        return multiply(k, B, release(self.points), self.weights)

    def variance(self, k: Kernel, B: Any) -> Array:
        C = MatrixFree(k, release(self.points), self.noise, self.preconditioner, self.settings)
        cross = jnp.nan_to_num(k.block(B, C.points).T)
        return jnp.maximum(k.diagonal(B) - jnp.sum(cross * C.attempt(cross)[0], axis=0), 0)
