"""From a statistic and its resamples to a p-value, for one kernel or several."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.holding import require_key
from kmjax._runtime.limits import positive_integer, require_memory
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import epsilon
from kmjax.kernel import Kernel, as_kernel

Kernels = Kernel | Sequence[Kernel]

# Two statistics tie if they differ by this many roundings of the terms that they are means of.
_TIED_ROUNDINGS = 64
# They also tie within this share of the resamples' spread, as a kernel may hold float32 code.
_TIED_SHARE = 1e-5


class KernelTest(NamedTuple):
    """The unbiased statistic, or one for each kernel of a list, and the one p-value."""

    statistic: Array
    pvalue: Array


class Ranked(NamedTuple):
    """A statistic and, for it and then each resample, how many of them are at least as large."""

    statistic: Array
    ranks: Array


def as_kernels(k: Kernels) -> tuple[list[Kernel], tuple[int, ...]]:
    """The kernels of a test, and the shape of their statistics."""
    if not isinstance(k, list | tuple):
        return [as_kernel(k)], ()
    if not k:
        raise ValueError("The list of kernels is empty. Give at least one.")
    return [as_kernel(one) for one in k], (len(k),)


def require_points(n: int, least: int, name: str) -> None:
    if n < least:
        raise ValueError(
            f"The unbiased statistic needs {least} or more points, but {name} has {n}."
        )


def num_columns(key: Array, num_resamples: int, n: int) -> int:
    """The number of resamples of `n` points with the sample itself, once they are checked."""
    require_key(key)
    shape = n, positive_integer(num_resamples, "num_resamples") + 1
    require_memory(shape, "The table of resamples", "Lower num_resamples.", dtype=jnp.int16)
    return shape[1]


def rank(statistics: Array, size: Array) -> Ranked:
    """Ranks the observed statistic, which is the first. `size` is that of the terms behind each."""
    require(jnp.isfinite(statistics), "The kernel is not finite at some pair of the points.")
    ordered = jnp.sort(statistics)
    spread = ordered[3 * (len(ordered) - 1) // 4] - ordered[len(ordered) // 4]
    slack = _TIED_ROUNDINGS * epsilon() * size + _TIED_SHARE * jnp.abs(spread)
    return Ranked(statistics[0], len(ordered) - jnp.searchsorted(ordered, statistics - slack))


@operation
def conclude(results: list[Ranked], shape: tuple[int, ...]) -> KernelTest:
    """The test from the ranks that the same resamples have under each kernel.

    A resample is as extreme as its best rank, and the sum of its ranks breaks ties. That treats
    the sample and its resamples alike, so the test keeps its level for any number of kernels.
    """
    assert len(results) == math.prod(shape)
    ranks = jnp.stack([result.ranks for result in results])
    best, total = ranks.min(axis=0), ranks.sum(axis=0)
    as_extreme = (best < best[0]) | ((best == best[0]) & (total <= total[0]))
    statistics = jnp.stack([result.statistic for result in results]).reshape(shape)
    return KernelTest(statistics, as_extreme.astype(float).mean())
