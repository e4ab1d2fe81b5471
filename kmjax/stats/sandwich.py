"""The sandwich covariance: the observed Hessian on both sides of the spread of the scores."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import report, require
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import concrete, detached, is_traced
from kmjax.data.labels import require_same_index
from kmjax.data.reading import labelled
from kmjax.fisher.samples import Tile, without_data
from kmjax.fisher.sources.observed import observed_information
from kmjax.stats.studies import Inverse, Study, inverse_of, joined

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
    if series is None:
        is_missing = (labels != labels) | np.equal(labels.astype(object), np.array(None))
    else:
        is_missing = np.asarray(series.is_null()) | (labels.astype(str) == "nan")
    if is_missing.any():
        raise ValueError(
            f"groups has no label at row {is_missing.argmax()}. Drop it, or fill it in."
        )
    return np.unique(labels.astype(str) if labels.dtype == object else labels, return_inverse=True)[
        1
    ]


def sandwich(study: Study, codes: Any, lags: int | None) -> tuple[Wide[Inverse], Wide[Array]]:
    """The observed information, and the sum of the outer squares of the scores that it whitens."""
    if lags is not None:
        if isinstance(lags, bool) or not isinstance(lags, numbers.Integral) or lags < 0:
            raise ValueError(f"lags must be a whole number of at least 0, got {lags!r}.")
        if codes is not None:
            raise ValueError("Give groups or lags, not both: groups allow for any lag within each.")
    problem, tiles = without_data(study.problem), study.tiles()
    information = observed_information(problem, tiles, study.X, study.weights)
    report(information.value.findings.checks)
    inverse, rows = inverse_of(problem, information), joined(tiles)
    _require_estimate(*detached((inverse, rows)))
    if lags:
        return inverse, _over_lags(inverse, _repeated(rows, study, lags), int(lags))
    if codes is not None and not is_traced(codes):
        codes = np.pad(codes, (0, len(rows.value.weights) - len(codes))).astype(np.int32)
    return inverse, _over_groups(inverse, rows, codes)


@float64_operation
def _require_estimate(inverse: Wide[Inverse], rows: Wide[Tile]) -> None:
    """Fail unless the scores spread about a mean of 0."""
    F, weights, rank = (
        inverse.value.whiten(rows.value.scores),
        rows.value.weights,
        inverse.value.rank,
    )
    require(
        (weights > 0).sum() > rank,
        "The sandwich takes the spread of the scores over the points, so it needs more points than "
        "parameters, got {} for {:.0f}. Make each observation a point, or leave out robust=True.",
        (weights > 0).sum(),
        rank,
    )
    total, squares = weights @ F, weights * F.T @ F
    # A parameter that fits one point exactly has scores that are all round-off.
    ridge = 1e-3 * jnp.trace(squares) / jnp.maximum(rank, 1) + jnp.finfo(F.dtype).tiny
    distance = total @ jnp.linalg.solve(squares + ridge * jnp.eye(len(total)), total)
    require(
        ~(distance > jnp.minimum(_MOST_MEAN_SHARE * weights.sum(), rank + 6 * jnp.sqrt(rank) + 4)),
        "The sandwich holds only at the estimate, but the mean score of X is {:.3g} standard "
        "errors from 0. Fit theta to X with km.mle, with the same weights. Mark an entry that was "
        "not fitted, or that ended on its bound, as km.Fixed.",
        jnp.sqrt(distance),
    )


@float64_operation
def _over_groups(inverse: Wide[Inverse], rows: Wide[Tile], codes: Array | None) -> Wide[Array]:
    F, weights = inverse.value.whiten(rows.value.scores), rows.value.weights
    if codes is None:
        return Wide(weights * F.T @ F)
    codes = jnp.pad(codes, (0, len(F) - len(codes)))
    sums, sizes = (jax.ops.segment_sum(x, codes, len(F)) for x in (weights[:, None] * F, weights))
    require((sizes > 0).sum() > 1, "groups puts all points in one group, which has no spread.")
    return Wide(sums.T @ sums)


def _repeated(rows: Wide[Tile], study: Study, lags: int) -> Wide[Tile]:
    """The rows of a series, each as often as its weight says."""
    weights = None if study.weights is None else concrete(study.weights)
    if study.weights is not None and (weights is None or (weights % 1).any()):
        raise ValueError("With lags, weights repeat rows, so they must be concrete whole numbers.")
    length = count(study.X) if weights is None else int(weights.sum())
    if lags >= length:
        raise ValueError(f"lags must be less than the number of points, {length}, got {lags}.")
    if weights is None:
        return rows
    require_memory((length, study.problem.model.size), "The series", "Use groups.", 8, np.float64)
    order = np.repeat(np.arange(len(weights)), weights.astype(int))
    filling = 2 ** (length - 1).bit_length() - length
    return _taken(
        rows, np.pad(order, (0, filling)), to_device(np.pad(np.ones(length), (0, filling)))
    )


@float64_operation
def _taken(rows: Wide[Tile], order: Any, weights: Array) -> Wide[Tile]:
    return Wide(Tile(None, rows.value.scores[order], weights))


@float64_operation
def _over_lags(inverse: Wide[Inverse], rows: Wide[Tile], lags: int) -> Wide[Array]:
    """Bartlett's weight for two rows counts the windows of `lags + 1` rows that hold both."""
    F = inverse.value.whiten(rows.value.scores) * rows.value.weights[:, None]
    running = jnp.cumsum(jnp.pad(F, [(lags + 1, lags), (0, 0)]), axis=0)
    sums = running[lags + 1 :] - running[: -lags - 1]
    return Wide(sums.T @ sums / (lags + 1))
