"""Laplace's method: the Normal approximation to a posterior at its mode."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.precision import epsilon
from kmjax._runtime.transforms import detached
from kmjax.data.points import Points
from kmjax.gp.coefficients import Coefficients, Factored
from kmjax.gp.likelihoods import Kind, Likelihood
from kmjax.gp.predictors import Predictor
from kmjax.gp.systems import System

_MOST_FACTORISATIONS = 200
# Newton's decrement is the squared distance to the mode, in standard deviations. The search ends at
# the first value, or below the second if round-off keeps it from falling further.
_CONVERGED, _NEAR = 1e-18, 1e-8
# A factorisation serves for further steps while each divides the decrement by this much.
_PROGRESS = 8
# A step may lose this much log-density, since a smaller loss may be round-off.
_SLACK = 1e-4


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


class _Search(NamedTuple):
    """The state between rounds. `last` is the decrement after the last round that moved."""

    point: _Point
    last: Array
    rounds: Array
    converged: Array


class _LogPosterior(eqx.Module):
    """The function whose maximum is sought. Latent values are held less their prior `mean`."""

    prior: Coefficients
    log_likelihoods: Callable[[Array], Array]
    mean: Array
    kind: Kind = eqx.field(static=True)

    def slopes(self, latent: Array) -> Array:
        return jax.grad(lambda latent: self.log_likelihoods(latent).sum())(latent)

    def gradient(self, x: Array, latent: Array) -> Array:
        return self.prior.pull(self.slopes(latent)) - x

    def curvature(self, latent: Array) -> Array:
        """W, minus the (n, c, c) Hessians. The points do not interact, so all can move at once."""
        return -jax.jacfwd(lambda shift: self.slopes(latent + shift))(jnp.zeros(latent.shape[1]))

    def factor(self, latent: Array, W: Array, known: Any = None) -> Factored:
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

        def round_of_steps(search: _Search) -> _Search:
            point, last, rounds, _ = search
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
            last = jnp.where(jnp.isnan(end.decrement), last, end.decrement)
            return _Search(end, last, rounds, converged)

        infinity = jnp.full((), jnp.inf, float)
        x = jnp.zeros((self.prior.matrix.shape[1], self.mean.shape[1]))
        origin = _Point(x, jnp.zeros_like(self.mean), infinity, infinity)
        start = _Search(origin, infinity, jnp.zeros((), int), jnp.bool(False))
        goes_on = lambda search: (search.rounds < _MOST_FACTORISATIONS) & ~search.converged
        point, _, _, converged = jax.lax.while_loop(goes_on, round_of_steps, start)
        return point.x, converged


class LaplaceApproximation(System):
    """The search runs without derivatives. The mode takes them from the equation that it solves."""

    def __init__(
        self, prior: Coefficients, likelihood: Likelihood, y: Points, mean: Array, tolerance: float
    ):
        # Values that the likelihood closes over become leaves, so that they can be detached.
        each = lambda latent: jax.vmap(likelihood.log_density)(latent + mean, y)
        log_likelihoods = eqx.filter_closure_convert(each, origin := jnp.zeros_like(mean))
        moving = _LogPosterior(prior, log_likelihoods, mean, likelihood.kind)
        still = detached(moving)
        finite = jnp.isfinite(still.log_likelihoods(origin) + still.slopes(origin).sum(axis=1))
        require(
            finite,
            "The likelihood of row {} or its slope is not finite at the prior mean, where the "
            "search for the mode starts. Check y, or give a mean= inside the likelihood's domain.",
            jnp.argmin(finite),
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
