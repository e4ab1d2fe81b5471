"""Laplace's method: the Normal approximation to a posterior at its mode.

The c latent functions are linear in some coefficients: one for each point, or one for each feature
if those are few. W is minus the Hessian of the log-likelihood, with a (c, c) block for each point.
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
from kmjax._runtime.checks import require, require_finite
from kmjax._runtime.limits import require_memory
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import epsilon
from kmjax._runtime.tiling import sum_tiles
from kmjax._runtime.transforms import branch, detached, tangent_only
from kmjax.data.points import Points
from kmjax.gp.likelihoods import Kind, Likelihood
from kmjax.gp.predictors import DensePredictor, FeaturePredictor, Gain, Predictor
from kmjax.gp.systems import System, tiled_gram
from kmjax.plans.base import Embedding, Plan

_MOST_FACTORISATIONS = 100
# Newton's decrement is the squared distance to the mode, in standard deviations. The search ends at
# the first value, or below the second if round-off keeps it from falling further.
_CONVERGED, _NEAR = 1e-18, 1e-8
# A factorisation serves for further steps while each divides the decrement by this much.
_PROGRESS = 8
# A step may lose this much log-density, since a smaller loss may be round-off.
_SLACK = 1e-4
# A smaller precision counts as this one, whose root still has finite derivatives.
_NEGLIGIBLE = 1e-100


class _Factored(NamedTuple):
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


class Prior(eqx.Module):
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

    def factor(self, W: Array, latent: Array, kind: Kind, known: Any) -> _Factored:
        """`known` is None, or the `factors` of the same matrices without their derivatives."""
        raise NotImplementedError


class OnFeatures(Prior):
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

    def factor(self, W: Array, latent: Array, kind: Kind, known: Any) -> _Factored:
        (n, m), c = self.matrix.shape, W.shape[1]

        def tile(rows: Array, real: Array) -> Array:
            F, own = self.matrix[rows], jnp.where(real[:, None, None], W[rows], 0)
            return F.T @ (own.reshape(-1, c * c, 1) * F[:, None]).reshape(len(F), -1)

        sums = sum_tiles(tile, jnp.zeros((m, c * c * m)), n, max(rows_per_tile(m * c * c), m))
        H = jnp.eye(m * c) + sums.reshape(m, c, c, m).swapaxes(2, 3).reshape(m * c, m * c)
        L = _factor(H, known)
        root = solve_triangular(L, jnp.eye(m * c), lower=True).T
        return _Factored(
            lambda b: cho_solve((L, True), b.ravel()).reshape(b.shape),
            cholesky.log_determinant(H, L),
            jnp.max(jnp.diagonal(H) * jnp.sum(root**2, axis=1)),
            L,
            lambda x: FeaturePredictor(x, root),
        )


class OnPoints(Prior):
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

    def factor(self, W: Array, latent: Array, kind: Kind, known: Any) -> _Factored:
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
        return _Factored(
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


def _absolute(W: Array) -> Array:
    """W with the signs of its eigenvalues dropped, which gives Newton's method a step uphill."""
    if W.shape[1] == 1:
        return jnp.abs(W)
    values, vectors = jnp.linalg.eigh(W)
    return vectors * jnp.abs(values)[:, None] @ vectors.mT


class _Point(NamedTuple):
    """Coefficients and their latent values, with the decrements of the last two steps."""

    x: Array
    latent: Array
    decrement: Array
    earlier: Array


class _LogPosterior(eqx.Module):
    """The function whose maximum is sought. Latent values are held less their prior `mean`."""

    prior: Prior
    log_likelihoods: Callable[[Array], Array]
    mean: Array
    kind: Kind = eqx.field(static=True)

    def slopes(self, latent: Array) -> Array:
        return jax.grad(lambda latent: self.log_likelihoods(latent).sum())(latent)

    def gradient(self, x: Array, latent: Array) -> Array:
        return self.prior.pull(self.slopes(latent)) - x

    def curvature(self, latent: Array) -> Array:
        """W. The points do not interact, so one derivative gives a column of every block."""
        along = lambda unit: jax.jvp(
            self.slopes, (latent,), (jnp.broadcast_to(unit, latent.shape),)
        )
        return -jax.vmap(lambda unit: along(unit)[1], out_axes=2)(jnp.eye(latent.shape[1]))

    def factor(self, latent: Array, W: Array, known: Any = None) -> _Factored:
        return self.prior.factor(W, latent + self.mean, self.kind, known)

    def step(self, solve: Callable[[Array], Array], point: _Point) -> _Point:
        """Newton's step, halved until it gains enough. A step that is not finite is not taken."""
        x, latent = point.x, point.latent
        move = solve(gradient := self.gradient(x, latent))
        dual = self.prior.dual(move, change := self.prior.latent(move))
        decrement, before = jnp.vdot(gradient, dual), self.log_likelihoods(latent)

        def falls_short(share: Array) -> Array:
            gain = jnp.sum(self.log_likelihoods(latent + share * change) - before)
            gain -= share * jnp.vdot(x + share / 2 * move, dual)
            return ~(gain >= share * decrement / 10 - _SLACK) & (share > 1e-30) & is_finite

        is_finite = jnp.isfinite(decrement)
        share = jax.lax.while_loop(falls_short, lambda share: share / 2, jnp.ones(()))
        moved = lambda old, step: jnp.where(is_finite, old + share * step, old)
        return _Point(moved(x, move), moved(latent, change), jnp.abs(decrement), point.decrement)

    def mode(self) -> tuple[Array, Array]:
        """The coefficients at which Newton's method ends, and whether it has converged.

        Where the posterior is not concave, a round fails without moving. The next one then takes
        the absolute curvature.
        """

        def round_of_steps(state: tuple[Any, ...]) -> tuple[Any, ...]:
            point, last, rounds, _ = state
            W = self.curvature(point.latent)
            if self.kind == "any":
                W = jax.lax.cond(jnp.isnan(point.decrement), _absolute, lambda W: W, W)
            solve = self.factor(point.latent, W).solve
            is_quick = lambda p: (p.decrement > _CONVERGED) & (p.decrement <= p.earlier / _PROGRESS)
            start = point._replace(decrement=infinity, earlier=infinity)
            end = jax.lax.while_loop(is_quick, lambda p: self.step(solve, p), start)
            has_stalled = (end.decrement <= _NEAR) & (end.decrement >= 0.8 * last)
            converged = (end.decrement <= _CONVERGED) | has_stalled
            is_lost = jnp.isnan(end.decrement) & jnp.isnan(point.decrement)
            rounds = jnp.where(is_lost, _MOST_FACTORISATIONS, rounds + 1)
            return end, jnp.where(jnp.isnan(end.decrement), last, end.decrement), rounds, converged

        infinity = jnp.full((), jnp.inf, float)
        x = jnp.zeros((self.prior.matrix.shape[1], self.mean.shape[1]))
        start = (
            _Point(x, jnp.zeros_like(self.mean), infinity, infinity),
            infinity,
            0,
            jnp.bool(False),
        )
        goes_on = lambda state: (state[2] < _MOST_FACTORISATIONS) & ~state[3]
        point, _, _, converged = jax.lax.while_loop(goes_on, round_of_steps, start)
        return point.x, converged


class LaplaceApproximation(System):
    """The search runs without derivatives. The mode takes them from the equation that it solves."""

    def __init__(
        self, prior: Prior, likelihood: Likelihood, y: Points, mean: Array, tolerance: float
    ):
        # Values that the likelihood closes over become leaves, so that they can be detached.
        each = lambda latent: jax.vmap(likelihood.log_density)(latent + mean, y)
        origin = jnp.zeros_like(mean)
        moving = _LogPosterior(
            prior, eqx.filter_closure_convert(each, origin), mean, likelihood.kind
        )
        still = detached(moving)
        require_finite(
            still.log_likelihoods(origin)[:, None] + still.slopes(origin),
            "The search for the mode starts at the prior mean. Check y, or give a mean= inside the "
            "likelihood's domain: there, the likelihood or its slope",
        )
        found, converged = still.mode()
        require(
            converged,
            "The search for the posterior's mode did not converge. Laplace's method needs a "
            "likelihood that is smooth in the latent value, without kinks such as those of abs, "
            "and that is not too sharp for the scale of the kernel.",
        )
        at_mode = still.prior.latent(found)
        solve, _, _, factors, _ = still.factor(at_mode, still.curvature(at_mode))

        def by_factor(linear: Callable[[Array], Array], b: Array) -> Array:
            transposed = lambda _, b: -jax.linear_transpose(solve, b)(b)[0]
            return jax.lax.custom_linear_solve(linear, b, lambda _, b: -solve(b), transposed)

        gradient = lambda x: moving.gradient(x, prior.latent(x))
        self.x = jax.lax.custom_root(gradient, found, lambda _, x: x, by_factor)
        latent = prior.latent(self.x)
        self.log_joint = moving.log_likelihoods(latent).sum()
        self.log_joint -= jnp.vdot(self.x, prior.dual(self.x, latent)) / 2
        self.W = moving.curvature(latent)
        self.factored = moving.factor(latent, self.W, factors)
        require(
            jnp.isfinite(self.factored.log_determinant),
            "The search for the posterior's mode ended at a point that is no maximum, so Laplace's "
            "method does not apply. If the likelihood is symmetric, give a mean= off its centre.",
        )
        require(
            epsilon() * self.factored.condition <= tolerance,
            "The posterior is too ill-conditioned to be factored accurately. The kernel's scale is "
            "far too large for the likelihood, or its features are not centred.",
        )

    def log_evidence(self) -> Array:
        return self.log_joint - self.factored.log_determinant / 2

    def precisions(self) -> Array:
        return jnp.maximum(jnp.trace(self.W, axis1=1, axis2=2), 0)

    def predictor(self) -> Predictor:
        return self.factored.predictor(self.x)
