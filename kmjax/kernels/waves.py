"""Kernels that oscillate, and stay accurate over many periods."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax.core.kernel import Kernel
from kmjax.core.parameters import NON_NEGATIVE, POSITIVE, Mark, hyperparameter, unwrap
from kmjax.core.radial import PositiveStationary
from kmjax.kernels.characteristic import Separable
from kmjax.kernels.radial import RBF
from kmjax.numerics.distances import Coordinates, squared_distances
from kmjax.numerics.monomials import outer
from kmjax.numerics.phases import angles, angles_of_period
from kmjax.numerics.special import one_minus_sinc, sinc
from kmjax.numerics.transforms import tangent_only


class Cosine(Separable):
    """`cos(frequency * (s - t))`, multiplied over the coordinates. It has `2^d` features."""

    frequency: Array = hyperparameter(NON_NEGATIVE, default=1.0)

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        on_circle = lambda angle: Coordinates(jax.lax.complex(jnp.cos(angle), jnp.sin(angle)))
        return tuple(on_circle(angles(side, B, self.frequency)) for side in (A, B))

    def drop(self, chord: Array, *_: Array) -> Array:
        return (jnp.square(chord.real) + jnp.square(chord.imag)) / 2

    def features(self, A: Coordinates) -> Array:
        angle = angles(A, Coordinates(jnp.zeros_like(A.high)), self.frequency)
        return functools.reduce(outer, jnp.stack([jnp.cos(angle.T), jnp.sin(angle.T)], axis=2))

    def frequencies(self, key: Array, number: int, dim: int) -> Array:
        """Draws from the kernel's spectral measure."""
        return jax.random.rademacher(key, (number, dim), float) * self.frequency


class Sinc(Separable):
    """`sin(a u) / (a u)` with `a = frequency` and `u = s - t`, multiplied over the coordinates."""

    frequency: Array = hyperparameter(NON_NEGATIVE, default=1.0)

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        return A, B, self.frequency

    def factor(self, u: Array, *params: Array) -> Array:
        return sinc(u * params[0])

    def drop(self, u: Array, *params: Array) -> Array:
        return one_minus_sinc(u * params[0])

    def frequencies(self, key: Array, number: int, dim: int) -> Array:
        """Draws from the kernel's spectral measure."""
        return jax.random.uniform(key, (number, dim), minval=-1) * self.frequency


class Periodic(PositiveStationary):
    """`exp(-2 sum(sin(pi (s - t) / period)^2 / lengthscale^2))`, summed over the coordinates."""

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)
    period: Array = hyperparameter(POSITIVE, default=1.0)

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        # An RBF of the points wound onto circles needs no sine for each pair.
        on_circle = lambda angle: Coordinates(jnp.hstack([jnp.cos(angle), jnp.sin(angle)]))
        a, b = (on_circle(angles_of_period(side, B, self.period)) for side in (A, B))
        scale = jnp.tile(jnp.broadcast_to(1 / self.lengthscale, A.high.shape[1]), 2)
        return -0.5 * squared_distances(a, b, scale)

    def _counts(self, key: Array, number: int, dim: int) -> tuple[Array, Array]:
        """Two Poisson counts, whose difference is the harmonic, and their rate."""
        rate = jnp.broadcast_to(0.5 / jnp.square(self.lengthscale), dim)
        counts = jax.random.poisson(key, jax.lax.stop_gradient(rate), (2, number, dim))
        return counts.astype(rate.dtype), rate

    def frequencies(self, key: Array, number: int, dim: int) -> Array:
        """Draws from the kernel's spectral measure. They are discrete: see `frequency_weights`."""
        (up, down), _ = self._counts(key, number, dim)
        return (up - down) * (2 * math.pi / self.period)

    def frequency_weights(self, key: Array, number: int, dim: int) -> Array:
        """A 1 for each of `frequencies`, with the derivatives of its probability ratio."""
        counts, rate = self._counts(key, number, dim)
        # Not one sum over both axes: its gradient sums a wide broadcast, which JAX 0.10 gets wrong.
        return jnp.exp(tangent_only(counts.sum(axis=0) @ jnp.log(rate) - 2 * rate.sum()))


def _components(values: Any, name: str) -> list[Any]:
    """The entries along axis 0, each under the mark of the whole if there is one."""
    if isinstance(values, list | tuple):
        return list(values)
    if not np.ndim(unwrap(values)):
        raise ValueError(f"{name} needs an entry for each component, got one number.")
    if isinstance(values, Mark):
        return [jax.tree.map(lambda x, i=i: x[i], values) for i in range(len(values.value))]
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
