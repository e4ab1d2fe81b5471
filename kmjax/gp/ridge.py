"""Ridge regression on a kernel's features, by passes over the points that each refine the last."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.precision import epsilon, is_single
from kmjax._runtime.tiling import count, sum_tiles, take
from kmjax.plans.base import Plan

# The passes end after so many, or after one that lost at most so many roundings of float64 or of
# float32.
_MOST_PASSES, _MOST_LOSS, _MOST_LOSS_IN_FLOAT32 = 8, 1e4, 4


class Ridge(NamedTuple):
    """A ridge regression after some passes over its points.

    Attributes:
        root: the upper triangular root of the covariance of the `weights`.
        misfit: the least sum of squares, with the penalty.
        sizes: the root of the diagonal of the precision.
        loss: by about how many roundings the last pass may have erred.
    """

    root: Array
    weights: Array
    misfit: Array
    sizes: Array
    loss: Array


def ridge_moments(plan: Plan, data: Any, now: Ridge, limit: int) -> tuple[Array, ...]:
    """The precision, the slope and the misfit at the weights so far, along their root."""

    def part(indices: Array, real: Array) -> tuple[Array, Array, Array]:
        A, y, noise = take(data, indices)
        F, scale = plan.features(A), (real * jax.lax.rsqrt(noise))[:, None]
        white, residual = scale * (F @ now.root), scale * (y - F @ now.weights)
        return white.T @ white, white.T @ residual, jnp.sum(residual**2)

    prior = now.root.T @ now.root, -now.root.T @ now.weights, jnp.sum(now.weights**2)
    return tuple(map(jnp.add, prior, sum_tiles(part, prior, count(data), limit)))


def fitted_ridge(plan: Plan, data: Any, m: int, limit: int) -> Ridge:
    """The regression on m features, for `data` of embedded points, targets and noises."""

    def next_pass(state: tuple[Array, Ridge]) -> tuple[Array, Ridge]:
        passes, now = state
        precision, slope, misfit = ridge_moments(plan, data, now, limit)
        diagonal, L = jnp.diagonal(precision), jnp.linalg.cholesky(precision)
        # Where round-off has left the precision indefinite, a shifted one still improves the basis.
        shifted = lambda: jnp.linalg.cholesky(precision + jnp.diag(16 * m * epsilon() * diagonal))
        L = jax.lax.cond(jnp.isfinite(L).all(), lambda: L, shifted)
        inverse = solve_triangular(L, jnp.eye(m), lower=True)
        root, step = now.root @ inverse.T, inverse @ slope
        least = misfit - jnp.sum(step**2)
        cancelled = misfit * reciprocal(jnp.maximum(least, epsilon() * misfit))
        loss = jnp.mean(inverse**2 @ diagonal) + cancelled
        sizes = jnp.maximum(now.sizes, jnp.sqrt(diagonal))
        return passes + 1, Ridge(root, now.weights + root @ step, least, sizes, loss)

    most_loss = _MOST_LOSS_IN_FLOAT32 if is_single() else _MOST_LOSS
    is_open = lambda state: (state[0] < _MOST_PASSES) & (state[1].loss > most_loss)
    weights, infinite = jnp.zeros((m, data[1].shape[1])), jnp.full((), jnp.inf, float)
    start = Ridge(jnp.eye(m), weights, jnp.zeros(()), jnp.zeros(m), infinite)
    return jax.lax.while_loop(is_open, next_pass, (jnp.zeros((), int), start))[1]
