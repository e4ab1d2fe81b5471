"""The sandwich covariance: the observed Hessian on both sides of the spread of the scores."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import report, require
from kmjax._runtime.host import namespace
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import Wide
from kmjax._runtime.small import small_operation
from kmjax._runtime.transforms import concrete, detached, is_traced
from kmjax.data.labels import require_same_index
from kmjax.data.reading import labelled
from kmjax.fisher.samples import Sample, weights_of, without_data
from kmjax.fisher.sources.observed import observed_information
from kmjax.stats.studies import Inverse, Study, inverse_of

# At an estimate, the mean of the scores makes up at most this share of their squares.
_MOST_MEAN_SHARE = 0.1


def group_codes(groups: Any, X: Any, rows: int) -> Any:
    """A number below `rows` for each label of any type."""
    series: Any = labelled(groups)
    labels = groups if is_traced(groups) else np.asarray(groups)
    if labels.shape != (rows,):
        raise ValueError(
            f"groups needs one label for each of the {rows} points, got shape {labels.shape}."
        )
    if is_traced(labels):
        return jnp.unique(labels, return_inverse=True, size=rows)[1]
    require_same_index(X=X, groups=groups)
    if series is not None:
        is_missing = np.asarray(series.is_null()) | (labels.astype(str) == "nan")
    elif labels.dtype == object:
        is_missing = (labels != labels) | np.equal(labels, np.array(None))
    else:
        is_missing = labels != labels
    if is_missing.any():
        raise ValueError(
            f"groups has no label at row {is_missing.argmax()}. Drop it, or fill it in."
        )
    sortable = labels.astype(str) if labels.dtype == object else labels
    return np.unique(sortable, return_inverse=True)[1]


def sandwich(study: Study, codes: Any, lags: int | None) -> tuple[Wide[Inverse], Wide[Array]]:
    """The observed information, and the sum of the outer squares of the scores that it whitens."""
    if lags is not None:
        if isinstance(lags, bool) or not isinstance(lags, numbers.Integral) or lags < 0:
            raise ValueError(f"lags must be a whole number of at least 0, got {lags!r}.")
        if codes is not None:
            raise ValueError("Give groups or lags, not both: groups allow for any lag within each.")
    problem, rows = without_data(study.problem), study.sample()
    information = observed_information(problem, rows)
    report(information.value.findings.checks)
    inverse = inverse_of(problem, information)
    white, squares = _whitened(inverse, Wide(rows.value._replace(points=None)))
    if lags:
        return inverse, _over_lags(white, _repeats(study, lags), int(lags))
    return inverse, squares if codes is None else _over_groups(white, codes)


@small_operation
def _whitened(inverse: Wide[Inverse], rows: Wide[Sample]) -> tuple[Wide[Sample], Wide[Array]]:
    """The sample with its scores whitened, and the sum of their outer squares."""
    F, weights = inverse.value.whiten(rows.value.scores), rows.value.weights
    squares = weights * F.T @ F
    _require_estimate(*detached((weights @ F, squares, weights, inverse.value.rank)))
    return Wide(rows.value._replace(scores=F)), Wide(squares)


def _require_estimate(total: Array, squares: Array, weights: Array, rank: Array) -> None:
    """Fail unless scores with this `total` and these `squares` spread about a mean of 0."""
    xp = namespace(squares)
    require(
        (weights > 0).sum() > rank,
        "The sandwich takes the spread of the scores over the points, so it needs more points than "
        "parameters, got {} for {:.0f}. Make each observation a point, or leave out robust=True.",
        (weights > 0).sum(),
        rank,
    )
    # A parameter that fits one point exactly has scores that are all round-off.
    ridge = 1e-3 * xp.trace(squares) / xp.maximum(rank, 1) + xp.finfo(squares.dtype).tiny
    distance = total @ xp.linalg.solve(squares + ridge * xp.eye(len(total)), total)
    require(
        ~(distance > xp.minimum(_MOST_MEAN_SHARE * weights.sum(), rank + 6 * xp.sqrt(rank) + 4)),
        "The sandwich holds only at the estimate, but the mean score of X is {:.3g} standard "
        "errors from 0. Fit theta to X with km.mle, with the same weights. Mark an entry that was "
        "not fitted, or that ended on its bound, as km.Fixed.",
        xp.sqrt(distance),
    )


@small_operation
def _over_groups(white: Wide[Sample], codes: Array) -> Wide[Array]:
    _, F, weights = white.value
    sizes = _sums_by_group(codes, weights, namespace(F).ones((len(F), 1)))
    require((sizes > 0).sum() > 1, "groups puts all points in one group, which has no spread.")
    sums = _sums_by_group(codes, weights, F)
    return Wide(sums.T @ sums)


def _sums_by_group(codes: Any, weights: Any, rows: Any) -> Any:
    if namespace(rows) is np:
        from scipy.sparse import coo_array  # It is slow to import.

        return coo_array((weights, (codes, np.arange(len(codes))))) @ rows
    return jax.ops.segment_sum(weights[:, None] * rows, codes, len(rows))


def _repeats(study: Study, lags: int) -> np.ndarray:
    """The rows of a series, each as often as its weight says."""
    weights = concrete(weights_of(study.X, study.weights))
    if weights is None or (weights % 1).any():
        raise ValueError("With lags, weights repeat rows, so they must be concrete whole numbers.")
    if lags >= (length := int(weights.sum())):
        raise ValueError(f"lags must be less than the number of points, {length}, got {lags}.")
    require_memory((length, study.problem.model.size), "The series", "Use groups.", 4, np.float64)
    return np.repeat(np.arange(len(weights)), weights.astype(int))


@small_operation
def _over_lags(white: Wide[Sample], order: Any, lags: int) -> Wide[Array]:
    """Bartlett's weight for two rows counts the windows of `lags + 1` rows that hold both."""
    xp = namespace(F := white.value.scores[order])
    running = xp.cumsum(xp.pad(F, [(lags + 1, lags), (0, 0)]), axis=0)
    sums = running[lags + 1 :] - running[: -lags - 1]
    return Wide(sums.T @ sums / (lags + 1))
