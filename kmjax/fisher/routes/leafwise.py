"""The plan of a large model under a metric that couples no two leaves of theta."""

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch
from kmjax.fisher.routes.admission import are_alike, points_of
from kmjax.fisher.routes.large import Large, Solved
from kmjax.fisher.scores.scorer import Kept
from kmjax.plans.base import RowMap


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
