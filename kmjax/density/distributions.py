"""The log-density of a NumPyro distribution, with its support enforced and its flaws mended."""

import copy
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

Distribution = Any
# Shares that were rounded for display still sum to 1 within this.
_SIMPLEX_SLACK = 1e-2


def kind_of(distribution: Distribution) -> str:
    return type(distribution).__name__


def is_hurdle(distribution: Distribution) -> bool:
    """Whether a continuous distribution has an atom at 0. NumPyro's support leaves that out."""
    names = {cls.__name__ for cls in type(distribution).__mro__}
    return "HurdleProbs" in names and not distribution.support.is_discrete


def unwrapped(distribution: Distribution) -> tuple[Distribution, Any]:
    """The distribution inside any `expand`, `to_event` and `mask`, and the mask of its batch."""
    if kind_of(distribution) not in ("ExpandedDistribution", "Independent", "MaskedDistribution"):
        return distribution, True
    base, mask = unwrapped(distribution.base_dist)
    if kind_of(distribution) == "MaskedDistribution":
        beyond = distribution.event_dim - base.event_dim
        mask &= jnp.asarray(distribution._mask, bool)[(..., *[None] * beyond)]
    return base, mask


def components(distribution: Distribution) -> list[Distribution]:
    """The distributions that a mixture is made of, or else the distribution itself."""
    if kind_of(distribution := unwrapped(distribution)[0]) == "MixtureSameFamily":
        return components(distribution.component_distribution)
    if kind_of(distribution) == "MixtureGeneral":
        return [x for part in distribution.component_distributions for x in components(part)]
    return [distribution]


def _off_zero(distribution: Distribution) -> Distribution:
    """The distribution with any logit of exactly 0 moved aside by a negligible amount.

    NumPyro's formulas for logits have two kinks there that cancel, and their derivative is wrong.
    """
    distribution, fields = copy.copy(distribution), vars(distribution)
    if "base_dist" in fields:
        distribution.base_dist = _off_zero(distribution.base_dist)
    if "logits" in fields and kind_of(distribution).endswith("Logits"):
        distribution.logits = fields["logits"] + jnp.where(fields["logits"] == 0, 1e-30, 0)
    return distribution


def log_probs(distribution: Distribution, y: Array) -> Array:
    """The log-density of each independent part of `y`: `-inf` off its support, and 0 if masked."""
    from numpyro.distributions import constraints

    base, mask = unwrapped(distribution)
    y = jnp.broadcast_to(y, jnp.broadcast_shapes(jnp.shape(y), distribution.shape()))
    if kind_of(base) in ("MixtureSameFamily", "MixtureGeneral"):
        return jnp.where(mask, _of_mixture(base, y), 0)
    constraint, axes = base.support, tuple(range(-base.event_dim, 0))
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if isinstance(constraint, type(constraints.simplex)):
        total = y.sum(axis=-1, keepdims=True)
        y, inside = y / total, (y >= 0) & (jnp.abs(total - 1) < _SIMPLEX_SLACK)
    elif constraint.event_dim:
        inside = jnp.ones(y.shape, bool)  # The checks on a matrix would reject rounded points.
    else:
        inside = constraint(y) | (is_hurdle(base) & (y == 0))
        if not constraint.is_discrete:
            # A value outside the support would send NaN into the derivative of a mixture.
            y = jnp.where(inside, y, jax.lax.stop_gradient(constraint.feasible_like(1.0 * y)))
    logs = jnp.where(inside.all(axis=axes), _off_zero(base).log_prob(y), -jnp.inf)
    return jnp.where(mask, logs, 0)


def _of_mixture(mixture: Distribution, y: Array) -> Array:
    """NumPyro adds densities to probabilities, and gives all parts the support of the first."""
    events = mixture.event_dim

    def part(distribution: Distribution, y: Array) -> Array:
        within = distribution.event_dim - unwrapped(distribution)[0].event_dim
        return log_probs(distribution, y).sum(axis=tuple(range(-within, 0)))

    if kind_of(mixture) == "MixtureSameFamily":
        logs = part(mixture.component_distribution, jnp.expand_dims(y, -events - 1))
    else:
        parts = mixture.component_distributions
        logs = jnp.stack(jnp.broadcast_arrays(*(part(x, y) for x in parts)), axis=-1)
        is_atomic = jnp.array([kind_of(x) == "Delta" or x.support.is_discrete for x in parts])
        is_on_atom = jnp.any(is_atomic & (logs > -jnp.inf), axis=-1, keepdims=True)
        logs = jnp.where(is_on_atom & ~is_atomic, -jnp.inf, logs)
    return jax.nn.logsumexp(jax.nn.log_softmax(mixture.mixing_distribution.logits) + logs, axis=-1)
