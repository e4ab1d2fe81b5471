"""Power series in a kernel with non-negative coefficients: polynomials and the exponential."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax._linalg.monomials import monomials
from kmjax._linalg.special import root
from kmjax._runtime.limits import require_size
from kmjax._runtime.transforms import nan_unless
from kmjax.algebra import Composite
from kmjax.data.batches import Batch
from kmjax.kernel import Kernel, as_kernel
from kmjax.params.domains import NON_NEGATIVE, Mark, number, unwrap
from kmjax.params.printing import call
from kmjax.plans.base import Embedding, Plan, Traits, separation
from kmjax.plans.combined import SAFE_DEGREE, Combined
from kmjax.plans.widened import widened

# Each coefficient is a step of the compiled code, and this many take seconds to compile.
_MOST_COEFFICIENTS = 256


def _coefficients(values: Any) -> Any:
    """One array, or a tuple of numbers if they have marks of their own."""
    apart = isinstance(values, list | tuple) and any(isinstance(x, Mark) for x in values)
    return tuple(map(number, values)) if apart else number(values)


class Polynomial(Composite):
    coefficients: Any = eqx.field(converter=_coefficients, metadata={"domain": NON_NEGATIVE})

    def __check_init__(self) -> None:
        shape = jax.eval_shape(jnp.asarray, unwrap(self.coefficients)).shape
        if len(shape) != 1 or not shape[0]:
            raise ValueError(
                f"coefficients must be a list of numbers, constant term first, got shape {shape}."
            )
        remedy = "Cut the series short, or use km.exp."
        require_size(shape[0], _MOST_COEFFICIENTS, "The number of coefficients", remedy)

    def __repr__(self) -> str:
        apart = isinstance(self.coefficients, tuple)
        return call(
            "polynomial", *self.kernels, [*self.coefficients] if apart else self.coefficients
        )

    def _plan(self) -> Plan:
        return _Polynomial(self._parts(), self.coefficients)


class _Polynomial(Combined):
    coefficients: Array | tuple[Array, ...]

    @property
    def degree(self) -> int:
        return len(self.coefficients) - 1

    @property
    def traits(self) -> Traits:
        traits = super().traits
        return traits._replace(leaves_range=traits.leaves_range or self.degree > SAFE_DEGREE)

    def combine(self, values: Sequence[Any]) -> Any:
        *lower, top = self.coefficients if self.degree else (self.coefficients[0], jnp.zeros(()))
        total = values[0] * top + lower.pop()
        for coefficient in reversed(lower):
            total = total * values[0] + coefficient
        return total

    def features(self, A: Embedding) -> Array:
        powers = monomials(self.parts[0].features(A[0]), self.degree)
        return jnp.hstack([root(c) * F for c, F in zip(self.coefficients, powers, strict=True)])


class Exp(Composite):
    def __repr__(self) -> str:
        return call("exp", *self.kernels)

    def _plan(self) -> Plan:
        return Exponential(self._parts())


class Exponential(Combined):
    """`exp(rate * part)`."""

    rate: float = eqx.field(static=True, default=1.0)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(has_features=False, use_features=False, leaves_range=True)

    def combine(self, values: Sequence[Array]) -> Array:
        return jnp.exp(self.rate * values[0])

    def log_block(self, A: Embedding, B: Embedding) -> Scaled:
        return Scaled.exp(self.rate * self.parts[0].block(A[0], B[0]))

    def log_diagonal(self, A: Embedding) -> Scaled:
        return Scaled.exp(self.rate * self.parts[0].diagonal(A[0]))

    def squared_distances(self, A: Embedding, B: Embedding) -> Array:
        inner = separation(self.parts[0], A[0], B[0]) * self.rate
        high, spread = jnp.maximum(inner.left, inner.right), jnp.abs(inner.left - inner.right) / 2
        turned = -2 * jnp.exp(-spread) * jnp.expm1(-inner.squares / 2)
        return jnp.exp(high) * (jnp.square(jnp.expm1(-spread)) + turned)

    def normalized(self) -> Plan:
        plan = _Gaussian(self.parts[0], self.rate)
        # Only a stationary plan keeps the digits of points far from the origin by itself.
        return plan if plan.traits.stationary else widened(plan)


class _Gaussian(Plan):
    """The normalised exponential of a kernel, which is a Gaussian of that kernel's distance."""

    inner: Plan
    rate: float = eqx.field(static=True)

    @property
    def traits(self) -> Traits:
        return Traits.inherited(self.inner.traits)._replace(has_features=False, use_features=False)

    def embed(self, X: Batch) -> Embedding:
        return self.inner.embed(X)

    def log_block(self, A: Embedding, B: Embedding) -> Scaled:
        return Scaled.exp(-self.rate / 2 * self.inner.squared_distances(A, B))

    def block(self, A: Embedding, B: Embedding) -> Array:
        return jnp.exp(self.log_block(A, B).exponent)

    def diagonal(self, A: Embedding) -> Array:
        return jnp.ones(()) * nan_unless(~jnp.isnan(self.inner.diagonal(A)))

    def squared_distances(self, A: Embedding, B: Embedding) -> Array:
        return -2 * jnp.expm1(self.log_block(A, B).exponent)


def polynomial(k: Kernel, coefficients: Any) -> Kernel:
    """`c[0] + c[1] k + c[2] k^2 + ...`, for non-negative coefficients, which take marks."""
    return Polynomial((as_kernel(k),), coefficients)


def exp(k: Kernel) -> Kernel:
    """`exp(k(s, t))`."""
    return Exp((as_kernel(k),))
