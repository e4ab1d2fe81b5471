"""Products with a Gram matrix that is never held."""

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
from kmjax.numerics.devices import map_devices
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
    return map_devices(lambda A, rest: _tiled(rest[0], A, *rest[1:], mapped), A, (k, B, V))


def _thin(k: Kernel, A: Any, B: Any, V: Array, width: int) -> Array:
    term = lambda i, real: k.features(take(B, i)).T @ (V[i] * real[:, None])
    inner = sum_tiles(term, jnp.zeros((width, V.shape[1])), count(B), rows_per_tile(width))
    return map_tiles(lambda A: k.features(A) @ inner, A, rows_per_tile(width))


def _tiled(k: Kernel, A: Any, B: Any, V: Array, mapped: bool) -> Array:
    side = 512 if jax.default_backend() == "cpu" else 4096
    columns, real = stack_tiles(B, side)
    weights = stack_tiles(V, side)[0] * real[:, :, None]

    def rows(A: Any) -> Array:
        def add(total: Array, tile: tuple[Any, Array]) -> tuple[Array, None]:
            K, V = k.block(A, tile[0]), tile[1]
            if V.shape[1] > 1 or mapped:
                return total + K @ V, None
            # This fuses with the kernel's own arithmetic, and `@` does not: up to 6 times faster.
            return total + jnp.sum(K * V.T, axis=1, keepdims=True), None

        start = jnp.zeros((count(A), V.shape[1]))
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), start, (columns, weights))[0]

    return map_tiles(rows, A, side)
