"""The posteriors of Gaussian processes: regression, with any likelihood, and classification."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import checked
from kmjax._runtime.holding import Held, require_key
from kmjax._runtime.limits import positive_integer
from kmjax._runtime.precision import Wide, with_all_digits
from kmjax._runtime.tiling import map_any_count, take
from kmjax._runtime.transforms import is_traced
from kmjax.data.batches import Batch, as_batch
from kmjax.data.labels import require_same_index
from kmjax.gp.inducing import Sparse
from kmjax.gp.likelihoods import Categorical, FromFunction, Likelihood
from kmjax.gp.methods import Method, Settings, as_method, by_method, condition
from kmjax.gp.moments import Fitted, Prediction
from kmjax.gp.observations import (
    Observations,
    as_noise,
    as_observations,
    as_targets,
    targets,
    with_masks_applied,
)
from kmjax.gp.predictors import FeaturePredictor
from kmjax.gp.systems import TOLERANCE
from kmjax.kernel import Kernel, as_kernel, set_up
from kmjax.ops.solving import Iterative
from kmjax.plans.base import Plan

# This many points show the layout of the data, and tell a saved posterior's kernel from another.
EXAMPLES = 8


class Posterior(eqx.Module):
    """A Gaussian process given data. It is a pytree, with the kernel's set-up work done.

    Its moments are those of the latent function, without noise. A likelihood with c outputs
    couples its functions, so their variances and covariances have axes of length c.
    """

    kernel: Wide[Kernel]
    prior_mean: Wide[Held]
    likelihood: Wide[Likelihood | None]
    fitted: Wide[Fitted]
    method: Iterative | None = eqx.field(static=True)

    # Hashing by identity lets `jax.jit(posterior.mean)` cache on a posterior that holds arrays.
    __hash__ = object.__hash__

    def _predict(self, result: Callable[..., Array], X: Any, *more: Any) -> Array:
        if self.method is None and self.fitted.value.noise.dtype == np.float32:
            raise ValueError(
                "This posterior's float64 arrays have been rounded, as a checkpoint does that is "
                "restored with x64 off. Use km.save and km.load, or restore or stack it inside "
                "`with jax.enable_x64(True):`."
            )
        model = self.kernel.value, self.prior_mean.value, self.fitted
        return _predict(*model, as_batch(X), result, more, self.method)

    def _at_each(self, result: Callable[..., Array], X: Any, *more: Any) -> Array:
        """`_predict` for a result that treats each point alone, and so exports for any number."""
        return map_any_count(lambda X: self._predict(result, X, *more), as_batch(X))

    def mean(self, X: Any) -> Array:
        """The mean at each point: shape (m,), or (m, c) for c columns of `y` or c outputs."""
        return self._at_each(Prediction.mean, X)

    def variance(self, X: Any) -> Array:
        """The variance at each point: shape (m,), or (m, c) for a likelihood with c outputs."""
        return self._at_each(Prediction.variance, X, self.likelihood.value)

    def covariance(self, X: Any) -> Array:
        """The covariance between the points: (m, m), or (m, c, m, c) for such a likelihood."""
        return self._predict(Prediction.covariance, X, self.likelihood.value)

    def sample(self, key: Array, X: Any, num_samples: int = 1) -> Array:
        """Joint draws of the function, without noise: (num_samples, m) or (num_samples, m, c).

        The covariance may be singular, as it is at repeated points. No jitter is added.
        """
        number = positive_integer(num_samples, "num_samples")
        return self._predict(Prediction.sample, X, require_key(key), number)

    def log_density(self, X: Any, y: Any, noise: Any = None) -> Array:
        """The predictive log-density of each new observation, by itself: shape (m,).

        `noise` is that of the new observations. It defaults to the one that the data shared.
        """
        require_same_index(X=X, y=y, noise=noise)
        if (likelihood := self.likelihood.value) is None:
            noise = None if noise is None else as_noise(noise)
            return self._predict(Prediction.normal_log_density, X, as_targets(y), noise)
        if noise is not None:
            raise TypeError("This posterior has a likelihood, which holds its own noise.")
        return self._predict(Prediction.log_density, X, likelihood, likelihood.read(y))


class Classifier(Posterior):
    """The posterior of a categorical likelihood.

    With two classes, its latent function is the log-odds of the second.
    """

    likelihood: Wide[Categorical]  # type: ignore[assignment]

    @property
    def classes(self) -> np.ndarray:
        """The distinct labels, in the order of the columns of `probabilities`."""
        return self.likelihood.value.classes.labels

    def probabilities(self, X: Any, *, average: bool = True) -> Array:
        """The (m, c) chances of the classes, averaged over the posterior of the functions.

        Without `average` they are taken at its mode. That is better calibrated where the classes
        are nearly separable, since Laplace's method is too uncertain there.
        """
        return self._at_each(Prediction.probabilities, X, self.likelihood.value, np.array(average))

    def predict(self, X: Any) -> Any:
        """The most probable label at each point. Under `jit`, the labels must be numbers."""
        best = jnp.argmax(self.probabilities(X), axis=1)
        return (jnp.asarray(self.classes) if is_traced(best) else self.classes)[best]


def posterior_of(
    k: Kernel, mean: Held, likelihood: Likelihood | None, fitted: Wide[Fitted], method: Settings
) -> Posterior:
    """The posterior with these parts."""
    # Predictions must use the very hyperparameters of the fit, under the user's `jit` too.
    model = (Wide(jax.tree.map(with_all_digits, part)) for part in (k, mean, likelihood))
    cls: Any = Classifier if isinstance(likelihood, Categorical) else Posterior
    return cls(*model, fitted, method if isinstance(method, Iterative) else None)


@checked
def regress(
    k: Kernel,
    X: Any,
    y: Any,
    noise: Any = None,
    *,
    likelihood: Any = None,
    outputs: int | None = None,
    mean: Any = None,
    method: Method = "direct",
) -> Posterior:
    """A Gaussian process given data: `mean`, `variance`, `covariance`, `sample`, `log_density`.

    A kernel with m < n features takes O(n m^2) time, and any other O(n^3).

    Args:
        k: the prior covariance of each latent function.
        X: a batch of n points.
        y: targets of shape (n,) or (n, c). For a `likelihood`, any batch of n observations.
        noise: a variance: a number, a mark, or one per point, where infinity masks the point. The
            posterior mean is kernel ridge regression with this penalty.
        likelihood: in place of `noise`, the log-density `f(latent, y)` of one observation given
            the function's value, or "categorical" for labels. Laplace's method is used.
        outputs: the number of independent functions, whose values `latent` then holds. For
            "categorical", it states that the classes are the whole numbers below it.
        mean: the prior mean, by default 0: a number, one for each function, or a function of one
            point.
        method: "direct"; "iterative" or an `Iterative`, which never hold the Gram matrix; or
            `Inducing` points.

    Examples:
        >>> posterior = km.regress(km.RBF(), [0.0], [2.0], noise=1.0)
        >>> posterior.mean([0.0]).tolist(), posterior.variance([0.0]).tolist()
        ([1.0], [0.5])
    """
    data = as_observations(X, y, noise, mean, likelihood, outputs)
    k, settings = set_up(as_kernel(k)), as_method(method, data)
    return posterior_of(k, data.mean, data.likelihood, _fit(k, data, settings), settings)


def classify(
    k: Kernel,
    X: Any,
    labels: Any,
    *,
    outputs: int | None = None,
    mean: Any = None,
    method: Method = "direct",
) -> Classifier:
    """`regress` with `likelihood="categorical"`: adds `classes`, `probabilities` and `predict`.

    The labels may be of any type. Two classes take the logistic function, and more the softmax.

    Examples:
        >>> classifier = km.classify(4.0 * km.RBF(), [0, 1, 4, 5], ["low", "low", "high", "high"])
        >>> classifier.predict([0.5, 4.5]).tolist()
        ['low', 'high']
    """
    options = {"outputs": outputs, "mean": mean, "method": method}
    posterior = regress(k, X, labels, likelihood="categorical", **options)
    assert isinstance(posterior, Classifier)
    return posterior


@by_method
def _fit(plan: Plan, data: Observations, method: Settings) -> Wide[Fitted]:
    data = with_masks_applied(data)
    # The tolerance is looser than the objectives', so that whatever `fit` reaches can be used.
    system = condition(plan, data, method, 2 * TOLERANCE)
    predictor, summary = system.predictor(), system.summary if isinstance(system, Sparse) else None
    points = take(data.X, slice(EXAMPLES)) if isinstance(predictor, FeaturePredictor) else data.X
    if data.likelihood is None:
        least, one_target = data.noise.min(), targets(data.y, data.X).ndim == 1
        noise = jnp.where(jnp.all((data.noise == least) | jnp.isinf(data.noise)), least, jnp.inf)
    else:
        noise, one_target = jnp.full((), jnp.inf, float), not data.likelihood.shape
    y = take(data.y, slice(EXAMPLES)) if isinstance(data.likelihood, FromFunction) else None
    return Wide(Fitted(predictor, points, y, summary, noise, one_target))


@by_method
def _predict(
    plan: Plan,
    mean: Held,
    fitted: Wide[Fitted],
    X: Batch,
    result: Callable[..., Array],
    more: tuple[Any, ...],
    _: Iterative | None,
) -> Array:
    return result(Prediction(plan, mean, fitted, X), *more)
