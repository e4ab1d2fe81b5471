"""Operations that hold their whole result: Gram matrices, diagonals, features and distances."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from kmjax.core.batches import as_batch, as_batches
from kmjax.core.kernel import Kernel, as_kernel, embed_pair, finite_features, ready
from kmjax.numerics.checks import operation
from kmjax.numerics.devices import map_devices, require_memory
from kmjax.numerics.tiling import count
from kmjax.numerics.transforms import safe_sqrt


def gram(k: Kernel, X: Any, Y: Any = None, *, mesh: Mesh | None = None) -> Array:
    """The (n, m) matrix of `k(x, y)` over the points of `X` and of `Y`, which defaults to `X`.

    With a `mesh`, its devices share the rows.
    """
    return _gram(as_kernel(k), *as_batches(X, Y), mesh=mesh)


def diag(k: Kernel, X: Any) -> Array:
    """The vector of `k(x, x)`, without forming the Gram matrix."""
    return _diag(as_kernel(k), as_batch(X))


def features(k: Kernel, X: Any) -> Array:
    """The (n, m) matrix `F` with `F @ F.T == gram(k, X)`, for a kernel with m features."""
    return _features(as_kernel(k), as_batch(X))


def distance(k: Kernel, X: Any, Y: Any = None) -> Array:
    """The matrix of `sqrt(k(x, x) + k(y, y) - 2 k(x, y))`: the distance between feature vectors."""
    return _distance(as_kernel(k), *as_batches(X, Y))


def require_dense(X: Any, Y: Any) -> None:
    """Refuse a matrix over these batches that cannot fit in memory."""
    remedy = "km.matvec and km.solve work with it without holding it."
    require_memory((count(X), count(X if Y is None else Y)), "The Gram matrix", remedy)


@operation
def _gram(k: Kernel, X: Any, Y: Any, mesh: Mesh | None) -> Array:
    require_dense(X, Y)
    k = ready(k)
    A, B = embed_pair(k, X, Y)
    return map_devices(lambda A, rest: rest[0].block(A, rest[1]), A, (k, B))


@operation
def _diag(k: Kernel, X: Any) -> Array:
    k = ready(k)
    return k.diagonal(k.embed(X))


@operation
def _features(k: Kernel, X: Any) -> Array:
    return finite_features(ready(k), X)


@operation
def _distance(k: Kernel, X: Any, Y: Any) -> Array:
    require_dense(X, Y)
    k = ready(k)
    gaps = k.gaps(*embed_pair(k, X, Y))
    return safe_sqrt(gaps * (1 - jnp.eye(len(gaps))) if Y is None else gaps)
