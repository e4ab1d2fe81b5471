"""Squared Euclidean distances: as fast as a matmul, and right where the matmul cancels."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.precision import epsilon, is_single
from kmjax._runtime.tiling import count, map_tiles, pairwise, take
from kmjax._runtime.transforms import (
    any_mapped,
    computed_once,
    detached,
    tangent_only,
    with_derivatives_of,
)

DIRECT_DIMENSIONS = 8  # up to here, direct differences cost no more than writing the result
_RUN = 16  # beyond, so many coordinates are written out in each step of a loop
_SMALL = 2**19  # below this n x m x d, the matmul does not repay its compile time
_FEW_POINTS = 8  # nor does it with fewer points than this on one side
_CENTRE_POINTS = 32  # the mean of so many points is as good a centre as that of all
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
    (n, dim), m = A.high.shape, len(B.high)
    is_steered = policy().steers_compiler and n * m > 2**16
    if not 0 < dim <= DIRECT_DIMENSIONS:
        reduce = jnp.prod if product else jnp.sum
        by_pairs = pairwise(lambda a, b: reduce(term(difference(a, b), *params)), A, B)
        if not (dim and is_steered and min(n, m) >= _RUN):
            return by_pairs
        return _reduce_in_runs(term, *detached((A, B, params)), product) + tangent_only(by_pairs)
    transpose: Callable[[Array], Array] = jnp.transpose
    if is_steered:
        # XLA fuses a plain transpose, and the slicing of a tile, into the loop over pairs, which
        # then does not vectorise and is 5 times slower. It does not fuse a matmul.
        transpose = functools.partial(jnp.inner, jnp.eye(dim), precision="highest")
    spread = [jnp.broadcast_to(param, dim) for param in params]
    rows, columns = jax.tree.map(transpose, (A, B))
    terms = _terms(term, rows, columns, spread)
    return functools.reduce(jnp.multiply if product else jnp.add, terms)


def _terms(
    term: Callable[..., Array], rows: Coordinates, columns: Coordinates, params: Sequence[Array]
) -> Iterator[Array]:
    """The matrix of each coordinate's term, for points whose coordinates lie along axis 0."""
    for i in range(count(rows)):
        u = difference(take(rows, (i, slice(None), None)), take(columns, (None, i)))
        yield term(u, *(param[i] for param in params))


def _reduce_in_runs(
    term: Callable[..., Array],
    A: Coordinates,
    B: Coordinates,
    params: Sequence[Array],
    product: bool,
) -> Array:
    """`reduce_coordinates` by a loop over runs of coordinates, each of which is written out.

    On a CPU that is vectorised over the pairs, and 2 to 5 times as fast as a reduction in each.
    Its derivatives would be slower.
    """
    dim, combine = A.high.shape[1], jnp.multiply if product else jnp.add
    runs = np.arange(-(-dim // _RUN) * _RUN).reshape(-1, _RUN)
    in_runs = lambda tree: jax.tree.map(lambda x: x.T[np.minimum(runs, dim - 1)], tree)
    shared = in_runs(B), [runs < dim, *in_runs([jnp.broadcast_to(x, dim) for x in params])]
    real_term = lambda u, is_real, *params: jnp.where(is_real, term(u, *params), int(product))

    def step(total: Array, run: Any) -> tuple[Array, None]:
        return combine(total, functools.reduce(combine, _terms(real_term, *run))), None

    def tile(A: Coordinates) -> Array:
        start = jnp.full((count(A), count(B)), float(product))
        return jax.lax.scan(step, start, (in_runs(A), *shared))[0]

    return map_tiles(tile, A, rows_per_tile(4 * count(B)))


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
    if n * m * dim <= _SMALL or min(n, m) < _FEW_POINTS:
        return reduce_coordinates(_scaled_square, A, B, scale)
    square = _Square.of(*detached((A, B, scale)), same=A is B)
    unsafe = jnp.asarray(True)
    if profile is not None:
        worst = square.roundoff * (_largest(square.a2) + _largest(square.b2))
        peak, fallen = detached(profile(worst * jnp.arange(2)))
        unsafe = any_mapped(~(peak - fallen <= _tolerance() * peak))
    if dim <= DIRECT_DIMENSIONS:
        value = reduce_coordinates(_scaled_square, square.A, square.B, square.scale)
    else:
        value = _mended(square, unsafe)
    return with_derivatives_of(_smooth_squares, value, A, B, scale, unsafe)


def _tolerance() -> float:
    """The most by which the matmul may move a kernel, as a share of its peak."""
    return 4e-6 if is_single() else 2e-13


def _largest(squares: Array) -> Array:
    """The largest that is not NaN."""
    return jnp.where(squares > 0, squares, 0).max()


class _Square(NamedTuple):
    """`|a - b|^2 = a2 + b2 - 2 a'b`, where `a` and `b` are the points, centred and then scaled."""

    A: Coordinates
    B: Coordinates
    scale: Array
    a: Array
    b: Array
    a2: Array
    b2: Array

    @staticmethod
    def of(A: Coordinates, B: Coordinates, scale: Array, same: bool = False) -> "_Square":
        sample = detached(B.high)[:: -(-len(B.high) // _CENTRE_POINTS)]
        mean, info = jnp.where(jnp.isfinite(sample), sample, 0).mean(0), jnp.finfo(sample.dtype)
        # Rounding the mean stops XLA from fusing its division into only some of its uses.
        centre = Coordinates(jax.lax.reduce_precision(mean, info.nexp, info.nmant - 1))
        a = difference(A, centre) * scale
        b = a if same else difference(B, centre) * scale
        return _Square(A, B, scale, a, b, jnp.sum(a * a, axis=1), jnp.sum(b * b, axis=1))

    @property
    def roundoff(self) -> float:
        """The error of the expansion, as a share of `a2 + b2`."""
        return (2 + math.sqrt(self.a.shape[1]) / 4) * epsilon()

    def products(self) -> Array:
        n, dim = self.a.shape
        mirrored = self.a is self.b and dim >= _MIRRORED and n >= 1024 and policy().steers_compiler
        return _mirrored_products(self.a) if mirrored else self.a @ self.b.T


def _smooth_squares(A: Coordinates, B: Coordinates, scale: Array, unsafe: Array) -> Array:
    """`squared_distances` in the form that gives its derivatives."""

    def expanded() -> Array:
        square = _Square.of(A, B, scale)
        return (square.a2[:, None] + square.b2) - 2 * square.products()

    direct = lambda s, t: jnp.sum(_scaled_square(difference(s, t), scale))
    return jax.lax.cond(unsafe, lambda: pairwise(direct, A, B), expanded)


def row_distances(F: Array, G: Array) -> Array:
    """The squared distances between the rows of two matrices, each to a relative error."""
    return squared_distances(*computed_once((Coordinates(F), Coordinates(G))), jnp.ones(()))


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


def point_hashes(points: Any) -> Array:
    """A hash of the bits of each point, for a tree of float arrays."""
    total = jnp.zeros(count(points), jnp.uint32)
    for part in jax.tree.leaves(points):
        bits = jax.lax.bitcast_convert_type(part, jnp.uint32).reshape(len(part), -1)
        bits *= (2 * jnp.arange(bits.shape[1], dtype=jnp.uint32) + 1) * jnp.uint32(0x9E3779B1)
        for shift in (16, 13):
            bits = (bits ^ (bits >> shift)) * jnp.uint32(0x85EBCA6B)
        total += bits.sum(axis=1, dtype=jnp.uint32)
    return total


def _mended(square: _Square, unsafe: Array) -> Array:
    """The expanded squares: 0 for equal points and, if `unsafe`, exact for close ones.

    The rows to mend overwrite their own products. All others are expanded last, so that XLA does
    that in the same pass over the matrix as the caller's profile.
    """
    A, B, scale, _, _, a2, b2 = square
    n, products = len(a2), square.products()
    step_rows = min(policy().repair_rows, n)
    left, right = point_hashes(A), point_hashes(B)
    # r^2 f'(r^2) < 0.4 f(0) for every profile f that is valid in all dimensions.
    closest = 0.4 * square.roundoff / _tolerance()

    def expand(products: Array, a2: Array, left: Array) -> tuple[Array, Array]:
        """Some rows of squares, and which of them are too close for the matmul."""
        norms = a2[:, None] + b2
        squares = norms - 2 * products
        equal = (left[:, None] == right) & (squares <= 8 * square.roundoff * norms)
        positive = jnp.maximum(squares, jnp.finfo(squares.dtype).tiny)
        return jnp.where(equal, 0, positive), ~equal & (squares < closest * norms)

    def mend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, mended = state
        # A row must not come twice, so the last step is filled up with indices past the end.
        rows = jax.lax.dynamic_slice_in_dim(queue, start, step_rows)
        own = lambda x: x.at[rows].get(mode="clip", wrap_negative_indices=False)
        squares, close = expand(own(mended), own(a2), own(left))
        exact = jax.vmap(lambda s: _scaled_square(difference(s, B), scale).sum(axis=1))
        squares = jnp.where(close, exact(jax.tree.map(own, A)), squares)
        return start + step_rows, mended.at[rows].set(squares, mode="drop")

    find = lambda: expand(products, a2, left)[1].any(axis=1)
    flagged = any_mapped(jax.lax.cond(unsafe, find, lambda: jnp.zeros(n, bool)))
    queue = jnp.sort(
        jnp.pad(jnp.where(flagged, jnp.arange(n), n), (0, step_rows), constant_values=n)
    )
    has_more = lambda state: queue[state[0]] < n
    mended = jax.lax.while_loop(has_more, mend, (jnp.zeros((), int), products))[1]
    return jnp.where(flagged[:, None], mended, expand(mended, a2, left)[0])
