"""The maximum mean discrepancy between two samples, and its permutation test."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import checked
from kmjax._runtime.tiling import count
from kmjax.data.batches import Batch, Padded, as_batch, match
from kmjax.data.fields import Table, Unusable, is_field, standing_for, without_origins
from kmjax.data.points import as_points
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

_POOLED = "X followed by Y"


def mmd(k: Kernel, X: Any, Y: Any) -> Array:
    """The unbiased estimate of the squared maximum mean discrepancy between two samples.

    It is the mean of `k` over distinct pairs within `X`, plus that within `Y`, less twice that
    across them. It is differentiable, and may be negative.
    """
    return _mmd(as_kernel(k), *_samples(X, Y))


@checked
def mmd_test(k: Kernels, X: Any, Y: Any, key: Array, num_resamples: int = 999) -> KernelTest:
    """The permutation test that `X` and `Y` come from one distribution: `statistic` and `pvalue`.

    The statistic is `mmd`. A list of kernels gives one test, with a statistic for each.

    Examples:
        >>> X = np.linspace(0, 1, 30)
        >>> round(float(km.mmd_test(km.RBF(), X, X + 2, jax.random.key(0)).pvalue), 4)
        0.001
    """
    (kernels, shape), (X, Y) = as_kernels(k), _samples(X, Y)
    columns = num_columns(key, num_resamples, count(X) + count(Y))
    return conclude([_permuted_mmd(one, X, Y, key, columns) for one in kernels], shape)


def _samples(X: Any, Y: Any) -> tuple[Batch, Batch]:
    X, Y = as_batch(X), as_batch(Y)
    require_points(count(X), 2, "X")
    require_points(count(Y), 2, "Y")
    return X, match(Y, X)


def _pooled(X: Batch, Y: Batch) -> Batch:
    """One batch of the points of two that match."""

    def join(x: Any, y: Any) -> Any:
        if isinstance(x, Padded):
            lengths = np.maximum(x.mask.shape[1:], y.mask.shape[1:])
            return Padded(*map(_pooled, _lengthened(x, lengths), _lengthened(y, lengths)))
        if isinstance(x, Table) and isinstance(y, Table):
            return Table.of_columns(_pooled(x.columns, y.columns), x.names, x.is_nested)
        if unusable := [field for field in (x, y) if isinstance(field, Unusable)]:
            return Unusable(jnp.zeros(count(x) + count(y)), unusable[0].reason)
        first, second = without_origins(as_points((x, y)))
        joined = jnp.concatenate([first, second.reshape(len(second), *first.shape[1:])])
        return standing_for(joined, x, y)

    is_whole = lambda x: is_field(x) or isinstance(x, Padded)
    (left, structure), right = jax.tree.flatten(X, is_whole), jax.tree.leaves(Y, is_whole)
    return jax.tree.unflatten(structure, map(join, left, right))


def _lengthened(batch: Padded, lengths: np.ndarray) -> Padded:
    added = [(0, 0), *((0, extra) for extra in lengths - batch.mask.shape[1:])]
    return jax.tree.map(lambda x: jnp.pad(x, added + [(0, 0)] * (x.ndim - len(added))), batch)


def _statistic(n: int, m: int, within_x: Array, within_y: Array, across: Array) -> Array:
    """The statistic from the sums of the kernel over distinct pairs."""
    return within_x / (n * (n - 1.0)) + within_y / (m * (m - 1.0)) - 2 * across / float(n * m)


@on_float64_plans
def _mmd(plan: Plan, X: Batch, Y: Batch) -> Array:
    n, m, gram = count(X), count(Y), Gram.of(plan, _pooled(X, Y), _POOLED)
    # Centring changes no value. With features it costs little, and a large offset then drops out.
    gram = gram if gram.mean is None else gram.centred()
    in_x = jnp.arange(n + m) < n
    x, y, both = gram.quadratic(jnp.stack([in_x, ~in_x, jnp.ones_like(in_x)], axis=1))
    within = x - gram.diagonal[:n].sum(), y - gram.diagonal[n:].sum()
    return _statistic(n, m, *within, (both - x - y) / 2)


def _splits(key: Array, n: int, m: int, columns: int) -> Array:
    """Columns that each mark `n` of `n + m` points: the first `n`, and then random ones.

    Each point is taken with the chance that the open places leave it, which needs no sort.
    """

    def visit(open_places: Array, point: Array) -> tuple[Array, Array]:
        draws = jax.random.uniform(jax.random.fold_in(key, point), (columns,))
        taken = (draws * (n + m - point) < open_places).at[0].set(point < n)
        return open_places - taken, taken

    return jax.lax.scan(visit, jnp.full(columns, n, int), jnp.arange(n + m))[1]


@on_float64_plans
def _permuted_mmd(plan: Plan, X: Batch, Y: Batch, key: Array, columns: int) -> Ranked:
    n, m, gram = count(X), count(Y), Gram.of(plan, _pooled(X, Y), _POOLED).centred()
    in_x = _splits(key, n, m, columns)
    # The rows sum to 0, so the sums within X, within Y and across differ only in their sign.
    total, trace = gram.quadratic(in_x), gram.trace(in_x)
    statistics = _statistic(n, m, total - trace, total - (gram.diagonal.sum() - trace), -total)
    return rank(statistics, gram.size)
