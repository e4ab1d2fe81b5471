"""The plan of Woodbury's identity, in the notation of `metrics.woodbury`."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from kmjax._linalg.distances import point_hashes, row_distances
from kmjax._runtime.checks import require_rows, unless
from kmjax._runtime.policy import rows_held
from kmjax._runtime.precision import callers_type, epsilon, floats, in_working_precision, rounded_to
from kmjax._runtime.tiling import count, sum_tiles, take
from kmjax._runtime.transforms import detached, nan_unless
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.fisher.routes.admission import are_alike, points_of
from kmjax.fisher.routes.base import most_lost
from kmjax.fisher.routes.large import Large, Solved
from kmjax.fisher.routes.woodbury import (
    PRODUCT_ERROR,
    TOO_LITTLE_DAMPING,
    Factor,
    Woodbury,
    precisely,
)
from kmjax.fisher.scores.records import Dense, Factored, Scores
from kmjax.fisher.scores.scorer import Kept, Scorer
from kmjax.plans.base import RowMap

T = TypeVar("T")

# Solving the queries costs about as much as meeting this many points for each reference point.
_POINTS_TO_REPAY_A_SOLVE = 2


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

    def _run(self, work: Callable[[Scorer], T]) -> T:
        return precisely(self.scorer, work) if self.metric.is_delicate else work(self.scorer)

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

        def explain(scorer: Scorer) -> tuple[Array, _Explained, Array]:
            log_probs, A = scorer.embed(X)
            products = factor.weighted(scorer.products(A, factor.reference))
            u = solve_triangular(floats(factor.lower), products.T, lower=True).T
            # Each product is rounded, and enters k(x, x) with its weight in the projection of s.
            sizes = factor.weighted(self._coefficients(u)) ** 2 @ floats(factor.reference.squares)
            roundoff = PRODUCT_ERROR * epsilon() * (A.squares + sizes) / factor.damping
            squares, parts = (A.squares - jnp.sum(u**2, axis=1)) / factor.damping, [u]
            if is_single and self.metric.is_delicate:
                high = rounded_to(u, jnp.float32)
                parts = [high, detached(u - high)]
            return log_probs, _Explained(A, tuple(parts), squares), roundoff

        log_probs, A, roundoff = self._run(explain)
        kept, is_lost = self.admitted(X, log_probs, A.kept), roundoff > most_lost() * A.squares
        message = "K(x, x) is {1:.3g} at row {0}, with a round-off of about {2:.2g}. "
        require_rows(~is_lost, message + TOO_LITTLE_DAMPING, A.squares, roundoff)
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

        def residuals(scorer: Scorer) -> Array:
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

        def residuals(scorer: Scorer) -> Scores:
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
