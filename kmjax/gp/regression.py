"""Gaussian process regression, whose mean is kernel ridge regression."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import checked, require, require_finite
from kmjax._runtime.holding import require_key
from kmjax._runtime.limits import positive_integer, require_memory
from kmjax._runtime.precision import Wide, in_working_precision, with_all_digits
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax.data.batches import Batch, as_batch, match
from kmjax.gp.methods import Method, as_method, build_system, by_method
from kmjax.gp.observations import as_observations, columns, targets
from kmjax.gp.systems import TOLERANCE, FeaturePredictor, Predictor
from kmjax.kernel import Kernel, as_kernel, set_up
from kmjax.ops.solving import Iterative, unconverged
from kmjax.plans.base import Embedding, Plan

# This many points show the layout of the data, and tell a saved posterior's kernel from another.
EXAMPLES = 8


class Fitted(eqx.Module):
    """The solved system and its points. Regression on features keeps only `EXAMPLES` of them."""

    predictor: Predictor
    points: Batch
    one_target: bool = eqx.field(static=True)


class Posterior(eqx.Module):
    """A Gaussian process given data. It is a pytree, with the kernel's set-up work done."""

    kernel: Wide[Kernel]
    fitted: Wide[Fitted]
    method: Iterative | None = eqx.field(static=True)

    def _predict(self, moment: Callable[..., Array], X: Any, *more: Any) -> Array:
        return moment(self.kernel.value, self.fitted, as_batch(X), *more, self.method)

    def mean(self, X: Any) -> Array:
        """The posterior mean at each point: shape (m,), or (m, c) if `y` had c columns."""
        return self._predict(_mean, X)

    def variance(self, X: Any) -> Array:
        """The posterior variance of the function at each point, without noise: shape (m,)."""
        return self._predict(_variance, X)

    def covariance(self, X: Any) -> Array:
        """The posterior covariance of the function between the points, without noise: (m, m)."""
        return self._predict(_covariance, X)

    def sample(self, key: Array, X: Any, num_samples: int = 1) -> Array:
        """Joint draws of the function, without noise: (num_samples, m) or (num_samples, m, c).

        The covariance may be singular, as it is at repeated points. No jitter is added.
        """
        number = positive_integer(num_samples, "num_samples")
        return self._predict(_sample, X, require_key(key), number)


@checked
def regress(k: Kernel, X: Any, y: Any, noise: Any, *, method: Method = "direct") -> Posterior:
    """The posterior of a zero-mean Gaussian process: `mean`, `variance`, `covariance`, `sample`.

    `y` has shape (n,) or (n, c). `noise` is a variance: a number, a mark, or one per point. The
    mean is kernel ridge regression with `noise` as the penalty. With `method="iterative"` or an
    `Iterative`, the Gram matrix is never held.

    Examples:
        >>> posterior = km.regress(km.RBF(), [0.0], [2.0], noise=1.0)
        >>> posterior.mean([0.0]).tolist(), posterior.variance([0.0]).tolist()
        ([1.0], [0.5])
    """
    arguments, settings = as_observations(X, y, noise), as_method(method)
    k = set_up(as_kernel(k))
    # Predictions must use the very hyperparameters of the fit, under the user's `jit` too.
    kernel = Wide(jax.tree.map(with_all_digits, k))
    return Posterior(kernel, _fit(k, *arguments, settings), settings)


@by_method
def _fit(
    plan: Plan, X: Batch, y: Batch, noise: Array, noiseless: int, method: Iterative | None
) -> Wide[Fitted]:
    y = targets(y, X)
    # The tolerance is looser than the objectives', so that whatever `fit` reaches can be used.
    system = build_system(plan, X, columns(y), noise, noiseless, method, 2 * TOLERANCE)
    predictor = system.predictor()
    points = take(X, slice(EXAMPLES)) if isinstance(predictor, FeaturePredictor) else X
    return Wide(Fitted(predictor, points, y.ndim == 1))


def _embed(plan: Plan, fitted: Wide[Fitted], X: Batch) -> tuple[Predictor, Embedding]:
    predictor = in_working_precision(fitted.value.predictor)
    return predictor, plan.embed(match(X, fitted.value.points))


@by_method
def _mean(plan: Plan, fitted: Wide[Fitted], X: Batch, _: Iterative | None) -> Array:
    predictor, B = _embed(plan, fitted, X)
    mean = map_tiles(lambda B: predictor.mean(plan, B), B, predictor.tile_rows)
    return mean[:, 0] if fitted.value.one_target else mean


@by_method
def _variance(plan: Plan, fitted: Wide[Fitted], X: Batch, _: Iterative | None) -> Array:
    predictor, B = _embed(plan, fitted, X)
    variance = map_tiles(lambda B: predictor.variance(plan, B), B, predictor.tile_rows)
    require(jnp.isfinite(variance) | ~jnp.isfinite(plan.diagonal(B)), unconverged())
    return variance


@by_method
def _covariance(plan: Plan, fitted: Wide[Fitted], X: Batch, _: Iterative | None) -> Array:
    remedy = "posterior.variance gives its diagonal."
    require_memory((count(X), count(X)), "The covariance", remedy, copies=2)
    predictor, B = _embed(plan, fitted, X)
    C, is_good = predictor.covariance(plan, B), jnp.isfinite(plan.diagonal(B))
    require(jnp.isfinite(C) | ~jnp.outer(is_good, is_good), unconverged())
    return jnp.where(jnp.eye(len(C), dtype=bool), jnp.maximum(C, 0), (C + C.T) / 2)


@by_method
def _sample(
    plan: Plan, fitted: Wide[Fitted], X: Batch, key: Array, number: int, _: Iterative | None
) -> Array:
    predictor, B = _embed(plan, fitted, X)
    require_finite(plan.diagonal(B), "The kernel")
    mean = map_tiles(lambda B: predictor.mean(plan, B), B, predictor.tile_rows)
    require_memory((number, *mean.shape), "The sample", "Lower num_samples.", copies=2)
    root = predictor.covariance_root(plan, B)
    require(jnp.isfinite(root), unconverged())
    # Drawn in float32, so that a key gives the same functions in either precision.
    noise = jax.random.normal(key, (number, root.shape[1], mean.shape[1]), jnp.float32)
    draws = mean + jnp.einsum("mr,src->smc", root, noise)
    return draws[..., 0] if fitted.value.one_target else draws
