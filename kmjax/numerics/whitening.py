"""The inverse square root of an information matrix that may be singular or badly scaled.

With D the root of the diagonal of I, the whitener is `W = D^-1 (D^-1 I D^-1)^(+1/2)`. `W W'` is a
generalised inverse of I that ignores the units of the parameters, and W is smooth in I, so the
features `score @ W` have true derivatives, where an eigenbasis would jump.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.numerics.tiling import fold_tiles, rows_per_tile, sum_tiles
from kmjax.numerics.transforms import any_mapped, epsilon, safe_rsqrt, tangent_only

_GAINS = (1.0, 0.7371, 0.5843)
_NOISE = 0.05  # a direction with a larger share of round-off holds no information
_QR_WORK = 2**28  # up to this length x size^2, QR is quick enough to be the only route


def tile_rows(size: int) -> int:
    """The rows in a tile of scores. All nodes of a small model fit one, which compiles faster."""
    return max(rows_per_tile(size), 2**15 // size)


class Rows(NamedTuple):
    """The weighted scores behind `I = sum(weight * outer(score, score))`, made tile by tile.

    `tile(indices, gain)` gives the scores and the weights. The scores must come from a backward
    pass seeded with `gain` and then divided by it: another gain rounds differently, which shows
    how much of a score is round-off.
    """

    length: int
    size: int
    tile: Callable[[Array, Array | float], tuple[Array, Array]]

    def weighted(self, indices: Array, real: Array) -> tuple[Array, Array]:
        scores, weights = self.tile(indices, 1.0)
        return scores, jnp.where(real, weights, 0)

    def sum(self, fn: Callable[[Array, Array], Array], shape: tuple[int, ...]) -> Array:
        """The sum over tiles of `fn(scores, weights)`, differentiable in bounded memory."""
        term = lambda indices, real: fn(*self.weighted(indices, real))
        return sum_tiles(term, jnp.zeros(shape), self.length, tile_rows(self.size))


class Whitener(NamedTuple):
    """`factor` (W) and `information` (I), both matrices or both diagonals, with figures on them."""

    factor: Array
    information: Array
    rank: Array
    mean: Array  # the weighted mean score
    bad_row: Array  # the first row that is not finite, or the number of rows
    roundoff: Array  # the largest share of round-off in a direction that was kept


class _Spectrum(NamedTuple):
    """`I = D V diag(values^2) V' D`, with D = `scales` and V = `vectors`."""

    scales: Array
    values: Array
    vectors: Array


def whiten_rows(rows: Rows, damping: Array | float) -> Whitener:
    """The whitener of `I + damping * identity`."""
    size = rows.size
    frozen = rows._replace(tile=lambda *args: jax.lax.stop_gradient(rows.tile(*args)))
    ridge = jax.lax.stop_gradient(damping) * jnp.eye(size)
    probe, noise = _probe(frozen)

    def by_qr() -> tuple[_Spectrum, Array, Array]:
        R, mean, bad_row = _scan(frozen, _add_root, jnp.sqrt(ridge), max(tile_rows(size), size))
        scales = _signal(_norms(R), noise)
        _, values, vectors = jnp.linalg.svd(R * _inverse(scales))
        return _Spectrum(scales, values, vectors.T), mean, bad_row

    if rows.length * size**2 <= _QR_WORK:
        spectrum, mean, bad_row = by_qr()
    else:
        # Forming I is several times faster than QR, but squares the condition number. It serves
        # if each direction is either well resolved or, in the probe's scores, plainly absent.
        total, mean, bad_row = _scan(frozen, _add_square, ridge, rows_per_tile(size))
        total = jnp.triu(total) + jnp.triu(total, 1).T
        scales = _signal(jnp.sqrt(jnp.diag(total)), noise)
        squares, vectors = _eigh(total, scales)
        strong = squares > epsilon() ** (0.55 if epsilon() > 1e-10 else 0.35) * squares[-1]
        seen = _norms(probe @ (_inverse(scales)[:, None] * vectors))
        absent = (seen < 500 * epsilon()) & (squares < 10 * epsilon() * squares[-1])
        absent &= (jax.lax.stop_gradient(damping) == 0) | (scales @ jnp.abs(vectors) == 0)
        quick = _Spectrum(scales, jnp.sqrt(jnp.where(strong, squares, 0)), vectors)
        doubtful = any_mapped(~jnp.all(strong | absent) | ~jnp.isfinite(total).all())
        spectrum = jax.lax.cond(doubtful, lambda: by_qr()[0], lambda: quick)

    resolved = spectrum.values > 16 * epsilon() * spectrum.values.max()
    share = _norms(noise @ _basis(spectrum, resolved))
    keep = resolved & (share < _NOISE)

    def times_information(left: Array) -> Array:
        return (
            rows.sum(lambda S, w: (w[:, None] * (S @ left)).T @ S, (size, size)) + damping * left.T
        )

    factor = _factor(spectrum, keep, times_information, _diagonal(rows) + damping)
    root = spectrum.values[:, None] * spectrum.vectors.T * spectrum.scales
    information = root.T @ root + tangent_only(times_information(jnp.eye(size)))
    return Whitener(factor, information, keep.sum(), mean, bad_row, jnp.max(share * keep))


def whiten_diagonal(rows: Rows, damping: Array | float) -> Whitener:
    """The whitener of the diagonal of `I + damping * identity`."""
    frozen = rows._replace(tile=lambda *args: jax.lax.stop_gradient(rows.tile(*args)))
    add = lambda total, S: total + jnp.sum(S * S, axis=0)
    total, mean, bad_row = _scan(frozen, add, jnp.zeros(rows.size), rows_per_tile(rows.size))
    total += tangent_only(_diagonal(rows)) + damping
    noise = _probe(frozen)[1]
    keep = _signal(jnp.sqrt(jax.lax.stop_gradient(total)), noise) > 0
    factor = safe_rsqrt(jnp.where(keep, total, 0))
    return Whitener(factor, total, keep.sum(), mean, bad_row, jnp.max(_norms(noise) * factor))


def whiten_matrix(information: Array) -> tuple[Array, Array]:
    """The factor W of a given symmetric positive semi-definite matrix, and its rank."""
    information = (information + information.T) / 2
    fixed = jax.lax.stop_gradient(information)
    scales = jnp.sqrt(jnp.diag(fixed))
    squares, vectors = _eigh(fixed, scales)
    keep = squares > max(len(fixed), 10) * epsilon()
    spectrum = _Spectrum(scales, jnp.sqrt(jnp.where(keep, squares, 0)), vectors)
    times_information = lambda left: left.T @ information
    return _factor(spectrum, keep, times_information, jnp.diag(information)), keep.sum()


def _inverse(x: Array) -> Array:
    return jnp.where(x > 0, 1 / jnp.where(x > 0, x, 1), 0)


def _norms(M: Array) -> Array:
    """The norms of the columns, without underflow or overflow."""
    largest = jnp.abs(M).max(axis=0)
    return largest * jnp.linalg.norm(M * _inverse(largest), axis=0)


def _signal(scales: Array, noise: Array) -> Array:
    """`scales`, with 0 for each parameter whose score is only round-off."""
    return jnp.where(_norms(noise) < _NOISE * scales, scales, 0)


def _eigh(information: Array, scales: Array) -> tuple[Array, Array]:
    inverse = _inverse(scales)
    return jnp.linalg.eigh(jnp.nan_to_num(information * inverse * inverse[:, None]))


def _diagonal(rows: Rows) -> Array:
    return rows.sum(lambda S, w: w @ (S * S), (rows.size,))


def _add_square(total: Array, S: Array) -> Array:
    """Add the upper triangle of `S'S`, in three strips, which saves a third of the work."""
    edges = [len(total) * i // 3 for i in range(4)]
    for start, stop in itertools.pairwise(edges):
        total = total.at[start:stop, start:].add(S[:, start:stop].T @ S[:, start:])
    return total


def _add_root(R: Array, S: Array) -> Array:
    """The triangular root of `R'R + S'S`.

    The rows are reduced in short blocks first. Over many equal rows, as categories give, the
    round-off of one long QR grows until it passes for a direction with information.
    """
    size = len(R)
    block = max(256, 8 * size)
    if len(S) > block:
        S = jnp.pad(S, [(0, -len(S) % block), (0, 0)]).reshape(-1, block, size)
        S = jnp.linalg.qr(S, mode="r").reshape(-1, size)
    return jnp.linalg.qr(jnp.concatenate([R, S]), mode="r")


def _probe(rows: Rows) -> tuple[Array, Array]:
    """Some rows from all over, scaled up to stand for all, and the round-off in them."""
    # Most slots of an adaptive rule have no weight, so a small model is probed more densely.
    number = min(rows.length, max(min(512, rows_per_tile(rows.size)), 2**15 // rows.size))
    indices = jnp.arange(number)
    if number < rows.length:
        # The golden ratio jitters the stride, so that it cannot fall in step with the rows.
        jittered = (indices + (indices * 0.618034) % 1) * (rows.length / number)
        indices = jnp.minimum(jittered.astype(int), rows.length - 1)
    scores, weights = jax.vmap(lambda gain: rows.tile(indices, gain))(jnp.array(_GAINS))
    scaled = scores * jnp.sqrt(weights * (rows.length / number))[:, :, None]
    scaled = jnp.where(jnp.isfinite(scaled), scaled, 0)
    return scaled[0], (scaled[1:] - scaled[0]).reshape(-1, rows.size) / 2


def _scan(
    rows: Rows, absorb: Callable[[Array, Array], Array], start: Array, limit: int
) -> tuple[Array, Array, Array]:
    """Fold `absorb` over the root-weighted scores; also their mean, and the first bad row."""

    def step(state: tuple[Array, ...], indices: Array, real: Array) -> tuple[Array, ...]:
        total, mean, bad_row = state
        scores, weights = rows.weighted(indices, real)
        roots = jnp.sqrt(weights)
        scaled = scores * roots[:, None]
        good = jnp.isfinite(scaled @ jnp.zeros(rows.size))
        bad_row = jnp.minimum(bad_row, jnp.where(good, rows.length, indices).min())
        return absorb(total, scaled), mean + roots @ scaled, bad_row

    state: tuple[Array, ...] = (start, jnp.zeros(rows.size), jnp.asarray(rows.length, int))
    total, mean, bad_row = fold_tiles(step, state, rows.length, limit)
    return jnp.where(bad_row < rows.length, 0, total), mean, bad_row


def _basis(spectrum: _Spectrum, keep: Array) -> Array:
    """B with `B' I B = diag(keep)`."""
    scales, values, vectors = spectrum
    return _inverse(scales)[:, None] * vectors * _inverse(jnp.where(keep, values, 0))


def _factor(
    spectrum: _Spectrum, keep: Array, times_information: Callable[[Array], Array], diagonal: Array
) -> Array:
    """W, with its derivatives in I. `times_information(L)` is `L' I`, and `diagonal` is I's.

    The derivatives of an eigenbasis fail at repeated eigenvalues. So the basis stays fixed, a
    Cholesky factor near the identity keeps it white as I moves, and a polar factor turns it back
    into the symmetric root.
    """
    basis = _basis(spectrum, keep)
    values = jnp.where(keep, spectrum.values, 1)
    change = tangent_only(times_information(basis))
    whiten = jnp.linalg.cholesky(jnp.eye(len(keep)) + change @ basis)
    solve = lambda M: jax.scipy.linalg.solve_triangular(whiten, M, lower=True)
    loadings = (values * keep)[:, None] * spectrum.vectors.T * spectrum.scales
    unit = jnp.where(spectrum.scales > 0, spectrum.scales**2 + tangent_only(diagonal), 0)
    loadings = solve(loadings + change) * safe_rsqrt(unit)
    square = jnp.diag(values**2) + tangent_only(loadings @ loadings.T)
    root = jnp.diag(values)
    for _ in range(3):  # each step makes one more order of derivative exact
        root += (square - root @ root) / (values + values[:, None])
    moving = solve(basis.T).T @ jnp.linalg.solve(root, loadings)
    return basis @ spectrum.vectors.T + tangent_only(moving)
