"""The self-checks of the Fisher information: what holds for every regular model must hold here."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax.core.batches import USE_X64
from kmjax.density.conditional import Conditional
from kmjax.density.model import Model
from kmjax.density.sources import Measure, Source, group_means
from kmjax.density.supports import Adaptive, Continuous
from kmjax.numerics.refinement import Rule
from kmjax.numerics.tiling import sum_tiles
from kmjax.numerics.transforms import epsilon, safe_rsqrt
from kmjax.numerics.whitening import Whitener, tile_rows

_STEP = 0.15  # in standard deviations of the score
_SMALL = 1 / 64
_MOST_ROWS = 2**16
_POINTS = {"exact": "the support", "sampled": "the sampler's draws", "data": "the Empirical data"}
_DISCRETE = "a discrete model needs km.Counts() or km.Finite(values)"


class Verdict(eqx.Module):
    """One check: whether it passed, and else a message to format with `values`."""

    ok: Array
    message: str = eqx.field(static=True)
    values: tuple[Any, ...] = ()


class Findings(NamedTuple):
    """Figures on the information, None where the source gives none, and the checks in order."""

    log_mass: Array | None = None
    mean_score: Array | None = None
    error: Array | None = None
    verdicts: tuple[Verdict, ...] = ()


def _or_precision() -> str:
    return "" if epsilon() < 1e-10 else f" Or float32 is too coarse for this model. {USE_X64}."


def _is_small(model: Model, measure: Measure) -> bool:
    """Whether the information is exact and every direction of it should be well resolved.

    A network always has some directions that fade into round-off.
    """
    return measure.kind == "exact" and model.size <= 12


def _whitened_square(scores: Array, factor: Array) -> Array:
    return jnp.sum(jnp.square(scores @ factor if factor.ndim == 2 else scores * factor), axis=-1)


def _inverse_scales(factor: Array, information: Array) -> Array:
    """One over the standard deviation of each score; 0 for a parameter that is ignored."""
    used = (factor != 0).reshape(len(factor), -1).any(1)
    return used * safe_rsqrt(jnp.diag(information) if factor.ndim == 2 else information)


def relevance(rule: Rule, factor: Array, information: Array) -> Array:
    """How much the relative error in each parameter's score matters to the kernel, up to 1."""
    return jnp.fmin(rule.scales * _inverse_scales(factor, information), 1) ** 2


def converged(rule: Rule, support: Adaptive, weights: Array) -> tuple[Array, list[Verdict]]:
    """The error of a rule whose scores each matter by `weights`, and the checks on it."""
    weights = jnp.append(1, weights)
    error, truncation = (
        jnp.where(weights > 0, weights * e, 0).max() for e in (rule.errors, rule.truncation)
    )
    found = jnp.isfinite(rule.log_mass)
    return jnp.where(found, jnp.maximum(error, rule.undefined), jnp.inf), [
        Verdict(
            rule.undefined <= support.tolerance,
            "The score is not finite over {:.2g} of the model's mass. A jnp.where may hide a NaN "
            "or an infinity, which still reaches the gradient, or theta is at a limit.",
            (rule.undefined,),
        ),
        Verdict(
            found,
            "No mass was found on the support, so there is no mean score or information: the "
            "log-density is -inf or NaN at every node. Check that theta is valid and the support "
            f"is the model's; {_DISCRETE}. Work in logs (logsumexp), as a density underflows.",
        ),
        Verdict(
            ~(truncation > support.tolerance),
            "The information has not converged (relative error {:.2g}): mass remains at an end of "
            "the support, past the reach of floating point. The declared support may be wider "
            "than the model's, or the density may not be integrable. If it is very singular at an "
            f"end, transform the data, say by log or logit, or use km.Sampled.{_or_precision()}",
            (error,),
        ),
        Verdict(
            error <= support.tolerance,
            "The information has not converged (relative error {:.2g}), so neither has the mean "
            "score. It may be infinite, as when the support depends on theta; the log-density may "
            f"be too rough or sharp to integrate (then use km.Sampled); or {_DISCRETE}."
            f"{_or_precision()}",
            (error,),
        ),
    ]


def _mean_score(
    model: Model, measure: Measure, whitener: Whitener, error: Array, normalized: bool
) -> tuple[Array, Verdict]:
    """The score has mean zero, for each covariate too. Its whitened mean has no unit."""
    square = _whitened_square(whitener.mean, whitener.factor)
    rank = whitener.rank
    floor = 1e-4 if epsilon() < 1e-10 else 2e-3
    limit = (floor if _is_small(model, measure) else floor + 3 * whitener.roundoff) ** 2
    limit *= 1 + rank / 10
    if measure.kind == "sampled":
        # Over N draws, N times the square is chi-squared.
        spread = 1 if whitener.factor.ndim == 2 else rank
        limit += (rank + 10 * jnp.sqrt(rank * spread) + 25 * spread) / measure.length
        other = "the sampler may not be the model's, or draws too few of its rare outcomes"
    else:
        limit += (5 * error) ** 2
        other = f"the declared support may not be the model's ({_DISCRETE})"
        if normalized and measure.groups > 1:
            some = np.linspace(0, measure.groups - 1, min(measure.groups, 16)).astype(int)
            means = group_means(model, measure, jnp.asarray(some))[1]
            square = jnp.maximum(square, _whitened_square(means, whitener.factor).mean())
    return jnp.sqrt(square), Verdict(
        square <= limit,
        "The mean score is {:.3g} standard deviations from 0, so this is not the information of "
        "a regular model. The log-density may lack a normaliser that depends on theta (then "
        f"pass normalized=False), its support may depend on theta, or {other}.{_or_precision()}",
        (jnp.sqrt(square),),
    )


class _Shift(NamedTuple):
    """Means over a measure of what a step in theta, to either side, does to the log-density."""

    square: Array  # of the change
    excess: Array  # of the likelihood ratio over 1
    excess_square: Array
    noise_square: Array  # of the round-off in the change
    wild: Array  # the share of points where the change is large
    lost: Array  # the share of points that a far smaller step puts outside the support


def _shift(model: Model, measure: Measure, whitener: Whitener) -> tuple[_Shift, int]:
    """The effects of a step in theta, and the number of points that they were taken from."""
    theta, unravel = ravel_pytree(model.parameters)
    direction = np.random.default_rng(0).normal(size=model.size)
    step = _STEP * jnp.asarray(direction / np.linalg.norm(direction), theta.dtype)
    step *= _inverse_scales(whitener.factor, whitener.information)
    thetas = theta[None] + jnp.array([0, 1, -1, _SMALL, -_SMALL])[:, None] * step[None]

    def term(indices: Array, real: Array) -> Array:
        X, weights = measure.tile(indices)
        at = lambda theta: jax.vmap(lambda x: model.log_prob(x, unravel(theta)))(X)
        values = jax.vmap(at)(thetas)
        up, down, nudged_up, nudged_down = values[1:] - values[:1]
        excess = (jnp.expm1(up) + jnp.expm1(down)) / 2
        columns = [
            jnp.ones_like(up),
            (up**2 + down**2) / 2,
            excess,
            excess**2,
            (nudged_up + nudged_down - _SMALL**2 * (up + down)) ** 2,
            ~(jnp.abs(up) + jnp.abs(down) < 6),
            ~jnp.isfinite(nudged_up + nudged_down),
        ]
        counted = (real & (weights > 0))[None]
        return jnp.where(counted, jnp.array(columns, float) * weights[None], 0).sum(1)

    each = measure.length // measure.groups if measure.kind == "exact" else 1
    length = min(measure.length, max(_MOST_ROWS // each, 1) * each)
    sums = sum_tiles(term, jnp.zeros(7), length, tile_rows(model.size))
    return _Shift(*(sums[1:] / sums[0])), length


def _constant_mass(shift: _Shift, length: int, measure: Measure, exempt: Array) -> Verdict:
    """The likelihood ratio has mean 1.

    That exposes errors that are symmetric, and so leave the mean score at zero. It says what
    the equality of the information and the mean Hessian says, but holds at a kink too.
    """
    slack = 0.02 * shift.square + 4 * jnp.sqrt(shift.noise_square)
    cause = "The declared support may be narrower than the model's"
    if measure.kind == "sampled":
        slack += 7 * jnp.sqrt(shift.excess_square / length)
        exempt |= shift.wild > 0
        cause = "The sampler may not be the model's"
    return Verdict(
        exempt | ~((jnp.abs(shift.excess) > slack) & (shift.square > _STEP**2 / 100)),
        "The mean score is 0 at this theta but not next to it: the model's mass changes with "
        f"theta, by {{:.2g}} of the information. {cause}, or the log-density may lack a normaliser "
        "that depends on theta (then pass normalized=False).",
        (2 * shift.excess / shift.square,),
    )


def _is_cut_off(model: Model, measure: Measure, source: Source) -> Array:
    """Whether the mass is not 1 and the density is far from 0 at both ends of an interval."""
    if not (isinstance(source, Continuous) and source.scalar) or measure.log_mass is None:
        return jnp.array(False)
    lower, upper = source.bounds
    ends = model.log_probs(jnp.stack([lower, upper])).min() + jnp.log(upper - lower).sum()
    unit_mass = jnp.abs(measure.log_mass) < source.tolerance
    return jnp.isfinite(ends) & (ends - measure.log_mass > -9) & ~unit_mass


def _no_missed_mode(model: Model, measure: Measure, rule: Rule) -> Verdict:
    """A mode that was missed looks like a dropped constant, but its parameters get no score."""
    X = measure.tile(jnp.zeros(1, int))[0]
    total, pull = jax.vjp(lambda p: jax.vmap(lambda x: model.log_prob(x, p))(X), model.parameters)
    is_read = jnp.isnan(ravel_pytree(pull(total * jnp.nan))[0])
    idle = is_read & (rule.scales == 0)
    return Verdict(
        ~(idle.any() & (rule.log_mass < -1e-3)),
        "The mass found is {:.3g}, and entry {} of theta has no information there, so a mode "
        "was probably missed. Work in logs (logsumexp), as a density underflows, or use "
        "km.Sampled.",
        (jnp.exp(rule.log_mass), idle.argmax()),
    )


def examine(
    model: Model,
    source: Source,
    measure: Measure,
    whitener: Whitener,
    normalized: bool,
    damped: bool,
) -> Findings:
    """The figures and checks for the information that `whitener` took from `measure`."""
    model, whitener = jax.lax.stop_gradient((model, whitener))
    tile = measure.tile
    measure = measure._replace(tile=lambda indices: jax.lax.stop_gradient(tile(indices)))
    support = source.response if isinstance(source, Conditional) else source
    error = jnp.zeros(())
    verdicts: list[Verdict] = []
    if measure.rule is not None and isinstance(support, Adaptive):
        weights = relevance(measure.rule, whitener.factor, whitener.information)
        error, verdicts = converged(measure.rule, support, weights)
    elif measure.kind != "exact":
        error = jnp.sqrt(2 / jnp.asarray(measure.length, float))
    verdicts.append(
        Verdict(
            whitener.bad_row == measure.length,
            f"The log-density or its score is not finite at row {{}} of {_POINTS[measure.kind]}. "
            "That point lies outside the model's support or holds NaN, or theta is not valid.",
            (whitener.bad_row,),
        )
    )
    if measure.kind == "data":
        mean_score = jnp.sqrt(_whitened_square(whitener.mean, whitener.factor))
        return Findings(None, mean_score, error, tuple(verdicts))

    if _is_small(model, measure):
        verdicts.append(
            Verdict(
                whitener.roundoff < 3e-3,
                "Some parameters are so nearly redundant that round-off is {:.2g} of the score "
                f"that tells them apart. Centre the covariates or reparameterise.{_or_precision()}",
                (whitener.roundoff,),
            )
        )
    mean_score, verdict = _mean_score(model, measure, whitener, error, normalized)
    verdicts.append(verdict)
    is_well_sampled = measure.length >= 100 * model.size and not damped
    if isinstance(support, Continuous):
        shift, length = _shift(model, measure, whitener)
        edge_is_empty = (shift.lost < 0.02 * _STEP * _SMALL) | (shift.lost > 0.5)
        verdicts.append(
            Verdict(
                edge_is_empty & (whitener.rank > 0),
                "The model is not regular here, though its mean score is 0: its support depends "
                "on theta, or nothing else in the log-density does.",
            )
        )
        if normalized:
            exempt = ~_is_cut_off(model, measure, source)
            verdicts.append(_constant_mass(shift, length, measure, exempt))
    elif normalized and measure.rule is None and (measure.kind == "exact" or is_well_sampled):
        shift, length = _shift(model, measure, whitener)
        verdicts.append(_constant_mass(shift, length, measure, jnp.array(False)))
    if measure.rule is not None and normalized and measure.groups == 1:
        verdicts.append(_no_missed_mode(model, measure, measure.rule))
    return Findings(measure.log_mass, mean_score, error, tuple(verdicts))
