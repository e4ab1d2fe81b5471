"""Squared Euclidean distances: as fast as a matmul, and right where the matmul cancels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.policy import policy
from kmjax._runtime.precision import epsilon, is_single
from kmjax._runtime.tiling import count, pairwise, take
from kmjax._runtime.transforms import any_mapped, tangent_only

DIRECT_DIMENSIONS = 8  # up to here, direct differences cost no more than writing the result
_SMALL = 2**19  # below this n x m x d, the matmul does not repay its compile time
_MIRRORED = 512  # from this dimension, half a matmul in tiles beats a whole one on a CPU


class Coordinates(NamedTuple):
    """Points as vectors `high + low`. `low` holds what rounding to `high` lost, if anything."""

    high: Array
    low: Array | None = None


def difference(a: Coordinates, b: Coordinates) -> Array:
    """`a - b`, to a relative error of one rounding. Scale after this, never before."""
    u = a.high - b.high
    if a.low is None and b.low is None:
        return u
    return u + ((0 if a.low is None else a.low) - (0 if b.low is None else b.low))


def reduce_coordinates(
    term: Callable[..., Array],
    A: Coordinates,
    B: Coordinates,
    *params: Array,
    product: bool = False,
) -> Array:
    """The matrix of the sum (or product) over coordinates of `term(a - b, *params)`.

    `term` is elementwise, and each of `params` is one number or one per coordinate.
    """
    dim = A.high.shape[1]
    if not 0 < dim <= DIRECT_DIMENSIONS:
        reduce = jnp.prod if product else jnp.sum
        return pairwise(lambda a, b: reduce(term(difference(a, b), *params)), A, B)
    transpose: Callable[[Array], Array] = jnp.transpose
    if policy().steers_compiler and len(A.high) * len(B.high) > 2**16:
        # XLA fuses a plain transpose, and the slicing of a tile, into the loop over pairs, which
        # then does not vectorise and is 5 times slower. It does not fuse a matmul.
        transpose = functools.partial(jnp.inner, jnp.eye(dim), precision="highest")
    rows, columns = jax.tree.map(transpose, (A, B))
    terms = (
        term(
            difference(take(rows, (i, slice(None), None)), take(columns, (None, i))),
            *(jnp.broadcast_to(param, dim)[i] for param in params),
        )
        for i in range(dim)
    )
    return functools.reduce(jnp.multiply if product else jnp.add, terms)


def squared_distances(
    A: Coordinates, B: Coordinates, scale: Array, profile: Callable[[Array], Array] | None = None
) -> Array:
    """The matrix of `sum((scale * (a - b)) ** 2)`, exactly 0 for equal points.

    Large problems expand the square into a matmul, which errs by a few roundings of the points'
    squared norms. That passes if it cannot move `profile`, the convex function of the result that
    the caller wants, by more than a tolerance. If it can, or without a `profile`, the pairs that
    are too close for the matmul are found and done again by direct differences.
    """
    (n, dim), m = A.high.shape, len(B.high)
    direct = lambda A, B, scale: reduce_coordinates(_scaled_square, A, B, scale)
    if n * m * dim <= _SMALL or min(n, m) < 8:
        return direct(A, B, scale)

    # Rounding the mean stops XLA from fusing its division into only some of its uses.
    mean, info = jax.lax.stop_gradient(_finite(B.high).mean(axis=0)), jnp.finfo(B.high.dtype)
    centre = Coordinates(jax.lax.reduce_precision(mean, info.nexp, info.nmant - 1))
    a, b = difference(A, centre) * scale, difference(B, centre) * scale
    a2, b2 = jnp.sum(a * a, axis=1), jnp.sum(b * b, axis=1)
    expand = lambda products: (a2[:, None] + b2) - 2 * products

    roundoff = (2 + math.sqrt(dim) / 4) * epsilon()
    tolerance = 4e-6 if is_single() else 2e-13
    unsafe = jnp.asarray(True)
    if profile is not None:
        worst = roundoff * (jnp.nanmax(a2) + jnp.nanmax(b2))
        peak, fallen = jax.lax.stop_gradient(profile(jnp.stack([0 * worst, worst])))
        unsafe = any_mapped(~(peak - fallen <= tolerance * peak))

    fixed = jax.lax.stop_gradient
    if dim <= DIRECT_DIMENSIONS:
        value = direct(*fixed((A, B, scale)))
    else:
        # r^2 f'(r^2) < 0.4 f(0) for every profile f that is valid in all dimensions.
        closest = 0.4 * roundoff / tolerance
        mirrored = A is B and dim >= _MIRRORED and n >= 1024 and policy().steers_compiler
        squares = expand(_mirrored_products(fixed(a)) if mirrored else a @ b.T)
        value = _repair(*fixed((squares, a2, b2, A, B, scale)), unsafe, roundoff, closest)
    tiled = lambda: pairwise(lambda s, t: jnp.sum(_scaled_square(difference(s, t), scale)), A, B)
    return value + tangent_only(jax.lax.cond(unsafe, tiled, lambda: expand(a @ b.T)))


def row_distances(F: Array, G: Array) -> Array:
    """The squared distances between the rows of two matrices, each to a relative error."""
    return squared_distances(Coordinates(F), Coordinates(G), jnp.ones(()))


def _scaled_square(u: Array, scale: Array) -> Array:
    return jnp.square(u * scale)


def _mirrored_products(a: Array, side: int = 256) -> Array:
    """`a @ a.T`, from the tiles on and above the diagonal. The last tile overlaps its neighbour."""
    starts = np.minimum(np.arange(0, len(a), side), len(a) - side)
    rows = lambda start: jax.lax.dynamic_slice_in_dim(a, start, side)

    def fill(products: Array, corner: Array) -> tuple[Array, None]:
        i, j = corner
        tile = rows(i) @ rows(j).T
        products = jax.lax.dynamic_update_slice(products, tile, (i, j))
        return jax.lax.dynamic_update_slice(products, tile.T, (j, i)), None

    corners = jnp.asarray(starts[np.transpose(np.triu_indices(len(starts)))])
    return jax.lax.scan(fill, jnp.zeros((len(a), len(a))), corners)[0]


def _finite(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def fingerprints(points: Any) -> Array:
    """A hash of the bits of each point, for a tree of float arrays."""
    total = jnp.zeros(count(points), jnp.uint32)
    for part in jax.tree.leaves(points):
        bits = jax.lax.bitcast_convert_type(part, jnp.uint32).reshape(len(part), -1)
        bits *= (2 * jnp.arange(bits.shape[1], dtype=jnp.uint32) + 1) * jnp.uint32(0x9E3779B1)
        for shift in (16, 13):
            bits = (bits ^ (bits >> shift)) * jnp.uint32(0x85EBCA6B)
        total += bits.sum(axis=1, dtype=jnp.uint32)
    return total


def _repair(
    squares: Array,
    a2: Array,
    b2: Array,
    A: Coordinates,
    B: Coordinates,
    scale: Array,
    unsafe: Array,
    roundoff: float,
    closest: float,
) -> Array:
    """Mend the matmul's `squares`: 0 for equal points and, if `unsafe`, exact for close ones."""
    n = len(squares)
    step_rows = min(policy().repair_rows, n)
    left, right = fingerprints(A), fingerprints(B)
    equal = (left[:, None] == right) & (squares <= 16 * roundoff * b2)
    squares = jnp.where(equal, 0, jnp.maximum(squares, jnp.finfo(squares.dtype).tiny))
    close = lambda squares, a2: (squares > 0) & (squares < closest * (a2[:, None] + b2))

    def mend(step: Array, squares: Array) -> Array:
        rows = jax.lax.dynamic_slice_in_dim(order, step * step_rows, step_rows)
        exact = jax.vmap(lambda s: _scaled_square(difference(s, B), scale).sum(axis=1))
        old = squares[rows]
        return squares.at[rows].set(jnp.where(close(old, a2[rows]), exact(take(A, rows)), old))

    flagged = any_mapped(
        jax.lax.cond(unsafe, lambda: close(squares, a2).any(axis=1), lambda: jnp.zeros(n, bool))
    )
    (order,) = jnp.nonzero(flagged, size=n)
    return jax.lax.fori_loop(0, -(-flagged.sum() // step_rows), mend, squares)
