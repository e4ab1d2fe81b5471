"""The plan of a Fisher kernel whose features are short enough to hold."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, in_float64, in_working_precision
from kmjax._runtime.tiling import count, map_tiles
from kmjax._runtime.transforms import detached
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.fisher.checks import require_convergence
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import admit, points_of
from kmjax.fisher.routes.known import KnownFull
from kmjax.fisher.rows import Rows
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.summing import Information
from kmjax.plans.features import Features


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

        X = points_of(problem, X)
        centres = (
            _own_centres(problem, X[0], self.same_draws) if problem.centres_each_point else None
        )
        F, log_probs, finite, parts = map_tiles(tile, (X, centres), rows_per_tile(model.size))
        factor = admit(problem, X, log_probs, finite)
        if known and parts is not None:
            known.require_visible(parts)
        return F * factor[:, None]


def _own_centres(problem: Problem, covariates: Points, same_draws: bool) -> Array:
    """The mean score at each of these covariates."""
    source, model = problem.source, problem.model
    assert isinstance(source, Conditional)
    if not count(covariates):
        return jnp.zeros((0, model.size))
    located = source.locate_at(detached(model), detached(covariates))
    measure = source.measure_at(model, covariates, located, same_draws)
    require_convergence(measure)
    return Rows(model, measure).group_means()[1]
