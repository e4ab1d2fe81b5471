"""Keys in the order of a kernel's values, also where those underflow, saturate or overflow.

Each key resolves its value to a relative error both near 0 and near the kernel's peak.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.distances import Coordinates, squared_distances
from kmjax._runtime.transforms import computed_once
from kmjax.data.batches import Batch
from kmjax.data.points import coordinates
from kmjax.params.domains import per_coordinate
from kmjax.plans.base import Embedding, Plan
from kmjax.plans.combined import Chain
from kmjax.plans.mapped import Mapped
from kmjax.plans.pairwise import Pairwise
from kmjax.plans.stationary import PositiveStationary, Radial
from kmjax.plans.widened import widened

# The key of a positive value is its logarithm, which lies above the key of 0. The key of a negative
# value lies below both: it is `_NEGATIVE * exp(asinh(log))`, with the logarithm of its size.
_ZERO, _NEGATIVE, _LARGEST_LOG = -(2.0**64), -(2.0**96), 2.0**28


class Ranking(NamedTuple):
    """A plan whose blocks are keys, and the kernel's `values(keys, queries)`, a column a query."""

    keys: Plan
    values: Callable[[Array, Batch], Array]


def ranking(plan: Plan) -> Ranking:
    """The best keys that the structure of `plan` allows."""
    traits = plan.traits
    as_it_is = Ranking(plan, lambda keys, _: keys)
    if traits.use_features and not traits.leaves_range:
        return as_it_is
    if isinstance(plan, Mapped):
        inner = ranking(plan.inner)
        mapped = dataclasses.replace(plan, inner=inner.keys)
        return Ranking(mapped, lambda keys, Y: inner.values(keys, plan.images(Y)))
    if isinstance(plan, Radial):
        return Ranking(_Closeness(plan.lengthscale), lambda keys, _: plan.profile(-keys))
    if (profile := traits.profile) is not None:
        return Ranking(_Closeness(jnp.ones(())), lambda keys, _: profile(-keys))
    if isinstance(plan, Chain) and any(x.constant is not None for x in plan.part_traits()):
        return _without_constants(plan)
    if isinstance(plan, Pairwise):
        # Nothing is known of a user's function, but float64 has ten times the range.
        logs = _Logs(widened(plan), below_peak=False)
    elif traits.stationary or type(plan).log_block is not Plan.log_block:
        logs = _Logs(plan, traits.stationary and not isinstance(plan, PositiveStationary))
    else:
        return as_it_is
    return Ranking(logs, logs.values)


def _without_constants(plan: Chain) -> Ranking:
    """A constant term or factor leaves the order as it is, and would only cost digits."""
    constants = [x.constant for x in plan.part_traits() if x.constant is not None]
    rest = tuple(part for part in plan.parts if part.traits.constant is None)
    inner = ranking(rest[0] if len(rest) == 1 else type(plan)(rest))
    return Ranking(inner.keys, lambda keys, Y: plan.combine([inner.values(keys, Y), *constants]))


class _Closeness(Plan):
    """Minus the squared distance, for a kernel that falls with it."""

    lengthscale: Array

    def embed(self, X: Batch) -> Coordinates:
        A = coordinates(X)
        per_coordinate(self.lengthscale, A.high.shape[1], "lengthscale")
        return computed_once(A)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return -squared_distances(A, B, 1 / self.lengthscale)


class _Logs(Plan):
    """Keys from logarithms. With `below_peak`, they are of the share of the constant diagonal."""

    inner: Plan
    below_peak: bool = eqx.field(static=True)

    def embed(self, X: Batch) -> Embedding:
        return self.inner.embed(X)

    def _peak(self, B: Embedding) -> Array:
        peak = self.inner.diagonal(B)
        return jnp.where(peak == 0, 1, peak)

    def block(self, A: Embedding, B: Embedding) -> Array:
        K = self.inner.log_block(A, B).balanced()
        logs = jnp.log(jnp.abs(jnp.where(K.mantissa == 0, 1, K.mantissa))) + K.exponent
        if self.below_peak:
            peak = self._peak(B)
            drop = self.inner.squared_distances(A, B) / (2 * peak)
            logs = jnp.where(drop < 0.5, jnp.log1p(-jnp.minimum(drop, 0.5)), logs - jnp.log(peak))
        negative = _NEGATIVE * jnp.exp(jnp.arcsinh(jnp.clip(logs, -_LARGEST_LOG, _LARGEST_LOG)))
        positive = jnp.maximum(logs, _ZERO / 2)
        return jnp.select([K.mantissa < 0, K.mantissa == 0], [negative, _ZERO], positive)

    def values(self, keys: Array, Y: Batch) -> Array:
        is_negative = keys < _ZERO
        logs = jnp.sinh(jnp.log(jnp.where(is_negative, keys / _NEGATIVE, 1)))
        values = jnp.where(is_negative, -jnp.exp(logs), jnp.exp(keys))
        return values * self._peak(self.embed(Y)) if self.below_peak else values
