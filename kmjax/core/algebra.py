"""What the operators on kernels build: constants, sums and products."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from kmjax.core.kernel import Kernel
from kmjax.core.parameters import NON_NEGATIVE, hyperparameter, unwrap
from kmjax.core.radial import SharedDistance
from kmjax.numerics.tiling import count
from kmjax.numerics.transforms import safe_sqrt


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

    @property
    def finite(self) -> bool:
        return True

    def features(self, A: Array) -> Array:
        return safe_sqrt(self.value) * A[:, None]

    @property
    def isotropic(self) -> bool:
        return True

    def radial(self, squared_distance: Array) -> Array:
        return jnp.broadcast_to(self.value, squared_distance.shape)


class Elementwise(Kernel):
    """A function of the values of other kernels. A subclass defines `combine`."""

    kernels: tuple[Kernel, ...]

    def combine(self, values: Sequence[Array]) -> Array:
        raise NotImplementedError

    def prepare(self) -> Kernel:
        prepared = super().prepare()
        shares = prepared.isotropic and not all(k.finite for k in self.kernels)
        return SharedDistance(kernel=prepared) if shares else prepared

    def embed(self, X: Any) -> tuple[Any, ...]:
        return tuple(k.embed(X) for k in self.kernels)

    def block(self, A: Any, B: Any) -> Array:
        return self.combine([k.block(a, b) for k, a, b in zip(self.kernels, A, B, strict=True)])

    def diagonal(self, A: Any) -> Array:
        return self.combine([k.diagonal(a) for k, a in zip(self.kernels, A, strict=True)])

    @property
    def isotropic(self) -> bool:
        return all(k.isotropic for k in self.kernels)

    def radial(self, squared_distance: Array) -> Array:
        return self.combine([k.radial(squared_distance) for k in self.kernels])


class _Chain(Elementwise):
    """A flat chain of one commutative operator, so that a long one does not recurse."""

    @classmethod
    def of(cls, *operands: Any) -> Kernel:
        kernels = (x if isinstance(x, Kernel) else Constant(x) for x in operands)
        return cls(sum((k.kernels if isinstance(k, cls) else (k,) for k in kernels), ()))

    def prepare(self) -> Kernel:
        isotropic = tuple(k for k in self.kernels if k.isotropic)
        if 1 < len(isotropic) < len(self.kernels):
            rest = (k for k in self.kernels if not k.isotropic)
            if sum(not k.finite for k in isotropic) > 1:
                return type(self)((type(self)(isotropic), *rest)).prepare()
        return super().prepare()

    @property
    def finite(self) -> bool:
        return all(k.finite for k in self.kernels)

    def _features(self, A: Any) -> list[Array]:
        return [k.features(a) for k, a in zip(self.kernels, A, strict=True)]


class Sum(_Chain):
    """`k1 + k2 + ...`"""

    def combine(self, values: Sequence[Array]) -> Array:
        return functools.reduce(jnp.add, values)

    def features(self, A: Any) -> Array:
        return jnp.concatenate(self._features(A), axis=1)


class Product(_Chain):
    """`k1 * k2 * ...`"""

    def combine(self, values: Sequence[Array]) -> Array:
        return functools.reduce(jnp.multiply, values)

    def features(self, A: Any) -> Array:
        def outer(F: Array, G: Array) -> Array:
            return (F[:, :, None] * G[:, None, :]).reshape(len(F), F.shape[1] * G.shape[1])

        return functools.reduce(outer, self._features(A))


add, multiply = Sum.of, Product.of
