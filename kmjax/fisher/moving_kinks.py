"""The refusal of derivatives that would leave out the motion of a kink.

Where theta moves a kink of the log-density, the score jumps along a moving surface, and mass flows
across it. `_integrate.kink_flow` adds that flow to the first derivative of an integral over one
real coordinate. Every other derivative is refused.
"""

import functools
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.precision import Wide, in_float64, is_single
from kmjax._runtime.tiling import sum_tiles
from kmjax._runtime.transforms import (
    concrete,
    detached,
    is_traced,
    nan_unless,
    safe_rsqrt,
    tangent_only,
)
from kmjax.fisher.problem import Problem
from kmjax.fisher.rows import Rows, hashed_noise

T = TypeVar("T")

# A kink is negligible if it holds less than this share of a parameter's information, in float64
# and in float32. For draws it must also stand out by this many standard errors.
_LEAST_SHARE, _LEAST_SHARE_IN_FLOAT32, _STANDARD_ERRORS = 1e-3, 1e-2, 7
# Differences take a step of this many standard deviations of the score.
_STEP = 0.01
# The test reads at most this many rows, and at most this many rows times parameters.
_MOST_ROWS, _MOST_WORK = 2**16, 2**26

_REFUSAL = (
    "theta moves a kink of the log-density, as it does the location of a Laplace distribution. "
    "That is differentiated only once, and only over a km.Continuous support of one coordinate. "
    "Use such a support, smooth the kink, give km.Known, or freeze the kernel."
)


class Kink(eqx.Module):
    """Whether theta moves a kink, and how many derivatives of the information are right if so."""

    moves: Array
    orders: int = eqx.field(static=True)

    def guard(self, tree: T) -> T:
        """`tree`, whose further derivatives raise, or are NaN where `moves` cannot be read."""
        arrays, rest = eqx.partition(tree, lambda x: is_traced(x) and eqx.is_inexact_array(x))
        leaves, structure = jax.tree.flatten(arrays)
        return eqx.combine(
            jax.tree.unflatten(structure, _refusing(self.orders, self.moves, leaves)), rest
        )


def find_kink(problem: Problem, rows: Rows) -> Kink | None:
    """None if the outcomes are discrete or the points are data, since no mass then flows."""
    orders = _orders_allowed(problem, rows)
    return None if orders is None else Kink(_has_moving_kink(problem, rows), orders)


def _orders_allowed(problem: Problem, rows: Rows) -> int | None:
    """How many derivatives of the information are right if a kink moves, or None for all."""
    measure = rows.measure
    if measure.kind == "exact":
        return {0: None, 1: 1}.get(measure.support.dimension, 0)
    points = jax.eval_shape(lambda: measure.tile(jnp.arange(1))[0])
    outcomes = jax.tree.leaves(points[1] if problem.source.is_conditional else points)
    is_real = any(jnp.issubdtype(x.dtype, jnp.floating) for x in outcomes)
    return 0 if measure.kind == "sampled" and is_real else None


def _has_moving_kink(problem: Problem, rows: Rows) -> Array:
    """Whether the slope of the mean score falls short, as it does by the part of a moving kink.

    Automatic differentiation misses the spike that a jump of the score puts in the Hessian. For a
    normalised model the mean Hessian is minus the information. For any other, differences of the
    mean score give it. Both sides are applied to one vector, and compared for each parameter.
    """
    model, measure = detached(rows.model), rows.measure
    theta, unravel = model.flat()
    length = measure.leading(min(_MOST_ROWS, _MOST_WORK // model.size))

    def means(fn: Any, number: int) -> Array:
        def term(indices: Array, real: Array) -> tuple[Array, Array]:
            X, weights = detached(measure.tile(indices))
            weights = jnp.where(real, weights, 0)
            return weights.sum(), jnp.tensordot(weights, jnp.nan_to_num(jax.vmap(fn)(X)), 1)

        like = jnp.zeros(()), jnp.zeros((number, model.size))
        total, sums = sum_tiles(term, like, length, rows.plain.tile_rows)
        return detached(sums / total)

    score = lambda x, theta: jax.grad(lambda t: model.log_prob(x, unravel(t)))(theta)
    scales = safe_rsqrt(means(lambda x: score(x, theta)[None] ** 2, 1)[0])
    direction = jnp.sign(hashed_noise(jnp.arange(model.size))) * scales

    def excess(x: Any) -> Array:
        s, pull = jax.vjp(functools.partial(score, x), theta)
        if problem.normalized:
            expected = -s * (s @ direction)
        else:
            step = _STEP / model.size**0.5
            ahead, behind = (score(x, theta + side * step * direction) for side in (1, -1))
            expected = (ahead - behind) / (2 * step)
        entries = (pull(direction)[0] - expected) * scales
        return jnp.stack([entries, entries**2])

    mean, square = means(excess, 2)
    slack = (_LEAST_SHARE_IN_FLOAT32 if is_single() else _LEAST_SHARE) * (1 + jnp.sqrt(square))
    if measure.kind == "sampled":
        slack += _STANDARD_ERRORS * jnp.sqrt(square / length)
    return jnp.any(jnp.abs(mean) > slack)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _refusing(orders: int, has_kink: Array, arrays: list[Array]) -> list[Array]:
    """`arrays`, of which only so many derivatives may be taken if `has_kink`."""
    return arrays


@_refusing.defjvp
def _refuse(orders: int, primals: Any, tangents: Any) -> tuple[list[Array], list[Array]]:
    has_kink, arrays = primals
    known = concrete(has_kink)
    if known is not None and not known:
        return arrays, tangents[1]
    if orders == 0 and known is not None:
        raise ValueError(_REFUSAL)
    if orders == 0:
        return arrays, _scaled(Wide(tangents[1]), nan_unless(~has_kink)).value
    # This factor is 1 and depends on the arrays, so a further derivative meets the refusal in it.
    (one,) = _refusing(orders - 1, has_kink, [_one_that_moves(Wide(arrays))])
    return arrays, _scaled(Wide(tangents[1]), one).value


@in_float64
def _scaled(arrays: Wide[list[Array]], factor: Array) -> Wide[list[Array]]:
    return Wide([x * factor.astype(x.dtype) for x in arrays.value])


@in_float64
def _one_that_moves(arrays: Wide[list[Array]]) -> Array:
    return 1 + jnp.zeros(()) * sum(tangent_only(x).sum() for x in arrays.value)
