"""The typical distance between points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.distances import difference
from kmjax._linalg.special import polar
from kmjax._runtime.checks import require, require_finite
from kmjax._runtime.operations import operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax.data.batches import Batch, as_batch
from kmjax.data.points import coordinates

# These are all the pairs of 2,048 points. As many random ones find the median to about 0.1%.
_MOST_PAIRS = 2**21


def median_distance(X: Any) -> Array:
    """The median Euclidean distance between two points of `X`: the usual starting lengthscale.

    Beyond 2,048 points it is that of two million random pairs, the same ones in every call. If
    most pairs coincide, it is the median over the others, so it is always positive.
    """
    if count(X := as_batch(X)) < 2:
        raise ValueError(f"median_distance needs at least two points, got {count(X)}.")
    return _median_distance(X)


def _pairs(n: int) -> tuple[Array, Array]:
    """The indices of all pairs of `n` points, or of random ones if those are too many."""
    if (total := n * (n - 1) // 2) <= _MOST_PAIRS:
        gap, first = jnp.divmod(jnp.arange(total), n)
    else:
        draws = jax.random.bits(jax.random.key(0), (2, _MOST_PAIRS), jnp.uint32)
        gap, first = draws[0] % (n - 1), draws[1] % n
    return first, (first + gap + 1) % n


@operation
def _median_distance(X: Batch) -> Array:
    A = coordinates(X)
    require_finite(A.high, "X")
    lengths = lambda pairs: polar(difference(take(A, pairs[0]), take(A, pairs[1])))[0]
    distances = jnp.sort(map_tiles(lengths, _pairs(count(X)), rows_per_tile(A.high.shape[1])))
    total, zeros = len(distances), jnp.sum(distances == 0)
    require(zeros < total, "The points of X are all the same, so they have no typical distance.")
    start = jnp.where(2 * zeros > total, zeros, 0)
    return distances[(start + total - 1) // 2] / 2 + distances[(start + total) // 2] / 2
