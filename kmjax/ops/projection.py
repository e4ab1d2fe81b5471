"""A random sketch of a kernel's features."""

import functools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.holding import hold_key, release
from kmjax.core.kernel import FeatureKernel, Kernel, as_kernel
from kmjax.core.parameters import reference
from kmjax.core.printing import call
from kmjax.density.structured import Structured
from kmjax.density.woodbury import Woodbury
from kmjax.numerics.checks import operation
from kmjax.numerics.tiling import map_tiles, rows_per_tile, take
from kmjax.ops.approximations import positive_integer

_COPIES = 4  # each feature is spread over this many, so that one collision does little harm


def _sketch(bits: Array, number: int, F: Array) -> Array:
    """The rows of `F` cut into strips, which are given random signs, rotated at random and added.

    Two features share a place with chance 1 / `number` at most, as in a CountSketch, but no
    scatter is needed.
    """
    strips = len(bits)
    F = jnp.pad(F, [(0, 0), (0, strips * number - F.shape[1])])
    if strips <= 1:
        return jnp.pad(F, [(0, 0), (0, number - F.shape[1])])
    F, total = F.T.reshape(strips, number, len(F)), jnp.zeros(())
    for copy in range(_COPIES):
        signs = jnp.where((bits[:, :number] >> copy) & 1, 1.0, -1.0)
        places = (jnp.arange(number) + (bits[:, number + copy, None] % number).astype(int)) % number
        total += jnp.sum(F[jnp.arange(strips)[:, None], places] * signs[:, :, None], axis=0)
    return total.T / math.sqrt(_COPIES)


class Projection(FeatureKernel):
    kernel: Kernel
    num_features: int = eqx.field(static=True)
    key: Any = reference()

    def __repr__(self) -> str:
        return call("project", self.kernel, self.key, self.num_features)

    def embed(self, X: Any) -> Array:
        k, number = self.kernel, self.num_features
        A = k.embed(X)
        width = jax.eval_shape(lambda: k.features(take(A, slice(1)))).shape[1]
        shape = math.ceil(width / number), number + _COPIES
        bits = jax.random.bits(release(self.key), shape, jnp.uint32)
        sketch = functools.partial(_sketch, bits, number)
        if isinstance(k, Structured | Woodbury):
            return k.features(A, sketch)
        limit = rows_per_tile(width)
        if sum(leaf.size for leaf in jax.tree.leaves(A)) <= 8 * limit * width:
            return map_tiles(lambda A: sketch(k.features(A)), A, limit)
        # A is too large to hold. Only its checks are used, so the compiler never stores it.
        return map_tiles(lambda X: sketch(_features(k, X)), X, limit)


@operation
def _features(k: Kernel, X: Any) -> Array:
    return k.features(k.embed(X))


def project(k: Kernel, key: Array, num_features: int) -> Kernel:
    """An unbiased estimate of a finite-feature kernel by random sums of its features.

    The standard deviation of an entry is at most about `sqrt(2 k(s, s) k(t, t) / num_features)`,
    and 0 if `k` has at most `num_features` features. The hyperparameters of `k` stay trainable.
    """
    if not as_kernel(k).finite:
        raise TypeError(
            f"project needs a kernel with finitely many features, and this {type(k).__name__} has "
            "no such list. Approximate it with km.nystrom or km.random_features."
        )
    return Projection(k, positive_integer(num_features, "num_features"), hold_key(key))
