"""Two other ways to hold a kernel's values, closed under the sums and products of kernels."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array


class Scaled(eqx.Module):
    """Numbers `mantissa * exp(exponent)`, which neither underflow nor overflow.

    Unlike bare logarithms they have a sign, and a derivative where they are 0.
    """

    mantissa: Array
    exponent: Array

    @classmethod
    def of(cls, x: Any) -> "Scaled":
        """An array as a scaled number. One that is already scaled is kept."""
        return x if isinstance(x, Scaled) else cls(x, jnp.zeros_like(x)).balanced()

    @classmethod
    def exp(cls, exponent: Array) -> "Scaled":
        """The numbers with these logarithms."""
        return cls(jnp.ones_like(exponent), exponent)

    def balanced(self) -> "Scaled":
        """The same numbers, with mantissas of 1, 0 or -1."""
        size = jax.lax.stop_gradient(jnp.abs(self.mantissa))
        size = jnp.where((size > 0) & (size < jnp.inf), size, 1)
        return Scaled(self.mantissa / size, self.exponent + jnp.log(size))

    def value(self) -> Array:
        """The numbers as plain floats."""
        return self.mantissa * jnp.exp(self.exponent)

    def log(self) -> Array:
        """The logarithms of the numbers."""
        return jnp.log(self.mantissa) + self.exponent

    def __mul__(self, other: Any) -> "Scaled":
        other = Scaled.of(other)
        return Scaled(self.mantissa * other.mantissa, self.exponent + other.exponent)

    def __add__(self, other: Any) -> "Scaled":
        other = Scaled.of(other)
        levels = (jnp.where(x.mantissa == 0, -jnp.inf, x.exponent) for x in (self, other))
        top = jax.lax.stop_gradient(jnp.maximum(*levels))
        top = jnp.where(jnp.isfinite(top), top, 0)
        part = lambda x: x.mantissa * jnp.exp(jnp.minimum(x.exponent - top, 80))
        return Scaled(part(self) + part(other), top)


class Separation(eqx.Module):
    """A block held as `k(s, s)`, `k(t, t)` and the squared distance between the feature vectors.

    The distance in a sum or a product then follows without cancelling for near points. A plain
    number on the right of an operator stands for a constant kernel.
    """

    left: Array
    right: Array
    squares: Array

    def __add__(self, other: Any) -> "Separation":
        other = other if isinstance(other, Separation) else Separation(other, other, jnp.zeros(()))
        return jax.tree.map(jnp.add, self, other)

    def __mul__(self, other: Any) -> "Separation":
        if not isinstance(other, Separation):
            return jax.tree.map(lambda x: x * other, self)
        twice = (
            (self.left + self.right) * other.squares
            + (other.left + other.right - other.squares) * self.squares
            + (self.left - self.right) * (other.left - other.right)
        )
        return Separation(self.left * other.left, self.right * other.right, twice / 2)

    def unless_far(self, block: Array) -> Array:
        """The squared distances, taken from the kernel's `block` where that does not cancel."""
        total = self.left + self.right
        return jnp.where(block < 0.4 * total, total - 2 * block, self.squares)
