"""A NumPyro distribution as a log-density and a source of information."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.holding import release, require_function
from kmjax.fisher.model import LogDensity
from kmjax.fisher.sources.base import Source
from kmjax.fisher.sources.sampled import Sampled
from kmjax.fisher.sources.supports import Continuous, Counts, Finite
from kmjax.params.domains import parameters, unwrap

_MOST_VALUES = 2**16


def _log_prob(build: Callable[[Any], Any], theta: Any, x: Array) -> Array:
    distribution = build(theta)
    if jnp.size(x) != math.prod(distribution.shape()):
        raise ValueError(
            f"A point has shape {jnp.shape(x)}, but a draw has shape {distribution.shape()}."
        )
    x = jnp.reshape(x, distribution.shape())
    log_prob = distribution.log_prob(x).sum()
    # Only scalars are masked: the checks on a simplex or a matrix reject rounded points.
    return log_prob if x.ndim else jnp.where(distribution.support(x), log_prob, -jnp.inf)


def _sample(build: Callable[[Any], Any], key: Array, theta: Any) -> Array:
    return build(theta).sample(key)


def _scalar_support(support: Any) -> Source:
    """The source for a NumPyro constraint. A bound that moves with theta is left to the mask."""
    from numpyro.distributions import constraints

    def bound(name: str, default: float) -> float:
        value = getattr(support, name, default)
        return default if isinstance(value, jax.core.Tracer) else float(value)

    if isinstance(support, type(constraints.boolean)):
        return Finite([0, 1])
    lower, upper = bound("lower_bound", -math.inf), bound("upper_bound", math.inf)
    if not support.is_discrete:
        return Continuous(lower, upper)
    return Finite(range(int(lower), int(upper) + 1)) if upper - lower < _MOST_VALUES else Counts()


def from_numpyro(
    build: Callable[[Any], Any], theta: Any, key: Array | None, num_samples: int
) -> tuple[LogDensity, Source]:
    """The log-density of `build(theta)`, and the best source for its information."""
    from numpyro.distributions import Distribution

    require_function(build, "build")
    shapes, supports = [], []

    def inspect(theta: Any) -> None:
        # theta is abstract, so exactly the bounds that do not depend on it come out concrete.
        with jax.ensure_compile_time_eval():
            distribution = build(release(theta))
            if not isinstance(distribution, Distribution):
                raise TypeError(
                    "build(theta) must return a NumPyro distribution, got "
                    f"{type(distribution).__name__}. For a log-density, use km.Fisher itself."
                )
            shapes.append(distribution.shape())
            if not distribution.shape():
                supports.append(_scalar_support(distribution.support))

    jax.eval_shape(inspect, unwrap(parameters(theta)))
    log_density = functools.partial(_log_prob, build)
    if supports:
        return log_density, supports[0]
    if key is None:
        raise ValueError(
            f"A draw has shape {shapes[0]}, so the information is sampled, which needs a key: "
            "Fisher.from_distribution(build, theta, key=jax.random.key(0))."
        )
    return log_density, Sampled(functools.partial(_sample, build), key, num_samples)
