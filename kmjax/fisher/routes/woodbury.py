"""The damped full information from fewer points than parameters, by Woodbury's identity.

Let the rows of R be the M reference scores, each times the root of its weight, so that I = R'R.
With d the damping, `L L' = R R' + d` and `u(s) = L^-1 R s`,

    s' (I + d)^-1 t = (s't - u(s)' u(t)) / d,

which needs only inner products of scores. The two terms nearly cancel if d is small beside I, so
those products are taken in float64, unless L is found to be well conditioned.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from kmjax._linalg.distances import point_hashes, row_distances
from kmjax._runtime.checks import Check, require_rows, unless
from kmjax._runtime.operations import operation
from kmjax._runtime.policy import rows_held, rows_per_tile
from kmjax._runtime.precision import (
    Wide,
    callers_type,
    epsilon,
    floats,
    in_float64,
    in_working_precision,
    is_single,
    rounded_to,
)
from kmjax._runtime.tiling import count, map_tiles, sum_tiles, take
from kmjax._runtime.transforms import detached, nan_unless, safe_sqrt
from kmjax._storage.forms import Form, Quantities
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import are_alike, as_saved, points_of
from kmjax.fisher.routes.base import MOST_LOST_IN_FLOAT32, Builder, Metric, Summary, most_lost
from kmjax.fisher.routes.large import Large, Solved
from kmjax.fisher.rows import Rows, ScoreForm, Tile, hashed_noise
from kmjax.fisher.scores.records import Dense, Factored, Scores
from kmjax.fisher.scores.scorer import Kept, LargeScorer, plain_blocks
from kmjax.plans.base import Plan, RowMap

T = TypeVar("T")

# This many random vectors estimate the degrees of freedom, which only the checks use.
_TRACE_PROBES = 32
# An inner product of scores errs by up to this many roundings.
_PRODUCT_ERROR = 4
# The scores of a 16-bit model are rough themselves. Their round-off may be this share of k(x, x).
_MOST_LOST_IN_16_BITS = 0.25
# This many steps of the power method find the largest eigenvalue well enough to choose a precision.
_POWER_STEPS = 8
# Solving the queries costs about as much as meeting this many points for each reference point.
_POINTS_TO_REPAY_A_SOLVE = 2

_TOO_LITTLE_DAMPING = (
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

    def scorer(self, model: Model) -> LargeScorer:
        return LargeScorer(model, plain_blocks(model), self.centre)

    def large_plan(self, problem: Problem, centre: Array | None) -> Plan:
        return WoodburyPlan(problem, self.scorer(problem.model), self)

    def settled(self) -> "Woodbury":
        assert self.condition is not None
        lost, factor = (
            2 * _PRODUCT_ERROR * epsilon() * np.asarray(self.condition),
            self.factor.value,
        )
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


def _precisely(scorer: LargeScorer, work: Callable[[LargeScorer], T]) -> T:
    """`work(scorer)` in float64, with the scores themselves still in the working precision."""
    inner = dataclasses.replace(scorer, single=is_single())
    return in_float64(lambda: work(inner))()


def _gram(scorer: LargeScorer, reference: Kept, roots: Array) -> Array:
    """`R R'`"""
    return scorer.products(reference, reference) * (floats(roots)[:, None] * floats(roots))


def _cholesky(gram: Array, damping: Array) -> Array:
    return jnp.linalg.cholesky(gram + floats(damping) * jnp.eye(len(gram)))


def _of_points(
    scorer: LargeScorer, X: Points, roots: Array, damping: Array, lower: Array | None = None
) -> Woodbury:
    """The metric of the plain reference points `X`, whose weights have these `roots`."""
    reference = scorer.embed(X, hold=True)[1]
    if lower is None:
        factorise = lambda scorer: Wide(_cholesky(_gram(scorer, reference, roots), damping))
        lower = _precisely(scorer, factorise).value
    return Woodbury(Wide(Factor(reference, roots, lower, damping)), scorer.centre)


class _Gathered(NamedTuple):
    points: Points
    scores: Scores
    weights: Array


class _Sums(NamedTuple):
    gathered: _Gathered
    squares: Array
    variances: Array


def _scorer(rows: Rows) -> LargeScorer:
    centre = None if rows.centres is None else rows.centres[0]
    return LargeScorer(rows.model, plain_blocks(rows.model), centre)


def _gathered(tile: Tile) -> _Gathered:
    return _Gathered(tile.points, tile.scores, tile.weights)


class ByReference(Builder):
    """Keeps the scores of all the measure's points, as factors wherever they have them."""

    holds_points: ClassVar[bool] = True

    @property
    def form(self) -> ScoreForm:
        return "short factors"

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

        def factorise(scorer: LargeScorer) -> tuple[Wide[Array], Array, Array, Array]:
            gram, C = _gram(scorer, reference, roots), floats(jnp.hstack([of_means, random]))
            lower = _cholesky(gram, damping)
            squares = jnp.sum(C * cho_solve((lower, True), gram @ C), axis=0)
            step = lambda _, v: gram @ (v / jnp.linalg.norm(v))
            largest = jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, step, C[:, -1]))
            return Wide(lower), squares, jnp.nan_to_num(largest), jnp.isfinite(lower).all()

        lower, squares, largest, is_factored = _precisely(_scorer(rows), factorise)
        degrees, trace = jnp.abs(squares[len(means) :].mean()), self.trace(state)
        # The round-off of a score lies outside the span of the others, where only d divides it.
        share = rows.model.score_error**2 + 2 * float(np.finfo(np.float64).eps)
        most = _MOST_LOST_IN_16_BITS if rows.model.is_16_bit else MOST_LOST_IN_FLOAT32
        is_sound = Check(
            (damping > 0) & is_factored & (share * trace <= most * degrees * damping),
            "The damping is {:.3g} and the trace of the information {:.3g}. " + _TOO_LITTLE_DAMPING,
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
        return _of_points(_scorer(rows), X, safe_sqrt(weights), damping)


class _Explained(NamedTuple):
    """The raw scores s of a batch, `u(s)`, and `k(x, x)`.

    A float64 u is held as two float32 parts, so that tiles can move it.
    """

    kept: Kept
    parts: tuple[Array, ...]
    squares: Array

    @property
    def u(self) -> Array:
        return sum(map(floats, self.parts[1:]), floats(self.parts[0]))


class _Queries(NamedTuple):
    """What `Large.against` takes, and the (M, m) kernel of the reference points with them."""

    prepared: Solved | _Explained
    at_reference: Array


class WoodburyPlan(Large):
    """`(s't - u(s)' u(t)) / damping`."""

    metric: Woodbury

    @property
    def _factor(self) -> Factor:
        return self.metric.factor.value

    def _run(self, work: Callable[[LargeScorer], T]) -> T:
        return _precisely(self.scorer, work) if self.metric.is_delicate else work(self.scorer)

    def _coefficients(self, u: Array, shift: Array | float = 0.0) -> Array:
        """`(L + shift)^-T u`, for each row. Without a shift, `R'` times it is what I explains."""
        triangle = floats(self._factor.lower) + shift * jnp.eye(u.shape[1])
        return solve_triangular(triangle, u.T, lower=True, trans="T").T

    def embed(self, X: Batch) -> _Explained:
        X, factor, is_single = (
            points_of(self.problem, X),
            self._factor,
            callers_type().itemsize == 4,
        )

        def explain(scorer: LargeScorer) -> tuple[Array, _Explained, Array]:
            log_probs, A = scorer.embed(X)
            products = factor.weighted(scorer.products(A, factor.reference))
            u = solve_triangular(floats(factor.lower), products.T, lower=True).T
            # Each product is rounded, and enters k(x, x) with its weight in the projection of s.
            sizes = factor.weighted(self._coefficients(u)) ** 2 @ floats(factor.reference.squares)
            roundoff = _PRODUCT_ERROR * epsilon() * (A.squares + sizes) / factor.damping
            squares, parts = (A.squares - jnp.sum(u**2, axis=1)) / factor.damping, [u]
            if is_single and self.metric.is_delicate:
                high = rounded_to(u, jnp.float32)
                parts = [high, detached(u - high)]
            return log_probs, _Explained(A, tuple(parts), squares), roundoff

        log_probs, A, roundoff = self._run(explain)
        kept, is_lost = self.admitted(X, log_probs, A.kept), roundoff > most_lost() * A.squares
        message = "K(x, x) is {1:.3g} at row {0}, with a round-off of about {2:.2g}. "
        require_rows(~is_lost, message + _TOO_LITTLE_DAMPING, A.squares, roundoff)
        return A._replace(kept=kept._replace(good=kept.good * nan_unless(~is_lost)))

    def block(self, A: _Explained, B: _Explained) -> Array:
        left = lambda scorer: scorer.products(A.kept, B.kept) - A.u @ B.u.T
        return self._run(left) / floats(self._factor.damping)

    def diagonal(self, A: _Explained) -> Array:
        return A.squares * A.kept.good

    def squared_distances(self, A: _Explained, B: _Explained) -> Array:
        left = lambda scorer: scorer.squared_distances(A.kept, B.kept) - row_distances(A.u, B.u)
        return jnp.maximum(self._run(left), 0) / floats(self._factor.damping)

    def features(self, A: _Explained) -> Array:
        return self.mapped_features(A, lambda F: F)

    def mapped_features(self, A: _Explained, linear: RowMap) -> Array:
        """`linear(s' W)` for a smooth root W of the inverse.

        With r the root of the damping, `r W = 1 - R' L^-T (L + r)^-1 R`.
        """
        factor = self._factor

        def residuals(scorer: LargeScorer) -> Array:
            root = jnp.sqrt(floats(factor.damping))
            weights = factor.weighted(self._coefficients(A.u, root))

            def term(indices: Array, real: Array) -> Array:
                R = scorer.features(take(factor.reference, indices), linear)
                return (weights[:, indices] * real) @ R

            F = scorer.features(A.kept, linear)
            return (F - sum_tiles(term, F, len(factor.roots), rows_held(F.shape[1]))) / root

        return self._run(residuals)

    def _solve(self, A: _Explained) -> Scores:
        """`(s - R' L^-T u(s)) / damping`."""
        factor = self._factor

        def residuals(scorer: LargeScorer) -> Scores:
            assert factor.reference.scores is not None
            weights = factor.weighted(self._coefficients(A.u))
            pairs = zip(
                scorer.scores_of(A.kept).records, factor.reference.scores.records, strict=True
            )
            return Scores(
                tuple(Dense((s.matrix() - R.sums(weights)) / factor.damping) for s, R in pairs)
            )

        return self._run(residuals)

    def solved(self, A: _Explained) -> Array:
        """The scores times the inverse of the information, as an (n, P) matrix."""
        return self._solve(A).matrix() * A.kept.good[:, None]

    def queries(self, Y: Batch, points: float) -> _Queries:
        B, (reference, roots, _, _) = self.embed(Y), self._factor
        # `R (I + d)^-1 = (R R' + d)^-1 R`, in which nothing cancels.
        values = self._run(
            lambda _: self._coefficients(B.u) / jnp.where(roots > 0, floats(roots), 1)
        )
        at_reference, entries = values.T * B.kept.good, count(B) * self.scorer.model.size
        assert reference.scores is not None
        cost = lambda x: min(x.pair_cost(x), x.size) if isinstance(x, Factored) else x.size
        is_cheaper = entries < len(roots) * sum(map(cost, reference.scores.records))
        is_repaid = points > _POINTS_TO_REPAY_A_SOLVE * len(roots)
        if is_cheaper and is_repaid and self.has_room_to_solve(entries):
            return _Queries(Solved(self._solve(B), B.kept.good), at_reference)
        return _Queries(B, at_reference)

    def against(self, X: Batch, queries: Any) -> Array:
        """The row of a reference point is looked up.

        It is a tiny share of the raw product, which the round-off in a fresh score would swamp.
        """
        compute = lambda: Large.against(self, X, queries.prepared)
        points, factor = points_of(self.problem, X), self._factor
        if (found := _find(points, in_working_precision(factor.reference.points))) is None:
            return compute()
        rows, is_found = found
        known, is_found = queries.at_reference[rows], is_found & (floats(factor.roots)[rows] > 0)
        if any(map(eqx.is_inexact_array, jax.tree.leaves(points))):
            # The derivatives in real-valued points must come from their own scores.
            K = compute()
            return K + detached(jnp.where(is_found[:, None], known - K, 0))
        return jnp.where(is_found[:, None], known, unless(is_found.all(), known, compute))


def _find(X: Points, among: Points) -> tuple[Array, Array] | None:
    """For each point a row of `among`, and whether it is that point. None for other kinds."""
    if not are_alike(X, among):
        return None
    own, theirs = ([floats(x) for x in jax.tree.leaves(detached(batch))] for batch in (X, among))
    rows = jnp.argmax(point_hashes(own)[:, None] == point_hashes(theirs), axis=1)
    pairs = zip(jax.tree.leaves(X), jax.tree.leaves(among), strict=True)
    same = [(x == y[rows]).all(axis=range(1, x.ndim)) for x, y in pairs]
    return rows, jnp.stack(same).all(axis=0)


def _quantities(metric: Woodbury) -> Quantities:
    reference, roots, lower, damping = metric.factor.value
    figures = {"root_weights": roots, "cholesky": lower, "damping": damping}
    return {"points": reference.points, "centre": metric.centre, **figures}


@operation
def _refactored(q: Quantities, model: Model, lower: Array | None) -> Metric:
    """A float64 factor is right only for the very scores that it came from, so it is made again."""
    scorer = LargeScorer(model, plain_blocks(model), q.get("centre"))
    return _of_points(scorer, as_saved(model, q["points"]), q["root_weights"], q["damping"], lower)


def _restore(q: Quantities, model: Model) -> Metric:
    lower = q.pop("cholesky")
    return _refactored(q, model, lower if lower.dtype == np.float32 and is_single() else None)


WOODBURY = Form(Woodbury, _quantities, _restore)
