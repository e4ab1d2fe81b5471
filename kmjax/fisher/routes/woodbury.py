"""The damped full information from fewer points than parameters, by Woodbury's identity.

Let the rows of R be the M reference scores, each times the root of its weight, so that I = R'R.
With d the damping, `L L' = R R' + d` and `u(s) = L^-1 R s`,

    s' (I + d)^-1 t = (s't - u(s)' u(t)) / d,

which needs only inner products of scores. The two terms nearly cancel if d is small beside I, so
those products are taken in float64, unless L is found to be well conditioned.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from kmjax._runtime.checks import Check
from kmjax._runtime.policy import rows_held, rows_per_tile
from kmjax._runtime.precision import (
    Wide,
    epsilon,
    floats,
    in_float64,
    in_working_precision,
    is_single,
)
from kmjax._runtime.tiling import map_tiles, sum_tiles, take
from kmjax._runtime.transforms import safe_sqrt
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.fisher.routes.base import MOST_LOST_IN_FLOAT32, Builder, Metric, Summary
from kmjax.fisher.rows import Rows, Tile, hashed_noise
from kmjax.fisher.scores.records import Scores
from kmjax.fisher.scores.scorer import Kept, Scorer, plain_blocks

T = TypeVar("T")

# This many random vectors estimate the degrees of freedom, which only the checks use.
_TRACE_PROBES = 32
# An inner product of scores errs by up to this many roundings.
PRODUCT_ERROR = 4
# The scores of a 16-bit model are rough themselves. Their round-off may be this share of k(x, x).
_MOST_LOST_IN_16_BITS = 0.25
# This many steps of the power method find the largest eigenvalue well enough to choose a precision.
_POWER_STEPS = 8

TOO_LITTLE_DAMPING = (
    "The damping is too small beside the information: the kernel cancels to round-off. Raise the "
    "damping, or use a wider float type."
)


class Factor(NamedTuple):
    """The reference scores, the roots of their weights, L, and the damping."""

    reference: Kept
    roots: Array
    lower: Array
    damping: Array

    def weighted(self, products: Array) -> Array:
        """`R s` for each row of inner products with the reference scores."""
        return products * floats(self.roots)


class Woodbury(Metric):
    """The factor keeps the types that it was computed in, as L is right for those very scores."""

    factor: Wide[Factor]
    centre: Array | None
    # That of `I + d`, until `settled` has read it.
    condition: Array | None = None

    @property
    def is_delicate(self) -> bool:
        """Whether inner products must be taken in float64."""
        return self.factor.value.lower.dtype == np.float64

    def scorer(self, model: Model) -> Scorer:
        return Scorer(model, plain_blocks(model), self.centre)

    def settled(self) -> "Woodbury":
        assert self.condition is not None
        lost, factor = 2 * PRODUCT_ERROR * epsilon() * np.asarray(self.condition), self.factor.value
        if is_single() and lost <= MOST_LOST_IN_FLOAT32:
            factor = factor._replace(lower=jax.lax.convert_element_type(factor.lower, np.float32))
        return Woodbury(Wide(factor), self.centre)

    def matrix(self, model: Model) -> Array:
        factor = in_working_precision(self.factor.value)

        def term(indices: Array, real: Array) -> Array:
            R = self.scorer(model).features(take(factor.reference, indices))
            return R.T * (factor.roots[indices] ** 2 * real) @ R

        ridge = factor.damping * jnp.eye(model.size)
        return ridge + sum_tiles(term, ridge, len(factor.roots), rows_held(model.size))


def precisely(scorer: Scorer, work: Callable[[Scorer], T]) -> T:
    """`work(scorer)` in float64, with the scores themselves still in the working precision."""
    inner = dataclasses.replace(scorer, single=is_single())
    return in_float64(lambda: work(inner))()


def _gram(scorer: Scorer, reference: Kept, roots: Array) -> Array:
    """`R R'`"""
    return scorer.products(reference, reference) * (floats(roots)[:, None] * floats(roots))


def _cholesky(gram: Array, damping: Array) -> Array:
    return jnp.linalg.cholesky(gram + floats(damping) * jnp.eye(len(gram)))


def of_points(
    scorer: Scorer, X: Points, roots: Array, damping: Array, lower: Array | None = None
) -> Woodbury:
    """The metric of the plain reference points `X`, whose weights have these `roots`."""
    reference = scorer.embed(X, hold=True)[1]
    if lower is None:
        factorise = lambda scorer: Wide(_cholesky(_gram(scorer, reference, roots), damping))
        lower = precisely(scorer, factorise).value
    return Woodbury(Wide(Factor(reference, roots, lower, damping)), scorer.centre)


class _Gathered(NamedTuple):
    points: Points
    scores: Scores
    weights: Array


class _Sums(NamedTuple):
    gathered: _Gathered
    squares: Array
    variances: Array


def _scorer(rows: Rows) -> Scorer:
    centre = None if rows.centres is None else rows.centres[0]
    return Scorer(rows.model, plain_blocks(rows.model), centre)


def _gathered(tile: Tile) -> _Gathered:
    return _Gathered(tile.points, tile.scores, tile.weights)


class ByReference(Builder):
    """Keeps the scores of all the measure's points, as factors wherever they have them."""

    def rows(self, rows: Rows) -> Rows:
        return rows._replace(factored=True)

    def init(self, rows: Rows, earlier: None) -> _Sums:
        shapes, length = (
            jax.eval_shape(lambda: _gathered(rows.tile(jnp.arange(1)))),
            rows.measure.length,
        )
        gathered = jax.tree.map(lambda x: jnp.zeros((length, *x.shape[1:]), x.dtype), shapes)
        return _Sums(gathered, jnp.zeros(length), jnp.zeros(rows.model.size))

    def update(self, state: _Sums, tile: Tile, rows: Rows) -> _Sums:
        put = lambda whole, part: whole.at[tile.indices].set(part, mode="drop")
        return _Sums(
            jax.tree.map(put, state.gathered, _gathered(tile)),
            put(state.squares, tile.scores.squares()),
            state.variances + tile.scores.second_moment(tile.weights),
        )

    def trace(self, state: _Sums) -> Array:
        return state.gathered.weights @ state.squares

    def finish(
        self, state: _Sums, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        (points, scores, weights), length = state.gathered, rows.measure.length
        reference, roots = Kept(points, scores, state.squares, jnp.ones(length)), safe_sqrt(weights)
        # Each mean is `R' c`, whose whitened square is `c' R R' (R R' + d)^-1 c`.
        of_means = jnp.stack(rows.multipliers(jnp.arange(length)), axis=1) * roots[:, None]
        random = hashed_noise(jnp.arange(length * _TRACE_PROBES)).reshape(length, -1)

        def factorise(scorer: Scorer) -> tuple[Wide[Array], Array, Array, Array]:
            gram, C = _gram(scorer, reference, roots), floats(jnp.hstack([of_means, random]))
            lower = _cholesky(gram, damping)
            squares = jnp.sum(C * cho_solve((lower, True), gram @ C), axis=0)
            step = lambda _, v: gram @ (v / jnp.linalg.norm(v))
            largest = jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, step, C[:, -1]))
            return Wide(lower), squares, jnp.nan_to_num(largest), jnp.isfinite(lower).all()

        lower, squares, largest, is_factored = precisely(_scorer(rows), factorise)
        degrees, trace = jnp.abs(squares[len(means) :].mean()), self.trace(state)
        # The round-off of a score lies outside the span of the others, where only d divides it.
        share = rows.model.score_error**2 + 2 * float(np.finfo(np.float64).eps)
        most = _MOST_LOST_IN_16_BITS if rows.model.is_16_bit else MOST_LOST_IN_FLOAT32
        is_sound = Check(
            (damping > 0) & is_factored & (share * trace <= most * degrees * damping),
            "The damping is {:.3g} and the trace of the information {:.3g}. " + TOO_LITTLE_DAMPING,
            (damping, trace),
        )
        factor = Factor(reference, roots, lower.value, damping)
        return Woodbury(Wide(factor), _scorer(rows).centre, 1 + largest / damping), Summary(
            variances=state.variances,
            mean_squares=jnp.maximum(squares[: len(means)], 0),
            rank=jnp.array(rows.model.size),
            degrees=degrees,
            roundoff=jnp.sqrt(share * jnp.max(weights * state.squares @ of_means**2) / damping),
            is_white=jnp.array(True),
            checks=(is_sound,),
            doubtful=jnp.array(False),
        )

    def moving(self, metric: Woodbury, rows: Rows, damping: Array) -> Metric:
        measure = rows.measure
        X, weights = map_tiles(measure.weighted, jnp.arange(measure.length), rows_per_tile(1))
        return of_points(_scorer(rows), X, safe_sqrt(weights), damping)
