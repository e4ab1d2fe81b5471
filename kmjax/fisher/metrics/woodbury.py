"""The damped full information from fewer points than parameters, by Woodbury's identity.

Let the rows of R be the M reference scores, each times the root of its weight, so that I = R'R.
With d the damping, `L L' = R R' + d` and `u(s) = L^-1 R s`,

    s' (I + d)^-1 t = (s't - u(s)' u(t)) / d,

which needs only inner products of scores.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve

from kmjax._runtime.checks import Check
from kmjax._runtime.policy import rows_held, rows_per_tile
from kmjax._runtime.precision import USE_X64, epsilon, float_type, is_single
from kmjax._runtime.tiling import map_tiles, sum_tiles, take
from kmjax._runtime.transforms import safe_sqrt
from kmjax.fisher.metrics.base import Builder, Metric, Summary
from kmjax.fisher.model import Model
from kmjax.fisher.rows import Rows, Tile, scatter
from kmjax.fisher.scores.factored import Kept, Scorer

# This many random vectors estimate the degrees of freedom, which only the checks use.
_TRACE_PROBES = 32


class Woodbury(Metric):
    """The reference scores, the roots of their weights, L, and the damping."""

    reference: Kept
    roots: Array
    lower: Array
    damping: Array
    centre: Array | None

    def scorer(self, model: Model) -> Scorer:
        return Scorer(model, jnp.ones(()), self.centre)

    def matrix(self, model: Model) -> Array:
        def term(indices: Array, real: Array) -> Array:
            R = self.scorer(model).features(take(self.reference, indices))
            return R.T * (self.roots[indices] ** 2 * real) @ R

        ridge = self.damping * jnp.eye(model.size)
        return ridge + sum_tiles(term, ridge, len(self.roots), rows_held(model.size))


def too_little_damping() -> str:
    remedy = f"{USE_X64}, or raise" if is_single() else "Raise"
    return (
        f"The damping is too small beside the information: in {float_type()} the kernel cancels to "
        f"round-off. {remedy} the damping."
    )


class _Gathered(NamedTuple):
    reference: Kept
    weights: Array
    variances: Array


def _scorer(rows: Rows) -> Scorer:
    return Scorer(rows.model, jnp.ones(()), None if rows.centres is None else rows.centres[0])


def _factor(rows: Rows, reference: Kept, weights: Array, damping: Array) -> tuple[Woodbury, Array]:
    """The metric, and `R R'`."""
    scorer, roots = _scorer(rows), safe_sqrt(weights)
    gram = scorer.products(reference, reference) * (roots[:, None] * roots)
    lower = jnp.linalg.cholesky(gram + damping * jnp.eye(len(gram)))
    return Woodbury(reference, roots, lower, damping, scorer.centre), gram


class ByReference(Builder):
    """Keeps the scores of all the measure's points, as factors wherever they have them."""

    def rows(self, rows: Rows) -> Rows:
        return rows._replace(factored=True)

    def _keep(self, tile: Tile, rows: Rows) -> Kept:
        return _scorer(rows).keep(tile.points, tile.scores, rows.measure.length)

    def init(self, rows: Rows, damping: Array) -> _Gathered:
        shapes = jax.eval_shape(lambda: self._keep(rows.tile(jnp.arange(1)), rows))
        length = rows.measure.length
        reference = jax.tree.map(lambda x: jnp.zeros((length, *x.shape[1:]), x.dtype), shapes)
        return _Gathered(reference, jnp.zeros(length), jnp.zeros(rows.model.size))

    def update(self, state: _Gathered, tile: Tile, rows: Rows) -> _Gathered:
        put = lambda whole, part: whole.at[tile.indices].set(part, mode="drop")
        return _Gathered(
            jax.tree.map(put, state.reference, self._keep(tile, rows)),
            put(state.weights, tile.weights),
            state.variances + tile.scores.moment(tile.weights, 2),
        )

    def finish(
        self, state: _Gathered, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        metric, gram = _factor(rows, state.reference, state.weights, damping)
        length = len(gram)
        # Each mean is `R' c`, whose whitened square is `c' R R' (R R' + d)^-1 c`.
        of_means = jnp.stack(rows.multipliers(jnp.arange(length)), axis=1) * metric.roots[:, None]
        random = scatter(jnp.arange(length * _TRACE_PROBES)).reshape(length, -1)
        C = jnp.hstack([of_means, random])
        squares = jnp.sum(C * cho_solve((metric.lower, True), gram @ C), axis=0)
        rounding = 2 * epsilon() * jnp.max(jnp.diag(gram) @ of_means**2) / damping
        is_factored = Check(
            (damping > 0) & jnp.isfinite(metric.lower).all(),
            "The damping is {:.3g} and the trace of the information {:.3g}. "
            + too_little_damping(),
            (damping, jnp.trace(gram)),
        )
        return metric, Summary(
            variances=state.variances,
            mean_squares=jnp.maximum(squares[: len(means)], 0),
            rank=jnp.array(rows.model.size),
            degrees=jnp.abs(squares[len(means) :].mean()),
            roundoff=jnp.sqrt(rounding),
            is_white=jnp.array(True),
            checks=(is_factored,),
            doubtful=jnp.array(False),
        )

    def moving(self, metric: Woodbury, rows: Rows, damping: Array) -> Metric:
        X, weights = map_tiles(rows.measure.tile, jnp.arange(len(metric.roots)), rows_per_tile(1))
        return _factor(rows, _scorer(rows).embed(X)[1], weights, damping)[0]
