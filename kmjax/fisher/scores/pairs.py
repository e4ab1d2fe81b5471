"""Inner products and distances between the scores of two batches, for one leaf of theta.

There are two ways. Gram matrices of the factors cost the product of the two numbers of positions,
and win for short sequences. Otherwise the scores are multiplied out, one strip at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.distances import row_distances
from kmjax._linalg.products import row_products
from kmjax._runtime.policy import policy
from kmjax._runtime.precision import floats
from kmjax._runtime.tiling import count, map_tiles
from kmjax._runtime.transforms import safe_rsqrt
from kmjax.fisher.scores.layouts import Layout, Strip, fold_strips
from kmjax.fisher.scores.records import (
    TRAFFIC,
    Dense,
    Factored,
    Record,
    term_products,
    times_matrices,
    total,
    written_out,
)


def products(a: Record, b: Record, scale: Array) -> Array:
    """The (n, m) inner products of the scores, each times one scale or one for each entry."""
    n, m = count(a), count(b)
    if isinstance(a, Dense) and isinstance(b, Factored):
        return products(b, a, scale).T
    if scale.ndim == 0 and isinstance(a, Factored):
        if isinstance(b, Dense) and a.is_thin(m):
            return scale**2 * _through_matrices(a, b)
        if isinstance(b, Factored) and a.layout == b.layout:
            to_multiply_out = n * (a.positions + TRAFFIC) + m * (b.positions + TRAFFIC)
            if n * m * a.pair_cost(b) <= a.size * (to_multiply_out + n * m):
                pairs = a.layout.shape[0] * a.positions * b.positions * m
                limit = max(policy().strip_entries // max(pairs, 1), 256 // a.positions, 1)
                return scale**2 * map_tiles(lambda x: term_products(x, b.terms), a.terms, limit)
    if scale.ndim == 0:
        return scale**2 * _by_strips(row_products, a, b, None)
    return _by_strips(row_products, a, b, scale)


def squared_distances(a: Record, b: Record, scale: Array) -> Array:
    """The (n, m) squared distances between the scaled scores, which do not cancel."""
    if scale.ndim:
        return _by_strips(row_distances, a, b, scale)
    if isinstance(a, Factored) and isinstance(b, Factored) and a.layout == b.layout:
        is_one_matrix = a.layout.shape[0] == 1
        if is_one_matrix and a.is_outer_product and b.is_outer_product:
            return scale**2 * _between_outer_products(a, b)
    return scale**2 * _by_strips(row_distances, a, b, None)


def _by_strips(
    of_rows: Callable[[Array, Array], Array], a: Record, b: Record, scale: Array | None
) -> Array:
    """The sum over the strips of a function of two matrices with a row for each point."""
    layouts = [x.layout for x in (a, b) if isinstance(x, Factored)]
    if not layouts:
        return of_rows(*(floats(x.matrix()) * (1 if scale is None else scale) for x in (a, b)))
    layout = layouts[0]
    first, second = _reader(a, layout), _reader(b, layout)
    scales = None if scale is None else layout.view(scale[None])

    def add(sums: Array, strip: Strip) -> Array:
        factor = None if scales is None else strip.of_rows(scales)
        if layout.shape[1] % strip.height:
            factor = strip.is_new[:, None] * (1 if factor is None else factor)
        parts = (
            read(strip) if factor is None else read(strip) * factor for read in (first, second)
        )
        return sums + of_rows(*(jax.lax.collapse(x, 1) for x in parts))

    return fold_strips(add, jnp.zeros((count(a), count(b))), layout, count(a) + count(b))


def _reader(record: Record, layout: Layout) -> Callable[[Strip], Array]:
    """What gives the strips of a record. Sequences of another length may have another layout."""
    if isinstance(record, Factored) and record.layout == layout:
        return record.strip
    matrices = layout.view(record.matrix())
    return lambda strip: floats(strip.of_rows(matrices))


def _through_matrices(a: Factored, b: Dense) -> Array:
    """`left' B right` for each matrix B of `b`, which multiplies out nothing."""

    def column(B: Array) -> Array:
        terms = (times_matrices(left, floats(B)) * written_out(right) for left, right in a.terms)
        return total(x.sum(axis=(1, 2, 3)) for x in terms)

    return jax.lax.map(jax.checkpoint(column, prevent_cse=False), a.layout.view(b.values)).T


def _between_outer_products(a: Factored, b: Factored) -> Array:
    """The squared distances from the lengths and the angles of the factors."""
    sides = zip(a.terms[0], b.terms[0], strict=True)
    (s, t, left), (u, v, right) = (_polar(*(written_out(x)[:, 0, 0] for x in xs)) for xs in sides)
    first, second = (s * u)[:, None], t * v
    return (first - second) ** 2 + first * second * (left + right - left * right / 2)


def _polar(A: Array, B: Array) -> tuple[Array, Array, Array]:
    """The lengths of the rows of each, and the squared distances between their directions."""
    U, V = (X * safe_rsqrt(jnp.sum(X * X, axis=1, keepdims=True)) for X in (A, B))
    return jnp.sum(U * A, axis=1), jnp.sum(V * B, axis=1), row_distances(U, V)
