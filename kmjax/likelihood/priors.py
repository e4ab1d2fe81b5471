"""Priors over theta, as the weighted nodes that all pairs of points share."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate import grids
from kmjax._linalg.arithmetic import Scaled
from kmjax._runtime.checks import require
from kmjax._runtime.holding import Held, Static, pin, pin_function, release
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation, operation
from kmjax._runtime.precision import Wide, epsilon, floats, in_working_precision
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import tangent_only
from kmjax._tracing.calling import apply, scalar
from kmjax.data.labels import require_same_index
from kmjax.data.points import as_points
from kmjax.density.continuous import Continuous
from kmjax.density.discrete import Counts, Finite
from kmjax.density.source import reference_points
from kmjax.params.domains import Domain, check_concrete, number, reference, unwrap

_WINDOW = 4096  # This many consecutive counts serve as nodes.


class Quadrature(eqx.Module):
    """Held nodes with weights that sum to 1. They are the whole prior, unless a subclass says."""

    thetas: Held
    weights: Scaled

    @property
    def tolerance(self) -> float:
        """The largest estimated relative error of an integral that is accepted."""
        return math.inf

    def errors(self, shares: Array) -> Array:
        """The estimated relative error of integrals whose terms, as shares, are these rows."""
        return jnp.zeros(len(shares))

    def negligible(self) -> Array:
        """The nodes at which a log-density need not be defined."""
        return self.weights.mantissa == 0


class _Partial(Quadrature):
    """Nodes that stand for a larger support."""

    allowed: float = eqx.field(static=True)

    @property
    def tolerance(self) -> float:
        return self.allowed

    def negligible(self) -> Array:
        return self.weights.log() < 2 * math.log(epsilon())


class _Grid(_Partial):
    dim: int = eqx.field(static=True)

    def errors(self, shares: Array) -> Array:
        return grids.roughness(shares, self.dim) + grids.edge_share(shares, self.dim)


class _Window(_Partial):
    edge: Array

    def errors(self, shares: Array) -> Array:
        return shares @ self.edge


class Prior(eqx.Module):
    """The base of `Nodes` and `Density`."""

    def quadrature(self) -> Quadrature:
        """The nodes and weights, differentiable in all that the prior holds."""
        raise NotImplementedError

    def placed(self) -> "Prior":
        """An equal prior whose `quadrature` takes no search."""
        return self


class Placed(Prior):
    """The nodes of a `Density`. They reach far into its tails, where only float64 can follow."""

    nodes: Wide[Quadrature] = reference()

    def quadrature(self) -> Quadrature:
        return in_working_precision(self.nodes.value)


def _draws(thetas: Any) -> Any:
    """The draws of all chains of a NumPyro `MCMC` or of ArviZ data, or else the batch itself."""
    if hasattr(thetas, "get_samples"):
        return thetas.get_samples()
    if not hasattr(thetas := getattr(thetas, "posterior", thetas), "data_vars"):
        return thetas
    draws = {}
    for name, x in thetas.data_vars.items():
        if not (axes := [axis for axis in ("chain", "draw", "sample") if axis in x.dims]):
            raise ValueError(f"{name!r} has no axis named chain, draw or sample, but {x.dims}.")
        values = np.asarray(x.transpose(*axes, ...))
        draws[name] = values.reshape(-1, *values.shape[len(axes) :])
    return draws


class Nodes(Prior):
    """The prior with mass on the batch `thetas` alone, such as posterior draws.

    `thetas` may also be a NumPyro `MCMC` that has run, or ArviZ data with a posterior.
    `weights` are non-negative, equal by default, and divided by their sum.
    """

    weights: Any = eqx.field(metadata={"domain": Domain(lower=0.0, trained="never")})
    thetas: Held = reference()

    def __init__(self, thetas: Any, weights: Any = None):
        thetas = _draws(thetas)
        require_same_index(thetas=thetas, weights=weights)
        if isinstance(thetas, range):
            require_memory((len(thetas),), "The list of nodes", "Use km.Density.", 2, np.int64)
            thetas = np.arange(thetas.start, thetas.stop, thetas.step)
        # Functions are hidden twice: `release` takes off one layer before the nodes go to `vmap`.
        hidden = jax.tree.map(lambda x: Static(Static(x)) if callable(x) else x, thetas)
        self.thetas = reference_points(hidden, "Nodes")
        self.weights = number(weights)
        if weights is not None and (shape := unwrap(self.weights).shape) != (self.length,):
            raise ValueError(
                f"Nodes has {self.length} thetas along axis 0, but weights of shape {shape}."
            )
        check_concrete(self)
        self.weights = pin(self.weights)

    @property
    def length(self) -> int:
        return count(release(self.thetas))

    def placed(self) -> Prior:
        if self.weights is not None:
            _require_weight(unwrap(self.weights))
        return self

    def quadrature(self) -> Quadrature:
        weights = jnp.ones(self.length) if self.weights is None else self.weights
        return Quadrature(self.thetas, Scaled.of(weights / weights.sum()))


@operation
def _require_weight(weights: Array) -> None:
    require(weights.sum() > 0, "The weights of Nodes are all 0.")


class Density(Prior):
    """The prior with density `exp(log_prior(theta))` on `support`. A constant may be dropped.

    `support` is `Finite(values)`, `Counts()` or `Continuous(lower, upper)`. A pytree of up to
    three scalar `Continuous` supports gives a theta of that structure. The nodes follow the prior
    alone, so a point whose likelihood they do not resolve is an error.
    """

    layout: Any = eqx.field(static=True)
    log_prior: Held = reference()
    support: Any = reference()

    def __init__(self, log_prior: Callable[[Any], Array], support: Any):
        self.log_prior = pin_function(log_prior, "log_prior")
        axes, layout = jax.tree.flatten(support, is_leaf=lambda x: isinstance(x, eqx.Module))
        if isinstance(support, Finite | Counts | Continuous):
            self.support, self.layout = support, None
        elif 0 < len(axes) <= 3 and all(isinstance(x, Continuous) and not x.shape for x in axes):
            lower, upper = ([release(getattr(x, end)) for x in axes] for end in ("lower", "upper"))
            self.support, self.layout = Continuous(lower, upper), layout
        else:
            raise TypeError(
                "Density's support must be km.Continuous(...), km.Finite(values), km.Counts(), or "
                f"a pytree of up to 3 scalar Continuous, got {support!r:.60}. For draws from a "
                "prior, use km.Nodes."
            )

    def _theta(self, node: Any) -> Any:
        """A point of the support as the user's theta. `node` may have a leading axis."""
        if self.layout is None:
            return node
        return jax.tree.unflatten(self.layout, jnp.unstack(node, axis=-1))

    def _log_prior(self, node: Any) -> Array:
        value = apply(release(self.log_prior), self._theta(node))
        return scalar(value, "log_prior", "Sum over the entries of theta.")

    def _weigh(self, nodes: Any, log_volumes: Array | float) -> tuple[Any, Scaled, Array]:
        """The thetas, their weights, and the log of the mass that they hold."""
        fixed = jax.lax.stop_gradient(jax.vmap(self._log_prior)(nodes) + log_volumes)
        possible = jnp.isfinite(fixed)
        best = jnp.argmax(jnp.where(possible, fixed, -jnp.inf))
        # An impossible node gives way to a possible one, or its NaN would reach the gradient.
        kept = jnp.where(possible, jnp.arange(len(fixed)), best)
        nodes, log_volumes = take((nodes, jnp.broadcast_to(log_volumes, len(fixed))), kept)
        logs = fixed[kept] - fixed[best]
        logs += tangent_only(jax.vmap(self._log_prior)(nodes) + log_volumes)
        total = jax.nn.logsumexp(logs, where=possible)
        weights = Scaled(possible.astype(logs.dtype), logs - total)
        return self._theta(nodes), weights, fixed[best] + total

    def placed(self) -> Prior:
        return Placed(_place(unwrap(self)))

    def quadrature(self) -> Quadrature:
        if isinstance(self.support, Continuous | Counts):
            return self._located(self.support)
        nodes = as_points(self.support.example())
        logs = jax.vmap(self._log_prior)(nodes)
        require(
            jnp.isfinite(logs.max()),
            "log_prior must be finite at some of the Finite values and -inf at the rest, but it "
            "is {} at row {}.",
            logs.max(),
            jnp.argmax(logs),
        )
        return Quadrature(*self._weigh(nodes, 0.0)[:2])

    def _located(self, support: Continuous | Counts) -> Quadrature:
        """Nodes around the prior's mass, which the support's adaptive rule finds."""
        fixed, tolerance = jax.lax.stop_gradient(self), max(support.tolerance, 1e-5)
        rule = fixed.support.rule(fixed._log_prior, lambda _: jnp.ones(1))
        require(
            rule.error <= tolerance,
            "The integral of the prior over its support did not converge (estimated error {:.2g}). "
            "The prior may be improper, or the support may be wrong.",
            rule.error,
        )
        shares = jax.nn.softmax(rule.log_weights + jax.vmap(fixed._log_prior)(rule.nodes))
        quadrature: Quadrature
        if isinstance(support, Continuous):
            bounds = [bound.ravel() for bound in support.bounds]
            log_f = lambda x: fixed._log_prior(x.reshape(support.shape))
            located = rule.nodes.reshape(len(shares), -1), shares, *bounds
            z, log_cells = grids.cover(log_f, *jax.lax.stop_gradient(located))
            # A node that rounds onto a bound or overflows has no volume, and no derivative.
            usable = jnp.isfinite(jax.lax.stop_gradient(grids.place(z, *bounds)[1]))
            nodes, log_volumes = grids.place(jnp.where(usable[:, None], z, 0), *bounds)
            log_volumes = jnp.where(usable, log_cells + log_volumes, -jnp.inf)
            thetas, weights, log_mass = self._weigh(nodes.reshape(-1, *support.shape), log_volumes)
            quadrature = _Grid(thetas, weights, tolerance, z.shape[1])
        else:
            start = jnp.maximum(grids.quantile(rule.nodes, shares, 0.5) - _WINDOW // 2, 0)
            index = jnp.arange(_WINDOW)
            thetas, weights, log_mass = self._weigh(start.astype(int) + index, 0.0)
            edge = (index >= 0.98 * _WINDOW) | ((index < 0.02 * _WINDOW) & (start > 0))
            quadrature = _Window(thetas, weights, tolerance, floats(edge))
        missed = jnp.abs(jnp.expm1(log_mass - rule.log_mass))
        require(
            missed <= 2 * tolerance + 4 * epsilon() * jnp.abs(log_mass),
            "The nodes miss {:.2g} of the prior's mass: it has jumps, far modes or very long "
            "tails, or is too narrow for this precision. Give the true ends of the support, or "
            "your own nodes with km.Nodes(thetas, weights).",
            missed,
        )
        return quadrature


@float64_operation
def _place(prior: Density) -> Wide[Quadrature]:
    return Wide(prior.quadrature())
