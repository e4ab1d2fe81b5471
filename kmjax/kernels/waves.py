"""Kernels that oscillate, and stay accurate over many periods."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.distances import Coordinates, squared_distances
from kmjax._linalg.monomials import outer
from kmjax._linalg.special import one_minus_sinc, sinc
from kmjax._runtime.precision import as_leaf, float_type, in_float32
from kmjax._runtime.transforms import tangent_only
from kmjax.data.batches import Batch
from kmjax.kernel import Kernel
from kmjax.kernels.digits import WithDigits, high_and_low
from kmjax.kernels.phases import angles, angles_of_period
from kmjax.kernels.radial import RBF
from kmjax.params.domains import NON_NEGATIVE, POSITIVE, Mark, hyperparameter, unwrap
from kmjax.plans.base import Plan, Traits, Waves
from kmjax.plans.stationary import PositiveStationary, Separable


class Cosine(WithDigits):
    """`cos(frequency * (s - t))`, multiplied over the coordinates. It has `2^d` features."""

    frequency: Array = hyperparameter(NON_NEGATIVE, default=1.0)

    def _fine_value(self) -> Any:
        return self.frequency

    def _plan(self) -> Plan:
        return _Cosine(*high_and_low(self.frequency, self.digits))


class _Cosine(Separable):
    frequency: Array
    lost: Array | None

    @property
    def traits(self) -> Traits:
        return Traits(has_features=True, stationary=True, spectrum=self.waves)

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        on_circle = lambda angle: Coordinates(jax.lax.complex(jnp.cos(angle), jnp.sin(angle)))
        return tuple(on_circle(angles(side, B, self.frequency, self.lost)) for side in (A, B))

    def drop(self, u: Array, *params: Array) -> Array:
        return (jnp.square(u.real) + jnp.square(u.imag)) / 2

    def features(self, A: Coordinates) -> Array:
        angle = angles(A, Coordinates(jnp.zeros_like(A.high)), self.frequency, self.lost)
        return functools.reduce(outer, jnp.stack([jnp.cos(angle.T), jnp.sin(angle.T)], axis=2))

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        is_forward = jax.random.uniform(key, shape, jnp.float32) < 0.5
        return jnp.where(is_forward, self.frequency, -self.frequency)


class Sinc(Kernel):
    """`sin(a u) / (a u)` with `a = frequency` and `u = s - t`, multiplied over the coordinates."""

    frequency: Array = hyperparameter(NON_NEGATIVE, default=1.0)

    def _plan(self) -> Plan:
        return _Sinc(self.frequency)


class _Sinc(Separable):
    frequency: Array

    @property
    def traits(self) -> Traits:
        return Traits(stationary=True, spectrum=self.waves)

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        return A, B, self.frequency

    def factor(self, u: Array, *params: Array) -> Array:
        return sinc(u * params[0])

    def drop(self, u: Array, *params: Array) -> Array:
        return one_minus_sinc(u * params[0])

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        return jax.random.uniform(key, shape, jnp.float32, minval=-1) * self.frequency


class Periodic(WithDigits):
    """`exp(-2 sum(sin(pi (s - t) / period)^2 / lengthscale^2))`, summed over the coordinates."""

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)
    period: Array = hyperparameter(POSITIVE, default=1.0)

    def _fine_value(self) -> Any:
        return self.period

    def _plan(self) -> Plan:
        return _Periodic(self.lengthscale, *high_and_low(self.period, self.digits))


class _Periodic(PositiveStationary):
    lengthscale: Array
    period: Array
    lost: Array | None

    @property
    def traits(self) -> Traits:
        return Traits(stationary=True, spectrum=self.waves)

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        # An RBF of the points wound onto circles needs no sine for each pair.
        on_circle = lambda angle: Coordinates(jnp.hstack([jnp.cos(angle), jnp.sin(angle)]))
        a, b = (on_circle(angles_of_period(side, B, self.period, self.lost)) for side in (A, B))
        scale = jnp.tile(jnp.broadcast_to(1 / self.lengthscale, A.high.shape[1]), 2)
        return -0.5 * squared_distances(a, b, scale)

    def _counts(self, key: Array, shape: tuple[int, int]) -> tuple[Array, Array]:
        """Two Poisson counts, whose difference is the harmonic, and their rate."""
        rate = jnp.broadcast_to(0.5 / jnp.square(self.lengthscale), shape[1])
        single_rate = jax.lax.stop_gradient(rate).astype(jnp.float32)
        # JAX draws Poisson counts only from this kind of key.
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
        with in_float32():
            counts = jax.random.poisson(key, single_rate, (2, *shape))
        return counts.astype(float_type()), rate

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        (up, down), _ = self._counts(key, shape)
        return (up - down) * (2 * math.pi / self.period)

    def waves(self, key: Array, number: int, X: Batch) -> Waves:
        """The harmonics are discrete, so the lengthscale acts through their probability ratios."""
        waves = super().waves(key, number, X)
        counts, rate = self._counts(key, (number, self.embed(X).high.shape[1]))
        log_ratios = tangent_only(counts.sum(axis=0) @ jnp.log(rate) - 2 * rate.sum())
        return waves._replace(amplitudes=jnp.exp(log_ratios / 2)[None])


def _components(values: Any, name: str) -> list[Any]:
    """The entries along axis 0, each under the mark of the whole if there is one."""
    if isinstance(values, list | tuple):
        return list(values)
    if not np.ndim(unwrap(values)):
        raise ValueError(f"{name} needs an entry for each component, got one number.")
    if isinstance(values, Mark):
        return [jax.tree.map(lambda _, x=x: as_leaf(x), values) for x in values.value]
    return list(values)


def spectral_mixture(weights: Any, frequencies: Any, lengthscales: Any) -> Kernel:
    """The sum over components of `weight * RBF(lengthscale) * Cosine(frequency)`.

    Each argument has an entry for each component. Frequencies are in radians per unit, and a
    frequency or a lengthscale is one number or one per coordinate.
    """
    given = {"weights": weights, "frequencies": frequencies, "lengthscales": lengthscales}
    columns = [_components(values, name) for name, values in given.items()]
    if len(set(lengths := [len(column) for column in columns])) > 1 or not lengths[0]:
        raise ValueError(
            f"weights, frequencies and lengthscales have {lengths} entries. Give each one entry "
            "for each component."
        )
    first, *rest = (w * RBF(scale) * Cosine(a) for w, a, scale in zip(*columns, strict=True))
    return sum(rest, first)
