"""How observations depend on the latent functions, where that is not by Normal noise."""

import functools
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.holding import Held, hold_function
from kmjax._runtime.limits import positive_integer
from kmjax._tracing.calling import apply, points_for, scalar
from kmjax._tracing.labels import has_integers, require_in_range
from kmjax.data.batches import Batch, as_batch
from kmjax.data.fields import without_origins
from kmjax.data.points import Points, holds_nan
from kmjax.gp.averaging import log_expected_density, logistic_means, softmax_means
from kmjax.gp.labels import Classes
from kmjax.params.domains import require_domains, unwrap

# What is known of the curvature in advance. The first two are log-concave.
Kind = Literal["logistic", "softmax", "any"]


class Likelihood(eqx.Module):
    """The log-density of an observation, given the values of the latent functions at its point."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of those values as the user sees them: () or (c,). Arrays here are (n, c)."""
        raise NotImplementedError

    @property
    def kind(self) -> Kind:
        return "any"

    def read(self, y: Any) -> Batch:
        """The user's observations as a batch."""
        raise NotImplementedError

    def observations(self, y: Batch, latent: Array) -> Points:
        """That batch inside an operation, checked at these `latent` values."""
        raise NotImplementedError

    def log_density(self, latent: Array, y: Points) -> Array:
        """The value for one observation."""
        raise NotImplementedError

    def log_predictive(self, means: Array, covariances: Array, y: Points) -> Array:
        """The log-density of each observation, whose latent values are Normal."""
        raise NotImplementedError


class FromFunction(Likelihood):
    """The user's `function(latent, y)`. It is None in a posterior that was loaded without it."""

    function: Held
    outputs: int | None = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.outputs is None else (self.outputs,)

    def read(self, y: Any) -> Batch:
        if self.function is None:
            raise TypeError(
                "A file holds no functions, so this posterior lacks its likelihood. Load it with a "
                "posterior as like: one on a few points will do."
            )
        return as_batch(y)

    def observations(self, y: Batch, latent: Array) -> Points:
        require_domains(self.function)
        at_first = functools.partial(self.log_density, latent[0])
        missing = holds_nan(points := points_for(at_first, y))
        require(~missing, "y is NaN in row {}. Drop or fill it.", jnp.argmax(missing))
        if has_integers(points):
            require_in_range(at_first, points, "the likelihood's domain")
        return points

    def log_density(self, latent: Array, y: Points) -> Array:
        value = apply(unwrap(self.function), y, given=(latent.reshape(self.shape),))
        return scalar(value, "The likelihood", "It gets one observation. Sum over its parts.")

    def log_predictive(self, means: Array, covariances: Array, y: Points) -> Array:
        return log_expected_density(self.log_density, means, covariances, y)


class Categorical(Likelihood):
    """The logistic function of one latent value for two classes, and else the softmax of c."""

    classes: Classes

    @property
    def shape(self) -> tuple[int, ...]:
        return () if self.kind == "logistic" else (len(self.classes),)

    @property
    def kind(self) -> Kind:
        return "logistic" if len(self.classes) == 2 else "softmax"

    def read(self, y: Any) -> Batch:
        return as_batch(self.classes.codes(y))

    def observations(self, y: Batch, latent: Array) -> Points:
        codes = without_origins(y)
        require(
            codes >= 0,
            "Traced labels must take two values, or be whole numbers below a stated outputs=c.",
        )
        return codes

    def log_density(self, latent: Array, y: Points) -> Array:
        if self.kind == "logistic":
            return jax.nn.log_sigmoid(jnp.where(y == 1, latent[0], -latent[0]))
        return jnp.where(jnp.arange(len(latent)) == y, jax.nn.log_softmax(latent), 0).sum()

    def probabilities(self, means: Array, covariances: Array) -> Array:
        """The chance of each class at each point, whose latent values are Normal."""
        return (logistic_means if self.kind == "logistic" else softmax_means)(means, covariances)

    def log_predictive(self, means: Array, covariances: Array, y: Points) -> Array:
        chances = self.probabilities(means, covariances)
        return jnp.log(jnp.take_along_axis(chances, y[:, None], axis=1)[:, 0])


def as_likelihood(likelihood: Any, y: Any, outputs: int | None) -> Likelihood:
    """The arguments `likelihood` and `outputs`, for the observations `y`."""
    outputs = None if outputs is None else positive_integer(outputs, "outputs")
    if not isinstance(likelihood, str):
        return FromFunction(hold_function(likelihood, "likelihood"), outputs)
    if likelihood != "categorical":
        raise ValueError(
            f"likelihood must be 'categorical' or a function of (latent, y), got {likelihood!r}."
        )
    if len(classes := Classes.of(y, outputs)) < 2:
        raise ValueError(
            f"Classification needs two classes or more, got {len(classes)} class: {classes.names}."
        )
    return Categorical(classes)
