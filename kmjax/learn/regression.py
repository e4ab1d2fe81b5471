"""Gaussian process regression, whose mean is kernel ridge regression."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import checked, require
from kmjax._runtime.precision import Wide, in_working_precision, with_all_digits
from kmjax._runtime.tiling import map_tiles, take
from kmjax.data.batches import Batch, as_batch, match
from kmjax.kernel import Kernel, as_kernel, set_up
from kmjax.learn.methods import Method, as_method, build_system, by_method
from kmjax.learn.observations import as_noise, as_targets, columns, targets
from kmjax.learn.systems import TOLERANCE, Predictor
from kmjax.ops.solving import Iterative, unconverged
from kmjax.plans.base import Embedding, Plan


class _Fitted(eqx.Module):
    """What the data leave for prediction: the solved system, and one point to show their layout."""

    predictor: Predictor
    example: Batch
    one_target: bool = eqx.field(static=True)


class Posterior(eqx.Module):
    """A Gaussian process given data. It is a pytree, with the kernel's set-up work done."""

    kernel: Wide[Kernel]
    fitted: Wide[_Fitted]
    method: Iterative | None = eqx.field(static=True)

    def _predict(self, moment: Callable[..., Array], X: Any) -> Array:
        return moment(self.kernel.value, self.fitted, as_batch(X), self.method)

    def mean(self, X: Any) -> Array:
        """The posterior mean at each point: shape (m,), or (m, c) if `y` had c columns."""
        return self._predict(_mean, X)

    def variance(self, X: Any) -> Array:
        """The posterior variance of the function at each point, without noise: shape (m,)."""
        return self._predict(_variance, X)


@checked
def regress(k: Kernel, X: Any, y: Any, noise: Any, *, method: Method = "direct") -> Posterior:
    """The posterior of a zero-mean Gaussian process, with `.mean(X)` and `.variance(X)`.

    `y` has shape (n,) or (n, c). `noise` is a variance: a number, a mark, or one per point. The
    mean is kernel ridge regression with `noise` as the penalty. With `method="iterative"` or an
    `Iterative`, the Gram matrix is never held.
    """
    arguments, settings = (as_batch(X), as_targets(y), *as_noise(noise)), as_method(method)
    k = set_up(as_kernel(k))
    # Predictions must use the very hyperparameters of the fit, under the user's `jit` too.
    kernel = Wide(jax.tree.map(with_all_digits, k))
    return Posterior(kernel, _fit(k, *arguments, settings), settings)


@by_method
def _fit(
    plan: Plan, X: Batch, y: Batch, noise: Array, noiseless: int, method: Iterative | None
) -> Wide[_Fitted]:
    y = targets(y, X)
    # The tolerance is looser than the objectives', so that whatever `fit` reaches can be used.
    system = build_system(plan, X, columns(y), noise, noiseless, method, 2 * TOLERANCE)
    return Wide(_Fitted(system.predictor(), take(X, slice(1)), y.ndim == 1))


def _embed(plan: Plan, fitted: Wide[_Fitted], X: Batch) -> tuple[Predictor, Embedding]:
    predictor = in_working_precision(fitted.value.predictor)
    return predictor, plan.embed(match(X, fitted.value.example))


@by_method
def _mean(plan: Plan, fitted: Wide[_Fitted], X: Batch, _: Iterative | None) -> Array:
    predictor, B = _embed(plan, fitted, X)
    mean = map_tiles(lambda B: predictor.mean(plan, B), B, predictor.tile_rows)
    return mean[:, 0] if fitted.value.one_target else mean


@by_method
def _variance(plan: Plan, fitted: Wide[_Fitted], X: Batch, _: Iterative | None) -> Array:
    predictor, B = _embed(plan, fitted, X)
    variance = map_tiles(lambda B: predictor.variance(plan, B), B, predictor.tile_rows)
    require(jnp.isfinite(variance) | ~jnp.isfinite(plan.diagonal(B)), unconverged())
    return variance
