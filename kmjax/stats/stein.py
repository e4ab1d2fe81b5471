"""The Langevin Stein kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._linalg.distances import DIRECT_DIMENSIONS, Coordinates, difference, squared_distances
from kmjax._runtime.checks import checked
from kmjax._runtime.holding import Held
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, pairwise, take
from kmjax._runtime.transforms import computed_once, detached
from kmjax._tracing.calling import points_for
from kmjax.data.batches import Batch
from kmjax.data.fields import Table, is_field, without_origins
from kmjax.data.points import Points, as_float_points, coordinates, vectors
from kmjax.density.model import LogDensity, Model, pin_log_density, require_support
from kmjax.kernel import Kernel, as_kernel, plan_of, replace_all
from kmjax.kernels.tying import untied
from kmjax.ops.derivatives import movable, require_smooth
from kmjax.params.domains import parameters, reference
from kmjax.params.printing import call
from kmjax.plans.base import Embedding, Plan, RowMap, Traits
from kmjax.plans.mapped import Mapped
from kmjax.plans.stationary import Radial
from kmjax.stats.edges import Setting, require_identity


class Stein(Kernel):
    """The sum over the coordinates i of `(g_i(s) + d/ds_i) (g_i(t) + d/dt_i) k(s, t)`.

    g is the gradient of the log-density in x, so no normaliser is needed. The kernel has mean 0
    under the model, if the density is continuous and falls to 0 at the edge of its support.
    `ksd` and `stein_test` refuse a model that jumps or does not fall to 0.

    Args:
        k: a kernel with a second derivative at `s == t`. Its hyperparameters stay trainable.
        log_density: `log_density(theta, x)`, one number for one observation.
        theta: any pytree of parameters. It is a hyperparameter, and its entries take marks.
    """

    kernel: Kernel
    theta: Held
    log_density: Held = reference()

    def __init__(self, k: Kernel, log_density: LogDensity, theta: Any):
        self.kernel = as_kernel(k)
        self.log_density = pin_log_density(log_density)
        self.theta = parameters(theta)

    def __repr__(self) -> str:
        return call("Stein", self.kernel, self.log_density, self.theta)

    def _plan(self) -> "_OfAny":
        base, model = self.kernel._plan(), Model(self.log_density, self.theta)
        is_radial = isinstance(base, Radial) or base.traits.profile
        return (_OfRadial if is_radial else _OfAny)(base, model)


class AsDiscrepancy(Kernel):
    """A kernel whose `Stein` parts check, on the sample, that they have mean 0 under the model."""

    kernel: Kernel
    is_tested: bool = eqx.field(static=True)

    def _plan(self) -> Plan:
        wrap = lambda stein: _Vanishing(stein, self.is_tested)
        return plan_of(replace_all(untied(self.kernel), Stein, wrap))


class _Vanishing(Kernel):
    stein: Stein
    is_tested: bool = eqx.field(static=True)

    def _plan(self) -> Plan:
        return _WithEdges(self.stein._plan(), self.is_tested)


class _WithEdges(Mapped):
    inner: "_OfAny"
    is_tested: bool = eqx.field(static=True)

    def images(self, X: Batch) -> Batch:
        return X

    def embed(self, X: Batch) -> Embedding:
        A, (base, model) = super().embed(X), detached((self.inner.base, self.inner.model))
        points = as_float_points(X)
        unravel = ravel_pytree(take(points, 0))[1]

        # Its checks have been read on the sample, and could not report from inside a loop.
        embed = checked(lambda rows: base.embed(_like(X, jax.vmap(unravel)(rows))))
        setting = Setting(lambda row: model.log_prob(unravel(row)), base, embed)
        require_identity(setting, vectors(points), self.is_tested)
        return A


def _like(X: Batch, points: Points) -> Batch:
    """Plain `points` with the names of the columns of `X`, which the base kernel may select."""
    is_named = lambda x, y: isinstance(x, Table) and without_origins(y).shape[-1] == len(x.names)
    named = lambda x, y: Table.of_array(without_origins(y), x.names) if is_named(x, y) else y
    return jax.tree.map(named, X, points, is_leaf=is_field)


class _Scored(NamedTuple):
    """Points, and the (n, d) gradients of the log-density at them."""

    points: Batch
    gradients: Array


def _slope(fn: Callable[[Array], Any], at: Array, direction: Array) -> tuple[Any, Any]:
    return jax.jvp(fn, (at,), (direction,))


class _OfAny(Plan):
    """Differentiates the base kernel's block along one coordinate at a time."""

    base: Plan
    model: Model

    @property
    def traits(self) -> Traits:
        # Whether the base kernel has the four derivatives that smoothness takes is not known.
        return Traits.inherited(self.base.traits)._replace(stationary=False, smooth=False)

    def embed(self, X: Batch) -> _Scored:
        width = coordinates(X).high.shape[1]
        require_smooth(self.base, self.base.embed(X), "Stein")
        points = as_float_points(points_for(detached(self.model).log_prob, X))
        tile = jax.vmap(jax.value_and_grad(self.model.log_prob))
        log_probs, tree = map_tiles(tile, points, rows_per_tile(width))
        gradients = vectors(tree)
        factor = require_support(points, log_probs, jnp.isfinite(gradients).all(axis=1))
        return _Scored(X, gradients * factor[:, None])

    def _moved(self, A: _Scored, shift: Array) -> Embedding:
        # Its checks have been read in `embed`, and could not report from inside a loop.
        return checked(self.base.embed)(movable(A.points, shift))

    def block(self, A: _Scored, B: _Scored) -> Array:
        origin = jnp.zeros(A.gradients.shape[1])

        def add(total: Array, i: Array) -> tuple[Array, None]:
            axis = origin.at[i].set(1)

            def on_the_right(shift: Array) -> Array:
                left = self._moved(A, shift)
                K, slope = _slope(lambda t: self.base.block(left, self._moved(B, t)), origin, axis)
                return K * B.gradients[:, i] + slope

            K, slope = _slope(on_the_right, origin, axis)
            return total + A.gradients[:, i, None] * K + slope, None

        start, step = jnp.zeros((count(A), count(B))), jax.checkpoint(add, prevent_cse=False)
        return jax.lax.scan(step, start, jnp.arange(len(origin)))[0]

    def features(self, A: _Scored) -> Array:
        at = lambda shift: self.base.features(self._moved(A, shift))
        origin = jnp.zeros(A.gradients.shape[1])
        F = at(origin)[:, :, None] * A.gradients[:, None] + jax.jacfwd(at)(origin)
        return jax.lax.collapse(F, 1, 3)


class _OfRadial(_OfAny):
    """For `f(q)` with `q = sum(w u^2)` and `u = s - t`, the kernel is a few matmuls:

    `f g(s)'g(t) - 2 f' ((g(s) - g(t))'(w u) + sum(w)) - 4 f'' sum(w^2 u^2)`.
    """

    def _parts(self) -> tuple[RowMap, RowMap, Array]:
        """f, f', and the root of w."""
        profile: RowMap
        if isinstance(self.base, Radial):
            profile, scale = self.base.profile, 1 / self.base.lengthscale
        else:
            assert self.base.traits.profile
            profile, scale = self.base.traits.profile, jnp.ones(())
        return profile, lambda q: _slope(profile, q, jnp.ones_like(q))[1], scale

    def block(self, A: _Scored, B: _Scored) -> Array:
        profile, slope, scale = self._parts()
        s, t = computed_once((coordinates(A.points), coordinates(B.points)))
        weights = jnp.broadcast_to(scale**2, A.gradients.shape[1])
        q = squared_distances(s, t, scale)
        stretched = squared_distances(s, t, weights) if scale.ndim else q * scale**2
        # f'' may be infinite at 0, where its product with `stretched` is still 0.
        bend = _slope(slope, jnp.where(q > 0, q, 1), jnp.ones_like(q))[1] * stretched
        drift = _paired_differences(s, A.gradients * weights, t, B.gradients * weights)
        products = A.gradients @ B.gradients.T
        return profile(q) * products - 2 * slope(q) * (drift + weights.sum()) - 4 * bend

    def diagonal(self, A: _Scored) -> Array:
        (profile, slope, scale), zero = self._parts(), jnp.zeros(1)
        return jnp.sum(profile(zero) * A.gradients**2 - 2 * slope(zero) * scale**2, axis=1)


def _paired_differences(s: Coordinates, g: Array, t: Coordinates, h: Array) -> Array:
    """The matrix of `(g - h)'(s - t)`."""
    if g.shape[1] <= DIRECT_DIMENSIONS:
        pair = lambda a, b: sum(jnp.unstack((a[1] - b[1]) * difference(a[0], b[0])), jnp.zeros(()))
        return pairwise(pair, (s, g), (t, h))
    centre = Coordinates(jax.lax.stop_gradient(jnp.nan_to_num(t.high[:1]).sum(axis=0)))
    a, b = difference(s, centre), difference(t, centre)
    crossed = jnp.hstack([g, a]) @ jnp.hstack([b, h]).T
    return jnp.sum(g * a, axis=1)[:, None] + jnp.sum(h * b, axis=1) - crossed
