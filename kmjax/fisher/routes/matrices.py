"""The metric of an information that is summed as a matrix, with no weighted scores to factor.

Forming a matrix squares its condition number. So if the first sum has weak directions, the matrix
is summed again along its own eigenvectors, each scaled to unit size, which resolves them as well as
factoring scores would.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.whitening import Spectrum, reciprocal
from kmjax._runtime.checks import Check
from kmjax._runtime.host import namespace
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide, to_device
from kmjax._runtime.small import small_operation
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


@small_operation
def summed(parts: list[Wide[Moments]]) -> Wide[Moments]:
    return jax.tree.map(lambda *terms: sum(terms), *parts)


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
        kept, rank = _diagonal(first, damping).value
    else:
        moved = _moving(metric, first, damping) if is_traced((first, damping)) else metric
        kept, rank = moved.value.settled(), findings.value.rank
    # The checks are read on the host, and the rest must keep its digits in later programs.
    found = findings.value._replace(rank=rank, checks=())
    kept, found = jax.tree.map(to_device, (kept, found))
    return Wide(Information(kept, None, found._replace(checks=findings.value.checks))), whitener


def _damped(moments: Moments, damping: Array | Relative | None) -> tuple[Array, Array]:
    """The damped matrix, and the damping as a number."""
    xp = namespace(moments.information)
    matrix = (moments.information + moments.information.T) / 2
    if isinstance(damping, Relative):
        damping = damping.share * xp.diag(matrix).mean()
    damping = xp.zeros(()) if damping is None else damping
    return matrix + damping * xp.eye(len(matrix)), damping


@small_operation
def _frame(first: Wide[Moments], damping: Any) -> tuple[Wide[_Frame], Array]:
    """The frame, and whether it has a weak direction."""
    xp = namespace(first.value.information)
    matrix, damping = _damped(moments := first.value, damping)
    scales = xp.sqrt(xp.abs(xp.diag(matrix)))
    unit = xp.nan_to_num(matrix * reciprocal(scales) * reciprocal(scales)[:, None])
    # An unused parameter gets an eigenvalue above all others, so that it mixes with none.
    values, vectors = xp.linalg.eigh(unit + xp.diag((scales == 0) * 2.0 * len(unit)))
    sizes = xp.sqrt(xp.maximum(xp.abs(values), _LOST))
    basis = reciprocal(scales)[:, None] * vectors / sizes
    turned = moments._replace(
        information=basis.T @ moments.information @ basis,
        mean_score=moments.mean_score @ basis,
        squares=basis.T @ moments.squares @ basis,
    )
    is_weak, is_unused = xp.abs(values) < _WEAK, values > 1.5 * len(unit)
    inverse = sizes[:, None] * vectors.T * scales
    return Wide(_Frame(basis, inverse, is_weak | is_unused, scales, damping, turned)), is_weak.any()


def _without_redundant(
    matrix: Array, evidence: Array, floor: Any, weak: Array
) -> tuple[Array, Array]:
    """A rotation that parts the `weak` directions by their `evidence`, and which ones to keep."""
    xp = namespace(matrix)
    block = xp.where(weak & weak[:, None], evidence, 0) - xp.diag(10.0 * ~weak)
    sizes, rotation = xp.linalg.eigh(xp.nan_to_num(block))
    curvatures = xp.sum(rotation * (matrix @ rotation), axis=0)
    return rotation, xp.abs(sizes) > xp.maximum(floor, xp.abs(curvatures) / _DISAGREEMENT)


@small_operation
def _resolved(
    wide: Wide[_Frame], second: Wide[Moments], first: Wide[Moments], spans: Any
) -> tuple[Wide[Full], Wide[Findings]]:
    """The metric, less its redundant directions, and the findings."""
    xp = namespace(wide.value.basis)
    frame, moments = wide.value, second.value
    ridge = frame.damping * frame.basis.T @ frame.basis
    matrix = _damped(moments, None)[0] + ridge
    evidence, floor, checks = matrix, xp.asarray(_SQUARED_ROUNDOFF), []
    if spans is not None:
        # Along a curved ridge the Hessian is 0 only at the very maximum, but the scores always are.
        ratio = xp.sum(xp.diag(moments.squares) * ~frame.is_weak) / xp.sum(~frame.is_weak)
        by_scores = spans & (ratio > 0)
        evidence = xp.where(by_scores, moments.squares * reciprocal(ratio) + ridge, matrix)
        floor = xp.where(by_scores, floor, _HESSIAN_ROUNDOFF)
        is_flat = (frame.scales == 0) & (xp.diag(first.value.squares) > 0)
        is_flat |= xp.diag(evidence) > _DISAGREEMENT**3
        checks.append(Check(~is_flat.any(), KINK))
    rotation, kept = _without_redundant(matrix, evidence, floor, frame.is_weak)
    inner = xp.where(kept & kept[:, None], rotation.T @ matrix @ rotation, xp.eye(len(kept)))
    values, vectors = xp.linalg.eigh(xp.nan_to_num(inner))
    is_saddle = (frame.scales == 0) & _damped(first.value, frame.damping)[0].any(axis=0)
    checks.insert(0, Check(xp.isfinite(first.value.information).all(), _NOT_FINITE))
    checks.append(Check((values[0] > 0) & ~is_saddle.any(), _INDEFINITE))
    root = (vectors * xp.sqrt(xp.abs(values))).T * kept @ rotation.T @ frame.inverse
    spectrum = Spectrum.of_root(root, frame.scales).keeping(xp.arange(len(kept)) < kept.sum())
    metric = Full(root.T @ root, spectrum.whitener, spectrum)
    mean_score = xp.linalg.norm(metric.whiten(first.value.mean_score))
    findings = Findings(kept.sum().astype(float), None, mean_score, None, tuple(checks))
    return Wide(metric), Wide(findings)


@small_operation
def _diagonal(first: Wide[Moments], damping: Any) -> Wide[Any]:
    xp = namespace(first.value.information)
    values = xp.diag(_damped(first.value, damping)[0])
    return Wide((Diagonal(values), xp.sum(values > 0).astype(float)))


@float64_operation
def _moving(metric: Wide[Full], first: Wide[Moments], damping: Any) -> Wide[Full]:
    matrix, spectrum = _damped(first.value, damping)[0], metric.value.spectrum
    assert spectrum is not None
    return Wide(Full(matrix, spectrum.moving_whitener(spectrum.basis.T @ matrix, jnp.diag(matrix))))
