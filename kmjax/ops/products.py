"""Products with a Gram matrix that is never held."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from kmjax._runtime.devices import device_count, gathered, map_devices
from kmjax._runtime.limits import TooLarge
from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, stack_tiles, sum_tiles, take
from kmjax.data.batches import Batch, as_batch, as_batches
from kmjax.data.fields import Table
from kmjax.data.labels import require_same_index
from kmjax.data.points import vectors
from kmjax.kernel import Kernel, as_kernel, on_plans
from kmjax.plans.base import Embedding, Plan, embed_pair

# With more features than this, one row of them no longer fits a tile.
_MOST_THIN = 2**20


def matvec(k: Kernel, X: Any, V: Any, Y: Any = None, *, mesh: Mesh | None = None) -> Array:
    """`gram(k, X, Y) @ V` for `V` of shape (m,) or (m, c), in memory linear in the points.

    Parts of `k` with few features cost two thin matmuls. With a `mesh`, its devices share the rows.

    Examples:
        >>> km.matvec(km.Linear(), [1, 2], [10, 1]).tolist()
        [12.0, 24.0]
    """
    require_same_index(points=X if Y is None else Y, V=V)
    X, Y = as_batches(X, Y)
    V = as_columns(V, X if Y is None else Y, "V")
    return gathered(_matvec(as_kernel(k), X, Y, V, mesh=mesh), mesh)


@on_plans
def _matvec(plan: Plan, X: Batch, Y: Batch | None, V: Batch) -> Array:
    return shaped_like(multiply(plan, *embed_pair(plan, X, Y), vectors(V)), V)


def as_columns(V: Any, X: Batch, name: str) -> Batch:
    """The batch of a vector or matrix with one row per point of `X`. `vectors` makes it 2-D."""
    V = as_batch(list(V) if isinstance(V, tuple) else V)
    if count(V) != count(X) or jax.tree.leaves(V)[0].ndim > 2:
        raise ValueError(
            f"{name} must have shape ({count(X)},) or ({count(X)}, c), one row per point, but has "
            f"shape {jax.tree.leaves(V)[0].shape}."
        )
    return V


def shaped_like(result: Array, V: Batch) -> Array:
    """The (n, c) `result`, as (n,) if the batch `V` is a vector."""
    return result[:, 0] if jax.tree.leaves(V)[0].ndim == 1 and not isinstance(V, Table) else result


def feature_count(plan: Plan, A: Embedding) -> float:
    """How many features a plan has, maybe infinitely many, without building any."""
    if not plan.traits.use_features:
        return math.inf
    try:
        return jax.eval_shape(lambda: plan.features(take(A, slice(1)))).shape[1]
    except TooLarge:
        return math.inf


def multiply(plan: Plan, A: Embedding, B: Embedding, V: Array, mapped: bool = False) -> Array:
    """`plan.block(A, B) @ V`. `mapped` says that `vmap` adds columns to `V`."""
    n, m = count(A), count(B)
    if not n or not m:
        return jnp.zeros((n, V.shape[1]))
    if terms := plan.terms(A, B):
        products = (x.scale * multiply(x.plan, x.A, x.B, V, mapped) for x in terms)
        return functools.reduce(jnp.add, products)
    width, held = feature_count(plan, A), sum(leaf.size for leaf in jax.tree.leaves(A)) // n
    if (width == 1 or width * (n + m) <= held * n * m) and width <= _MOST_THIN:
        return _thin(plan, A, B, V, int(width))
    if A is B and n > 4 * policy().tile_side and device_count() == 1:
        return _folded(plan, A, V, mapped)
    return map_devices(
        lambda A, rest: _tiled(rest[0], A, rest[1], rest[2], mapped), A, (plan, B, V)
    )


def _thin(plan: Plan, A: Embedding, B: Embedding, V: Array, width: int) -> Array:
    term = lambda i, real: plan.features(take(B, i)).T @ (V[i] * real[:, None])
    inner = sum_tiles(term, jnp.zeros((width, V.shape[1])), count(B), rows_per_tile(width))
    return map_tiles(lambda A: plan.features(A) @ inner, A, rows_per_tile(width))


def _tiles(B: Embedding, V: Array) -> tuple[Any, Array]:
    points, real = stack_tiles(B, policy().tile_side)
    return points, stack_tiles(V, policy().tile_side)[0] * real[:, :, None]


def _contract(K: Array, V: Array, axis: int, mapped: bool) -> Array:
    """`K @ V` for `axis` 1, and `K.T @ V` for 0."""
    if V.shape[1] > 1 or mapped or not policy().steers_compiler:
        return K @ V if axis else (V.T @ K).T
    # For one vector, XLA runs this up to 6 times faster than `@`.
    return jnp.sum(K * (V.T if axis else V), axis=axis)[:, None]


def _tiled(plan: Plan, A: Embedding, B: Embedding, V: Array, mapped: bool) -> Array:
    tiles = _tiles(B, V)

    def rows(A: Embedding) -> Array:
        def add(total: Array, tile: tuple[Any, Array]) -> tuple[Array, None]:
            return total + _contract(plan.block(A, tile[0]), tile[1], 1, mapped), None

        start = jnp.zeros((count(A), V.shape[1]))
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), start, tiles)[0]

    return map_tiles(rows, A, policy().tile_side)


def _folded(plan: Plan, A: Embedding, V: Array, mapped: bool) -> Array:
    """`_tiled` for a symmetric matrix, with each tile used for its mirror image too."""
    tiles = _tiles(A, V)
    number = count(tiles)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def both_ways(pair: Any) -> tuple[Array, Array]:
        (A, V), (B, W) = pair
        K = plan.block(A, B)
        return _contract(K, W, 1, mapped), _contract(K, V, 0, mapped)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_diagonal(total: Array, shift: Array) -> tuple[Array, None]:
        partners = jax.tree.map(lambda x: jnp.roll(x, shift, axis=0), tiles)
        own, mirrored = jax.lax.map(both_ways, (tiles, partners))
        share = jnp.where(2 * shift % number == 0, 0.5, 1)  # Such a diagonal is its own mirror.
        return total + share * (own + jnp.roll(mirrored, -shift, axis=0)), None

    total, _ = jax.lax.scan(add_diagonal, jnp.zeros_like(tiles[1]), jnp.arange(number // 2 + 1))
    return jax.lax.collapse(total, 0, 2)[: len(V)]
