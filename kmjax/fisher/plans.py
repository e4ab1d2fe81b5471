"""The plans of a Fisher kernel whose information has been worked out."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from kmjax._linalg.distances import row_distances
from kmjax._runtime.checks import Check, report, require_rows
from kmjax._runtime.holding import decode
from kmjax._runtime.policy import rows_held, rows_per_tile
from kmjax._runtime.precision import Wide, epsilon, in_float64, in_working_precision, is_single
from kmjax._runtime.tiling import count, map_tiles, sum_tiles, take
from kmjax._runtime.transforms import fixed, nan_unless
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.fisher.checks import convergence_checks
from kmjax.fisher.metrics.diagonal import Diagonal
from kmjax.fisher.metrics.known import KnownFull
from kmjax.fisher.metrics.woodbury import Woodbury, too_little_damping
from kmjax.fisher.model import require_support
from kmjax.fisher.pipeline import Information
from kmjax.fisher.routes import Problem
from kmjax.fisher.rows import Rows
from kmjax.fisher.scores.factored import Kept, Scorer
from kmjax.fisher.sources.conditional import ByRow, Conditional
from kmjax.fisher.sources.discrete import Finite
from kmjax.fisher.sources.support import Support
from kmjax.plans.base import FEATURES, Plan, RowMap, Traits
from kmjax.plans.features import Features

# Woodbury's identity may lose this share of k(x, x) to round-off, in float32 and in float64.
_MOST_LOST_IN_FLOAT32, _MOST_LOST = 1e-3, 1e-6


def fisher_plan(problem: Wide[Problem], information: Wide[Information]) -> Plan:
    """Plain scores in float64, unless the model is large and the metric can use their factors."""
    if not problem.value.is_large or not isinstance(information.value.metric, Diagonal | Woodbury):
        return Whitened(problem, information)
    bulk, (metric, centre, _) = in_working_precision((problem.value, information.value))
    if isinstance(metric, Woodbury):
        return _ByWoodbury(_Factored(bulk, metric.scorer(bulk.model)), metric)
    assert isinstance(metric, Diagonal)
    return _Factored(bulk, Scorer(bulk.model, metric.scale, centre))


def _points(problem: Problem, X: Batch) -> Points:
    """A user's batch as the log-density will see it."""
    return problem.source.snap(problem.model.points(problem.source.accept(X)))


def _admit(problem: Problem, X: Points, log_probs: Array, finite: Array) -> Array:
    """Fail at a point outside the support. Gives a factor for each row: 1, or NaN for a bad one."""
    source = problem.source
    # Without a normaliser, a list of real values may be a grid that stands for a larger support.
    outside = source.excludes(X)
    if not problem.normalized and isinstance(source, Finite):
        outside &= ~source.holds_reals
    if count(X) and isinstance(source.support, Support | ByRow):
        row = jnp.argmax(outside)
        leaves, structure = jax.tree.flatten(fixed(decode(source.support_of(take(X, row)))))

        def describe(row: int, *leaves: Any) -> str:
            return (
                f"The point at row {row} lies outside the support "
                f"{jax.tree.unflatten(structure, leaves)!r}. Drop the point or widen the support."
            )

        report([Check(~outside.any(), describe, (row, *leaves), spoils_result=False)])
    return require_support(X, log_probs, finite) * nan_unless(~outside)


class Whitened(Features):
    """The features `whiten(score(x) - centre)`. They are computed in float64, and then rounded.

    A centre for each covariate may come from draws. With `same_draws` they are the same in every
    row, so that a point's features do not depend on its place in the batch.
    """

    problem: Wide[Problem]
    information: Wide[Information]
    same_draws: bool = eqx.field(static=True, default=True)

    def solved(self, A: Array) -> Array:
        """The scores times the inverse of the information, as an (n, P) matrix."""
        metric = in_working_precision(self.information.value.metric)
        return jax.linear_transpose(metric.whiten, A)(A)[0]

    def embed(self, X: Batch) -> Array:
        return in_float64(self._whitened_scores)(X)

    def _whitened_scores(self, X: Batch) -> Array:
        problem, (metric, centre, _) = in_working_precision(
            (self.problem.value, self.information.value)
        )
        model, known = problem.model, metric if isinstance(metric, KnownFull) else None

        def tile(batch: tuple[Points, Array | None]) -> tuple[Array, Array, Array, Array | None]:
            log_probs, S = model.scores(batch[0])
            finite = jnp.isfinite(S).all(axis=1)
            if (mean := centre if batch[1] is None else batch[1]) is not None:
                S -= mean
            return (
                metric.whiten(S),
                log_probs,
                finite,
                known.squared_parts(S) if known else None,
            )

        X = _points(problem, X)
        centres = (
            _own_centres(problem, X[0], self.same_draws) if problem.centres_each_point else None
        )
        F, log_probs, finite, parts = map_tiles(tile, (X, centres), rows_per_tile(model.size))
        factor = _admit(problem, X, log_probs, finite)
        if known and parts is not None:
            known.require_visible(parts)
        return F * factor[:, None]


def _own_centres(problem: Problem, covariates: Points, same_draws: bool) -> Array:
    """The mean score at each of these covariates."""
    source, model = problem.source, problem.model
    assert isinstance(source, Conditional)
    if not count(covariates):
        return jnp.zeros((0, model.size))
    located = source.locate_at(fixed(model), fixed(covariates))
    measure = source.measure_at(model, covariates, located, same_draws)
    if measure.rule is not None:
        report(convergence_checks(problem, measure, measure.rule.scales**2)[1])
    return Rows(model, measure).group_means()[1]


class _Factored(Plan):
    """The products of scaled scores, which are kept as factors wherever they have them."""

    problem: Problem
    scorer: Scorer

    @property
    def traits(self) -> Traits:
        return FEATURES

    def embed(self, X: Batch) -> Kept:
        X = _points(self.problem, X)
        log_probs, A = self.scorer.embed(X)
        factor = _admit(self.problem, X, log_probs, jnp.isfinite(A.squares))
        return A._replace(squares=A.squares * factor)

    def block(self, A: Kept, B: Kept) -> Array:
        return self.scorer.products(A, B)

    def features(self, A: Kept) -> Array:
        return self.scorer.features(A)

    def diagonal(self, A: Kept) -> Array:
        return A.squares

    def squared_distances(self, A: Kept, B: Kept) -> Array:
        return self.scorer.squared_distances(A, B)

    def mapped_features(self, A: Kept, linear: RowMap) -> Array:
        return self.scorer.features(A, linear)

    def solved(self, A: Kept) -> Array:
        return self.features(A) * self.scorer.scale


class _Explained(NamedTuple):
    """The raw scores s of a batch, and `u(s)`, in the notation of `metrics.woodbury`."""

    scores: Kept
    u: Array


class _ByWoodbury(Plan):
    """`(s't - u(s)' u(t)) / damping`, for the features s and t of `raw`."""

    raw: _Factored
    metric: Woodbury

    @property
    def traits(self) -> Traits:
        return FEATURES

    def embed(self, X: Batch) -> _Explained:
        A, metric = self.raw.embed(X), self.metric
        products = self.raw.block(A, metric.reference) * metric.roots
        u = solve_triangular(metric.lower, products.T, lower=True).T
        # Each inner product is rounded, and enters K(x, x) with its weight in the projection of s.
        weights = solve_triangular(metric.lower, u.T, lower=True, trans="T").T * metric.roots
        roundoff = (
            4 * epsilon() * (A.squares + weights**2 @ metric.reference.squares) / metric.damping
        )
        size = self.diagonal(_Explained(A, u))
        lost = roundoff > (_MOST_LOST_IN_FLOAT32 if is_single() else _MOST_LOST) * size
        message = "K(x, x) is {1:.3g} at row {0}, with a round-off of about {2:.2g}. "
        require_rows(~lost, message + too_little_damping(), size, roundoff)
        return _Explained(A._replace(squares=A.squares * nan_unless(~lost)), u)

    def block(self, A: _Explained, B: _Explained) -> Array:
        return (self.raw.block(A.scores, B.scores) - A.u @ B.u.T) / self.metric.damping

    def features(self, A: _Explained) -> Array:
        return self.mapped_features(A, lambda F: F)

    def diagonal(self, A: _Explained) -> Array:
        return (A.scores.squares - jnp.sum(A.u**2, axis=1)) / self.metric.damping

    def squared_distances(self, A: _Explained, B: _Explained) -> Array:
        left = self.raw.squared_distances(A.scores, B.scores) - row_distances(A.u, B.u)
        return jnp.maximum(left, 0) / self.metric.damping

    def mapped_features(self, A: _Explained, linear: RowMap) -> Array:
        """`linear(s' W)` for a smooth root W of the inverse.

        With r the root of the damping, `r W = 1 - R' L^-T (L + r)^-1 R`.
        """
        metric, root = self.metric, jnp.sqrt(self.metric.damping)
        shifted = metric.lower + root * jnp.eye(len(metric.lower))
        return self._residuals(A, shifted, linear) / root

    def solved(self, A: _Explained) -> Array:
        return self._residuals(A, self.metric.lower, lambda F: F) / self.metric.damping

    def _residuals(self, A: _Explained, triangle: Array, linear: RowMap) -> Array:
        """`linear(s - R' triangle^-T u(s))`."""
        metric = self.metric
        weights = solve_triangular(triangle, A.u.T, lower=True, trans="T").T * metric.roots

        def term(indices: Array, real: Array) -> Array:
            R = self.raw.mapped_features(take(metric.reference, indices), linear)
            return (weights[:, indices] * real) @ R

        F = self.raw.mapped_features(A.scores, linear)
        return F - sum_tiles(term, F, len(metric.roots), rows_held(F.shape[1]))
