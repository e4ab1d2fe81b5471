"""What the plans of large models share: a few queries are solved, and the data passes by once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.devices import map_devices
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import admit, are_alike, points_of
from kmjax.fisher.scores.records import Scores
from kmjax.fisher.scores.scorer import Kept, LargeScorer, plain_products, room
from kmjax.plans.base import FEATURES, Plan, RowMap, Traits


class Solved(NamedTuple):
    """The scores of some queries times the inverse of the information, and 1 or NaN for each."""

    scores: Scores
    good: Array


class Large(Plan):
    """A subclass defines `queries`, which gives `Solved` or else an embedding."""

    problem: Problem
    scorer: LargeScorer

    @property
    def traits(self) -> Traits:
        return FEATURES

    def admitted(self, X: Points, log_probs: Array, A: Kept) -> Kept:
        """What `LargeScorer.embed` has kept of `X`, checked."""
        return A._replace(good=admit(self.problem, X, log_probs, jnp.isfinite(A.good)))

    def kept(self, X: Batch) -> Kept:
        X = points_of(self.problem, X)
        return self.admitted(X, *self.scorer.embed(X))

    def has_room_to_solve(self, entries: int) -> bool:
        return entries <= 2 * room(self.scorer.model)

    def gram(self, X: Batch, Y: Batch | None) -> Array:
        if Y is None or not (count(X) and count(Y)):
            return super().gram(X, Y)
        if count(Y) > count(X):
            return self.gram(Y, X).T
        return self.against(X, self.queries(Y, count(X)))

    def against(self, X: Batch, queries: Any) -> Array:
        if not isinstance(queries, Solved):
            return super().against(X, queries)
        X = points_of(self.problem, X)
        K, log_probs, finite = map_devices(_one_pass, X, (self.scorer, queries.scores))
        return K * admit(self.problem, X, log_probs, finite)[:, None] * queries.good


def _one_pass(X: Points, shared: tuple[LargeScorer, Scores]) -> tuple[Array, Array, Array]:
    scorer, solved = shared

    def tile(X: Points) -> tuple[Array, Array, Array]:
        log_probs, scores = scorer.scores(X)
        return plain_products(scores, solved), log_probs, scores.are_finite()

    return map_tiles(tile, X, scorer.tile_rows(X))


class Leafwise(Large):
    """The identity, a diagonal, or Kronecker factors."""

    def embed(self, X: Batch) -> Kept:
        return self.kept(X)

    def block(self, A: Kept, B: Kept) -> Array:
        return self.scorer.products(A, B)

    def features(self, A: Kept) -> Array:
        return self.scorer.features(A)

    def diagonal(self, A: Kept) -> Array:
        return A.squares * A.good

    def squared_distances(self, A: Kept, B: Kept) -> Array:
        return self.scorer.squared_distances(A, B)

    def mapped_features(self, A: Kept, linear: RowMap) -> Array:
        return self.scorer.features(A, linear)

    def gram(self, X: Batch, Y: Batch | None) -> Array:
        """Two batches that fit one pass share it, since each pass reads all the weights."""
        if Y is not None:
            both = points_of(self.problem, X), points_of(self.problem, Y)
            if are_alike(*both) and count(X) + count(Y) <= self.scorer.tile_rows(both[0]):
                found = self.scorer.embed(
                    jax.tree.map(lambda *parts: jnp.concatenate(parts), *both)
                )
                parts = take(found, slice(count(X))), take(found, slice(count(X), None))
                return self.shared_block(
                    *(self.admitted(x.points, log_probs, x) for log_probs, x in parts)
                )
        return super().gram(X, Y)

    def queries(self, Y: Batch, points: float) -> Solved | Kept:
        B, scorer = self.embed(Y), self.scorer
        entries = jax.eval_shape(scorer.solved, scorer.shapes(B.points)).entries
        if not self.has_room_to_solve(count(B) * entries):
            return B
        return Solved(scorer.solved(scorer.scores_of(B)), B.good)

    def solved(self, A: Kept) -> Array:
        """The scores times the inverse of the information, as an (n, P) matrix."""
        return self.scorer.solved(self.scorer.scores_of(A)).matrix() * A.good[:, None]
