"""Measures of how well a kernel suits labelled data."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.precision import epsilon
from kmjax.data.batches import Batch, as_batch
from kmjax.data.labels import require_same_index
from kmjax.gp.methods import Method, Settings, as_method, by_method, condition, linear_system
from kmjax.gp.observations import (
    Observations,
    as_observations,
    as_targets,
    columns,
    targets,
    with_masks_applied,
)
from kmjax.gp.systems import embed_finite
from kmjax.kernel import Kernel, as_kernel, on_float64_plans, on_plans
from kmjax.ops.gram_sums import Gram
from kmjax.plans.base import Plan


def log_marginal_likelihood(
    k: Kernel,
    X: Any,
    y: Any,
    noise: Any = None,
    *,
    likelihood: Any = None,
    outputs: int | None = None,
    mean: Any = None,
    method: Method = "direct",
) -> Array:
    """The evidence: `log N(y; mean, gram + noise)`, summed over the columns of `y`.

    Higher is better. The arguments are those of `regress`. With a `likelihood` it is Laplace's
    approximation, with `Inducing` points a lower bound, and with the iterative method a stochastic
    estimate.

    Examples:
        >>> round(float(km.log_marginal_likelihood(km.RBF(), [0.0], [2.0], noise=1.0)), 4)
        -2.2655
    """
    data = as_observations(X, y, noise, mean, likelihood, outputs)
    return _log_marginal_likelihood(as_kernel(k), data, as_method(method, data))


def leave_one_out(k: Kernel, X: Any, y: Any, noise: Any, *, mean: Any = None) -> Array:
    """The mean squared error of predicting each target from all the others. Lower is better.

    It is in closed form, with the cost of the direct `log_marginal_likelihood`.
    """
    return _leave_one_out(as_kernel(k), as_observations(X, y, noise, mean))


def alignment(k: Kernel, X: Any, y: Any) -> Array:
    """The cosine between the centred Gram matrix and the centred `y y'`. Higher is better.

    `y` has shape (n,) or (n, c). Give more than two classes as one-hot columns.
    """
    require_same_index(X=X, y=y)
    return _alignment(as_kernel(k), as_batch(X), as_targets(y))


@by_method
def _log_marginal_likelihood(plan: Plan, data: Observations, method: Settings) -> Array:
    return condition(plan, with_masks_applied(data), method).log_evidence()


@on_float64_plans
def _leave_one_out(plan: Plan, data: Observations) -> Array:
    data = with_masks_applied(data)
    system = linear_system(plan, embed_finite(plan, data.X), data, None)
    return jnp.mean(system.held_out_residuals() ** 2, where=jnp.isfinite(system.noise)[:, None])


def _centred(M: Array) -> Array:
    """Columns less their means. A constant column gives exact zeros."""
    M = M - M[0]
    return M - M.mean(axis=0)


def _largest(M: Array) -> Array:
    return jax.lax.stop_gradient(jnp.abs(M).max())


@on_plans
def _alignment(plan: Plan, X: Batch, y: Batch) -> Array:
    y = _centred(columns(targets(y, X)))
    require(_largest(y) > 0, "y is constant, so its alignment with a kernel is not defined.")
    y /= _largest(y)
    raw = Gram.of(plan, X, "X")
    # No entry of a Gram matrix is larger than the largest on its diagonal.
    size = _largest((K := raw.centred()).diagonal)
    require(
        size > (100 * epsilon() * _largest(raw.diagonal) if K.mean is None else 0),
        "The kernel is constant on these points, up to round-off, so its alignment is not "
        "defined. Is a lengthscale far too long?",
    )

    def term(tile: Array, rows: Array, columns: Array) -> Array:
        overlap = jnp.vdot(y[rows], tile @ y[columns])
        # A dot product of two whole tiles would add them up in one run, and lose digits.
        squares = jnp.sum(tile * (K.tile(rows, columns) / size))
        return jnp.stack([overlap, squares]) / size

    if K.mean is None:
        overlap, squares = K.sum_over_tiles(term, 2)
    else:
        overlap = K.quadratic(y).sum() / size
        squares = jnp.sum((K.cross_products(K, jnp.arange(len(y))) / size) ** 2)
    return overlap / (squares**0.5 * jnp.linalg.norm(y.T @ y))
