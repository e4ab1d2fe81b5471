"""The scores of a batch: one record for each leaf of theta, with a row for each point.

All records have the same methods. A vector over the parameters is in `ravel_pytree` order.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.precision import float_type, floats
from kmjax._runtime.tiling import count
from kmjax.fisher.scores.layouts import Layout, Strip, fold_strips

# Writing and reading a number that has been multiplied out takes as long as so many multiply-adds.
TRAFFIC = 24


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def _side_by_side(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else jnp.concatenate(parts, axis=-1)


# `Dense` and `Scores` are made in the host's loops, where an Equinox module would be slow.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """The scores themselves, as an (n, size) matrix."""

    values: Array

    @property
    def size(self) -> int:
        return self.values.shape[1]

    def matrix(self) -> Array:
        return self.values

    def squares(self, scale: Array) -> Array:
        """The sum of each point's squared entries, times one scale or one for each entry."""
        return jnp.sum((floats(self.values) * scale) ** 2, axis=1)

    def sums(self, weights: Array) -> Array:
        """The (m, size) sums of the points' scores, for (m, n) weights."""
        return weights @ self.values

    def second_moment(self, weights: Array) -> Array:
        """The sum over the points of each squared entry, with one weight for each point."""
        return weights.astype(self.values.dtype) @ self.values**2

    def scaled(self, factor: Array) -> "Dense":
        return Dense(self.values * factor)

    def minus(self, other: "Dense") -> "Dense":
        return Dense(self.values - other.values)


class OneHot(eqx.Module):
    """Vectors of length `size` that are 1 at `indices`, as the inputs of an embedding are."""

    indices: Array
    size: int = eqx.field(static=True)


# One factor of each outer product: (n, stack, positions, width), or as many one-hot vectors.
Side = Array | OneHot


def width(side: Side) -> int:
    return side.size if isinstance(side, OneHot) else side.shape[-1]


def written_out(side: Side) -> Array:
    """The vectors of a side, in the working precision."""
    if isinstance(side, OneHot):
        return jax.nn.one_hot(side.indices, side.size, dtype=float_type())
    return side.astype(float_type())


def squared_norms(side: Side) -> Array:
    if isinstance(side, OneHot):
        return jnp.ones(side.indices.shape)
    return jnp.sum(written_out(side) ** 2, axis=-1)


def times_matrices(side: Side, matrices: Array) -> Array:
    """The vectors of a side, each times its own matrix of a stack."""
    if isinstance(side, OneHot):
        return jax.vmap(lambda rows, i: rows[i], (0, 1), 1)(matrices, side.indices)
    if len(matrices) == 1:
        return side @ matrices[0]
    return jnp.einsum("nstp,spq->nstq", side, matrices)


def side_products(a: Side, b: Side) -> Array:
    """The (stack, n, positions, m, positions) inner products of the vectors of two sides."""
    if isinstance(b, OneHot):
        places = jnp.moveaxis(b.indices, 1, 0)
        if isinstance(a, OneHot):
            own = jnp.moveaxis(a.indices, 1, 0)
            return (own[..., None, None] == places[:, None, None]).astype(float_type())
        return jax.vmap(lambda a, i: a[..., i], (1, 0))(a, places).astype(float_type())
    if isinstance(a, OneHot):
        return side_products(b, a).transpose(0, 3, 4, 1, 2)
    if a.shape[1] == 1:
        return jnp.tensordot(written_out(a)[:, 0], written_out(b)[:, 0], (2, 2))[None]
    return jnp.einsum("nstp,msup->sntmu", written_out(a), written_out(b))


class Term(NamedTuple):
    """The sum over the positions of `outer(left, right)`, for each matrix of a stack."""

    left: Side
    right: Side

    @property
    def positions(self) -> int:
        return jax.tree.leaves(self.left)[0].shape[2]

    def scaled(self, factor: Array) -> "Term":
        """The term times `factor`, which goes into its narrower side that is not one-hot."""
        dense = [i for i, side in enumerate(self) if not isinstance(side, OneHot)]
        chosen = min(dense, key=lambda i: width(self[i]))
        return Term(*(written_out(x) * factor if i == chosen else x for i, x in enumerate(self)))

    def of_strip(self, strip: Strip) -> tuple[Array, Array]:
        """Both sides written out, for the rows of one strip."""
        left, right = self.left, written_out(jax.tree.map(strip.of_stack, self.right))
        if isinstance(left, OneHot):
            return written_out(
                OneHot(strip.of_stack(left.indices) - strip.row, strip.height)
            ), right
        return written_out(strip.of_rows(left, 3)), right

    def summed(self) -> Array:
        """The (stack, left, right) sum over all points."""
        left, right = self
        if isinstance(right, OneHot):
            return Term(right, left).summed().mT
        if not isinstance(left, OneHot):
            return jnp.einsum("nstp,nstq->spq", written_out(left), written_out(right))
        add = lambda i, rows: jnp.zeros((left.size, width(right))).at[i].add(rows)
        return jax.vmap(add, 1)(left.indices, written_out(right))


class Factored(eqx.Module):
    """Scores as sums of outer products, with one for each position at which a weight is used."""

    terms: tuple[Term, ...]
    layout: Layout = eqx.field(static=True)

    @property
    def size(self) -> int:
        return math.prod(self.layout.shape)

    @property
    def positions(self) -> int:
        return sum(term.positions for term in self.terms)

    @property
    def is_outer_product(self) -> bool:
        """Whether each matrix is one outer product of two plain vectors."""
        return self.positions == 1 and not any(isinstance(x, OneHot) for x in self.terms[0])

    def is_thin(self, m: int) -> bool:
        """Whether `m` whole matrices are cheaper to meet one by one than by multiplying out."""
        positions = sum(x.positions for x in self.terms if not isinstance(x.left, OneHot))
        return m * positions <= m + self.positions + TRAFFIC

    def pair_cost(self, other: "Factored") -> int:
        """The multiply-adds in the inner product of two points' scores, taken from the factors."""
        cost = lambda a, b: 0 if isinstance(a, OneHot) or isinstance(b, OneHot) else width(a)
        return self.layout.shape[0] * sum(
            a.positions * b.positions * (TRAFFIC + cost(a.left, b.left) + cost(a.right, b.right))
            for a in self.terms
            for b in other.terms
        )

    def strip(self, strip: Strip) -> Array:
        """The (n, matrices, rows, columns) entries of one strip."""
        sides = (term.of_strip(strip) for term in self.terms)
        return total(jnp.einsum("nstp,nstq->nspq", *pair) for pair in sides)

    def matrix(self) -> Array:
        stack, left, _ = self.layout.shape
        return self.layout.flat(self.strip(Strip(0, stack, 0, left, jnp.ones(left, bool))))

    def squares(self, scale: Array) -> Array:
        if scale.ndim == 0 and self.pair_cost(self) <= self.size * (self.positions + TRAFFIC):

            def own(terms: tuple[Term, ...]) -> Array:
                one = jax.tree.map(lambda x: x[None], terms)
                return term_products(one, one)[0, 0]

            return scale**2 * jax.vmap(own)(self.terms)
        scales = self.layout.view(scale[None]) if scale.ndim else None
        if scales is not None and self.is_outer_product:
            left, right = (written_out(side)[:, :, 0] ** 2 for side in self.terms[0])
            return jnp.sum(jnp.einsum("nsp,spq->nsq", left, scales[0] ** 2) * right, axis=(1, 2))

        def add(squares: Array, strip: Strip) -> Array:
            factor = (scale if scales is None else strip.of_rows(scales)) * strip.is_new[:, None]
            return squares + jnp.sum((self.strip(strip) * factor) ** 2, axis=(1, 2, 3))

        return fold_strips(add, jnp.zeros(count(self)), self.layout, count(self))

    def sums(self, weights: Array) -> Array:
        m = len(weights)
        if self.is_thin(m):
            one = lambda w: total(x.summed() for x in self.scaled(w[:, None, None, None]).terms)
            return self.layout.flat(one(weights[0])[None] if m == 1 else jax.lax.map(one, weights))
        add = lambda sums, strip: strip.added(sums, jnp.tensordot(weights, self.strip(strip), 1))
        start = jnp.zeros((m, *self.layout.shape))
        return self.layout.flat(fold_strips(add, start, self.layout, count(self) + m))

    def second_moment(self, weights: Array) -> Array:
        if self.is_outer_product:
            squares = Term(*(written_out(side) ** 2 for side in self.terms[0]))
            return Factored((squares,), self.layout).sums(weights[None])[0]

        def add(sums: Array, strip: Strip) -> Array:
            squares = self.strip(strip) ** 2 * weights[:, None, None, None]
            return strip.added(sums, squares.sum(axis=0, keepdims=True))

        start = jnp.zeros((1, *self.layout.shape))
        return self.layout.flat(fold_strips(add, start, self.layout, count(self)))[0]

    def scaled(self, factor: Array) -> "Factored":
        return Factored(tuple(term.scaled(factor) for term in self.terms), self.layout)

    def minus(self, other: "Factored") -> "Factored":
        return Factored((*self.terms, *other.scaled(-jnp.ones(())).terms), self.layout)


def term_products(first: tuple[Term, ...], second: tuple[Term, ...]) -> Array:
    """The (n, m) inner products of two sums of terms, from two Gram matrices for each pair."""
    return total(
        jnp.sum(side_products(a.left, b.left) * side_products(a.right, b.right), axis=(0, 2, 4))
        for a in first
        for b in second
    )


Record = Dense | Factored


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scores:
    """The records of all of theta, side by side."""

    records: tuple[Record, ...]

    @property
    def entries(self) -> int:
        """The numbers that are kept for each point."""
        return sum(math.prod(x.shape[1:]) for x in jax.tree.leaves(self))

    def split(self, vector: Array) -> list[Array]:
        """Each record's part of one number per parameter, or the one number that stands for all."""
        if vector.ndim == 0:
            return [vector] * len(self.records)
        return jnp.split(vector, np.cumsum([record.size for record in self.records])[:-1], axis=-1)

    def matrix(self) -> Array:
        return _side_by_side([record.matrix() for record in self.records])

    def are_finite(self) -> Array:
        arrays = filter(eqx.is_inexact_array, jax.tree.leaves(self))
        return abs(total(x.sum(axis=tuple(range(1, x.ndim))) for x in arrays)) < math.inf

    def squares(self) -> Array:
        return total(record.squares(jnp.ones(())) for record in self.records)

    def sums(self, weights: Array) -> Array:
        return _side_by_side([record.sums(weights) for record in self.records])

    def second_moment(self, weights: Array) -> Array:
        return _side_by_side([record.second_moment(weights) for record in self.records])

    def less(self, centre: Array) -> "Scores":
        """The scores less one vector, or less one for each point. That leaves no factors."""
        parts = zip(self.records, self.split(centre), strict=True)
        return Scores(tuple(Dense(record.matrix() - part) for record, part in parts))
