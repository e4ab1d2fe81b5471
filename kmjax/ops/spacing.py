"""The typical distance between points."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.distances import Coordinates, difference
from kmjax._linalg.special import polar
from kmjax._runtime.checks import require, require_finite
from kmjax._runtime.operations import operation
from kmjax._runtime.policy import policy
from kmjax._runtime.tiling import count, map_each, take
from kmjax.data.batches import Batch, as_batch
from kmjax.data.points import coordinates

# These are all the pairs of 2,048 points. As many random ones find the median to about 0.1%.
_MOST_PAIRS = 2**21
# Random pairs are made from points with up to so many coordinates in all, or from so many points.
_MOST_ENTRIES, _LEAST_POINTS = 2**23, 4096


def median_distance(X: Any) -> Array:
    """The median Euclidean distance between two points of `X`: the usual starting lengthscale.

    Beyond 2,048 points it is that of two million random pairs, the same ones in every call. If
    most pairs coincide, it is the median over the others, so it is always positive.
    """
    if count(X := as_batch(X)) < 2:
        raise ValueError(f"median_distance needs at least two points, got {count(X)}.")
    return _median_distance(X)


def _distances(A: Coordinates) -> Array:
    """The distances of all pairs of points, or of random ones if those are too many.

    The points stand in a circle, and each meets those that follow it.
    """
    n, width = count(A), max(A.high.shape[1], 1)
    if (total := n * (n - 1) // 2) > _MOST_PAIRS:
        room = np.clip(_MOST_ENTRIES // width, _LEAST_POINTS, _MOST_PAIRS)
        total, n = _MOST_PAIRS, min(n, int(room))
        A = take(A, np.random.default_rng(0).choice(count(A), n, replace=False))
    circle = jax.tree.map(lambda x: jnp.vstack([x, x]), A)

    def lengths(gap: Array) -> Array:
        partners = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, gap, n), circle)
        return polar(difference(A, partners))[0]

    gaps = 1 + jnp.arange(math.ceil(total / n))
    return map_each(lengths, gaps, max(policy().tile_entries // (n * width), 1)).ravel()[:total]


def _ranked(values: Array, rank: Array) -> Array:
    """`sort(values)[rank]` for numbers of at least 0, by bisection on their bits.

    On a CPU that is some twenty times as quick as XLA's sort.
    """
    bits = jax.lax.stop_gradient(values).view(f"i{values.dtype.itemsize}")

    def refine(i: Array, found: Array) -> Array:
        trial = found | (1 << (8 * bits.dtype.itemsize - 2 - i)).astype(bits.dtype)
        return jnp.where(jnp.sum(bits < trial, dtype=values.dtype) <= rank, trial, found)

    found = jax.lax.fori_loop(0, 8 * bits.dtype.itemsize - 1, refine, jnp.zeros((), bits.dtype))
    return jnp.where(bits <= found, values, 0).max()


@operation
def _median_distance(X: Batch) -> Array:
    A = coordinates(X)
    require_finite(A.high, "X")
    distances = _distances(A)
    total, zeros = len(distances), jnp.sum(distances == 0)
    require(zeros < total, "The points of X are all the same, so they have no typical distance.")
    start = jnp.where(2 * zeros > total, zeros, 0)
    middle = jnp.stack([start + total - 1, start + total]) // 2
    return jnp.sum(jax.lax.map(functools.partial(_ranked, distances), middle) / 2)
