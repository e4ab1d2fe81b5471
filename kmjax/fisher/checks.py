"""The self-checks of the Fisher information: what holds for every regular model must hold here.

This one suite runs for every metric. An operation raises for the first check that fails, and
`diagnose` reports it.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from kmjax._integrate.refinement import Rule
from kmjax._runtime.checks import Check, report
from kmjax._runtime.host import namespace
from kmjax._runtime.precision import is_single
from kmjax._runtime.transforms import detached
from kmjax.density.source import Measure
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import Summary
from kmjax.fisher.shifting import NOT_A_DENSITY, shift_checks

# An exact mean score may lie this many standard deviations from 0, in each float type.
_MEAN_FLOOR, _MEAN_FLOOR_IN_FLOAT32, _MEAN_FLOOR_IN_16_BITS = 1e-4, 2e-3, 3e-2
# Without whitening, the square of an exact mean score may be this share of the trace of I. That
# is far looser, and is there for a damping so large that it hides the whitened one.
_RAW_MEAN_SHARE = 1e-3
# The raw mean of draws may lie this many standard errors from 0.
_RAW_MEAN_ERRORS = 6
# A mass whose log is above this is 1 or more.
_FULL_LOG_MASS = -1e-3
# Draws are refused if they err by more than this, and by this many times what Normal scores would.
_MOST_SAMPLING_ERROR, _MOST_EXCESS = 0.25, 3

NO_ROW = 2**31 - 1

_POINTS = {"exact": "the support", "sampled": "the sampler's draws", "data": "the Empirical data"}
_DISCRETE = (
    "a discrete model needs km.Counts() or km.Finite(values), and a censored one a union of "
    "supports such as km.Continuous(0) + km.Finite([0])"
)


class Moments(NamedTuple):
    """What the checks need of the scores beside their metric.

    Attributes:
        means: the mean scores of `Rows.multipliers`.
        bad_row: the first row that is not finite, or else `NO_ROW`.
        scatter: for draws whose scores are not factored, the sum of the squares of the terms of
            each diagonal entry of I.
    """

    means: Array
    bad_row: Array
    scatter: Array | None


class Findings(NamedTuple):
    """Figures on the information, None where the source gives none, and the checks in order."""

    rank: Array
    log_mass: Array | None = None
    mean_score: Array | None = None
    error: Array | None = None
    checks: tuple[Check, ...] = ()


def examine(problem: Problem, measure: Measure, moments: Moments, summary: Summary) -> Findings:
    """The figures and the checks for an information that was summed over `measure`."""
    tile, xp = measure.tile, namespace(summary.variances)
    measure = measure._replace(tile=lambda indices: detached(tile(indices)))
    error, checks = xp.zeros(()), list[Check]()
    if measure.rule is not None:
        error, checks = _convergence(measure, summary.variances, problem.damping)
    elif measure.kind != "exact":
        # Each entry of I errs by `sqrt(2 / n)` for Normal scores, and a whitened score meets many.
        error = xp.sqrt(xp.where(summary.is_white, summary.degrees + 1, 2) / _draws(measure))
    checks.append(
        Check(
            moments.bad_row == NO_ROW,
            f"The log-density or its score is not finite at row {{}} of {_POINTS[measure.kind]}. "
            "That point lies outside the model's support or holds NaN, or theta is not valid.",
            (moments.bad_row,),
        )
    )
    checks += summary.checks
    if measure.kind != "data":
        checks.append(_zero_mean(problem, measure, moments, summary, error))
        checks += shift_checks(problem, measure, summary.variances)
    if moments.scatter is not None:
        error, check = _enough_draws(problem, measure, moments.scatter, summary.variances, error)
        checks.append(check)
    if measure.rule is not None and problem.normalized and measure.groups == 1:
        checks.append(_no_missed_mode(problem, measure, measure.rule))
    mean_score = None if summary.mean_squares is None else xp.sqrt(summary.mean_squares.max())
    return Findings(summary.rank.astype(float), measure.log_mass, mean_score, error, tuple(checks))


def _draws(measure: Measure) -> Array | int:
    return measure.whole_length if measure.draws is None else measure.draws


def require_convergence(measure: Measure) -> None:
    """Fail the running operation unless the rule of `measure`, if any, is right for every score."""
    if measure.rule is not None:
        report(_convergence(measure, measure.rule.scales**2, jnp.zeros(()))[1])


def _convergence(measure: Measure, variances: Array, damping: Array) -> tuple[Array, list[Check]]:
    """The error of a rule, and the checks on it. A score matters as far as the kernel uses it."""
    rule, xp = measure.rule, namespace(variances)
    assert rule is not None
    shares = xp.where(variances > 0, rule.scales**2 / (variances + damping), 0)
    weights = xp.append(1, xp.fmin(shares, 1))
    error, truncation = (
        xp.where(weights > 0, weights * e, 0).max() for e in (rule.errors, rule.truncation)
    )
    found, tolerance = xp.isfinite(rule.log_mass), measure.support.tolerance
    return xp.where(found, xp.maximum(error, rule.undefined), xp.inf), [
        Check(
            rule.undefined <= tolerance,
            "The score is not finite over {:.2g} of the model's mass. A jnp.where may hide a NaN "
            "or an infinity, which still reaches the gradient, or theta is at a limit.",
            (rule.undefined,),
        ),
        Check(
            found,
            "No mass was found on the support, so there is no mean score or information: the "
            "log-density is -inf or NaN at every node. Check that theta is valid and the support "
            f"is the model's; {_DISCRETE}. Work in logs (logsumexp), as a density underflows.",
        ),
        Check(
            xp.isnan(rule.atom),
            "The log-density jumps at {0:.6g}, where it gives a probability of its own, as "
            "censoring or a hurdle does. Declare that atom with a union of supports, as in "
            "km.Continuous(...) + km.Finite([{0:.6g}]).",
            (rule.atom,),
        ),
        Check(
            ~(truncation > tolerance),
            "The information has not converged (relative error {:.2g}): mass remains at an end of "
            "the support, past the reach of floating point. The declared support may be wider "
            "than the model's, or the density may not be integrable. If it is very singular at an "
            "end, transform the data, say by log or logit, or use km.Sampled. Beside another "
            "unbounded part, counts are summed only up to 255.",
            (error,),
        ),
        Check(
            error <= tolerance,
            "The information has not converged (relative error {:.2g}), so neither has the mean "
            "score. It may be infinite, as when the support depends on theta; the log-density may "
            f"be too rough or sharp to integrate (then use km.Sampled); or {_DISCRETE}.",
            (error,),
        ),
    ]


def _zero_mean(
    problem: Problem, measure: Measure, moments: Moments, summary: Summary, error: Array
) -> Check:
    """The score has mean zero. Its whitened mean has no unit."""
    assert summary.mean_squares is not None
    square, degrees, xp = summary.mean_squares.max(), summary.degrees, namespace(moments.means)
    raw = xp.nan_to_num(xp.sum(moments.means**2, axis=1).max() / summary.variances.sum(), posinf=0)
    floor = _MEAN_FLOOR_IN_FLOAT32 if is_single() else _MEAN_FLOOR
    if problem.model.is_16_bit:
        # Whitening would magnify such rough scores, so with damping only the raw mean is judged.
        floor = _MEAN_FLOOR_IN_16_BITS
        square = raw if problem.damped else square
    limit = (floor + 3 * summary.roundoff) ** 2 * (1 + degrees / 10)
    if measure.kind == "sampled":
        # Over N draws, N times the square is chi-squared, or wider if the scores are correlated.
        spread = xp.where(summary.is_white, 1, xp.maximum(degrees, 1))
        limit += (degrees + 10 * xp.sqrt(degrees * spread) + 25 * spread) / _draws(measure)
        ok = square <= limit
        if problem.damped:
            # Whitening magnifies the bias left by rare outcomes that were not drawn, of which a
            # confident classifier has many. So the raw mean must be far from 0 as well.
            ok |= raw * _draws(measure) <= _RAW_MEAN_ERRORS**2
        other = "the sampler may not be the model's, or draws too few of its rare outcomes"
    else:
        ok = square <= limit + (5 * error) ** 2
        if problem.damped:
            ok, square = ok & (raw <= _RAW_MEAN_SHARE), xp.maximum(square, raw)
        other = f"the declared support may not be the model's ({_DISCRETE})"
    return Check(
        ok,
        "The mean score is {:.3g} standard deviations from 0, so this is not the information of "
        f"a regular model. The support may depend on theta, or {other}. {NOT_A_DENSITY}",
        (xp.sqrt(square),),
    )


def _enough_draws(
    problem: Problem, measure: Measure, scatter: Array, variances: Array, usual: Array
) -> tuple[Array, Check]:
    """The error of draws, which is far above the `usual` one if a few of them carry a parameter."""
    spread = jnp.sqrt(jnp.maximum(scatter - variances**2 / _draws(measure), 0))
    errors = jnp.where(variances > 0, spread / (variances + problem.damping), 0)
    error = jnp.fmax(errors.max(), usual)
    return error, Check(
        error <= jnp.maximum(_MOST_SAMPLING_ERROR, _MOST_EXCESS * usual),
        "The information on entry {} of theta comes from so few of the draws that it may err by "
        "{:.0%}: a rare event carries it. Raise num_samples, or use an exact support.",
        (errors.argmax(), error),
    )


def _no_missed_mode(problem: Problem, measure: Measure, rule: Rule) -> Check:
    """A mode that was missed looks like a dropped constant, but its parameters get no score."""
    xp = namespace(rule.scales)
    # An infinite gain makes NaN of the scores of exactly the parameters that the log-density reads.
    is_read = xp.isnan(problem.model.scores(measure.tile(xp.zeros(1, int))[0], xp.inf)[1][0])
    idle = is_read & (rule.scales == 0)
    return Check(
        ~(idle.any() & (rule.log_mass < _FULL_LOG_MASS)),
        "The mass found is {:.3g}, and entry {} of theta has no information there, so a mode "
        "was probably missed. Work in logs (logsumexp), as a density underflows, or use "
        "km.Sampled.",
        (xp.exp(rule.log_mass), idle.argmax()),
    )
