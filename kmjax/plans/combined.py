"""Plans that combine the values of others: sums, products and powers, and the constants in them."""

import collections
import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax._linalg.distances import Coordinates, squared_distances
from kmjax._linalg.monomials import MOST_DEGREE, monomials, outer
from kmjax._linalg.special import root
from kmjax._runtime.limits import require_size
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import computed_once
from kmjax.data.batches import Batch
from kmjax.data.points import coordinates
from kmjax.plans.base import FEATURES, Embedding, Plan, Term, Traits, Waves, separation
from kmjax.plans.stationary import ones_where_finite
from kmjax.plans.weighted import normalize

# More terms of one structure than this are looped over, which bounds the time to compile.
_MOST_UNROLLED = 16
# Above this degree, a polynomial in the kernel of ordinary data may overflow float32.
SAFE_DEGREE = 4


class Constant(Plan):
    value: Array

    @property
    def traits(self) -> Traits:
        def spectrum(_: Array, number: int, X: Batch) -> Waves:
            return Waves(jnp.full((1, number), root(self.value)), jnp.zeros((count(X), number)))

        profile = lambda squares: jnp.broadcast_to(self.value, squares.shape)
        return FEATURES._replace(
            stationary=True, constant=self.value, profile=profile, spectrum=spectrum
        )

    def embed(self, X: Batch) -> Array:
        return jnp.ones(count(X))

    def block(self, A: Array, B: Array) -> Array:
        return jnp.broadcast_to(self.value, (len(A), len(B)))

    def features(self, A: Array) -> Array:
        return root(self.value) * A[:, None]

    def squared_distances(self, A: Array, B: Array) -> Array:
        return jnp.zeros((len(A), len(B)))


class Combined(Plan):
    """A function of the values of its `parts`. A subclass defines `combine`.

    The values are arrays, `Scaled` or `Separation`, so `combine` may only add and multiply them.
    """

    parts: tuple[Plan, ...]

    def combine(self, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    def waves(self, key: Array, number: int, X: Batch) -> Waves:
        """The kernel's waves, where every part has some. Only a subclass with `has_waves` has."""
        raise NotImplementedError

    has_waves: ClassVar[bool] = False

    def fold(self, value: Callable[..., Any], *embeddings: Embedding) -> Any:
        """The combination of `value(part, *its embeddings)` over the parts."""
        return self.combine([value(*own) for own in zip(self.parts, *embeddings, strict=True)])

    def part_traits(self) -> list[Traits]:
        return [part.traits for part in self.parts]

    @property
    def traits(self) -> Traits:
        parts = self.part_traits()
        profile = lambda squares: self.fold(lambda part: part.traits.profile(squares))
        return Traits.inherited(*parts)._replace(
            profile=profile if all(x.profile for x in parts) else None,
            spectrum=self.waves if self.has_waves and all(x.spectrum for x in parts) else None,
        )

    def embed(self, X: Batch) -> Embedding:
        return tuple(part.embed(X) for part in self.parts)

    def block(self, A: Embedding, B: Embedding) -> Array:
        return self.fold(lambda part, a, b: part.block(a, b), A, B)

    def diagonal(self, A: Embedding) -> Array:
        return self.fold(lambda part, a: part.diagonal(a), A)

    def log_block(self, A: Embedding, B: Embedding) -> Scaled:
        return self.fold(lambda part, a, b: part.log_block(a, b), A, B).balanced()

    def log_diagonal(self, A: Embedding) -> Scaled:
        return self.fold(lambda part, a: part.log_diagonal(a), A).balanced()

    def squared_distances(self, A: Embedding, B: Embedding) -> Array:
        return self.fold(separation, A, B).unless_far(self.block(A, B))


def _waves_of(plan: Plan, key: Array, number: int, X: Batch) -> Waves:
    spectrum = plan.traits.spectrum
    assert spectrum
    amplitudes, angles = spectrum(key, number, X)
    return Waves(jnp.broadcast_to(amplitudes, angles.shape), angles)


class Chain(Combined):
    """One commutative operator on any number of parts."""

    has_waves: ClassVar[bool] = True

    @classmethod
    def of(cls, parts: Sequence[Plan]) -> Plan:
        """The plan of the chain. Its isotropic parts share one distance."""
        isotropic = [part for part in parts if part.traits.profile]
        if sum(not part.traits.use_features for part in isotropic) < 2:
            return cls._compact(parts)
        shared = _SharedDistance(cls._compact(isotropic))
        rest = [part for part in parts if not part.traits.profile]
        return cls._compact([shared, *rest]) if rest else shared

    @classmethod
    def _compact(cls, parts: Sequence[Plan]) -> Plan:
        if len(parts) <= _MOST_UNROLLED:
            return cls(tuple(parts))
        groups = collections.defaultdict(list)
        for part in parts:
            leaves, structure = jax.tree.flatten(part)
            stackable = all(map(eqx.is_array, leaves))
            types = ((x.shape, x.dtype) for x in leaves)
            groups[(structure, *types) if stackable else id(part)].append(part)
        looped = lambda group: [_Loop((_stack(group, 0),), cls, len(group))]
        runs = (looped(g) if len(g) > _MOST_UNROLLED else g for g in groups.values())
        return cls(tuple(part for run in runs for part in run))

    @staticmethod
    def join(features: Sequence[Array]) -> Array:
        """The features of the chain, from those of its parts."""
        raise NotImplementedError

    def features(self, A: Embedding) -> Array:
        return self.join([part.features(a) for part, a in zip(self.parts, A, strict=True)])


class Sum(Chain):
    def combine(self, values: Sequence[Any]) -> Any:
        return functools.reduce(operator.add, values)

    @staticmethod
    def join(features: Sequence[Array]) -> Array:
        return jnp.concatenate(features, axis=1)

    def squared_distances(self, A: Embedding, B: Embedding) -> Array:
        return self.fold(lambda part, a, b: part.squared_distances(a, b), A, B)

    def terms(self, A: Embedding, B: Embedding) -> list[Term] | None:
        if not any(traits.use_features for traits in self.part_traits()):
            return None
        return [Term(1.0, *own) for own in zip(self.parts, A, B, strict=True)]

    def waves(self, key: Array, number: int, X: Batch) -> Waves:
        """Each part gets a fixed share of the waves, so that its scale enters smoothly."""
        if number < (parts := len(self.parts)):
            raise ValueError(f"A sum of {parts} kernels needs {2 * parts} or more features.")
        shuffle, *keys = jax.random.split(key, parts + 1)
        drawn = []
        for i, (part, own) in enumerate(zip(self.parts, keys, strict=True)):
            share = len(range(i, number, parts))
            amplitudes, angles = _waves_of(part, own, share, X)
            drawn.append(Waves(amplitudes * math.sqrt(number / share), angles))
        # In a product of sums, each wave of one factor must meet a random wave of the other.
        order = jax.random.permutation(shuffle, number)
        return Waves(*(jnp.hstack(columns)[:, order] for columns in zip(*drawn, strict=True)))


class Product(Chain):
    def combine(self, values: Sequence[Any]) -> Any:
        return functools.reduce(operator.mul, values)

    @staticmethod
    def join(features: Sequence[Array]) -> Array:
        return functools.reduce(outer, features)

    def terms(self, A: Embedding, B: Embedding) -> list[Term] | None:
        constants = [traits.constant for traits in self.part_traits()]
        varying = [i for i, constant in enumerate(constants) if constant is None]
        if len(varying) != 1:
            return None
        scale = math.prod(constant for constant in constants if constant is not None)
        return [Term(scale, self.parts[i], A[i], B[i]) for i in varying]

    def normalized(self) -> Plan:
        return Product(tuple(map(normalize, self.parts)))

    def waves(self, key: Array, number: int, X: Batch) -> Waves:
        keys = jax.random.split(key, len(self.parts))
        drawn = [_waves_of(*own, number, X) for own in zip(self.parts, keys, strict=True)]
        return Waves(self.combine([x.amplitudes for x in drawn]), sum(x.angles for x in drawn))  # type: ignore[arg-type]


class Power(Combined):
    """The one part to a whole `exponent` of at least 1."""

    exponent: int = eqx.field(static=True)
    has_waves: ClassVar[bool] = True

    @property
    def traits(self) -> Traits:
        traits = super().traits
        is_steep = self.exponent > SAFE_DEGREE and not traits.stationary
        return traits._replace(leaves_range=traits.leaves_range or is_steep)

    def combine(self, values: Sequence[Any]) -> Any:
        total = value = values[0]
        for bit in f"{self.exponent:b}"[1:]:
            total = total * total * value if bit == "1" else total * total
        return total

    def features(self, A: Embedding) -> Array:
        F = self.parts[0].features(A[0])
        return self.combine([F]) if F.shape[1] == 1 else monomials(F, self.exponent)[-1]

    def normalized(self) -> Plan:
        return dataclasses.replace(self, parts=(normalize(self.parts[0]),))

    def waves(self, key: Array, number: int, X: Batch) -> Waves:
        remedy = "Approximate the power with km.nystrom."
        require_size(self.exponent, MOST_DEGREE, "The exponent under random_features", remedy)
        return Product(self.parts * self.exponent).waves(key, number, X)


def _stack(trees: list[Any], axis: int) -> Any:
    # With x64 off, only `lax` leaves the type of a float64 array alone.
    stack = lambda *xs: jax.lax.concatenate([jax.lax.expand_dims(x, [axis]) for x in xs], axis)
    return jax.tree.map(stack, *trees)


class _Loop(Combined):
    """A chain of `length` parts of one structure, held as one part with stacked leaves."""

    chain: type[Chain] = eqx.field(static=True)
    length: int = eqx.field(static=True)
    has_waves: ClassVar[bool] = True

    def _unstacked(self) -> tuple[Plan, ...]:
        leaves, structure = jax.tree.flatten(self.parts[0])
        rows = zip(*map(jnp.unstack, leaves), strict=True) if leaves else [()] * self.length
        return tuple(jax.tree.unflatten(structure, row) for row in rows)

    def part_traits(self) -> list[Traits]:
        return [take(self.parts[0], 0).traits._replace(smooth=self.parts[0].traits.smooth)]

    def embed(self, X: Batch) -> Embedding:
        if self.traits.profile:
            embed = lambda i: take(self.parts[0], i).embed(X)
            return jax.vmap(embed, out_axes=1)(jnp.arange(self.length))
        # These parts are embedded one by one, since their checks cannot run under `vmap`.
        return _stack([part.embed(X) for part in self._unstacked()], 1)

    def fold(self, value: Callable[..., Any], *embeddings: Embedding) -> Any:
        def term(i: Array | int) -> Any:
            return value(take(self.parts[0], i), *take(embeddings, (slice(None), i)))

        step = lambda total, i: (self.chain(()).combine([total, term(i)]), None)
        return jax.lax.scan(jax.checkpoint(step), term(0), jnp.arange(1, self.length))[0]

    def features(self, A: Embedding) -> Array:
        stacked = jax.vmap(lambda part, a: part.features(a), (0, 1))(self.parts[0], A)
        return self.chain.join(jnp.unstack(stacked))

    def waves(self, key: Array, number: int, X: Batch) -> Waves:
        return self.chain(self._unstacked()).waves(key, number, X)


class _SharedDistance(Plan):
    """An isotropic plan of several parts, whose blocks all use one matrix of distances."""

    inner: Plan

    @property
    def traits(self) -> Traits:
        return self.inner.traits

    def _profile(self, squares: Array) -> Array:
        profile = self.traits.profile
        assert profile
        return profile(squares)

    def embed(self, X: Batch) -> Coordinates:
        return computed_once(coordinates(X))

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return self._profile(squared_distances(A, B, jnp.ones(()), self._profile))

    def diagonal(self, A: Coordinates) -> Array:
        return self._profile(jnp.zeros(1)) * ones_where_finite(A)

    def log_block(self, A: Coordinates, B: Coordinates) -> Scaled:
        return self.inner.log_block(self.inner.embed(A), self.inner.embed(B))

    def log_diagonal(self, A: Coordinates) -> Scaled:
        return self.inner.log_diagonal(self.inner.embed(A))

    def squared_distances(self, A: Coordinates, B: Coordinates) -> Array:
        return self.inner.squared_distances(self.inner.embed(A), self.inner.embed(B))
