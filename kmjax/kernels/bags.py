"""The kernel between bags of items that a kernel on the items gives."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.products import row_products
from kmjax._runtime.checks import require
from kmjax._runtime.limits import TooLarge
from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.precision import epsilon
from kmjax._runtime.tiling import count, map_each, map_tiles, take
from kmjax._runtime.transforms import tangent_only
from kmjax.data.batches import Batch, Padded
from kmjax.kernel import Kernel, as_kernel
from kmjax.params.printing import call
from kmjax.plans.base import Embedding, Plan, Traits, Waves

# With up to this many features, a bag is embedded as their mean, and no pair of items is formed.
_MOST_AVERAGED = 2**13


class MeanEmbedding(Kernel):
    kernel: Kernel

    def __repr__(self) -> str:
        return call("mean_embedding", self.kernel)

    def _plan(self) -> Plan:
        return OverBags(self.kernel._plan())


class _Bags(NamedTuple):
    """Items and their shares of a mean, by bag, by chunk and by place. A chunk fits in a tile."""

    items: Embedding
    shares: Array

    def chunks(self) -> "_Bags":
        """The chunks of all bags, in one row each."""
        return _merged(self)


class _Embedded(NamedTuple):
    """Bags with the kernel's value at each, and the `means` of their features if those are few."""

    bags: _Bags
    diagonal: Array
    means: Array | None


def _merged(tree: Embedding, axes: int = 2) -> Embedding:
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, axes), tree)


def _items(X: Batch) -> tuple[Batch, Array]:
    """The items of all bags as one batch, and their shares by bag, chunk and place."""
    if not isinstance(X, Padded) or X.mask.ndim != 2:
        raise TypeError(
            "mean_embedding takes bags, each with its items along axis 0. Make the batch with "
            "km.pad(bags), and pick a part of a point with km.select."
        )
    (n, length), sizes = X.mask.shape, X.mask.sum(axis=1)
    if n:
        require(sizes > 0, "Bag {} is empty, so it has no mean. Drop it.", jnp.argmin(sizes))
    chunks = max(math.ceil(length / policy().tile_side), 1)
    places = math.ceil(length / chunks)
    mask = jnp.pad(X.mask, [(0, 0), (0, chunks * places - length)])
    # Padding may lie outside the kernel's domain, so a real item takes its place.
    positions = jnp.where(mask, jnp.arange(chunks * places)[None], mask.argmax(axis=1)[:, None])
    items = take(X.values, (jnp.arange(n)[:, None], positions))
    shares = mask.astype(float) / sizes.astype(float)[:, None]
    return _merged(items), shares.reshape(n, chunks, places)


class OverBags(Plan):
    """The mean of `inner` over all pairs of an item of one bag and an item of another."""

    inner: Plan

    @property
    def traits(self) -> Traits:
        inner = self.inner.traits

        def spectrum(key: Array, number: int, X: Batch) -> Waves:
            assert inner.spectrum
            items, shares = _items(X)
            amplitudes, angles = inner.spectrum(key, number, items)
            waves = (amplitudes * jax.lax.complex(jnp.cos(angles), jnp.sin(angles))).reshape(
                *shares.shape, number
            )
            means = jnp.sum(shares[..., None].astype(waves.dtype) * waves, axis=(1, 2))
            return Waves(jnp.abs(means), jnp.angle(means))

        traits = Traits.inherited(inner)
        return traits._replace(stationary=False, spectrum=spectrum if inner.spectrum else None)

    def embed(self, X: Batch) -> _Embedded:
        items, shares = _items(X)
        by_bag = lambda x: x.reshape(*shares.shape, *x.shape[1:])
        bags = _Bags(jax.tree.map(by_bag, self.inner.embed(items)), shares)
        if self.inner.traits.use_features and self._width(bags) <= _MOST_AVERAGED:
            means = self._means(bags)
            return _Embedded(bags, jnp.sum(means**2, axis=1), means)
        with_itself = lambda bag: self._pairs(take(bag, None), take(bag, None))[0, 0]
        together = max(policy().tile_side // shares.shape[2], 1) ** 2
        return _Embedded(bags, map_each(with_itself, bags, together), None)

    def block(self, A: _Embedded, B: _Embedded) -> Array:
        if A.means is None or B.means is None:
            return self._pairs(A.bags, B.bags)
        return row_products(A.means, B.means)

    def diagonal(self, A: _Embedded) -> Array:
        return A.diagonal

    def features(self, A: _Embedded) -> Array:
        return self._means(A.bags) if A.means is None else A.means

    def squared_distances(self, A: _Embedded, B: _Embedded) -> Array:
        if A.means is not None:
            return super().squared_distances(A, B)
        total = A.diagonal[:, None] + B.diagonal
        squares = total - 2 * self.block(A, B)
        # The three means are summed in different orders, and equal bags must be at distance 0.
        return jnp.where(squares <= 8 * epsilon() * total, tangent_only(squares), squares)

    def _width(self, bags: _Bags) -> float:
        features = lambda: self.inner.features(take(_merged(bags.items, 3), slice(1)))
        try:
            return jax.eval_shape(features).shape[1]
        except TooLarge:
            return math.inf

    def _means(self, bags: _Bags) -> Array:
        def tile(chunks: _Bags) -> Array:
            F = self.inner.features(_merged(chunks.items))
            return jnp.einsum(
                "cp,cpf->cf", chunks.shares, F.reshape(*chunks.shares.shape, F.shape[1])
            )

        n, chunks, places = bags.shares.shape
        limit = max(rows_per_tile(int(min(self._width(bags), 2**31))) // places, 1)
        sums = map_tiles(tile, bags.chunks(), limit)
        return sums.reshape(n, chunks, sums.shape[1]).sum(axis=1)

    def _pairs(self, A: _Bags, B: _Bags) -> Array:
        """The block, from square tiles of the kernel between the items."""

        def tile(a: _Bags, b: _Bags) -> Array:
            K = self.inner.block(_merged(b.items), _merged(a.items))
            K = K.reshape(*b.shares.shape, a.shares.size)
            half = jnp.sum(b.shares[..., None] * K, axis=1).reshape(count(b), *a.shares.shape)
            return jnp.sum(half * a.shares[None], axis=2)

        limit = lambda bags: max(policy().tile_side // bags.shares.shape[2], 1)
        rows = lambda a: map_tiles(lambda b: tile(a, b), B.chunks(), limit(B)).T
        sums = map_tiles(rows, A.chunks(), limit(A))
        return sums.reshape(*A.shares.shape[:2], *B.shares.shape[:2]).sum(axis=(1, 3))


def mean_embedding(k: Kernel) -> Kernel:
    """On `km.pad` bags, the mean of `k` over all pairs of an item of `s` and an item of `t`.

    It is the inner product of the bags' mean features, and its distance is their MMD. It has
    finitely many features if `k` has, and then takes time linear in the number of items.

    Examples:
        >>> km.gram(km.mean_embedding(km.Linear()), km.pad([[1, 3], [4]])).tolist()
        [[4.0, 8.0], [8.0, 16.0]]
    """
    return MeanEmbedding(as_kernel(k))
