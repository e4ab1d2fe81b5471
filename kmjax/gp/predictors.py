"""What a solved Gaussian process keeps, and how that gives its moments at new points."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from kmjax._linalg import cholesky
from kmjax._linalg.roots import symmetric_root
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.tiling import count
from kmjax.plans.base import Embedding, Plan


class Predictor(eqx.Module):
    """The posterior of c functions at a tile `B` of points, embedded by the plan.

    The functions of a regression are independent and share one covariance, so that g, the number of
    `coupled` functions, is 1. A likelihood couples all of its functions, so that g is c.
    """

    weights: Array

    @property
    def coupled(self) -> int:
        return 1

    @property
    def tile_rows(self) -> int:
        """How many points to predict at once."""
        return rows_per_tile(len(self.weights) * self.coupled**2)

    def mean(self, plan: Plan, B: Embedding) -> Array:
        """The (rows, c) means."""
        raise NotImplementedError

    def variance(self, plan: Plan, B: Embedding) -> Array:
        """The (rows, g, g) covariances of the functions at each point, up to round-off."""
        raise NotImplementedError

    def covariance(self, plan: Plan, B: Embedding) -> Array:
        """Their joint covariance matrix, with g rows for each point, up to round-off."""
        raise NotImplementedError

    def covariance_root(self, plan: Plan, B: Embedding) -> Array:
        """A matrix R for which `R @ R.T` is the covariance."""
        return symmetric_root(self.covariance(plan, B), plan.diagonal(B).max(initial=0))


class FeaturePredictor(Predictor):
    """`root @ root.T` is the covariance of the weights, with g rows for each feature."""

    root: Array

    @property
    def coupled(self) -> int:
        return len(self.root) // len(self.weights)

    def mean(self, plan: Plan, B: Embedding) -> Array:
        return plan.features(B) @ self.weights

    def variance(self, plan: Plan, B: Embedding) -> Array:
        root = self.covariance_root(plan, B).reshape(count(B), self.coupled, len(self.root))
        return jnp.sum(root[:, :, None] * root[:, None], axis=-1)

    def covariance(self, plan: Plan, B: Embedding) -> Array:
        root = self.covariance_root(plan, B)
        return root @ root.T

    def covariance_root(self, plan: Plan, B: Embedding) -> Array:
        rows = plan.features(B) @ self.root.reshape(len(self.weights), -1)
        return rows.reshape(count(B) * self.coupled, len(self.root))


class Gain(eqx.Module):
    """`(K + W^-1)^-1` for g functions at n points, where W is the precision of the observations.

    W is `S (I - V V') S`, which may be singular or indefinite. S is diagonal, and V has r columns
    for each point. With `B = S K S + I`, the gain is `S (B^-1 - B^-1 V N^-1 V' B^-1) S`, where
    `N = I - V'V + V' B^-1 V`. A regression has no V, and its noise in place of the I in B.

    Attributes:
        factor: the (g, n, n) Cholesky factors of B, which has a block for each function.
        scale: the (g, n) diagonal of S, or None for the identity.
        loadings: the (g, r, n) entries of V, if there is one.
        coupling: the (r n, r n) Cholesky factor of N.
    """

    factor: Array
    scale: Array | None = None
    loadings: Array | None = None
    coupling: Array | None = None

    def apply(self, columns: Array) -> Array:
        """The product with (n, g) `columns`, one for each function."""
        assert self.scale is not None
        solve = jax.vmap(lambda L, b: cho_solve((L, True), b))
        solved = solve(self.factor, self.scale * columns.T)
        if (V := self.loadings) is not None and (N := self.coupling) is not None:
            shared = cho_solve((N, True), jnp.sum(V * solved[:, None], 0).ravel())
            solved -= solve(self.factor, jnp.sum(V * shared.reshape(V.shape[1:]), axis=1))
        return (self.scale * solved).T

    def roots(self, cross: Array) -> tuple[Array, Array]:
        """What the data explain of each function at some points, and what coupling gives back.

        `cross` is the (n, rows) kernel. The results have shapes (g, n, rows) and (g, r n, rows).
        """
        scaled = cross[None] if self.scale is None else self.scale[:, :, None] * cross
        explained = cholesky.forward(self.factor, scaled)
        if (V := self.loadings) is None or (N := self.coupling) is None:
            return explained, explained[:, :0]
        solved = solve_triangular(self.factor, explained, lower=True, trans=1)
        loaded = jax.lax.collapse(V[..., None] * solved[:, None], 1, 3)
        return explained, jax.vmap(lambda b: solve_triangular(N, b, lower=True))(loaded)


class DensePredictor(Predictor):
    gain: Gain
    points: Embedding

    @property
    def coupled(self) -> int:
        return len(self.gain.factor)

    @property
    def tile_rows(self) -> int:
        return rows_per_tile(len(self.weights))

    def mean(self, plan: Plan, B: Embedding) -> Array:
        return plan.block(B, self.points) @ self.weights

    def variance(self, plan: Plan, B: Embedding) -> Array:
        explained, returned = self.gain.roots(plan.block(B, self.points).T)
        own = (plan.diagonal(B) - jnp.sum(explained**2, axis=1)).T
        shared = jnp.einsum("aki,bki->iab", returned, returned)
        return own[:, :, None] * jnp.eye(self.coupled) + shared

    def covariance(self, plan: Plan, B: Embedding) -> Array:
        explained, returned = self.gain.roots(plan.block(B, self.points).T)
        own = plan.block(B, B) - explained.mT @ explained
        shared = jnp.einsum("aki,bkj->iajb", returned, returned)
        joint = own.transpose(1, 0, 2)[..., None] * jnp.eye(self.coupled)[:, None] + shared
        return joint.reshape(2 * (count(B) * self.coupled,))
