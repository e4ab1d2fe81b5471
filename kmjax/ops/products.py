"""Products with a Gram matrix that is never held."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from kmjax.core.algebra import Constant, Product, Sum
from kmjax.core.batches import as_batch, as_batches
from kmjax.core.kernel import Kernel, as_kernel, embed_pair, ready
from kmjax.core.points import vectors
from kmjax.numerics.checks import operation
from kmjax.numerics.devices import device_count, map_devices
from kmjax.numerics.monomials import TooManyFeatures
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile, stack_tiles, sum_tiles, take


def matvec(k: Kernel, X: Any, V: Any, Y: Any = None, *, mesh: Mesh | None = None) -> Array:
    """`gram(k, X, Y) @ V` for `V` of shape (m,) or (m, c), in memory linear in the points.

    Parts of `k` with few features cost two thin matmuls. With a `mesh`, its devices share the rows.
    """
    X, Y = as_batches(X, Y)
    return _matvec(as_kernel(k), X, Y, as_columns(V, X if Y is None else Y, "V"), mesh=mesh)


@operation
def _matvec(k: Kernel, X: Any, Y: Any, V: Any, mesh: Mesh | None) -> Array:
    k = ready(k)
    return shaped_like(multiply(k, *embed_pair(k, X, Y), vectors(V)), V)


def as_columns(V: Any, X: Any, name: str) -> Any:
    """The batch of a vector or matrix with one row per point of `X`. `vectors` makes it 2-D."""
    V = as_batch(list(V) if isinstance(V, tuple) else V)
    if count(V) != count(X) or jax.tree.leaves(V)[0].ndim > 2:
        raise ValueError(
            f"{name} must have shape ({count(X)},) or ({count(X)}, c), one row per point, but has "
            f"shape {jax.tree.leaves(V)[0].shape}."
        )
    return V


def shaped_like(result: Array, V: Any) -> Array:
    """The (n, c) `result`, as (n,) if the batch `V` is a vector."""
    return result[:, 0] if jax.tree.leaves(V)[0].ndim == 1 and not hasattr(V, "names") else result


def feature_count(k: Kernel, A: Any) -> float:
    """How many features a prepared kernel has, maybe infinitely many, without building any."""
    try:
        return jax.eval_shape(lambda: k.features(A)).shape[1] if k.finite else math.inf
    except TooManyFeatures:
        return math.inf


def multiply(k: Kernel, A: Any, B: Any, V: Array, mapped: bool = False) -> Array:
    """`k.block(A, B) @ V` for a prepared kernel. `mapped` says that `vmap` adds columns to `V`."""
    n, m = count(A), count(B)
    if not n or not m:
        return jnp.zeros((n, V.shape[1]))
    part = lambda i: multiply(k.kernels[i], A[i], B[i], V, mapped)  # type: ignore[attr-defined]
    if isinstance(k, Constant):
        return jnp.broadcast_to(k.value * V.sum(axis=0), (n, V.shape[1]))
    if isinstance(k, Sum) and any(term.finite for term in k.kernels):
        return sum(map(part, range(1, len(k.kernels))), part(0))
    if isinstance(k, Product):
        scales = [factor.value for factor in k.kernels if isinstance(factor, Constant)]
        others = [i for i, factor in enumerate(k.kernels) if not isinstance(factor, Constant)]
        if scales and len(others) == 1:
            return jnp.prod(jnp.stack(scales)) * part(others[0])
    width, held = feature_count(k, A), sum(leaf.size for leaf in jax.tree.leaves(A)) // n
    if width * (n + m) <= held * n * m and width <= 2**20:
        return _thin(k, A, B, V, int(width))
    if A is B and n > 4 * _side() and device_count() == 1:
        return _folded(k, A, V, mapped)
    return map_devices(lambda A, rest: _tiled(rest[0], A, rest[1], rest[2], mapped), A, (k, B, V))


def _thin(k: Kernel, A: Any, B: Any, V: Array, width: int) -> Array:
    term = lambda i, real: k.features(take(B, i)).T @ (V[i] * real[:, None])
    inner = sum_tiles(term, jnp.zeros((width, V.shape[1])), count(B), rows_per_tile(width))
    return map_tiles(lambda A: k.features(A) @ inner, A, rows_per_tile(width))


def _side() -> int:
    return 768 if jax.default_backend() == "cpu" else 4096


def _tiles(B: Any, V: Array) -> tuple[Any, Array]:
    points, real = stack_tiles(B, _side())
    return points, stack_tiles(V, _side())[0] * real[:, :, None]


def _contract(K: Array, V: Array, axis: int, mapped: bool) -> Array:
    """`K @ V` for `axis` 1, and `K.T @ V` for 0."""
    if V.shape[1] > 1 or mapped:
        return K @ V if axis else (V.T @ K).T
    # For one vector, XLA runs this up to 6 times faster than `@`.
    return jnp.sum(K * (V.T if axis else V), axis=axis)[:, None]


def _tiled(k: Kernel, A: Any, B: Any, V: Array, mapped: bool) -> Array:
    tiles = _tiles(B, V)

    def rows(A: Any) -> Array:
        def add(total: Array, tile: tuple[Any, Array]) -> tuple[Array, None]:
            return total + _contract(k.block(A, tile[0]), tile[1], 1, mapped), None

        start = jnp.zeros((count(A), V.shape[1]))
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), start, tiles)[0]

    return map_tiles(rows, A, _side())


def _folded(k: Kernel, A: Any, V: Array, mapped: bool) -> Array:
    """`_tiled` for a symmetric matrix, with each tile used for its mirror image too."""
    tiles = _tiles(A, V)
    number = count(tiles)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def both_ways(pair: Any) -> tuple[Array, Array]:
        (A, V), (B, W) = pair
        K = k.block(A, B)
        return _contract(K, W, 1, mapped), _contract(K, V, 0, mapped)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def add_diagonal(total: Array, shift: Array) -> tuple[Array, None]:
        partners = jax.tree.map(lambda x: jnp.roll(x, shift, axis=0), tiles)
        own, mirrored = jax.lax.map(both_ways, (tiles, partners))
        share = jnp.where(2 * shift % number == 0, 0.5, 1)  # such a diagonal is its own mirror
        return total + share * (own + jnp.roll(mirrored, -shift, axis=0)), None

    total, _ = jax.lax.scan(add_diagonal, jnp.zeros_like(tiles[1]), jnp.arange(number // 2 + 1))
    return jax.lax.collapse(total, 0, 2)[: len(V)]
