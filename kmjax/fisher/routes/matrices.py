"""The metric of an information that is summed as a matrix, with no weighted scores to factor.

Forming a matrix squares its condition number. So if the first sum has weak directions, the matrix
is summed again along its own eigenvectors, each scaled to unit size, which resolves them as well as
factoring scores would.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.whitening import Spectrum, reciprocal
from kmjax._runtime.checks import Check
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide
from kmjax._runtime.transforms import branch, detached, is_traced
from kmjax.fisher.checks import Findings
from kmjax.fisher.problem import Problem, Relative
from kmjax.fisher.routes.dense import Full
from kmjax.fisher.routes.diagonal import Diagonal
from kmjax.fisher.summing import Information

# At unit diagonal, an eigenvalue is weak below the first, and the first sum loses it by the second.
_WEAK, _LOST = 1e-6, 1e-12
# As shares of `_LOST`: the round-off in the square of a redundant score, and in a Hessian.
_SQUARED_ROUNDOFF, _HESSIAN_ROUNDOFF = 1e-10, 0.1
# The scores and the Hessian disagree about a direction if their sizes differ by this factor.
_DISAGREEMENT = 1e3

KINK = (
    "The log-density has a kink in theta, as that of a median or a quantile has, so its Hessian is "
    "not its curvature, and neither km.Observed nor the sandwich holds. Use the model's own "
    "information, such as km.Continuous(), without robust=True; or smooth the kink; or bootstrap."
)
_INDEFINITE = (
    "The observed information is indefinite, so theta is no maximum of the likelihood, or a kink "
    "hides its curvature. Fit theta with km.mle, from another start if it is the result of a fit. "
    "Away from the maximum, use the model's own information, such as km.Continuous()."
)
_NOT_FINITE = (
    "The information is not finite, though the scores are. A jnp.where may hide a NaN or an "
    "infinity, which still reaches the derivatives, or theta is at a limit."
)


class Moments(NamedTuple):
    """Means over points along a basis: the information, a score and its outer square, and a flag.

    For data the scores are the points' own, and for a formula they are each covariate's mean score.
    `failures` is the share of covariates at which a formula did not hold.
    """

    information: Array
    mean_score: Array
    squares: Array
    failures: Array


class _Frame(NamedTuple):
    """The eigenvectors of the first sum, scaled to unit size, and the sum along them."""

    basis: Array
    inverse: Array
    is_weak: Array
    scales: Array
    damping: Array
    moments: Moments


@float64_operation
def _added(first: Wide[Moments], second: Wide[Moments]) -> Wide[Moments]:
    return jax.tree.map(jnp.add, first, second)


def summed(parts: Iterable[Wide[Moments]]) -> Wide[Moments]:
    return functools.reduce(_added, parts)


def information_of(
    problem: Problem,
    first: Wide[Moments],
    along: Callable[[Wide[Array]], Wide[Moments]],
    spans: Any = None,
) -> tuple[Wide[Information], Wide[Array]]:
    """The information whose moments are `first`, and the whitener of its full matrix.

    Args:
        problem: gives the damping and the structure.
        first: the moments along the axes, which alone carry derivatives.
        along: gives the moments along another basis.
        spans: for a Hessian, whether there are enough points for their scores to span theta.
    """
    if problem.structure == "kronecker":
        raise ValueError(
            "Kronecker factors are summed over the scores of points, which this information is "
            "not. Use another structure, or km.Empirical or km.Sampled."
        )
    damping = problem.given_damping
    frame, is_weak = _frame(*detached((first, damping)))
    again = lambda: detached(along(Wide(frame.value.basis)))
    second = branch(is_weak, again, lambda: Wide(frame.value.moments))
    metric, findings = _resolved(frame, second, detached(first), spans)
    whitener = Wide(metric.value.whitener)
    if problem.structure == "diagonal":
        metric, rank = _diagonal(first, damping).value
        return Wide(Information(metric, None, findings.value._replace(rank=rank))), whitener
    if is_traced((first, damping)):
        metric = _moving(metric, first, damping)
    return Wide(Information(metric.value.settled(), None, findings.value)), whitener


def _damped(moments: Moments, damping: Array | Relative | None) -> tuple[Array, Array]:
    """The damped matrix, and the damping as a number."""
    matrix = (moments.information + moments.information.T) / 2
    if isinstance(damping, Relative):
        damping = damping.share * jnp.diag(matrix).mean()
    damping = jnp.zeros(()) if damping is None else damping
    return matrix + damping * jnp.eye(len(matrix)), damping


@float64_operation
def _frame(first: Wide[Moments], damping: Any) -> tuple[Wide[_Frame], Array]:
    """The frame, and whether it has a weak direction."""
    matrix, damping = _damped(moments := first.value, damping)
    scales = jnp.sqrt(jnp.abs(jnp.diag(matrix)))
    unit = jnp.nan_to_num(matrix * reciprocal(scales) * reciprocal(scales)[:, None])
    # An unused parameter gets an eigenvalue above all others, so that it mixes with none.
    values, vectors = jnp.linalg.eigh(unit + jnp.diag((scales == 0) * 2.0 * len(unit)))
    sizes = jnp.sqrt(jnp.maximum(jnp.abs(values), _LOST))
    basis = reciprocal(scales)[:, None] * vectors / sizes
    turned = moments._replace(
        information=basis.T @ moments.information @ basis,
        mean_score=moments.mean_score @ basis,
        squares=basis.T @ moments.squares @ basis,
    )
    is_weak, is_unused = jnp.abs(values) < _WEAK, values > 1.5 * len(unit)
    inverse = sizes[:, None] * vectors.T * scales
    return Wide(_Frame(basis, inverse, is_weak | is_unused, scales, damping, turned)), is_weak.any()


def _without_redundant(
    matrix: Array, evidence: Array, floor: Any, weak: Array
) -> tuple[Array, Array]:
    """A rotation that parts the `weak` directions by their `evidence`, and which ones to keep."""
    block = jnp.where(weak & weak[:, None], evidence, 0) - jnp.diag(10.0 * ~weak)
    sizes, rotation = jnp.linalg.eigh(jnp.nan_to_num(block))
    curvatures = jnp.sum(rotation * (matrix @ rotation), axis=0)
    return rotation, jnp.abs(sizes) > jnp.maximum(floor, jnp.abs(curvatures) / _DISAGREEMENT)


@float64_operation
def _resolved(
    wide: Wide[_Frame], second: Wide[Moments], first: Wide[Moments], spans: Any
) -> tuple[Wide[Full], Wide[Findings]]:
    """The metric, less its redundant directions, and the findings."""
    frame, moments = wide.value, second.value
    ridge = frame.damping * frame.basis.T @ frame.basis
    matrix = _damped(moments, None)[0] + ridge
    evidence, floor, checks = matrix, jnp.asarray(_SQUARED_ROUNDOFF), []
    if spans is not None:
        # Along a curved ridge the Hessian is 0 only at the very maximum, but the scores always are.
        ratio = jnp.sum(jnp.diag(moments.squares) * ~frame.is_weak) / jnp.sum(~frame.is_weak)
        by_scores = spans & (ratio > 0)
        evidence = jnp.where(by_scores, moments.squares * reciprocal(ratio) + ridge, matrix)
        floor = jnp.where(by_scores, floor, _HESSIAN_ROUNDOFF)
        is_flat = (frame.scales == 0) & (jnp.diag(first.value.squares) > 0)
        is_flat |= jnp.diag(evidence) > _DISAGREEMENT**3
        checks.append(Check(~is_flat.any(), KINK))
    rotation, kept = _without_redundant(matrix, evidence, floor, frame.is_weak)
    inner = jnp.where(kept & kept[:, None], rotation.T @ matrix @ rotation, jnp.eye(len(kept)))
    lower = jnp.linalg.cholesky(inner)
    is_saddle = (frame.scales == 0) & _damped(first.value, frame.damping)[0].any(axis=0)
    checks.insert(0, Check(jnp.isfinite(first.value.information).all(), _NOT_FINITE))
    checks.append(Check(jnp.isfinite(lower).all() & ~is_saddle.any(), _INDEFINITE))
    root = (lower * kept).T @ rotation.T @ frame.inverse
    spectrum = Spectrum.of_root(root, frame.scales).keeping(jnp.arange(len(kept)) < kept.sum())
    metric = Full(root.T @ root, spectrum.whitener, spectrum)
    mean_score = jnp.linalg.norm(metric.whiten(first.value.mean_score))
    findings = Findings(kept.sum().astype(float), None, mean_score, None, tuple(checks))
    return Wide(metric), Wide(findings)


@float64_operation
def _diagonal(first: Wide[Moments], damping: Any) -> Wide[Any]:
    values = jnp.diag(_damped(first.value, damping)[0])
    return Wide((Diagonal(values), jnp.sum(values > 0).astype(float)))


@float64_operation
def _moving(metric: Wide[Full], first: Wide[Moments], damping: Any) -> Wide[Full]:
    matrix, spectrum = _damped(first.value, damping)[0], metric.value.spectrum
    assert spectrum is not None
    return Wide(Full(matrix, spectrum.moving_whitener(spectrum.basis.T @ matrix, jnp.diag(matrix))))
