"""Loops over tiles of points, whose working memory is that of one tile, under `grad` too."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.devices import device_count, spread
from kmjax._runtime.policy import rows_per_tile

T = TypeVar("T")
# An exported program takes any number of points in tiles of this many.
_EXPORTED_ROWS = 128


def count(batch: Any) -> int:
    """The number of points in a batch."""
    if not isinstance(total := jax.tree.leaves(batch)[0].shape[0], int):
        raise ValueError(
            "This operation exports only for a fixed number of points. A symbolic number is taken "
            "by gram, diag, features, and a posterior's mean, variance and probabilities."
        )
    return total


def take(batch: T, index: Any) -> T:
    """The points of a batch at `index`."""
    return jax.tree.map(lambda leaf: leaf[index], batch)


def _split(total: int, limit: int) -> tuple[int, int]:
    """The number and the size of the tiles. Each device of a mesh takes `limit` rows of one."""
    devices = device_count()
    tiles = max(math.ceil(total / (limit * devices)), 1)
    return tiles, math.ceil(total / (tiles * devices)) * devices


def stack_tiles(batch: T, limit: int) -> tuple[T, Array]:
    """The batch with a leading axis of tiles, and which of its rows are real.

    The last tile repeats a real point to fill up, as zeros may lie outside a model's support.
    """
    total = count(batch)
    tiles, size = _split(total, limit)
    fill = lambda x: jnp.concatenate([x, jnp.repeat(x[-1:], tiles * size - total, axis=0)])
    stacked = jax.tree.map(lambda x: fill(x).reshape(tiles, size, *x.shape[1:]), batch)
    return stacked, jnp.arange(tiles * size).reshape(tiles, size) < total


def map_tiles(fn: Callable[[Any], T], batch: Any, limit: int) -> T:
    """`fn(batch)` for a function that treats each point alone, at most `limit` points at a time."""
    total = count(batch)
    if total <= limit:
        return fn(batch)
    tile = jax.checkpoint(lambda rows: fn(jax.tree.map(spread, rows)), prevent_cse=False)
    result = jax.lax.map(tile, stack_tiles(batch, limit)[0])
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:total], result)


def write_tiles(fn: Callable[[Any], Array], batch: Any, limit: int) -> Array:
    """`map_tiles` for a result that is too large to copy. The last tile overlaps its neighbour."""
    total = count(batch)
    if total <= limit or device_count() > 1:
        return map_tiles(fn, batch, limit)
    starts = np.minimum(np.arange(0, total, limit), total - limit)
    tiles = take(batch, starts[:, None] + np.arange(limit))
    like = jax.eval_shape(fn, take(tiles, 0))

    def write(result: Array, tile: tuple[Any, Any]) -> tuple[Array, None]:
        # Work that XLA fuses into the write would run on only one core.
        rows = jax.lax.optimization_barrier(jax.checkpoint(fn, prevent_cse=False)(tile[0]))
        return jax.lax.dynamic_update_slice_in_dim(result, rows, tile[1], axis=0), None

    return jax.lax.scan(write, jnp.zeros((total, *like.shape[1:]), like.dtype), (tiles, starts))[0]


def has_symbolic_count(batch: Any) -> bool:
    """Whether the number of points is a symbol, as `jax.export` allows."""
    return batch is not None and jax.export.is_symbolic_dim(jax.tree.leaves(batch)[0].shape[0])


def map_any_count(fn: Callable[[Any], T], batch: Any) -> T:
    """`fn(batch)` for a function that treats each point alone. It never meets a symbolic count."""
    if not has_symbolic_count(batch):
        return fn(batch)
    total, size = jax.tree.leaves(batch)[0].shape[0], _EXPORTED_ROWS
    rows = jnp.arange((total + size - 1) // size)[:, None] * size + jnp.arange(size)
    tiles = jax.lax.map(lambda rows: fn(take(batch, jnp.minimum(rows, total - 1))), rows)
    return take(tiles, jnp.divmod(jnp.arange(total), size))


def map_each(fn: Callable[[Any], T], batch: Any, together: int) -> T:
    """`fn` of each point, stacked, with so many points `together` under `vmap`."""
    if together == 1:
        return jax.lax.map(jax.checkpoint(fn, prevent_cse=False), batch)
    return map_tiles(jax.vmap(fn), batch, together)


def fold_tiles(step: Callable[[T, Array, Array], T], state: T, total: int, limit: int) -> T:
    """Fold `step(state, indices, real)` over `range(total)`, at most `limit` indices at a time.

    The last tile repeats an index to fill up, and `real` is false there. Under `grad`, a state
    that is only added to is not stored.
    """
    tiles, size = _split(total, limit)

    def tile(state: T, start: Array | int) -> tuple[T, None]:
        indices = spread(start + jnp.arange(size))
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
    return write_tiles(rows, A, rows_per_tile(sum(leaf.size for leaf in jax.tree.leaves(B))))
