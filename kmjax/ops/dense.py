"""Operations that hold their whole result: Gram matrices, diagonals, features and distances."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from kmjax._runtime.devices import map_devices, spread_over
from kmjax._runtime.limits import require_memory
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import safe_sqrt
from kmjax.data.batches import Batch, as_batch, as_batches
from kmjax.kernel import Kernel, as_kernel, on_float64_plans, on_plans
from kmjax.plans.base import Plan, embed_pair, require_features


def gram(k: Kernel, X: Any, Y: Any = None, *, mesh: Mesh | None = None) -> Array:
    """The (n, m) matrix of `k(x, y)` over the points of `X` and of `Y`, which defaults to `X`.

    With a `mesh`, its devices share the rows.
    """
    with spread_over(mesh):
        return _gram(as_kernel(k), *dense_batches(X, Y), mesh=mesh)


def diag(k: Kernel, X: Any) -> Array:
    """The vector of `k(x, x)`, without forming the Gram matrix."""
    return _diag(as_kernel(k), as_batch(X))


def features(k: Kernel, X: Any) -> Array:
    """The (n, m) matrix `F` with `F @ F.T == gram(k, X)`, for a kernel with m features."""
    return _features(as_kernel(k), as_batch(X))


def distance(k: Kernel, X: Any, Y: Any = None) -> Array:
    """The matrix of `sqrt(k(x, x) + k(y, y) - 2 k(x, y))`: the distance between feature vectors.

    It is computed in float64, since the features of near points share most of their digits.
    """
    return _distance(as_kernel(k), *dense_batches(X, Y, copies=3))


def dense_batches(X: Any, Y: Any, copies: int = 1) -> tuple[Batch, Batch | None]:
    """`as_batches`, refused if that many `copies` of a matrix over them cannot fit in memory."""
    X, Y = as_batches(X, Y)
    remedy = "km.matvec and km.solve work with it without holding it."
    require_memory((count(X), count(X if Y is None else Y)), "The Gram matrix", remedy, copies)
    return X, Y


@on_plans
def _gram(plan: Plan, X: Batch, Y: Batch | None) -> Array:
    A, B = embed_pair(plan, X, Y)
    return map_devices(lambda A, shared: shared[0].block(A, shared[1]), A, (plan, B))


@on_plans
def _diag(plan: Plan, X: Batch) -> Array:
    return plan.diagonal(plan.embed(X))


@on_plans
def _features(plan: Plan, X: Batch) -> Array:
    require_features(plan, "features")
    return plan.features(plan.embed(X))


@on_float64_plans
def _distance(plan: Plan, X: Batch, Y: Batch | None) -> Array:
    squares = plan.squared_distances(*embed_pair(plan, X, Y))
    return safe_sqrt(squares * (1 - jnp.eye(len(squares))) if Y is None else squares)
