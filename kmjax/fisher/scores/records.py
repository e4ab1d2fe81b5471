"""The scores of a batch: one record for each leaf of theta, with a row for each point.

All records have the same methods. A vector over the parameters is in `ravel_pytree` order.
"""

import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.distances import row_distances
from kmjax._runtime.transforms import safe_rsqrt


class Dense(eqx.Module):
    """The scores themselves, as an (n, size) matrix."""

    values: Array

    @property
    def size(self) -> int:
        return self.values.shape[1]

    def matrix(self) -> Array:
        return self.values

    def products(self, other: "Dense") -> Array:
        """The matrix of inner products."""
        return jnp.inner(self.values, other.values)

    def squared_distances(self, other: "Dense") -> Array:
        return row_distances(self.values, other.values)

    def squares(self, weights: Array) -> Array:
        """The weighted sum of each point's squared entries, for one weight or one per entry."""
        return jnp.sum(self.values**2 * weights.astype(self.values.dtype), axis=1)

    def moment(self, weights: Array, power: int) -> Array:
        """The sum over the points of a power of each entry, with one weight for each point."""
        return weights.astype(self.values.dtype) @ self.values**power


class Outer(eqx.Module):
    """The entries of `outer(left, right)`, reordered by each (shape, axes) of `transposes`."""

    left: Array
    right: Array
    transposes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = eqx.field(static=True)

    @property
    def size(self) -> int:
        return math.prod(self.layout[:2])

    @property
    def layout(self) -> Any:
        """Equal for two outer products whose entries line up."""
        return self.left.shape[-1], self.right.shape[-1], self.transposes

    def matrix(self) -> Array:
        entries = self.left[:, :, None] * self.right[:, None, :]
        for shape, axes in self.transposes:
            entries = entries.reshape(len(entries), *shape).transpose(0, *(a + 1 for a in axes))
        return entries.reshape(len(entries), self.size)

    def products(self, other: "Outer") -> Array:
        return (self.left @ other.left.T) * (self.right @ other.right.T)

    def squared_distances(self, other: "Outer") -> Array:
        """They come from lengths and angles, so that they do not cancel for near points."""
        (a, b, left), (c, d, right) = _polar(self.left, other.left), _polar(self.right, other.right)
        first, second = (a * c)[:, None], b * d
        return (first - second) ** 2 + first * second * (left + right - left * right / 2)

    def squares(self, weights: Array) -> Array:
        left, right = self.left**2, self.right**2
        if weights.ndim == 0:
            return weights * left.sum(axis=1) * right.sum(axis=1)
        for shape, axes in reversed(self.transposes):
            weights = weights.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))
        return jnp.sum(left @ weights.reshape(self.layout[:2]) * right, axis=1)

    def moment(self, weights: Array, power: int) -> Array:
        total = (weights[:, None] * self.left**power).T @ self.right**power
        for shape, axes in self.transposes:
            total = total.reshape(shape).transpose(axes)
        return total.ravel()


def _polar(A: Array, B: Array) -> tuple[Array, Array, Array]:
    """The lengths of the rows of each, and the squared distances between their directions."""
    U, V = (X * safe_rsqrt(jnp.sum(X * X, axis=1, keepdims=True)) for X in (A, B))
    return jnp.sum(U * A, axis=1), jnp.sum(V * B, axis=1), row_distances(U, V)


Record = Dense | Outer


class Scores(eqx.Module):
    """The records of all of theta, side by side."""

    records: tuple[Record, ...]

    def split(self, vector: Array) -> list[Array]:
        """Each record's part of one number per parameter, or the one number that stands for all."""
        if vector.ndim == 0:
            return [vector] * len(self.records)
        return jnp.split(vector, np.cumsum([record.size for record in self.records])[:-1], axis=-1)

    def matrix(self) -> Array:
        return jnp.concatenate([record.matrix() for record in self.records], axis=1)

    def squares(self, weights: Array) -> Array:
        parts = zip(self.records, self.split(weights), strict=True)
        return sum(record.squares(part) for record, part in parts)  # type: ignore[return-value]

    def moment(self, weights: Array, power: int) -> Array:
        return jnp.concatenate([record.moment(weights, power) for record in self.records])

    def less(self, centre: Array) -> "Scores":
        """The scores less one vector, or less one for each point. That leaves no factors."""
        parts = zip(self.records, self.split(centre), strict=True)
        return Scores(tuple(Dense(record.matrix() - part) for record, part in parts))
