"""What the plans of large models share: a few queries are solved, and the data passes by once."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from kmjax._runtime.devices import map_devices
from kmjax._runtime.tiling import count, map_tiles
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import admit, points_of
from kmjax.fisher.scores.records import Scores
from kmjax.fisher.scores.scorer import Kept, Scorer, plain_products, room
from kmjax.plans.base import FEATURES, Plan, Traits


class Solved(NamedTuple):
    """The scores of some queries times the inverse of the information, and 1 or NaN for each."""

    scores: Scores
    good: Array


class Large(Plan):
    """A subclass defines `queries`, which gives `Solved` or else an embedding."""

    problem: Problem
    scorer: Scorer

    @property
    def traits(self) -> Traits:
        return FEATURES

    def admitted(self, X: Points, log_probs: Array, A: Kept) -> Kept:
        """What `Scorer.embed` has kept of `X`, checked."""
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


def _one_pass(X: Points, shared: tuple[Scorer, Scores]) -> tuple[Array, Array, Array]:
    scorer, solved = shared

    def tile(X: Points) -> tuple[Array, Array, Array]:
        log_probs, scores = scorer.scores(X)
        return plain_products(scores, solved), log_probs, scores.are_finite()

    return map_tiles(tile, X, scorer.tile_rows(X))
