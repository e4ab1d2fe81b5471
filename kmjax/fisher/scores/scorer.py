"""Inner products of the scores of a large model, without the n x P matrix of them."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.devices import device_count
from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.precision import in_float32
from kmjax._runtime.tiling import count, map_tiles
from kmjax._runtime.transforms import nan_unless
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.fisher.scores import pairs
from kmjax.fisher.scores.blocks import Block
from kmjax.fisher.scores.records import Dense, Factored, Record, Scores, total
from kmjax.fisher.scores.tracing import factored_scores

OfRecords = Callable[[Record, Record, Array], Array]


class Kept(NamedTuple):
    """What is kept of a batch. `scores` is None if they are to be made again, tile by tile."""

    points: Points
    scores: Scores | None
    squares: Array  # Each point's squared norm under the metric.
    good: Array  # 1 for each point, or NaN for a bad one.


def plain_blocks(model: Model) -> tuple[Block, ...]:
    """The blocks of the identity."""
    return (Block(jnp.ones(())),) * len(jax.tree.leaves(model.parameters))


def room(model: Model) -> int:
    """The most numbers to hold of one batch's scores, where that saves making them again."""
    return max(2 * policy().held_entries, model.size)


class LargeScorer(eqx.Module):
    """The scores less a `centre`, under a metric that has one of these `blocks` for each leaf.

    With `single`, the scores themselves are computed in float32 inside float64 work.
    """

    model: Model
    blocks: tuple[Block, ...]
    centre: Array | None
    single: bool = eqx.field(static=True, default=False)

    def scores(self, X: Points) -> tuple[Array, Scores]:
        """The log-densities and the scores of one tile."""
        with in_float32() if self.single else contextlib.nullcontext():
            log_probs, scores = factored_scores(self.model, X)
            return log_probs, scores if self.centre is None else scores.less(self.centre)

    def shapes(self, X: Points) -> Scores:
        """The shapes of the scores of one point like those of `X`."""
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), X)
        return jax.eval_shape(self.scores, one)[1]

    def tile_rows(self, X: Points) -> int:
        """How many points like those of `X` to score at a time."""
        with in_float32() if self.single else contextlib.nullcontext():
            return self.model.rows_per_pass(X, self.shapes(X).entries)

    def rows_held(self, X: Points) -> int:
        return max(room(self.model) // self.shapes(X).entries, 1)

    def embed(self, X: Points, hold: bool = False) -> tuple[Array, Kept]:
        """The log-densities of a plain batch, and what to keep of it. `hold` keeps all scores."""
        is_held = hold or count(X) <= self.rows_held(X)

        def tile(X: Points) -> tuple[Array, Kept]:
            log_probs, scores = self.scores(X)
            parts = zip(self.blocks, scores.records, strict=True)
            squares = total(block.rotated(x).squares(block.scale) for block, x in parts)
            good = nan_unless(scores.are_finite())
            return log_probs, Kept(None, scores if is_held else None, squares, good)

        limit = min(self.tile_rows(X), max(math.ceil(count(X) / device_count()), 1))
        log_probs, kept = map_tiles(tile, X, limit)
        return log_probs, kept._replace(points=X)

    def scores_of(self, A: Kept) -> Scores:
        if A.scores is not None:
            return A.scores
        return map_tiles(lambda X: self.scores(X)[1], A.points, self.tile_rows(A.points))

    def products(self, A: Kept, B: Kept) -> Array:
        return self._pairs(A, B, pairs.products)

    def squared_distances(self, A: Kept, B: Kept) -> Array:
        return self._pairs(A, B, pairs.squared_distances)

    def features(self, A: Kept, linear: Callable[[Array], Array] = lambda F: F) -> Array:
        """The whitened scores, or a `linear` map of their rows, applied tile by tile."""

        def tile(A: Kept) -> Array:
            parts = zip(self.blocks, self.scores_of(A).records, strict=True)
            return linear(jnp.hstack([block.whiten(x) for block, x in parts])) * A.good[:, None]

        return map_tiles(tile, A, rows_per_tile(self.model.size))

    def solved(self, scores: Scores) -> Scores:
        """The scores times the inverse of the metric, in the form that is cheapest to meet."""

        def solve(block: Block, x: Record) -> Record:
            if isinstance(x, Factored) and not block.values.ndim and x.pair_cost(x) < x.size:
                return x.scaled(block.scale**2)
            return Dense(block.solve(x))

        return Scores(tuple(map(solve, self.blocks, scores.records)))

    def _rotated(self, A: Kept) -> list[Record]:
        return list(map(Block.rotated, self.blocks, self.scores_of(A).records))

    def _pairs(self, A: Kept, B: Kept, of_records: OfRecords) -> Array:
        """The sum over the leaves of a symmetric function of two records.

        As much of one batch is held as fits, and the other passes by in tiles.
        """
        if B.scores is None and (A.scores is not None or count(A) < count(B)):
            return self._pairs(B, A, of_records).T

        def columns(B: Kept) -> Array:
            held = self._rotated(B)

            def rows(A: Kept) -> Array:
                scales = (block.scale for block in self.blocks)
                return total(map(of_records, self._rotated(A), held, scales))

            limit = min(self.rows_held(A.points), max(rows_per_tile(4 * count(B)), 256))
            return map_tiles(rows, A, limit).T

        result = (
            columns(B) if B.scores is not None else map_tiles(columns, B, self.rows_held(B.points))
        )
        return result.T * (A.good[:, None] * B.good)


def plain_products(first: Scores, second: Scores) -> Array:
    """The inner products of two batches of scores."""
    records = zip(first.records, second.records, strict=True)
    return total(pairs.products(a, b, jnp.ones(())) for a, b in records)
