"""The operations behind a posterior: its moments, draws and predictive densities at new points."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import norm

from kmjax._linalg.roots import symmetric_root
from kmjax._runtime.checks import require, require_finite
from kmjax._runtime.holding import Held
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import Wide, in_working_precision
from kmjax._runtime.tiling import count, map_tiles
from kmjax.data.batches import Batch, match
from kmjax.gp.inducing import Summary
from kmjax.gp.likelihoods import Categorical, Likelihood
from kmjax.gp.observations import columns, prior_means, require_rows_match, targets
from kmjax.gp.predictors import FeaturePredictor, Predictor
from kmjax.ops.approximations import exact_plan
from kmjax.ops.solving import checked_noise, unconverged
from kmjax.plans.base import Plan


class Fitted(eqx.Module):
    """The solved system and its points, of which a solution in features keeps only a few.

    For a user's likelihood it keeps a few `observations`, by which a file knows that function.
    `noise` is the variance that all the data share, and infinite if they share none.
    """

    predictor: Predictor
    points: Batch
    observations: Batch | None
    summary: Summary | None
    noise: Array
    one_target: bool = eqx.field(static=True)


class Prediction:
    """A posterior at a batch of points. It lives inside one operation.

    The data were explained by `plan`, which may approximate the kernel. What that leaves out is
    independent of the data, and keeps its prior covariance.
    """

    def __init__(self, plan: Plan, prior_mean: Held, fitted: Wide[Fitted], X: Batch):
        self.fitted, self.prior_mean = fitted.value, prior_mean
        self.predictor = in_working_precision(self.fitted.predictor)
        self.plan = plan if self.fitted.summary is None else self.fitted.summary.of(plan)
        self.exact = exact_plan(self.plan)
        self.X = match(X, self.fitted.points)
        self.B = self.plan.embed(self.X)

    def _shaped(self, values: Array) -> Array:
        return values[..., 0] if self.fitted.one_target else values

    def _means(self) -> Array:
        tile = lambda B: self.predictor.mean(self.plan, B)
        means = map_tiles(tile, self.B, self.predictor.tile_rows)
        return means + prior_means(self.prior_mean, self.X, means.shape[1])

    def _variances(self) -> Array:
        """The (m, g, g) covariances of the coupled functions."""
        tile = lambda B: self.predictor.variance(self.plan, B)
        V, prior = map_tiles(tile, self.B, self.predictor.tile_rows), self.plan.diagonal(self.B)
        require(jnp.isfinite(V) | ~jnp.isfinite(prior)[:, None, None], unconverged())
        diagonal = jnp.eye(self.predictor.coupled, dtype=bool)[None]
        if self.exact is not self.plan:
            left_out = self.exact.diagonal(self.exact.embed(self.X)) - prior
            V += jnp.where(diagonal, left_out[:, None, None], 0)
        return jnp.where(diagonal, jnp.maximum(V, 0), V)

    def _left_out(self) -> tuple[Array, Array]:
        """The covariance that the approximation leaves out, and the size of the kernel."""
        E = self.exact.embed(self.X)
        left_out = self.exact.block(E, E) - self.plan.block(self.B, self.B)
        return left_out, self.exact.diagonal(E).max(initial=0)

    def mean(self) -> Array:
        return self._shaped(self._means())

    def variance(self, likelihood: Likelihood | None) -> Array:
        variances = jnp.diagonal(self._variances(), axis1=1, axis2=2)
        return variances if likelihood is not None and likelihood.shape else variances[:, 0]

    def covariance(self, likelihood: Likelihood | None) -> Array:
        m, g = count(self.X), self.predictor.coupled
        remedy = "posterior.variance gives its diagonal."
        require_memory((m * g, m * g), "The covariance", remedy, copies=2)
        C = self.predictor.covariance(self.plan, self.B)
        is_good = jnp.repeat(jnp.isfinite(self.plan.diagonal(self.B)), g)
        require(jnp.isfinite(C) | ~jnp.outer(is_good, is_good), unconverged())
        if self.exact is not self.plan:
            C += jnp.kron(self._left_out()[0], jnp.eye(g))
        C = jnp.where(jnp.eye(len(C), dtype=bool), jnp.maximum(C, 0), (C + C.T) / 2)
        return C.reshape(m, g, m, g) if likelihood is not None and likelihood.shape else C

    def sample(self, key: Array, number: int) -> Array:
        require_finite(self.plan.diagonal(self.B), "The kernel")
        means = self._means()
        (m, c), g = means.shape, self.predictor.coupled
        require_memory((number, m, c), "The sample", "Lower num_samples.", copies=2)
        if self.exact is not self.plan or not isinstance(self.predictor, FeaturePredictor):
            remedy = "Sample at fewer points, or use few features, as km.random_features gives."
            require_memory((m * g, m * g), "The covariance", remedy, copies=4)

        def draw(key: Array, root: Array) -> Array:
            # Drawn in float32, so that a key gives the same functions in either precision.
            shape = number, root.shape[1], m * c // max(len(root), 1)
            noise = jax.random.normal(key, shape, jnp.float32).astype(root.dtype)
            return jnp.einsum("mr,src->smc", root, noise).reshape(number, m, c)

        root = self.predictor.covariance_root(self.plan, self.B)
        require(jnp.isfinite(root), unconverged())
        draws = means[None] + draw(key, root)
        if self.exact is not self.plan:
            draws += draw(jax.random.fold_in(key, 1), symmetric_root(*self._left_out()))
        return self._shaped(draws)

    def probabilities(self, likelihood: Categorical, average: Array) -> Array:
        means = self._means()
        require_finite(means, "The kernel or the prior mean")
        logits, V = (
            means if likelihood.shape else jnp.pad(means, [(0, 0), (1, 0)]),
            self._variances(),
        )
        averaged = lambda: likelihood.probabilities(means, V)
        return jax.lax.cond(average, averaged, lambda: jax.nn.softmax(logits))

    def log_density(self, likelihood: Likelihood, y: Batch) -> Array:
        require_rows_match(y, self.X)
        means = self._means()
        require_finite(means, "The kernel or the prior mean")
        observations = likelihood.observations(y, means)
        return likelihood.log_predictive(means, self._variances(), observations)

    def normal_log_density(self, y: Batch, noise: Array | None) -> Array:
        y, means = columns(targets(y, self.X)), self._means()
        if y.shape != means.shape:
            raise ValueError(f"y has {y.shape[1]} column(s), and the posterior {means.shape[1]}.")
        if noise is None:
            require(
                jnp.isfinite(noise := in_working_precision(self.fitted.noise)),
                "The posterior knows no noise that all points share. Give that of the new "
                "observations, as in posterior.log_density(X, y, noise).",
            )
        variances = self._variances().ravel() + checked_noise(noise, len(y))
        require_finite(means + variances[:, None], "The kernel, the prior mean or the noise")
        require(variances > 0, "Row {} has neither noise nor variance.", jnp.argmin(variances))
        return norm.logpdf(y, means, jnp.sqrt(variances)[:, None]).sum(axis=1)
