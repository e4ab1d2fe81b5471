"""Sums over a Gram matrix that is never held, for many resamples in one pass over its tiles."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require_finite
from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, sum_tiles, take
from kmjax._runtime.transforms import computed_once
from kmjax.data.batches import Batch
from kmjax.ops.products import feature_count, multiply
from kmjax.plans.base import Embedding, Plan


class Gram(NamedTuple):
    """The Gram matrix of a sample. It lives inside one operation.

    Attributes:
        size: the mean diagonal entry that sums are taken over, which sets their round-off.
        mean: what is taken from the features, or None unless there are fewer of them than points.
        offsets: what is taken from each row and each column otherwise, if anything.
    """

    plan: Plan
    points: Embedding
    diagonal: Array
    size: Array
    mean: Array | None = None
    offsets: Array | None = None

    @staticmethod
    def of(plan: Plan, X: Batch, name: str) -> "Gram":
        A = plan.embed(X)
        require_finite(diagonal := plan.diagonal(A), f"The kernel on {name}")
        width = feature_count(plan, A)
        mean = jnp.zeros(int(width)) if width < count(X) else None
        return Gram(plan, A, diagonal, diagonal.mean(), mean)

    def centred(self) -> "Gram":
        """The matrix of the features less their mean, whose rows and columns sum to 0."""
        n = len(self.diagonal)
        if self.mean is None:
            means = multiply(self.plan, self.points, self.points, jnp.ones((n, 1)))[:, 0] / n
            offsets = means - means.mean() / 2
            return self._replace(diagonal=self.diagonal - 2 * offsets, offsets=offsets)
        limit = rows_per_tile(len(self.mean))
        # Sums are taken about the first point, so that a constant feature gives exact zeros.
        first = self.plan.features(take(self.points, slice(1)))[0]
        about_first = self._replace(mean=first)
        total = sum_tiles(lambda i, real: real @ about_first.features(i), first, n, limit)
        moved = self._replace(mean=first + total / n)
        diagonal = map_tiles(lambda i: jnp.sum(moved.features(i) ** 2, 1), jnp.arange(n), limit)
        return moved._replace(diagonal=diagonal, size=diagonal.mean())

    def features(self, rows: Array) -> Array:
        assert self.mean is not None
        return self.plan.features(take(self.points, rows)) - self.mean

    def cross_products(self, other: "Gram", order: Array) -> Array:
        """`F' G[order]` for the features F of this matrix and G of the `other`."""
        assert self.mean is not None and other.mean is not None
        like = jnp.outer(self.mean, other.mean)
        part = lambda rows, real: (self.features(rows).T * real) @ other.features(order[rows])
        return sum_tiles(part, like, len(order), rows_per_tile(sum(like.shape)))

    def tile(self, rows: Array, columns: Array) -> Array:
        if self.mean is not None:
            return self.features(rows) @ self.features(columns).T
        K = self.plan.block(take(self.points, rows), take(self.points, columns))
        return K if self.offsets is None else K - (self.offsets[rows, None] + self.offsets[columns])

    def sum_over_tiles(self, term: Callable[[Array, Array, Array], Array], number: int) -> Array:
        """The sum of the `number` values of `term(tile, rows, columns)` over the whole matrix.

        `term` must be linear in the tile, and give the same for a tile's mirror image.
        """
        n = len(self.diagonal)
        tiles = -(-n // policy().tile_side)
        side = -(-n // tiles)

        def add(total: Array, corner: Array) -> tuple[Array, None]:
            rows, columns = corner[:, None] * side + jnp.arange(side)
            copies = jnp.where(corner[0] == corner[1], 1.0, 2.0)
            weights = jnp.outer(*computed_once((copies * (rows < n), 1.0 * (columns < n))))
            rows, columns = jnp.minimum(rows, n - 1), jnp.minimum(columns, n - 1)
            # XLA would otherwise write out each broadcast as an operand of the term's sum.
            tile = jax.lax.optimization_barrier(weights * self.tile(rows, columns))
            return total + term(tile, rows, columns), None

        corners = jnp.asarray(np.transpose(np.triu_indices(tiles)))
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), jnp.zeros(number), corners)[0]

    def quadratic(self, W: Array) -> Array:
        """`w' K w` for each column of `W`, which may have a small type, such as bool."""
        weights = lambda rows: W[rows].astype(float)
        if self.mean is None:
            term = lambda K, rows, columns: jnp.sum(weights(rows) * (K @ weights(columns)), axis=0)
            return self.sum_over_tiles(term, W.shape[1])
        like = jnp.zeros((len(self.mean), W.shape[1]))
        part = lambda rows, real: (self.features(rows).T * real) @ weights(rows)
        return jnp.sum(sum_tiles(part, like, len(W), rows_per_tile(max(like.shape))) ** 2, axis=0)

    def trace(self, W: Array) -> Array:
        """The sum of the diagonal entries that each column of the boolean `W` picks."""
        part = lambda rows, real: (self.diagonal[rows] * real) @ W[rows].astype(float)
        return sum_tiles(part, jnp.zeros(W.shape[1]), len(W), rows_per_tile(W.shape[1]))
