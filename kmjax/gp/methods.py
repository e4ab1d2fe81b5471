"""The choice of how to condition a process on its data, and the way that holds no matrix."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.krylov import Preconditioner
from kmjax._runtime.checks import require
from kmjax._runtime.tiling import count, map_tiles
from kmjax.gp.coefficients import OnFeatures, OnPoints
from kmjax.gp.inducing import Inducing, Sparse, summarise
from kmjax.gp.laplace import LaplaceApproximation
from kmjax.gp.observations import Observations, finite_means, residuals
from kmjax.gp.predictors import Predictor
from kmjax.gp.systems import TOLERANCE, Dense, Features, LinearSystem, System, embed_finite
from kmjax.kernel import on_float64_plans, on_plans
from kmjax.ops.products import feature_count, multiply
from kmjax.ops.solving import Iterative, MatrixFree
from kmjax.params.domains import unwrap
from kmjax.plans.base import Embedding, Plan

T = TypeVar("T")
Method = Literal["direct", "iterative"] | Iterative | Inducing
Settings = Iterative | Inducing | None


def as_method(method: Method, data: Observations) -> Settings:
    """The settings of a method, or None for the direct one."""
    if isinstance(method, str) and method in ("direct", "iterative"):
        settings = Iterative() if method == "iterative" else None
    elif not isinstance(settings := unwrap(method), Iterative | Inducing):
        raise ValueError(
            "method must be 'direct', 'iterative', km.Iterative() or km.Inducing(Z), got "
            f"{method!r:.60}."
        )
    if isinstance(settings, Iterative) and data.likelihood is not None:
        raise ValueError("The iterative method takes no likelihood. Use method=km.Inducing(...).")
    return method if isinstance(method, Inducing) else settings


def by_method(fn: Callable[..., T]) -> Callable[..., T]:
    """An operation on plans whose last argument is the settings of a method.

    The iterative method is bulk work, in the caller's precision. The others work in float64.
    """
    direct, iterative = on_float64_plans(fn), on_plans(fn)

    def call(*args: Any) -> T:
        return (iterative if isinstance(args[-1], Iterative) else direct)(*args)

    return call


def condition(
    plan: Plan, data: Observations, method: Settings, tolerance: float = TOLERANCE
) -> System:
    """The cheapest system for some data with their masks applied."""
    A = embed_finite(plan, data.X)
    if not isinstance(method, Inducing):
        return _system(plan, A, data, method, tolerance)
    if data.likelihood is None:
        require(data.noise > 0, "Inducing points need a positive noise, and this one is 0.")
    summary = summarise(plan, data.X, method)
    F = (explained := summary.of(plan)).embed(data.X)
    unexplained = plan.diagonal(A) - explained.diagonal(F)
    return Sparse(_system(explained, F, data, method, tolerance), summary, unexplained)


def _system(
    plan: Plan, A: Embedding, data: Observations, method: Settings, tolerance: float
) -> System:
    if data.likelihood is None:
        return linear_system(plan, A, data, method, tolerance)
    c, kind = math.prod(data.likelihood.shape), data.likelihood.kind
    # The softmax factors c matrices of the points, but the weights of all classes together.
    size = feature_count(plan, A) * (c if kind == "softmax" else 1)
    is_thin = isinstance(method, Inducing) or size < count(A)
    prior = OnFeatures.of(plan, A, c) if is_thin else OnPoints.of(plan, A, c, kind)
    mean = finite_means(data.mean, data.X, c)
    y = data.likelihood.observations(data.y, mean)
    return LaplaceApproximation(prior, data.likelihood, y, mean, tolerance)


def linear_system(
    plan: Plan, A: Embedding, data: Observations, method: Settings, tolerance: float = TOLERANCE
) -> LinearSystem:
    """The cheapest system for observations with Normal noise."""
    y, m = residuals(data), feature_count(plan, A)
    is_thin = m < len(y) and not 0 < data.noiseless <= m
    if isinstance(method, Iterative) and not (is_thin and m <= method.rank):
        return Krylov(MatrixFree.build(plan, A, data.noise, method), y)
    system = Features if is_thin or isinstance(method, Inducing) else Dense
    return system(plan, A, y, data.noise, tolerance)


class Krylov(LinearSystem):
    """By products with the matrix: O(n^2) time for each step, and O(n) memory."""

    def __init__(self, matrix: MatrixFree, y: Array):
        self.matrix, self.y, self.noise, self.weights = matrix, y, matrix.noise, matrix.solve(y)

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
        return (plan.diagonal(B) - jnp.sum(cross * solved, axis=0))[:, None, None]

    def covariance(self, plan: Plan, B: Embedding) -> Array:
        explained = lambda tile: multiply(plan, B, self.points, self._solved(plan, tile)[1]).T
        return plan.block(B, B) - map_tiles(explained, B, self.tile_rows)
