"""The kernel Stein discrepancy between a sample and a model, and its wild bootstrap test."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import checked
from kmjax._runtime.policy import policy
from kmjax._runtime.tiling import count, map_each
from kmjax.data.batches import Batch, as_batch
from kmjax.kernel import Kernel, as_kernel, on_float64_plans
from kmjax.kernels.tying import untied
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
from kmjax.stats.stein import AsDiscrepancy, Stein


@checked
def ksd(stein: Kernel, X: Any) -> Array:
    """The unbiased estimate of the squared kernel Stein discrepancy between `X` and a model.

    It is the mean of the `Stein` kernel over distinct pairs. It is differentiable, and may be
    negative. Its minimum over theta estimates a model without its normaliser.
    """
    return _ksd(_as_stein(stein, is_tested=False), _sample(X))


@checked
def stein_test(stein: Kernels, X: Any, key: Array, num_resamples: int = 999) -> KernelTest:
    """The wild bootstrap test that `X` comes from a `Stein` kernel's model: `statistic`, `pvalue`.

    The statistic is `ksd`. A list of kernels gives one test, with a statistic for each.
    """
    (kernels, shape), X = as_kernels(stein), _sample(X)
    columns = num_columns(key, num_resamples, count(X))
    steins = [_as_stein(k, is_tested=True) for k in kernels]
    return conclude([_flipped_ksd(k, X, key, columns) for k in steins], shape)


def _sample(X: Any) -> Batch:
    require_points(count(X := as_batch(X)), 2, "X")
    return X


def _as_stein(k: Kernel, is_tested: bool) -> Kernel:
    is_stein = lambda x: isinstance(x, Stein)
    if not any(map(is_stein, jax.tree.leaves(untied(as_kernel(k)), is_stein))):
        raise TypeError(
            f"Expected a Stein kernel, which holds the model, got {type(k).__name__}. Make one "
            "with km.Stein(k, log_density, theta)."
        )
    return AsDiscrepancy(k, is_tested)


def _statistics(gram: Gram, signs: Array) -> Array:
    return (gram.quadratic(signs) - gram.diagonal.sum()) / (len(signs) * (len(signs) - 1.0))


@on_float64_plans
def _ksd(plan: Plan, X: Batch) -> Array:
    return _statistics(Gram.of(plan, X, "X"), jnp.ones((count(X), 1)))[0]


@on_float64_plans
def _flipped_ksd(plan: Plan, X: Batch, key: Array, columns: int) -> Ranked:
    def signs(point: Array) -> Array:
        return (
            jax.random.rademacher(jax.random.fold_in(key, point), (columns,), jnp.int8).at[0].set(1)
        )

    gram = Gram.of(plan, X, "X")
    flips = map_each(signs, jnp.arange(count(X)), policy().side_by_side)
    return rank(_statistics(gram, flips), gram.size)
