"""Power series in a kernel with non-negative coefficients: polynomials and the exponential."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.algebra import Elementwise
from kmjax.core.kernel import Kernel, as_kernel, gaps_of
from kmjax.core.parameters import NON_NEGATIVE, Mark, number, unwrap
from kmjax.core.printing import call
from kmjax.numerics.arithmetic import Scaled
from kmjax.numerics.monomials import monomials
from kmjax.numerics.special import root


def _coefficients(values: Any) -> Any:
    """One array, or a tuple of numbers if they have marks of their own."""
    apart = isinstance(values, list | tuple) and any(isinstance(x, Mark) for x in values)
    return tuple(map(number, values)) if apart else number(values)


class Polynomial(Elementwise):
    coefficients: Any = eqx.field(converter=_coefficients, metadata={"domain": NON_NEGATIVE})

    def __check_init__(self) -> None:
        shape = jax.eval_shape(jnp.asarray, unwrap(self.coefficients)).shape
        if len(shape) != 1 or not shape[0]:
            raise ValueError(
                f"coefficients must be a list of numbers, constant term first, got shape {shape}."
            )

    def __repr__(self) -> str:
        apart = isinstance(self.coefficients, tuple)
        return call(
            "polynomial", *self.kernels, [*self.coefficients] if apart else self.coefficients
        )

    @property
    def degree(self) -> int:
        return len(unwrap(self.coefficients)) - 1

    @property
    def log_scaled(self) -> bool:
        return self.degree > 4

    def combine(self, values: Sequence[Any]) -> Any:
        *lower, top = self.coefficients if self.degree else (self.coefficients[0], jnp.zeros(()))
        total = values[0] * top + lower.pop()
        for coefficient in reversed(lower):
            total = total * values[0] + coefficient
        return total

    def features(self, A: Any) -> Array:
        powers = monomials(self.kernels[0].features(A[0]), self.degree)
        return jnp.hstack([root(c) * F for c, F in zip(self.coefficients, powers, strict=True)])


class Exp(Elementwise):
    """`exp(rate * k)`, where a subclass may set the rate."""

    def __repr__(self) -> str:
        return call("exp", *self.kernels)

    @property
    def rate(self) -> float:
        return 1.0

    @property
    def finite(self) -> bool:
        return False

    @property
    def log_scaled(self) -> bool:
        return True

    def combine(self, values: Sequence[Array]) -> Array:
        return jnp.exp(values[0])

    def log_block(self, A: Any, B: Any) -> Scaled:
        return Scaled.exp(self.rate * self.kernels[0].block(A[0], B[0]))

    def log_diagonal(self, A: Any) -> Scaled:
        return Scaled.exp(self.rate * self.kernels[0].diagonal(A[0]))

    def gaps(self, A: Any, B: Any) -> Array:
        inner = gaps_of(self.kernels[0], A[0], B[0]) * self.rate
        high, spread = jnp.maximum(inner.left, inner.right), jnp.abs(inner.left - inner.right) / 2
        turned = -2 * jnp.exp(-spread) * jnp.expm1(-inner.squares / 2)
        return jnp.exp(high) * (jnp.square(jnp.expm1(-spread)) + turned)

    def unit_diagonal(self) -> Kernel:
        return _Gaussian(self.kernels[0], self.rate)


class _Gaussian(Kernel):
    """The normalised exponential of a kernel, which is a Gaussian of that kernel's distance."""

    kernel: Kernel
    rate: float = eqx.field(static=True)

    def embed(self, X: Any) -> Any:
        return self.kernel.embed(X)

    def log_block(self, A: Any, B: Any) -> Scaled:
        return Scaled.exp(-self.rate / 2 * self.kernel.gaps(A, B))

    def block(self, A: Any, B: Any) -> Array:
        return jnp.exp(self.log_block(A, B).exponent)

    def diagonal(self, A: Any) -> Array:
        return jnp.where(jnp.isnan(self.kernel.diagonal(A)), jnp.nan, jnp.ones(()))

    def gaps(self, A: Any, B: Any) -> Array:
        return -2 * jnp.expm1(self.log_block(A, B).exponent)


def polynomial(k: Kernel, coefficients: Any) -> Kernel:
    """`c[0] + c[1] k + c[2] k^2 + ...`, for non-negative coefficients, which take marks."""
    return Polynomial((as_kernel(k),), coefficients)


def exp(k: Kernel) -> Kernel:
    """`exp(k(s, t))`."""
    return Exp((as_kernel(k),))
