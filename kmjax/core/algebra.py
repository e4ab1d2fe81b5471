"""What the operators on kernels build: constants, sums, products and powers."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.holding import floats
from kmjax.core.kernel import Kernel, gaps_of
from kmjax.core.parameters import NON_NEGATIVE, Mark, hyperparameter, unwrap
from kmjax.core.printing import show
from kmjax.core.radial import SharedDistance
from kmjax.numerics.arithmetic import Scaled
from kmjax.numerics.monomials import monomials, outer
from kmjax.numerics.special import root
from kmjax.numerics.tiling import count, take
from kmjax.numerics.transforms import concrete

_UNROLLED = 16  # more terms of one structure than this are looped over, to bound compile time


class Constant(Kernel):
    """`value`, for every pair of points. `c * k` is the product of `Constant(c)` and `k`."""

    value: Array = hyperparameter(NON_NEGATIVE, default=1.0)

    def __check_init__(self) -> None:
        if shape := unwrap(self.value).shape:
            raise ValueError(f"A kernel's scale or offset is one number, got shape {shape}.")

    def embed(self, X: Any) -> Array:
        return jnp.ones(count(X))

    def block(self, A: Array, B: Array) -> Array:
        return jnp.broadcast_to(self.value, (len(A), len(B)))

    def gaps(self, A: Array, B: Array) -> Array:
        return jnp.zeros((len(A), len(B)))

    @property
    def finite(self) -> bool:
        return True

    def features(self, A: Array) -> Array:
        return root(self.value) * A[:, None]

    @property
    def isotropic(self) -> bool:
        return True

    def radial(self, squared_distance: Array) -> Array:
        return jnp.broadcast_to(self.value, squared_distance.shape)


class Elementwise(Kernel):
    """A function of the values of other kernels. A subclass defines `combine`.

    The values are arrays, `Scaled` or `Gaps`, so `combine` may only add and multiply them.
    """

    kernels: tuple[Kernel, ...]

    def combine(self, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def fold(self, stage: Callable[..., Any], *embeddings: Any) -> Any:
        """The combination of `stage(kernel, *its embeddings)` over the kernels."""
        return self.combine([stage(*own) for own in zip(self.kernels, *embeddings, strict=True)])

    def embed(self, X: Any) -> Any:
        return tuple(k.embed(X) for k in self.kernels)

    def block(self, A: Any, B: Any) -> Array:
        return self.fold(lambda k, a, b: k.block(a, b), A, B)

    def diagonal(self, A: Any) -> Array:
        return self.fold(lambda k, a: k.diagonal(a), A)

    def log_block(self, A: Any, B: Any) -> Scaled:
        return self.fold(lambda k, a, b: k.log_block(a, b), A, B).balanced()

    def log_diagonal(self, A: Any) -> Scaled:
        return self.fold(lambda k, a: k.log_diagonal(a), A).balanced()

    def gaps(self, A: Any, B: Any) -> Array:
        return self.fold(gaps_of, A, B).unless_far(self.block(A, B))

    @property
    def finite(self) -> bool:
        return all(k.finite for k in self.kernels)

    @property
    def isotropic(self) -> bool:
        return all(k.isotropic for k in self.kernels)

    def radial(self, squared_distance: Array) -> Array:
        return self.fold(lambda k: k.radial(squared_distance))


class _Chain(Elementwise):
    """A flat chain of one commutative operator, so that a long one does not recurse."""

    @classmethod
    def of(cls, *operands: Any) -> Kernel:
        kernels = map(_operand, operands)
        return cls(sum((k.kernels if type(k) is cls else (k,) for k in kernels), ()))

    def join(self, features: Sequence[Array]) -> Array:
        """The features of the chain, from those of its kernels."""
        raise NotImplementedError

    def features(self, A: Any) -> Array:
        return self.join([k.features(a) for k, a in zip(self.kernels, A, strict=True)])

    def prepare(self) -> Kernel:
        kernels = [k.prepare() for k in self.kernels]
        isotropic = [k for k in kernels if k.isotropic]
        if sum(not k.finite for k in isotropic) < 2:
            return self._compact(kernels)
        shared = SharedDistance(self._compact(isotropic))
        rest = [k for k in kernels if not k.isotropic]
        return self._compact([shared, *rest]) if rest else shared

    def _compact(self, kernels: list[Kernel]) -> Kernel:
        if len(kernels) <= _UNROLLED:
            return type(self)(tuple(kernels))
        groups = collections.defaultdict(list)
        for k in kernels:
            leaves, structure = jax.tree.flatten(k)
            alike = all(map(eqx.is_array, leaves))
            groups[(structure, *map(jnp.shape, leaves)) if alike else id(k)].append(k)
        terms = ([_Loop(type(self), g)] if len(g) > _UNROLLED else g for g in groups.values())
        return type(self)(tuple(k for group in terms for k in group))


class Sum(_Chain):
    """`k1 + k2 + ...`"""

    def __repr__(self) -> str:
        return " + ".join(_texts(self.kernels, Sum))

    def combine(self, values: Sequence[Any]) -> Any:
        return functools.reduce(operator.add, values)

    def join(self, features: Sequence[Array]) -> Array:
        return jnp.concatenate(features, axis=1)

    def gaps(self, A: Any, B: Any) -> Array:
        return self.fold(lambda k, a, b: k.gaps(a, b), A, B)


class Product(_Chain):
    """`k1 * k2 * ...`"""

    def __repr__(self) -> str:
        return " * ".join(_texts(self.kernels, Sum))

    def combine(self, values: Sequence[Any]) -> Any:
        return functools.reduce(operator.mul, values)

    def join(self, features: Sequence[Array]) -> Array:
        return functools.reduce(outer, features)


class _Loop(Elementwise):
    """A chain of prepared kernels of one structure, held as one kernel with stacked leaves."""

    chain: Any = eqx.field(static=True)
    length: int = eqx.field(static=True)
    traits: tuple[bool, bool] = eqx.field(static=True)

    def __init__(self, chain: type[_Chain], kernels: list[Kernel]):
        self.kernels = (_stack(kernels, 0),)
        self.chain, self.length = chain, len(kernels)
        self.traits = kernels[0].finite, kernels[0].isotropic

    def prepare(self) -> Kernel:
        return self

    def embed(self, X: Any) -> Any:
        if self.isotropic:
            embed = lambda i: take(self.kernels[0], i).embed(X)
            return jax.vmap(embed, out_axes=1)(jnp.arange(self.length))
        # One by one, as their checks cannot run under vmap.
        leaves, structure = jax.tree.flatten(self.kernels[0])
        terms = zip(*map(jnp.unstack, leaves), strict=True) if leaves else [()] * self.length
        return _stack([jax.tree.unflatten(structure, term).embed(X) for term in terms], 1)

    def fold(self, stage: Callable[..., Any], *embeddings: Any) -> Any:
        def term(i: Array | int) -> Any:
            return stage(take(self.kernels[0], i), *take(embeddings, (slice(None), i)))

        step = lambda total, i: (self.chain(()).combine([total, term(i)]), None)
        return jax.lax.scan(jax.checkpoint(step), term(0), jnp.arange(1, self.length))[0]

    def features(self, A: Any) -> Array:
        stacked = jax.vmap(lambda k, a: k.features(a), (0, 1))(self.kernels[0], A)
        return self.chain(()).join(jnp.unstack(stacked))

    @property
    def finite(self) -> bool:
        return self.traits[0]

    @property
    def isotropic(self) -> bool:
        return self.traits[1]


class Power(Elementwise):
    """`k ** exponent`, for a whole exponent of at least 1."""

    exponent: int = eqx.field(static=True)

    def __repr__(self) -> str:
        (base,) = _texts(self.kernels, Sum, Product, Power)
        return f"{base} ** {self.exponent}"

    def combine(self, values: Sequence[Any]) -> Any:
        total = value = values[0]
        for bit in f"{self.exponent:b}"[1:]:
            total = total * total * value if bit == "1" else total * total
        return total

    def features(self, A: Any) -> Array:
        return monomials(self.kernels[0].features(A[0]), self.exponent)[-1]


def _stack(trees: list[Any], axis: int) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves, axis), *trees)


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
