"""The plan of a Fisher kernel whose features are short enough to hold."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.holding import decode
from kmjax._runtime.host import (
    MOST_POINTS,
    float64_on_host,
    has_values,
    namespace,
    remembered,
    to_host,
)
from kmjax._runtime.operations import float64_operation, repeated
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, in_float64, in_working_precision
from kmjax._runtime.tiling import count, map_tiles
from kmjax._runtime.transforms import detached, is_traced
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.density.scorer import Scorer, moving_scores
from kmjax.fisher.checks import require_convergence
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import admit, lies_outside, points_of
from kmjax.fisher.routes.base import Metric
from kmjax.fisher.rows import Rows
from kmjax.fisher.sources.conditional import Conditional
from kmjax.fisher.summing import Information
from kmjax.plans.features import Features

_Rows = tuple[Array, Array, Array, Array | None]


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
        model = problem.model

        def tile(batch: tuple[Points, Array | None]) -> _Rows:
            mean = centre if batch[1] is None else batch[1]
            return _whitened(metric, mean, *model.scores(batch[0]))

        X = points_of(problem, X)
        centres = (
            own_centres(problem, X[0], self.same_draws) if problem.centres_each_point else None
        )
        F, log_probs, finite, parts = map_tiles(tile, (X, centres), rows_per_tile(model.size))
        factor = admit(problem, X, log_probs, finite)
        metric.require_visible(parts)
        return F * factor[:, None]

    def embed_on_host(self, X: Batch) -> np.ndarray | Array | None:
        """`embed` from the one compiled scorer, so that a new batch compiles nothing.

        A direct call gives NumPy float64. It gives None where values are not concrete, and if a
        point is bad, which `embed` then deals with.
        """
        problem = self.problem.value
        is_plain = not (problem.is_large or problem.centres_each_point or problem.model.is_16_bit)
        is_concrete = is_plain and has_values(decode(self), constant=(X, problem.source))
        if not (is_concrete and 0 < count(X) <= MOST_POINTS):
            return None
        if (scored := scores_on_host(problem, X)) is None:
            return None
        metric, centre, _ = to_host(decode(self.information.value))
        with float64_on_host():
            F, _, _, parts = _whitened(metric, centre, *scored[1:])
            metric.require_visible(parts)
        if is_traced(self):
            return _moving_features(self.information, moving_scores(problem.model, scored[0]))
        return np.asarray(F)


def scores_on_host(problem: Problem, X: Batch) -> tuple[Points, Any, Any] | None:
    """A user's points, their log-densities and their scores in NumPy, or None if a point is bad."""

    def programs() -> tuple[Scorer, Any]:
        model, source = decode(detached((problem.model, problem.source)))
        plain = Problem(model, source.stand_in(), None, "full", problem.normalized)
        return Scorer(model, 0), repeated(_admitted, plain)

    scorer, admitted = remembered(problem, programs)
    scorer = scorer.for_job(count(X))
    X, outside = scorer.by_tiles(admitted, X)
    try:
        log_probs, S = scorer.scores(X)
    except jax.errors.TracerArrayConversionError:
        return None  # The log-density closes over a value that `vmap` traces.
    is_good = np.isfinite(log_probs).all() and np.isfinite(S).all() and not outside.any()
    return (X, log_probs, S) if is_good else None


@float64_operation
def _moving_features(information: Wide[Information], scored: Wide[tuple[Array, Array]]) -> Array:
    metric, centre, _ = in_working_precision(information.value)
    return _whitened(metric, centre, *scored.value)[0]


def _whitened(metric: Metric, centre: Array | None, log_probs: Array, S: Array) -> _Rows:
    """The features of scores, and what their checks need."""
    finite = namespace(S).isfinite(S).all(axis=1)
    S = S if centre is None else S - centre
    return metric.whiten(S), log_probs, finite, metric.squared_parts(S)


@float64_operation
def _admitted(problem: Problem, X: Batch) -> tuple[Points, Array]:
    X = points_of(problem, X)
    return X, lies_outside(problem, X)


def own_centres(problem: Problem, covariates: Points, same_draws: bool) -> Array:
    """The mean score at each of these covariates."""
    source, model = problem.source, problem.model
    assert isinstance(source, Conditional)
    if not count(covariates):
        return jnp.zeros((0, model.size))
    located = source.locate_at(detached(model), detached(covariates))
    measure = source.measure_at(model, covariates, located, same_draws)
    require_convergence(measure)
    return Rows(model, measure).group_means()[1]
