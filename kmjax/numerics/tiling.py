"""Loops over tiles of points, whose working memory is that of one tile, under `grad` too."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


def count(batch: Any) -> int:
    """The number of points in a batch."""
    return jax.tree.leaves(batch)[0].shape[0]


def take(batch: T, index: Any) -> T:
    """The points of a batch at `index`."""
    return jax.tree.map(lambda leaf: leaf[index], batch)


def rows_per_tile(width: int) -> int:
    """How many rows of `width` numbers make a tile: cache-sized on a CPU, larger elsewhere."""
    scale = 1 if jax.default_backend() == "cpu" else 32
    return min(max(2**20 * scale // max(width, 1), 8), 2048 * scale)


def _split(total: int, limit: int) -> tuple[int, int]:
    tiles = max(math.ceil(total / limit), 1)
    return tiles, math.ceil(total / tiles)


def map_tiles(fn: Callable[[Any], T], batch: Any, limit: int) -> T:
    """`fn(batch)` for a function that treats each point alone, at most `limit` points at a time."""
    total = count(batch)
    tiles, size = _split(total, limit)
    if tiles == 1:
        return fn(batch)

    def tile(start: Array) -> T:
        # The last tile repeats a real point, as zeros may lie outside a model's support.
        return fn(take(batch, jnp.minimum(start + jnp.arange(size), total - 1)))

    result = jax.lax.map(jax.checkpoint(tile, prevent_cse=False), size * jnp.arange(tiles))
    return jax.tree.map(lambda x: x.reshape(tiles * size, *x.shape[2:])[:total], result)


def fold_tiles(step: Callable[[T, Array, Array], T], state: T, total: int, limit: int) -> T:
    """Fold `step(state, indices, real)` over `range(total)`, at most `limit` indices at a time.

    The last tile repeats an index to fill up, and `real` is false there. Under `grad`, a state
    that is only added to is not stored.
    """
    tiles, size = _split(total, limit)

    def tile(state: T, start: Array | int) -> tuple[T, None]:
        indices = start + jnp.arange(size)
        return step(state, jnp.minimum(indices, total - 1), indices < total), None

    if tiles == 1:
        return tile(state, 0)[0]
    return jax.lax.scan(jax.checkpoint(tile, prevent_cse=False), state, size * jnp.arange(tiles))[0]


def sum_tiles(fn: Callable[[Array, Array], T], like: T, total: int, limit: int) -> T:
    """The sum of `fn(indices, real)` over the tiles of `fold_tiles`, shaped like `like`."""
    add = lambda state, indices, real: jax.tree.map(jnp.add, state, fn(indices, real))
    return fold_tiles(add, jax.tree.map(jnp.zeros_like, like), total, limit)


def pairwise(fn: Callable[[Any, Any], Array], A: Any, B: Any) -> Array:
    """The matrix of `fn(a, b)` over two batches, never holding n x m points at once."""
    rows = jax.vmap(lambda a: jax.vmap(lambda b: fn(a, b))(B))
    return map_tiles(rows, A, rows_per_tile(sum(leaf.size for leaf in jax.tree.leaves(B))))
