"""Operations that hold their whole result: Gram matrices, diagonals, features and distances."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import as_batch, as_batches
from kmjax.core.kernel import Kernel, as_kernel, embed_pair, finite_features, ready
from kmjax.numerics.checks import operation
from kmjax.numerics.transforms import safe_sqrt


def gram(k: Kernel, X: Any, Y: Any = None) -> Array:
    """The (n, m) matrix of `k(x, y)` over the points of `X` and of `Y`, which defaults to `X`."""
    return _gram(as_kernel(k), *as_batches(X, Y))


def diag(k: Kernel, X: Any) -> Array:
    """The vector of `k(x, x)`, without forming the Gram matrix."""
    return _diag(as_kernel(k), as_batch(X))


def features(k: Kernel, X: Any) -> Array:
    """The (n, m) matrix `F` with `F @ F.T == gram(k, X)`, for a kernel with m features."""
    return _features(as_kernel(k), as_batch(X))


def distance(k: Kernel, X: Any, Y: Any = None) -> Array:
    """The matrix of `sqrt(k(x, x) + k(y, y) - 2 k(x, y))`: the distance between feature vectors."""
    return _distance(as_kernel(k), *as_batches(X, Y))


@operation
def _gram(k: Kernel, X: Any, Y: Any) -> Array:
    k = ready(k)
    return k.block(*embed_pair(k, X, Y))


@operation
def _diag(k: Kernel, X: Any) -> Array:
    k = ready(k)
    return k.diagonal(k.embed(X))


@operation
def _features(k: Kernel, X: Any) -> Array:
    return finite_features(ready(k), X)


@operation
def _distance(k: Kernel, X: Any, Y: Any) -> Array:
    k = ready(k)
    gaps = k.gaps(*embed_pair(k, X, Y))
    return safe_sqrt(gaps * (1 - jnp.eye(len(gaps))) if Y is None else gaps)
