"""The linear system `(gram + diag(noise)) x = y`, and the direct ways to solve it.

Objectives and regression see only `System` and `Predictor`.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from kmjax._linalg import cholesky
from kmjax._runtime.checks import require
from kmjax._runtime.limits import require_memory
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import epsilon, float_type
from kmjax._runtime.tiling import count, map_tiles
from kmjax._runtime.transforms import detached, tangent_only
from kmjax.data.batches import Batch
from kmjax.gp.predictors import DensePredictor, FeaturePredictor, Gain, Predictor
from kmjax.gp.ridge import fitted_ridge, ridge_moments
from kmjax.ops.products import feature_count
from kmjax.ops.solving import masked
from kmjax.plans.base import Embedding, Plan

# The share of a result that round-off may reach, by the estimates below.
TOLERANCE = 4e-3
_SMALLER = 'Use method=km.Inducing(...) or "iterative", or few features, as km.nystrom gives.'


class System:
    """A Gaussian process given its observations. It lives inside one operation."""

    def log_evidence(self) -> Array:
        """The log marginal likelihood."""
        raise NotImplementedError

    def precisions(self) -> Array:
        """The precision of each observation, summed over the functions."""
        raise NotImplementedError

    def predictor(self) -> Predictor:
        """What prediction needs, as a pytree of arrays."""
        raise NotImplementedError


class LinearSystem(System):
    """`C = gram + diag(noise)` with (n, c) targets `y`, which are 0 where the noise is infinite.

    Such a point is masked: it has the row and the column of the identity in C.
    """

    y: Array
    noise: Array

    def log_determinant(self) -> Array:
        """`log det C`."""
        raise NotImplementedError

    def quadratic(self) -> Array:
        """`y' C^-1 y`, summed over the columns."""
        raise NotImplementedError

    def held_out_residuals(self) -> Array:
        """Each target less its prediction from all other points."""
        raise NotImplementedError

    def log_evidence(self) -> Array:
        spread = self.log_determinant() + jnp.isfinite(self.noise).sum() * math.log(2 * math.pi)
        return -0.5 * (self.quadratic() + self.y.shape[1] * spread)

    def precisions(self) -> Array:
        return self.y.shape[1] / self.noise


def embed_finite(plan: Plan, X: Batch) -> Embedding:
    """The embedding of a batch, at each of whose points the kernel must be finite."""
    A = plan.embed(X)
    finite = jnp.isfinite(jax.lax.stop_gradient(plan.diagonal(A)))
    require(
        finite,
        "The kernel is not finite at row {} of X. The point holds NaN or infinity, or the kernel "
        "overflows there. Drop the point or rescale the data.",
        jnp.argmin(finite),
    )
    return A


def tiled_gram(plan: Plan, A: Embedding) -> Array:
    """The Gram matrix of an embedded batch, whose gradient stores no other matrix of its size."""
    n = count(A)
    require_memory((n, n), "The Gram matrix", _SMALLER, copies=2)
    if n <= (limit := rows_per_tile(2 * n)):
        return plan.block(A, A)
    tiled = map_tiles(lambda B: plan.block(B, A), A, limit)
    return jax.lax.stop_gradient(plan.block(A, A)) + tangent_only(tiled)


def _require_resolved(error: Array, tolerance: float, noise: Array) -> None:
    require(
        error <= tolerance,
        f"The Gram matrix plus noise (smallest {{:.3g}}) cannot be factored accurately in "
        f"{float_type()}: it is singular, too ill-conditioned or not positive definite. Raise "
        "the noise: repeated or close points and smooth kernels need more. No jitter is added.",
        noise.min(),
    )


class Dense(LinearSystem):
    """By the Cholesky factor of the whole matrix: O(n^3) time and O(n^2) memory."""

    def __init__(self, plan: Plan, A: Embedding, y: Array, noise: Array, tolerance: float):
        self.points, self.y, self.noise = A, y, jnp.broadcast_to(noise, len(y))
        self.kept, finite = masked(noise)
        K = tiled_gram(plan, A)
        self.C = (K * jnp.outer(self.kept, self.kept) if noise.ndim else K) + jnp.eye(
            len(y)
        ) * finite
        self.L = cholesky.factor(self.C)
        # Rounding moves each entry by a share of the diagonal, and the inverse magnifies that by
        # one over the least eigenvalue at unit diagonal. One step of inverse iteration finds it.
        diagonal = jax.lax.stop_gradient(self.kept * plan.diagonal(A) + finite)[:, None]
        probes = jnp.sqrt(diagonal) * np.random.default_rng(0).normal(size=(len(y), 2))
        solved = cholesky.solve(self.C, self.L, jnp.concatenate([y, probes], axis=1))
        self.weights, images = solved[:, :-2], solved[:, -2:]
        gain = jnp.sum(diagonal * images**2) / jnp.abs(jnp.sum(images * probes))
        _require_resolved(epsilon() * gain, tolerance, noise)

    def log_determinant(self) -> Array:
        return cholesky.log_determinant(self.C, self.L)

    def quadratic(self) -> Array:
        return cholesky.quadratic(self.C, self.y, self.weights)

    def held_out_residuals(self) -> Array:
        return self.weights / jnp.diagonal(cholesky.inverse(self.C, self.L))[:, None]

    def predictor(self) -> Predictor:
        require_memory(self.L.shape, "The Gram matrix", _SMALLER, copies=3)
        gain = Gain(self.L[None], self.kept[None] if self.kept.ndim else None)
        return DensePredictor(self.weights, gain, self.points)


class Features(LinearSystem):
    """As ridge regression on m < n features: O(n m^2) time, a tile of features at a time.

    Woodbury's identity squares the condition number and subtracts large numbers. So each pass over
    the points writes the problem around the weights so far, in a basis in which their precision is
    near the identity. A pass is exact for any weights and basis. So passes repeat until one has
    lost few digits, and only a further one is differentiated.
    """

    def __init__(self, plan: Plan, A: Embedding, y: Array, noise: Array, tolerance: float):
        (n, c), m = y.shape, int(feature_count(plan, A))
        require(
            noise > 0,
            f"The Gram matrix is singular and cannot be factored: the kernel has {m} features "
            f"for {n} points, and the noise is 0. Give a positive noise.",
        )
        self.y, self.noise = y, jnp.broadcast_to(noise, n)
        self.plan, self.data, self.tolerance = plan, (A, y, self.noise), tolerance
        self.limit = max(rows_per_tile(m + c), 2 * m)

        found = fitted_ridge(*detached((plan, self.data)), m, self.limit)
        precision, slope, misfit = map(
            tangent_only, ridge_moments(plan, self.data, found, self.limit)
        )
        L = jnp.linalg.cholesky(jnp.eye(m) + precision)
        step = solve_triangular(L, slope, lower=True)
        self.root = solve_triangular(L, found.root.T, lower=True).T
        self.weights = found.weights + self.root @ step
        self.misfit = found.misfit + misfit - jnp.sum(step**2)

        # Rounding the features and the residuals adds its square to the precision and the misfit.
        sizes = epsilon() * found.sizes[:, None]
        error = epsilon() * found.loss + jnp.sum((sizes * found.root) ** 2)
        error += jnp.sum((sizes * found.weights) ** 2) / (n * c + found.misfit)
        _require_resolved(error, tolerance, noise)

    def log_determinant(self) -> Array:
        return jnp.log(masked(self.noise)[1]).sum() - 2 * jnp.log(jnp.diagonal(self.root)).sum()

    def quadratic(self) -> Array:
        return self.misfit

    def held_out_residuals(self) -> Array:
        predictor = self.predictor()

        def tile(data: Any) -> tuple[Array, Array]:
            A, y, noise = data
            variance = predictor.variance(self.plan, A).ravel()
            return y - predictor.mean(self.plan, A), 1 - variance / noise

        residuals, unexplained = map_tiles(tile, self.data, self.limit)
        _require_resolved(epsilon() / jnp.maximum(unexplained.min(), 0), self.tolerance, self.noise)
        return residuals / unexplained[:, None]

    def predictor(self) -> Predictor:
        return FeaturePredictor(self.weights, self.root)
