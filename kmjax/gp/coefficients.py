"""The coefficients in which Laplace's method works, and the factors of their posterior precision.

The c latent functions are linear in them. There is a row for each point, or one for each feature if
those are few. W is minus the Hessian of the log-likelihood, with a (c, c) block for each point.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from kmjax._linalg import cholesky
from kmjax._runtime.limits import require_memory
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.tiling import sum_tiles
from kmjax._runtime.transforms import branch, tangent_only
from kmjax.gp.likelihoods import Kind
from kmjax.gp.predictors import DensePredictor, FeaturePredictor, Gain, Predictor
from kmjax.gp.systems import tiled_gram
from kmjax.plans.base import Embedding, Plan

# A smaller precision counts as this one, whose root still has finite derivatives.
_NEGLIGIBLE = 1e-100


class Factored(NamedTuple):
    """`I + W K`, or its counterpart for features. All is NaN unless the posterior is concave there.

    `condition` estimates by how much a solve magnifies round-off.
    """

    solve: Callable[[Array], Array]
    log_determinant: Array
    condition: Array
    factors: Any
    predictor: Callable[[Array], Predictor]


def _factor(A: Array, known: Array | None) -> Array:
    """The Cholesky factor of A. If its value is `known`, that only gains the derivatives."""
    return cholesky.factor(A) if known is None else known + tangent_only(cholesky.factor(A))


class Coefficients(eqx.Module):
    """The prior of (size, c) coefficients x, whose log-density is `-x' dual(x) / 2`."""

    matrix: Array

    def latent(self, x: Array) -> Array:
        """The (n, c) values of the functions."""
        return self.matrix @ x

    def dual(self, x: Array, latent: Array) -> Array:
        """The vector whose product with other coefficients is their inner product with x."""
        raise NotImplementedError

    def pull(self, slopes: Array) -> Array:
        """The gradient in that inner product, from the gradient in the latent values."""
        raise NotImplementedError

    def factor(self, W: Array, latent: Array, kind: Kind, known: Any) -> Factored:
        """`known` is None, or the `factors` of the same matrices without their derivatives."""
        raise NotImplementedError


class OnFeatures(Coefficients):
    """`matrix` holds m features of each point. A step takes O(n m^2 c^2) time."""

    @staticmethod
    def of(plan: Plan, A: Embedding, c: int) -> "OnFeatures":
        F, remedy = plan.features(A), "Use fewer features or points."
        require_memory((len(F), F.shape[1] + c * c), "The features with the curvature", remedy, 2)
        require_memory(2 * (F.shape[1] * c,), "The precision of the weights", remedy, copies=4)
        return OnFeatures(F)

    def dual(self, x: Array, latent: Array) -> Array:
        return x

    def pull(self, slopes: Array) -> Array:
        return (slopes.T @ self.matrix).T

    def factor(self, W: Array, latent: Array, kind: Kind, known: Any) -> Factored:
        (n, m), c = self.matrix.shape, W.shape[1]

        def tile(rows: Array, real: Array) -> Array:
            F, own = self.matrix[rows], jnp.where(real[:, None, None], W[rows], 0)
            return F.T @ (own.reshape(-1, c * c, 1) * F[:, None]).reshape(len(F), -1)

        sums = sum_tiles(tile, jnp.zeros((m, c * c * m)), n, max(rows_per_tile(m * c * c), m))
        H = jnp.eye(m * c) + sums.reshape(m, c, c, m).swapaxes(2, 3).reshape(m * c, m * c)
        L = _factor(H, known)
        root = solve_triangular(L, jnp.eye(m * c), lower=True).T
        return Factored(
            lambda b: cho_solve((L, True), b.ravel()).reshape(b.shape),
            cholesky.log_determinant(H, L),
            jnp.max(jnp.diagonal(H) * jnp.sum(root**2, axis=1)),
            L,
            lambda x: FeaturePredictor(x, root),
        )


class OnPoints(Coefficients):
    """`matrix` is the Gram matrix, which is never inverted. `Gain` describes the factorisation."""

    points: Embedding

    @staticmethod
    def of(plan: Plan, A: Embedding, c: int, kind: Kind) -> "OnPoints":
        K = tiled_gram(plan, A)
        shape = (c * c if kind == "any" else c, *K.shape)
        remedy = "Use method=km.Inducing(...), or few features, as km.nystrom gives."
        require_memory(shape, f"The posterior of {c} function(s)", remedy, copies=4)
        return OnPoints(K, A)

    def dual(self, x: Array, latent: Array) -> Array:
        return latent

    def pull(self, slopes: Array) -> Array:
        return slopes

    def factor(self, W: Array, latent: Array, kind: Kind, known: Any) -> Factored:
        K, (scale, V) = self.matrix, _split(W, latent, kind)
        B = jnp.eye(len(K))[None] + scale[:, :, None] * K[None] * scale[:, None]
        L = jax.vmap(_factor)(B, known and known.factor)
        gain, log_determinant = Gain(L, scale), jax.vmap(cholesky.log_determinant)(B, L).sum()
        if V is not None:
            r, n = V.shape[1:]

            def couple() -> tuple[Array, Array]:
                inverses = jax.vmap(cholesky.inverse)(B, L)[:, None, :, None]
                N = jnp.sum(V[..., None, None] * inverses * V[:, None, None], axis=0)
                # The columns of V have unit length for the softmax, where this would cancel.
                if kind != "softmax":
                    slack = jnp.eye(r)[:, None] - jnp.einsum("gai,gbi->aib", V, V)
                    N += slack[..., None] * jnp.eye(n)[None, :, None]
                factor = _factor(N := N.reshape(r * n, r * n), known and known.coupling)
                return factor, cholesky.log_determinant(N, factor)

            # With one function and a log-concave likelihood, V is 0 and N is the identity.
            alone = lambda: (jnp.eye(n), jnp.zeros(()))
            coupling, more = couple() if len(V) > 1 else branch(V.any(), couple, alone)
            gain, log_determinant = Gain(L, scale, V, coupling), log_determinant + more
        return Factored(
            lambda b: b - gain.apply(K @ b),
            log_determinant,
            jnp.max(scale**2 * jnp.diagonal(K)[None]),
            gain,
            lambda x: DensePredictor(x, gain, self.points),
        )


def _split(W: Array, latent: Array, kind: Kind) -> tuple[Array, Array | None]:
    """The `scale` and the `loadings` of `Gain`, for which W is `S (I - V V') S`."""
    root = lambda x: jnp.sqrt(jnp.maximum(x, _NEGLIGIBLE)).T
    if kind == "logistic":
        return root(W[:, 0]), None
    if kind == "softmax":
        scale = root(jax.nn.softmax(latent))
        return scale, scale[:, None]
    if W.shape[1] == 1:
        return root(jnp.abs(W[:, 0])), jnp.where(W < 0, math.sqrt(2), 0.0).T
    # Any S will do that leaves `V V'` positive definite, which twice Gershgorin's bound does.
    scale = root(2 * jnp.abs(jax.lax.stop_gradient(W)).sum(axis=2))
    V = jnp.linalg.cholesky(jnp.eye(len(scale))[None] - W / scale.T[:, None] / scale.T[:, :, None])
    return scale, V.transpose(1, 2, 0)
