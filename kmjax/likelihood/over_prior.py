"""Kernels that compare the likelihood functions of two points over a prior."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax._linalg.special import polar, root
from kmjax._runtime.checks import require_rows
from kmjax._runtime.holding import Held, release
from kmjax._runtime.limits import require_memory
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import epsilon, in_float64
from kmjax._runtime.tiling import count, map_tiles, pairwise, take
from kmjax._runtime.transforms import any_mapped, nan_unless, tangent_only
from kmjax._tracing.calling import apply
from kmjax.data.batches import Batch
from kmjax.data.fields import without_origins
from kmjax.data.points import as_points, holds_nan
from kmjax.density.model import LogDensity, Model, pin_log_density
from kmjax.kernel import Kernel, WithSetUp, on_plans
from kmjax.likelihood.priors import Placed, Prior, Quadrature
from kmjax.params.domains import reference
from kmjax.plans.base import FEATURES, Plan, Traits
from kmjax.plans.features import Features


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NodeDiagnosis:
    """How well the nodes of a prior serve a likelihood kernel.

    Attributes:
        nodes: the number of nodes that have weight.
        effective_nodes: `1 / sum(share^2)`, over each node's share of the weight. Given points, the
            shares are those of `k(x, x)`, and the figure is that of the worst point.
    """

    nodes: Array
    effective_nodes: Array


class OverPrior(WithSetUp):
    """The base of the two likelihood kernels."""

    prior: Prior
    log_density: Held = reference()

    def __init__(self, log_density: LogDensity, prior: Prior):
        self.log_density = pin_log_density(log_density)
        if not isinstance(prior, Prior):
            raise TypeError(
                "prior must be km.Nodes(thetas, weights) or km.Density(log_prior, support), got "
                f"{prior!r:.60}."
            )
        self.prior = prior

    def _set_up(self) -> Kernel:
        return eqx.tree_at(lambda k: k.prior, self, self.prior.placed())

    def _profiles(self) -> "_Profiles":
        return _Profiles(self.log_density, self.prior.placed())


class Likelihood(OverPrior):
    """The integral of `p(s | theta) p(t | theta)` over the prior on theta.

    Args:
        log_density: `log_density(theta, x)`, one number for one observation.
        prior: `Nodes(thetas, weights)` or `Density(log_prior, support)`.

    Its values underflow for long observations, where `log_gram` and `normalize` stay right.
    """

    def _plan(self) -> Plan:
        return _Likelihoods(self._profiles())


class LogLikelihood(OverPrior):
    """The integral of `log p(s | theta) log p(t | theta)` over the prior on theta.

    Args:
        log_density: `log_density(theta, x)`, one number for one observation.
        prior: `Nodes(thetas, weights)` or `Density(log_prior, support)`.
        kind: `"raw"`; `"centered"` to take from each log-likelihood its mean under the prior; or
            `"standardized"` to divide by its standard deviation too, which gives 0 if it is flat.
    """

    kind: str = eqx.field(static=True, kw_only=True)

    def __init__(
        self,
        log_density: LogDensity,
        prior: Prior,
        kind: Literal["raw", "centered", "standardized"] = "centered",
    ):
        super().__init__(log_density, prior)
        if kind not in ("raw", "centered", "standardized"):
            raise ValueError(f"kind must be 'raw', 'centered' or 'standardized', got {kind!r}.")
        self.kind = kind

    def _plan(self) -> Plan:
        return _LogLikelihoods(self._profiles(), self.kind)


class _Profiles(eqx.Module):
    """A log-density and the nodes at which each point's likelihood is read."""

    log_density: Held
    prior: Prior

    @property
    def quadrature(self) -> Quadrature:
        return self.prior.quadrature()

    def embed(self, embed: Callable[[Any, Batch], Array], plan: Plan, X: Batch) -> Array:
        """`embed(plan, X)`, in float64 if the nodes need that."""
        return (in_float64(embed) if isinstance(self.prior, Placed) else embed)(plan, X)

    @property
    def roots(self) -> Scaled:
        """The square roots of the weights."""
        weights = self.quadrature.weights
        return Scaled(root(weights.mantissa), weights.exponent / 2)

    def logs(self, X: Batch, in_logs: bool) -> Array:
        """The (n, nodes) log-likelihoods, `-inf` at a node that is left out, NaN in a bad row.

        `in_logs` says that the kernel integrates these, and not the likelihoods themselves.
        """
        thetas = without_origins(as_points(release(self.quadrature.thetas)))
        what, remedy = "The matrix of log-likelihoods", "Use fewer points, or fewer km.Nodes."
        require_memory((count(X), count(thetas)), what, remedy, copies=2)
        # The points are checked at one node, in the types in which the log-density takes it.
        points = as_points(X)
        usable = lambda theta: (theta, Model(self.log_density, theta).log_probs(points))
        X = Model(self.log_density, apply(usable, take(thetas, 0))[0]).points(X)
        log_weights, negligible = self.quadrature.weights.exponent, self.quadrature.negligible()

        def one(theta: Any, x: Any) -> Array:
            return apply(lambda theta: Model(self.log_density, theta).log_prob(x), theta)

        def tile(X: Any) -> Array:
            row = jax.vmap(one, (0, None))
            fixed = jax.lax.stop_gradient(jax.vmap(row, (None, 0))(thetas, X))
            # Where the log-density is infinite, or at a node too extreme to matter, its derivative
            # may be NaN. Another node stands in there, and its result is dropped.
            finite = jnp.isfinite(fixed)
            size = jnp.log1p(jnp.abs(fixed)) if in_logs else fixed
            share = jnp.where(finite, 2 * size + log_weights, -jnp.inf)
            slight = share < share.max(axis=1, keepdims=True) + math.log(epsilon())
            # A node of ordinary density may matter to a far pair, though to neither point alone.
            extreme = (fixed > 10) | (fixed < -1e6)
            moves = finite & ~(slight & extreme & (log_weights < 2 * math.log(epsilon())))
            kept = jnp.where(moves, jnp.arange(count(thetas)), share.argmax(axis=1)[:, None])
            moving = tangent_only(jax.vmap(row)(take(thetas, kept), X))
            return jnp.where(moves, fixed + moving, fixed)

        width = sum(leaf.size for leaf in jax.tree.leaves(thetas))
        logs = map_tiles(tile, X, rows_per_tile(width))
        logs = jnp.where(negligible & ~jnp.isfinite(logs), -jnp.inf, logs)
        excused = (logs == -jnp.inf) & (negligible | (not in_logs))
        good = jnp.isfinite(logs) | excused
        missing = holds_nan(X)
        node = jnp.argmin(good, axis=1)
        require_rows(
            good.all(axis=1) | missing,
            "The log-density is {2} at row {0} and node {1} of the prior. That theta is not valid, "
            "or the point lies outside its support. Narrow the prior, or drop the point.",
            node,
            logs[jnp.arange(len(logs)), node],
        )
        return logs + jnp.where(good.all(axis=1) & ~missing, 0, jnp.nan)[:, None]

    def resolved(self, shares: Array, exempt: Array) -> Array:
        """Fail at a point whose `shares` of `k(x, x)` the nodes do not resolve. Gives 1 or NaN."""
        errors = self.quadrature.errors(jax.lax.stop_gradient(shares))
        good = (errors <= self.quadrature.tolerance) | exempt
        require_rows(
            good,
            "The prior's nodes do not resolve the likelihood at row {} (estimated error {:.2g}). "
            "It is much sharper than the prior, has a jump, lies far out in the prior's tail or is "
            "0 throughout, or the integral diverges. Use a prior nearer to the data, or your own "
            "nodes with km.Nodes(thetas, weights).",
            errors,
        )
        return nan_unless(good)[:, None]


class _Likelihoods(Plan):
    """The plan of `Likelihood`, normalised if `unit`. It embeds the exponents of its features."""

    profiles: _Profiles
    unit: bool = eqx.field(static=True, default=False)

    @property
    def traits(self) -> Traits:
        return FEATURES._replace(leaves_range=not self.unit)

    def normalized(self) -> Plan:
        return _Likelihoods(self.profiles, True)

    def embed(self, X: Batch) -> Array:
        if self.unit:  # The log-likelihoods of a long observation cancel against their norm.
            return in_float64(_Likelihoods._exponents)(self, X)
        return self.profiles.embed(_Likelihoods._exponents, self, X)

    def _exponents(self, X: Batch) -> Array:
        A = self.profiles.logs(X, in_logs=False) + self.profiles.roots.exponent
        A *= self.profiles.resolved(self.shares(A), jnp.isnan(A).any(axis=1))
        if not self.unit:
            return A
        size = self.log_diagonal(A)
        log_size = jnp.log(jnp.where(size.mantissa == 0, 1, size.mantissa)) + size.exponent
        return A - log_size[:, None] / 2

    def shares(self, A: Array) -> Array:
        """Each node's share of `k(x, x)`."""
        terms = jnp.square(self._scaled(A)[1])
        return terms / terms.sum(axis=1, keepdims=True)

    def _scaled(self, A: Array) -> tuple[Array, Array]:
        """The log of each row's largest feature, and the features in units of that."""
        weighed = self.profiles.quadrature.weights.mantissa > 0
        top = jax.lax.stop_gradient(jnp.where(weighed, A, -jnp.inf).max(axis=1))
        top = jnp.where(jnp.isfinite(top), top, 0)
        return top, self.features(jnp.minimum(A - top[:, None], 20))

    def features(self, A: Array) -> Array:
        return self.profiles.roots.mantissa * jnp.exp(A)

    def block(self, A: Array, B: Array) -> Array:
        return self.features(A) @ self.features(B).T

    def diagonal(self, A: Array) -> Array:
        return jnp.square(self.features(A)).sum(axis=1)

    def log_diagonal(self, A: Array) -> Scaled:
        top, F = self._scaled(A)
        return Scaled(jnp.square(F).sum(axis=1), 2 * top).balanced()

    def log_block(self, A: Array, B: Array) -> Scaled:
        (a, F), (b, G) = self._scaled(A), self._scaled(B)
        fast = Scaled(F @ G.T, a[:, None] + b)

        def pair(s: Array, t: Array) -> Any:
            return take(self.log_diagonal((s + t)[None] / 2), 0)

        # Likelihoods that barely overlap underflow in the matmul, even in these units.
        apart = any_mapped((fast.mantissa < jnp.finfo(A.dtype).tiny ** 0.5).any())
        return jax.lax.cond(apart, lambda: pairwise(pair, A, B), lambda: fast.balanced())


class _LogLikelihoods(Features):
    profiles: _Profiles
    kind: str = eqx.field(static=True)

    def embed(self, X: Batch) -> Array:
        return self.profiles.embed(_LogLikelihoods._features, self, X)

    def _features(self, X: Batch) -> Array:
        logs = self.profiles.logs(X, in_logs=True)
        weights, roots = self.profiles.quadrature.weights.value(), self.profiles.roots.value()
        used = logs != -jnp.inf
        F = raw = roots * jnp.where(used, logs, 0)
        if self.kind != "raw":
            # Taking one of a row's own values from it first makes a large constant cancel exactly.
            logs = jnp.where(used, logs - logs[:, jnp.argmax(weights), None], 0)
            F = roots * (logs - (logs @ weights)[:, None])
        size, unit = polar(F)
        flat = size <= 2 * epsilon() * polar(raw)[0]
        if self.kind == "standardized":
            F = jnp.where(flat[:, None], 0, unit)
        return F * self.profiles.resolved(unit * unit, flat | jnp.isnan(size))

    def shares(self, A: Array) -> Array:
        """Each node's share of `k(x, x)`, or of the weight where that is 0."""
        size, unit = polar(A)
        return jnp.where(size[:, None] == 0, self.profiles.quadrature.weights.value(), unit * unit)


@on_plans
def diagnose_nodes(plan: _Likelihoods | _LogLikelihoods, X: Batch | None) -> NodeDiagnosis:
    """The number of nodes that count: for the prior alone or, given `X`, for its worst point.

    Draws from a prior are worth few nodes to a likelihood that is much sharper than it.
    """
    weights = plan.profiles.quadrature.weights
    shares = weights.value()[None] if X is None else plan.shares(plan.embed(X))
    effective = jnp.nan_to_num(1 / jnp.square(shares).sum(axis=1))
    return NodeDiagnosis(jnp.sum(weights.mantissa > 0), effective.min())
