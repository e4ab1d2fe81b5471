"""The self-checks that take a small step in theta, and see what it does to the model's mass.

They expose faults that are symmetric, and so leave the mean score at zero. They say what the
equality of the information and the mean Hessian says, but hold at a kink too.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.checks import Check
from kmjax._runtime.host import namespace
from kmjax.density.continuous import Continuous
from kmjax.density.source import Measure
from kmjax.fisher.problem import Problem
from kmjax.fisher.rows import Rows, hashed_noise

# The root mean square change that the step makes in the log-density.
_STEP = 0.15
# A nudge is this share of the step, which leaves only the linear part of the change.
_NUDGE = 1 / 64
_SHARES = 1, -1, _NUDGE, -_NUDGE
# A point is wild if the steps to both sides together change its log-density by more than this.
_WILD = 6
# The mass may change by this share of the squared change, for the third-order terms and the rule.
_MASS_SLACK = 0.02
# For draws it may also change by this many standard errors, if so many of them really count.
_STANDARD_ERRORS, _LEAST_DRAWS = 7, 100
# The checks read at most this many rows, and at most this many rows times parameters.
_MOST_ROWS, _MOST_WORK = 2**16, 2**28
# A density is far from 0 at an end if, spread over the interval, its log would be above this.
_FAR_FROM_ZERO = -9

NOT_A_DENSITY = (
    "If the log-density is multiplied by a weight, leave that out and pass weights=. For random "
    "censoring or a partial likelihood, use km.Observed(X). If a normaliser that depends on theta "
    "is missing, add it. Only for an energy, which lacks it on purpose, pass normalized=False."
)


class _Shift(NamedTuple):
    """Means over a measure of what a step in theta, to either side, does to the log-density."""

    slope_square: Array  # The square of the linear part of the change.
    square: Array  # The square of the change.
    fourth: Array  # Its fourth power.
    excess: Array  # The likelihood ratio, less 1.
    excess_square: Array
    noise_square: Array  # The square of the round-off in the change.
    wild: Array  # The share of wild points.
    lost: Array  # The share of points that a nudge puts outside the support.


def shift_checks(problem: Problem, measure: Measure, variances: Array) -> list[Check]:
    """The checks that apply to this kind of measure."""
    is_interval = measure.support is not None and measure.support.dimension > 0
    length = measure.leading(min(_MOST_ROWS, _MOST_WORK // len(variances)))
    has_enough = measure.kind == "exact" or length >= 2 * _LEAST_DRAWS
    if not is_interval and not (problem.normalized and measure.rule is None and has_enough):
        return []
    shift, checks = _shift(problem, measure, variances, length), []
    if is_interval:
        edge_is_empty = (shift.lost < _MASS_SLACK * _STEP * _NUDGE) | (shift.lost > 0.5)
        message = (
            "The model is not regular here, though its mean score is 0: its support depends on "
            "theta, or nothing else in the log-density does."
        )
        checks.append(Check(edge_is_empty & variances.any(), message))
    if problem.normalized:
        exempt = ~_is_cut_off(problem, measure) if is_interval else np.False_
        checks.append(_constant_mass(shift, length, measure, exempt))
    return checks


def _shift(problem: Problem, measure: Measure, variances: Array, length: int) -> _Shift:
    model, rows, xp = problem.model, Rows(problem.model, measure), namespace(variances)
    theta, unravel = model.flat()
    # The damping keeps the step short in a parameter whose score is slight.
    sizes = xp.where(variances > 0, variances + xp.minimum(problem.damping, variances.mean()), 0)
    direction = hashed_noise(xp.arange(model.size)) * reciprocal(xp.sqrt(sizes * model.size))

    def fitted(reach: Array, slope_square: Array) -> Array:
        growth = xp.where(slope_square > 0, _STEP * reciprocal(xp.sqrt(slope_square)), 1)
        return reach * xp.minimum(growth, 1 / _NUDGE)

    def attempt(reach: Array, _: None) -> tuple[Array, _Shift]:
        def add(sums: Array, indices: Array, real: Array) -> Array:
            X, weights = measure.tile(indices)
            at = lambda share: model.log_probs(X, unravel(theta + share * reach * direction))
            if measure.scored is None:
                values = jax.lax.map(at, jnp.array([0, *_SHARES]))
            else:
                values = xp.stack([measure.scored[0][indices], *map(at, _SHARES)])
            up, down, nudged_up, nudged_down = values[1:] - values[:1]
            square, excess = (up**2 + down**2) / 2, (xp.expm1(up) + xp.expm1(down)) / 2
            slope = (nudged_up - nudged_down) / (2 * _NUDGE)
            columns = _Shift(
                slope_square=xp.where(xp.isfinite(slope), slope**2, 0),
                square=square,
                fourth=square**2,
                excess=excess,
                excess_square=excess**2,
                noise_square=(nudged_up + nudged_down - _NUDGE**2 * (up + down)) ** 2,
                wild=~(xp.abs(up) + xp.abs(down) < _WILD),
                lost=~xp.isfinite(nudged_up + nudged_down),
            )
            terms = xp.array([xp.ones_like(up), *columns], float) * weights
            return sums + xp.where(real & (weights > 0), terms, 0).sum(axis=1)

        sums = rows.fold(add, xp.zeros(1 + len(_Shift._fields)), length, rows.tile_rows)
        shift = _Shift(*(sums[1:] / sums[0]))
        return fitted(reach, shift.slope_square), shift

    # Correlated scores may add up or cancel, so the length of the step is fitted first: from the
    # scores if they are at hand, and otherwise by an attempt.
    reach = xp.asarray(_STEP, float)
    if measure.scored is not None:
        weights, slopes = measure.tile(xp.arange(length))[1], measure.scored[1][:length] @ direction
        return attempt(fitted(reach, weights @ (reach * slopes) ** 2 / weights.sum()), None)[1]
    shifts = jax.lax.scan(attempt, reach, length=2)[1]
    return jax.tree.map(lambda x: x[-1], shifts)


def _constant_mass(shift: _Shift, length: int, measure: Measure, exempt: Any) -> Check:
    """The likelihood ratio has mean 1."""
    xp = namespace(shift.square)
    slack = _MASS_SLACK * shift.square + 4 * xp.sqrt(shift.noise_square)
    cause = "The declared support may be narrower than the model's"
    if measure.kind == "sampled":
        slack += _STANDARD_ERRORS * xp.sqrt(shift.excess_square / length)
        exempt |= (shift.wild > 0) | (length * shift.square**2 < _LEAST_DRAWS * shift.fourth)
        cause = "The sampler may not be the model's"
    has_moved = shift.square > (_STEP / 10) ** 2
    return Check(
        exempt | ~((xp.abs(shift.excess) > slack) & has_moved),
        "The mean score is 0 at this theta but not next to it: the model's mass changes with "
        f"theta, by {{:.2g}} of the information. {cause}. {NOT_A_DENSITY}",
        (2 * shift.excess / shift.square,),
    )


def _is_cut_off(problem: Problem, measure: Measure) -> Any:
    """Whether the mass is not 1 and the density is far from 0 at both ends of an interval."""
    source = problem.source
    if not (isinstance(source, Continuous) and source.scalar) or measure.log_mass is None:
        return np.False_
    xp = namespace(measure.log_mass)
    bounds = xp.asarray(source.coordinate_bounds(), float).reshape(2, *source.shape)
    ends = problem.model.log_probs(bounds).min() + xp.log(bounds[1] - bounds[0]).sum()
    has_unit_mass = xp.abs(measure.log_mass) < source.tolerance
    return xp.isfinite(ends) & (ends - measure.log_mass > _FAR_FROM_ZERO) & ~has_unit_mass
