"""Operations that hold their whole result: Gram matrices, diagonals, features and distances."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kmjax._linalg.products import row_products
from kmjax._runtime.checks import checked
from kmjax._runtime.devices import gathered, spread_over
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import callers_type, float_type
from kmjax._runtime.tiling import count, has_symbolic_count, map_any_count, take, write_tiles
from kmjax._runtime.transforms import safe_sqrt
from kmjax.data.batches import Batch, as_batch, as_batches
from kmjax.data.streams import Stream, gather
from kmjax.kernel import Kernel, as_kernel, on_float64_plans, on_plans, set_up
from kmjax.kernels.hosting import host_plan
from kmjax.ops.passes import gram_by_parts, parts_of
from kmjax.plans.base import Plan, embed_pair, require_features


@checked
def gram(k: Kernel, X: Any, Y: Any = None, *, mesh: Mesh | None = None) -> Array:
    """The (n, m) matrix of `k(x, y)` over the points of `X` and of `Y`, which defaults to `X`.

    `X` may be a `Stream`. With a `mesh`, its devices share the rows.

    Examples:
        >>> km.gram(km.Linear() + 1.0, [1, 2]).tolist()
        [[2.0, 3.0], [3.0, 5.0]]
    """
    k = as_kernel(k)
    with spread_over(mesh):
        if isinstance(X, Stream) and Y is not None and Y is not X:
            Y = as_batch(Y)
            return gram_by_parts(set_up(k), X, Y, mesh)
        X, Y = as_batches(*((gather(X), None) if isinstance(X, Stream) else (X, Y)))
        if has_symbolic_count(X) or has_symbolic_count(Y):
            return _exported_gram(set_up(k), X, X if Y is None else Y)
        X, Y = dense_batches(X, Y)
        if (host := host_plan(k := set_up(k))).queries:
            return gram_by_parts(k, X, X if Y is None else Y, mesh)
        if (F := host.features(X)) is not None:
            G = F if Y is None else host.features(Y)
            if G is not None:
                return _row_products(F.astype(float_type()), G.astype(float_type()))
        return _gram(k, X, Y, mesh=mesh)


def _exported_gram(k: Kernel, X: Batch, Y: Batch) -> Array:
    return map_any_count(lambda X: map_any_count(lambda Y: _gram(k, Y, X), Y).T, X)


@checked
def diag(k: Kernel, X: Any, *, mesh: Mesh | None = None) -> Array:
    """The vector of `k(x, x)`, without forming the Gram matrix.

    `X` may be a `Stream`. With a `mesh`, its devices share the points.
    """
    k, X, pieces = as_kernel(k), X if isinstance(X, Stream) else as_batch(X), []
    with spread_over(mesh):
        host = host_plan(k := set_up(k))
        if not isinstance(X, Stream) and has_symbolic_count(X):
            return map_any_count(lambda X: _diag(k, X), X)
        for part in parts_of(X, "points"):
            with part.named_in_errors():
                if host.diagonal:
                    piece = host.diagonal(take(part.batch, slice(part.length)))
                elif (F := host.features(part.batch)) is not None:
                    piece = _as_result((F * F).sum(axis=1))
                else:
                    piece = gathered(_diag(k, part.batch, mesh=mesh), mesh)
            pieces.append(piece if len(piece) == part.length else piece[: part.length])
    return pieces[0] if len(pieces) == 1 else jnp.concatenate(pieces)


@checked
def features(k: Kernel, X: Any) -> Array:
    """The (n, m) matrix `F` with `F @ F.T == gram(k, X)`, for a kernel with m features."""
    X, k = as_batch(X), set_up(as_kernel(k))
    F = None if has_symbolic_count(X) else host_plan(k).features(X)
    return map_any_count(lambda X: _features(k, X), X) if F is None else _as_result(F)


def distance(k: Kernel, X: Any, Y: Any = None) -> Array:
    """The matrix of `sqrt(k(x, x) + k(y, y) - 2 k(x, y))`: the distance between feature vectors.

    It is computed in float64, since the features of near points share most of their digits.
    """
    return _distance(as_kernel(k), *dense_batches(X, Y))


def dense_batches(X: Any, Y: Any, copies: int = 1) -> tuple[Batch, Batch | None]:
    """`as_batches`, refused if that many `copies` of a matrix over them cannot fit in memory."""
    X, Y = as_batches(X, Y)
    remedy = "km.matvec and km.solve work with it without holding it."
    require_memory((count(X), count(X if Y is None else Y)), "The Gram matrix", remedy, copies)
    return X, Y


def _as_result(x: np.ndarray | Array) -> Array:
    return jax.device_put(x.astype(float_type()))


_row_products: Callable[..., Array] = operation(row_products)


@on_plans
def _gram(plan: Plan, X: Batch, Y: Batch | None) -> Array:
    return plan.gram(X, Y)


@on_plans
def _diag(plan: Plan, X: Batch) -> Array:
    return plan.diagonal(plan.embed(X))


@on_plans
def _features(plan: Plan, X: Batch) -> Array:
    require_features(plan, "features")
    return plan.features(plan.embed(X))


@on_float64_plans
def _distance(plan: Plan, X: Batch, Y: Batch | None) -> Array:
    A, B = embed_pair(plan, X, Y)

    def tile(rows: Array) -> Array:
        squares = plan.squared_distances(take(A, rows), B)
        if Y is None:
            squares *= rows[:, None] != jnp.arange(count(B))
        return safe_sqrt(squares).astype(callers_type())

    return write_tiles(tile, jnp.arange(count(A)), rows_per_tile(count(B)))
