"""A random sketch of a kernel's features."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import checked
from kmjax._runtime.holding import Held, pin, release, require_key
from kmjax._runtime.limits import require_memory
from kmjax._runtime.policy import rows_held, rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax.data.batches import Batch
from kmjax.kernel import Kernel, as_kernel, on_plans
from kmjax.kernels.seals import Seal, seal_field, sealed
from kmjax.ops.approximations import feature_number, require_room_for_features
from kmjax.params.domains import reference
from kmjax.params.printing import call
from kmjax.plans.base import Plan, Traits, require_features
from kmjax.plans.features import Features

_COPIES = 4  # Each feature is spread over this many, so that one collision does little harm.


def _sketch(bits: Array, number: int, F: Array) -> Array:
    """The rows of `F` cut into strips, which are given random signs, rotated at random and added.

    Two features share a place with chance 1 / `number` at most, as in a CountSketch, but no
    scatter is needed.
    """
    strips = len(bits)
    F = jnp.pad(F, [(0, 0), (0, strips * number - F.shape[1])])
    if strips <= 1:
        return jnp.pad(F, [(0, 0), (0, number - F.shape[1])])
    # XLA would otherwise fuse the transpose into each gather, which then reads no whole rows.
    F, total = jax.lax.optimization_barrier(F.T.reshape(strips, number, len(F))), jnp.zeros(())
    for copy in range(_COPIES):
        signs = jnp.where((bits[:, :number] >> copy) & 1, 1.0, -1.0)
        places = (jnp.arange(number) + (bits[:, number + copy, None] % number).astype(int)) % number
        total += jnp.sum(F[jnp.arange(strips)[:, None], places] * signs[:, :, None], axis=0)
    return total.T / math.sqrt(_COPIES)


class Projection(Kernel):
    kernel: Kernel
    num_features: int = eqx.field(static=True)
    key: Held = reference()
    seal: Seal | None = seal_field()

    def __repr__(self) -> str:
        return call("project", self.kernel, self.key, self.num_features)

    def _plan(self) -> Plan:
        return _Sketched(self.kernel._plan(), self.num_features, release(self.key))


class _Sketched(Features):
    inner: Plan
    number: int = eqx.field(static=True)
    key: Array

    @property
    def traits(self) -> Traits:
        return super().traits._replace(smooth=self.inner.traits.smooth)

    def embed(self, X: Batch) -> Array:
        inner, A = self.inner, self.inner.embed(X)
        width = jax.eval_shape(lambda: inner.features(take(A, slice(1)))).shape[1]
        require_room_for_features(count(X), self.number)
        tile_shape = min(count(X), rows_per_tile(width)), width
        require_memory(tile_shape, "A tile of the features to project", "Use km.nystrom.", copies=2)
        shape = math.ceil(width / self.number), self.number + _COPIES
        sketch = functools.partial(
            _sketch, jax.random.bits(self.key, shape, jnp.uint32), self.number
        )
        is_whole = any(leaf.shape[1:] == (width,) for leaf in jax.tree.leaves(A))
        if not is_whole or count(X) <= rows_held(4 * width):
            return inner.mapped_features(A, sketch)
        # A holds all the features. Only its checks are used, so the compiler never stores it.
        tile = checked(lambda rows: sketch(inner.features(inner.embed(take(X, rows)))))
        return map_tiles(tile, jnp.arange(count(X)), rows_per_tile(width))


def project(k: Kernel, key: Array, num_features: int) -> Kernel:
    """An unbiased estimate of a finite-feature kernel by random sums of its features.

    The standard deviation of an entry is at most about `sqrt(2 k(s, s) k(t, t) / num_features)`,
    and 0 if `k` has at most `num_features` features. The hyperparameters of `k` stay trainable.
    """
    check = on_plans(lambda plan: require_features(plan, "project"))
    jax.eval_shape(lambda: check(as_kernel(k)))
    return sealed(Projection(k, feature_number(num_features), pin(require_key(key))))
