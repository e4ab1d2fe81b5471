"""The Hilbert-Schmidt independence criterion, and its permutation test."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import checked
from kmjax._runtime.policy import policy
from kmjax._runtime.precision import epsilon
from kmjax._runtime.tiling import count, map_each
from kmjax.data.batches import Batch, as_batch
from kmjax.data.labels import require_same_index
from kmjax.kernel import Kernel, as_kernel, on_float64_plans
from kmjax.ops.gram_sums import Gram
from kmjax.plans.base import Plan
from kmjax.stats.resampling import (
    Kernels,
    KernelTest,
    Ranked,
    as_kernels,
    conclude,
    num_columns,
    rank,
    require_points,
)

# An entry of a permuted Gram matrix takes about as long as this many products in a matmul.
_ENTRY_COST = 16


def hsic(kx: Kernel, ky: Kernel, X: Any, Y: Any) -> Array:
    """The unbiased estimate of the Hilbert-Schmidt independence criterion of paired samples.

    It estimates the squared norm of the covariance between the features of `kx` on `X` and those
    of `ky` on `Y`. It is differentiable, and may be negative.
    """
    return _hsic(as_kernel(kx), as_kernel(ky), *_pairs(X, Y))


@checked
def hsic_test(
    kx: Kernels, ky: Kernels, X: Any, Y: Any, key: Array, num_resamples: int = 999
) -> KernelTest:
    """The permutation test that paired `X` and `Y` are independent: `statistic` and `pvalue`.

    The statistic is `hsic`. A list of kernels gives one test, with a statistic for each. Two lists
    give a matrix of statistics, one for each pair of kernels.
    """
    (left, rows), (right, columns), (X, Y) = as_kernels(kx), as_kernels(ky), _pairs(X, Y)
    number = num_columns(key, num_resamples, count(X))
    results = [_permuted_hsic(a, b, X, Y, key, number) for a in left for b in right]
    return conclude(results, rows + columns)


def _pairs(X: Any, Y: Any) -> tuple[Batch, Batch]:
    require_same_index(X=X, Y=Y)
    X, Y = as_batch(X), as_batch(Y)
    if count(X) != count(Y):
        raise ValueError(
            f"X and Y must be paired row by row, but have {count(X)} and {count(Y)} points. To "
            "compare two samples, use km.mmd_test."
        )
    require_points(count(X), 4, "X")
    return X, Y


def _has_few_features(K: Gram, L: Gram) -> bool:
    if K.mean is None or L.mean is None:
        return False
    return K.mean.size * L.mean.size <= _ENTRY_COST * len(K.diagonal)


def _squared_covariance(K: Gram, L: Gram, order: Array) -> Array:
    """The sum of `K * L[order][:, order]`, from the features."""
    return jnp.sum(K.cross_products(L, order) ** 2)


def _statistic(K: Gram, L: Gram, order: Array, total: Array) -> Array:
    """The U-statistic of Song et al. (2012), from the inner product of two centred matrices."""
    n = float(len(order))
    paired, unpaired = K.diagonal @ L.diagonal[order], K.diagonal.sum() * L.diagonal.sum()
    return (total - paired * n / (n - 2) + unpaired / ((n - 1) * (n - 2))) / (n * (n - 3))


@on_float64_plans
def _hsic(x_plan: Plan, y_plan: Plan, X: Batch, Y: Batch) -> Array:
    K, L = Gram.of(x_plan, X, "X").centred(), Gram.of(y_plan, Y, "Y").centred()
    order = jnp.arange(count(X))
    if _has_few_features(K, L):
        return _statistic(K, L, order, _squared_covariance(K, L, order))
    (total,) = K.sum_over_tiles(lambda tile, i, j: jnp.vdot(tile, L.tile(i, j)), 1)
    return _statistic(K, L, order, total)


def _order(key: Array, resample: Array, n: int) -> Array:
    """A random permutation, or the identity for resample 0.

    Each index rides in the low bits of a random number, as one array sorts far faster than two.
    """
    low = jnp.uint64(2 ** n.bit_length() - 1)
    draws = jax.random.bits(jax.random.fold_in(key, resample), (n,), jnp.uint64)
    tagged = jnp.where(resample > 0, draws & ~low, 0) | jnp.arange(n, dtype=jnp.uint64)
    return (jnp.sort(tagged, stable=False) & low).astype(jnp.int32)


def _total_without_tiles(K: Gram, L: Gram) -> Callable[[Array], Array] | None:
    """The sum of `K * L[order][:, order]` as a function, for few features or few points."""
    if _has_few_features(K, L):
        return functools.partial(_squared_covariance, K, L)
    if 2 * (n := len(K.diagonal)) ** 2 > policy().held_entries:
        return None
    # By symmetry, each point need only meet the half of the points that follow it on a circle.
    every, gaps = jnp.arange(n), jnp.arange(n // 2 + 1)
    band = jnp.take_along_axis(K.tile(every, every), (every[:, None] + gaps) % n, axis=1)
    band, held = band * jnp.where(2 * gaps % n == 0, 1, 2), L.tile(every, every)

    def total(order: Array) -> Array:
        circle = jnp.concatenate([order, order])

        # On a CPU a row at a time stays in the cache, which is three times faster than a tile.
        def row(i: Array) -> Array:
            partners = held[order[i]].at[jax.lax.dynamic_slice_in_dim(circle, i, len(gaps))]
            return band[i] @ partners.get(mode="promise_in_bounds", wrap_negative_indices=False)

        return map_each(row, every, policy().side_by_side).sum()

    return total


@on_float64_plans
def _permuted_hsic(
    x_plan: Plan, y_plan: Plan, X: Batch, Y: Batch, key: Array, number: int
) -> Ranked:
    K, L = Gram.of(x_plan, X, "X").centred(), Gram.of(y_plan, Y, "Y").centred()
    order_of, resamples = functools.partial(_order, key, n=count(X)), jnp.arange(number)
    if total := _total_without_tiles(K, L):
        one = lambda order: _statistic(K, L, order, total(order))
        statistics = jax.lax.map(lambda resample: one(order_of(resample)), resamples)
    else:
        orders = jax.lax.map(order_of, resamples)

        def totals(tile: Array, i: Array, j: Array) -> Array:
            return jax.lax.map(lambda order: jnp.vdot(tile, L.tile(order[i], order[j])), orders)

        sums = K.sum_over_tiles(totals, number)
        statistics = jax.lax.map(lambda own: _statistic(K, L, *own), (orders, sums))
    # The round-off of each matrix meets the other after that has been centred.
    x, y = jnp.abs(K.diagonal).mean(), jnp.abs(L.diagonal).mean()
    return rank(statistics, K.size * y + x * L.size + epsilon() * K.size * L.size)
