"""The choice of how to solve `gram + noise`, and the way that never holds the matrix."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.krylov import Preconditioner
from kmjax._runtime.tiling import map_tiles
from kmjax.data.batches import Batch
from kmjax.gp.systems import TOLERANCE, Dense, Features, Predictor, System, embed_finite
from kmjax.kernel import on_float64_plans, on_plans
from kmjax.ops.products import feature_count, multiply
from kmjax.ops.solving import Iterative, MatrixFree, noise_vector
from kmjax.plans.base import Embedding, Plan

T = TypeVar("T")
Method = Literal["direct", "iterative"] | Iterative


def as_method(method: Method) -> Iterative | None:
    """The settings of the iterative method, or None for the direct one."""
    if isinstance(method, Iterative):
        return method
    if method not in ("direct", "iterative"):
        raise ValueError(f"method must be 'direct', 'iterative' or km.Iterative(), got {method!r}.")
    return Iterative() if method == "iterative" else None


def by_method(fn: Callable[..., T]) -> Callable[..., T]:
    """An operation on plans whose last argument is a method.

    A direct method works in float64. An iterative one is bulk work, in the caller's precision.
    """
    direct, iterative = on_float64_plans(fn), on_plans(fn)

    def call(*args: Any) -> T:
        return (direct if args[-1] is None else iterative)(*args)

    return call


def build_system(
    plan: Plan,
    X: Batch,
    y: Array,
    noise: Array,
    noiseless: int,
    method: Iterative | None = None,
    tolerance: float = TOLERANCE,
) -> System:
    """The cheapest system for a plan. `noiseless` points are known to have no noise."""
    A, noise = embed_finite(plan, X), noise_vector(noise, len(y))
    m = feature_count(plan, A)
    if m < len(y) and not 0 < noiseless <= m and (method is None or m <= method.rank):
        return Features(plan, A, y, noise, tolerance)
    if method is None:
        return Dense(plan, A, y, noise, tolerance)
    return Krylov(MatrixFree.build(plan, A, noise, method), y)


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
        return KrylovPredictor(self.weights, C.points, C.noise, C.preconditioner, C.settings)


class KrylovPredictor(Predictor):
    points: Embedding
    noise: Array
    preconditioner: Preconditioner
    settings: Iterative = eqx.field(static=True)

    @property
    def tile_rows(self) -> int:
        return 64  # a variance holds several vectors of length n

    def mean(self, plan: Plan, B: Embedding) -> Array:
        return multiply(plan, B, self.points, self.weights)

    def _solved(self, plan: Plan, B: Embedding) -> tuple[Array, Array]:
        """The kernel between the data and a tile, and the solution for it."""
        C = MatrixFree(plan, self.points, self.noise, self.preconditioner, self.settings)
        cross = jnp.nan_to_num(plan.block(B, C.points).T)
        return cross, C.attempt(cross)[0]

    def variance(self, plan: Plan, B: Embedding) -> Array:
        cross, solved = self._solved(plan, B)
        return jnp.maximum(plan.diagonal(B) - jnp.sum(cross * solved, axis=0), 0)

    def covariance(self, plan: Plan, B: Embedding) -> Array:
        explained = lambda tile: multiply(plan, B, self.points, self._solved(plan, tile)[1]).T
        return plan.block(B, B) - map_tiles(explained, B, self.tile_rows)
