"""What the operators on kernels build: constants, sums, products and powers."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
from jax import Array

from kmjax._runtime.limits import require_size
from kmjax._runtime.precision import floats
from kmjax._runtime.transforms import concrete
from kmjax.kernel import OPERATORS, Kernel
from kmjax.params.domains import NON_NEGATIVE, Mark, hyperparameter, unwrap
from kmjax.params.printing import show
from kmjax.plans import combined
from kmjax.plans.base import Plan

# A power multiplies the rounding of its base by its exponent. At this one, float32 keeps 3 digits.
_MOST_EXPONENT = 10_000


class Constant(Kernel):
    """`value`, for every pair of points. `c * k` is the product of `Constant(c)` and `k`."""

    value: Array = hyperparameter(NON_NEGATIVE, default=1.0)

    def __check_init__(self) -> None:
        if shape := unwrap(self.value).shape:
            raise ValueError(f"A kernel's scale or offset is one number, got shape {shape}.")

    def _plan(self) -> Plan:
        return combined.Constant(self.value)


class Composite(Kernel):
    """A function of the values of other kernels."""

    kernels: tuple[Kernel, ...]

    def _parts(self) -> tuple[Plan, ...]:
        return tuple(k._plan() for k in self.kernels)


class _Chain(Composite):
    """A flat chain of one commutative operator, so that a long one does not recurse."""

    @classmethod
    def of(cls, *operands: Any) -> Kernel:
        kernels = map(_operand, operands)
        return cls(sum((k.kernels if type(k) is cls else (k,) for k in kernels), ()))


class Sum(_Chain):
    """`k1 + k2 + ...`"""

    def __repr__(self) -> str:
        return " + ".join(_texts(self.kernels, Sum))

    def _plan(self) -> Plan:
        return combined.Sum.of(self._parts())


class Product(_Chain):
    """`k1 * k2 * ...`"""

    def __repr__(self) -> str:
        return " * ".join(_texts(self.kernels, Sum))

    def _plan(self) -> Plan:
        return combined.Product.of(self._parts())


class Power(Composite):
    """`k ** exponent`, for a whole exponent of at least 1."""

    exponent: int = eqx.field(static=True)

    def __repr__(self) -> str:
        (base,) = _texts(self.kernels, Sum, Product, Power)
        return f"{base} ** {self.exponent}"

    def _plan(self) -> Plan:
        remedy = "Such a power magnifies rounding. For a narrower kernel, shorten its lengthscale."
        require_size(self.exponent, _MOST_EXPONENT, "A kernel's exponent", remedy)
        return combined.Power(self._parts(), self.exponent)


def _texts(kernels: Sequence[Kernel], *looser: type) -> Iterator[str]:
    """Operands as text: constants as numbers, and operators that bind `looser` in brackets."""
    bare = not all(isinstance(k, Constant) for k in kernels)
    for k in kernels:
        text = show(k.value if bare and isinstance(k, Constant) else k)
        yield f"({text})" if type(k) in looser else text


def _operand(x: Any) -> Kernel:
    if isinstance(x, Kernel):
        return x
    if callable(x) or x is None or isinstance(x, str):
        raise TypeError(
            f"A kernel combines with kernels and numbers, got {show(x)}. Call a kernel class to "
            "make a kernel; for a function use km.weight, km.warp or a subclass of km.Kernel."
        )
    return Constant(x)


def divide(k: Any, divisor: Any) -> Kernel:
    """`k / divisor`, for a positive number."""
    if isinstance(divisor, Kernel):
        raise ValueError(
            "Nothing can be divided by a kernel: the result need not be positive semi-definite. "
            "For a unit diagonal use km.normalize(k)."
        )
    if isinstance(divisor, Mark):
        raise TypeError(f"Cannot divide by {show(divisor)}. Mark its reciprocal, and multiply.")
    if (value := concrete(floats(divisor))) is not None and not (value > 0).all():
        raise ValueError(f"A kernel's divisor must be positive, got {value}.")
    return multiply(k, 1 / floats(divisor))


def power(k: Kernel, exponent: Any) -> Kernel:
    """`k ** exponent`, for a whole number."""
    if isinstance(exponent, Kernel | Mark | jax.core.Tracer):
        raise TypeError(
            f"A kernel's exponent is a fixed whole number, got {show(exponent)}. To learn a "
            "mixture of powers, use km.polynomial."
        )
    if not (0 <= exponent < math.inf and exponent == int(exponent)):
        raise ValueError(
            f"A kernel's exponent must be a non-negative whole number, got {exponent}: other "
            "powers need not be positive semi-definite."
        )
    return Power((k,), int(exponent)) if exponent else Constant()


add, multiply = Sum.of, Product.of


OPERATORS.update({"+": add, "*": multiply, "/": divide, "**": power})
