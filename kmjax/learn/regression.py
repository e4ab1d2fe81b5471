"""Gaussian process regression, whose mean is kernel ridge regression."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import as_batch, match
from kmjax.core.holding import hold, release
from kmjax.core.kernel import Kernel, as_kernel, ready
from kmjax.learn.methods import Method, as_method, build_system
from kmjax.learn.observations import as_noise, as_targets, columns, targets
from kmjax.learn.systems import TOLERANCE, Predictor
from kmjax.numerics.checks import operation, require
from kmjax.numerics.tiling import map_tiles, take
from kmjax.ops.solving import Iterative, unconverged


class _Held(eqx.Module):
    """A kernel's leaf that is no float array, told apart from those that the kernel holds."""

    leaf: Any


class Posterior(eqx.Module):
    """A Gaussian process given data. It is a pytree, with the kernel's set-up work done."""

    kernel: Any
    predictor: Predictor
    example: Any
    one_target: bool = eqx.field(static=True)

    def mean(self, X: Any) -> Array:
        """The posterior mean at each point: shape (m,), or (m, c) if `y` had c columns."""
        return _mean(self, as_batch(X))

    def variance(self, X: Any) -> Array:
        """The posterior variance of the function at each point, without noise: shape (m,)."""
        return _variance(self, as_batch(X))


def regress(k: Kernel, X: Any, y: Any, noise: Any, *, method: Method = "direct") -> Posterior:
    """The posterior of a zero-mean Gaussian process, with `.mean(X)` and `.variance(X)`.

    `y` has shape (n,) or (n, c). `noise` is a variance: a number, a mark, or one per point. The
    mean is kernel ridge regression with `noise` as the penalty. With `method="iterative"` or an
    `Iterative`, the Gram matrix is never held.
    """
    return _regress(as_kernel(k), as_batch(X), as_targets(y), *as_noise(noise), as_method(method))


@operation
def _regress(
    k: Kernel, X: Any, y: Any, noise: Array, noiseless: int, method: Iterative | None
) -> Posterior:
    k, y = ready(k), targets(y, X)
    # Looser than the objectives, so that whatever `fit` reaches with them can be used.
    system = build_system(k, X, columns(y), noise, noiseless, method, 2 * TOLERANCE)
    kernel = jax.tree.map(lambda x: x if eqx.is_inexact_array(x) else _Held(hold(x)), k)
    return Posterior(kernel, system.predictor(), hold(take(X, slice(1))), y.ndim == 1)


def _predict(posterior: Posterior, X: Any, moment: Callable[..., Array]) -> tuple[Array, Array]:
    """A posterior moment at each point, and the prior variance there."""
    is_held = lambda x: isinstance(x, _Held)
    restore = lambda x: release(x.leaf) if is_held(x) else x
    k = jax.tree.map(restore, posterior.kernel, is_leaf=is_held)
    B = k.embed(match(X, release(posterior.example)))
    return map_tiles(lambda B: moment(k, B), B, posterior.predictor.tile_rows), k.diagonal(B)


@operation
def _mean(posterior: Posterior, X: Any) -> Array:
    mean, _ = _predict(posterior, X, posterior.predictor.mean)
    return mean[:, 0] if posterior.one_target else mean


@operation
def _variance(posterior: Posterior, X: Any) -> Array:
    variance, prior = _predict(posterior, X, posterior.predictor.variance)
    require(jnp.isfinite(variance) | ~jnp.isfinite(prior), unconverged())
    return variance
