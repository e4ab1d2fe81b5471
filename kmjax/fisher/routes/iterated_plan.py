"""The plan of an information that is inverted by conjugate gradients."""

import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import require_rows
from kmjax._runtime.limits import require_memory
from kmjax._runtime.tiling import count, map_tiles
from kmjax.data.batches import Batch
from kmjax.density.model import Model
from kmjax.fisher.routes import iterative
from kmjax.fisher.routes.base import most_lost
from kmjax.fisher.routes.iterative import Iterated, Vectors
from kmjax.fisher.routes.large import Large, Solved
from kmjax.fisher.scores.records import Dense, Scores
from kmjax.fisher.scores.scorer import Kept, plain_products, room
from kmjax.plans.base import Traits


def require_solved(errors: Array, good: Array) -> None:
    """Fail if the solve for a `good` point has missed its tolerance."""
    is_solved = (errors <= most_lost()) | jnp.isnan(good)
    require_rows(is_solved, iterative.describe_failure, errors)


def rows_per_solve(model: Model) -> int:
    """How many points share the passes of one solve, which holds several vectors for each."""
    return room(model) // model.size


def require_room_for_queries(number: int, size: int) -> None:
    remedy = 'Use fewer points in the smaller batch, or structure="kronecker".'
    require_memory((number, size), "The matrix of solved scores", remedy, copies=3)


class IteratedPlan(Large):
    """Each solve takes many passes, so this plan is for a few points against many.

    There are no features, since they would take a root of the information.
    """

    metric: Iterated

    @property
    def traits(self) -> Traits:
        return Traits()

    def vectors(self, A: Kept) -> Vectors:
        """The scores, multiplied out."""
        return [record.matrix() for record in self.scorer.scores_of(A).records]

    def _solve(self, A: Kept) -> tuple[Scores, Array]:
        V, errors = iterative.solve(self.metric, self.scorer.model, self.vectors(A))
        return Scores(tuple(map(Dense, V))), errors

    def embed(self, X: Batch) -> Kept:
        def tile(A: Kept) -> tuple[Array, Array]:
            solved, errors = self._solve(A)
            return iterative.dot(self.vectors(A), [x.matrix() for x in solved.records]), errors

        A = self.kept(X)
        squares, errors = map_tiles(tile, A, rows_per_solve(self.scorer.model))
        require_solved(errors, A.good)
        return A._replace(squares=squares)

    def block(self, A: Kept, B: Kept) -> Array:
        if count(A) < count(B):
            return self.block(B, A).T

        def columns(B: Kept) -> Array:
            solved = self._solve(B)[0]
            rows = lambda A: plain_products(self.scorer.scores_of(A), solved)
            return map_tiles(rows, A, self.scorer.tile_rows(A.points)).T

        return map_tiles(columns, B, rows_per_solve(self.scorer.model)).T * (
            A.good[:, None] * B.good
        )

    def diagonal(self, A: Kept) -> Array:
        return A.squares * A.good

    def queries(self, Y: Batch, points: float) -> Solved:
        require_room_for_queries(count(Y), self.scorer.model.size)
        B = self.kept(Y)
        solved, errors = map_tiles(self._solve, B, rows_per_solve(self.scorer.model))
        require_solved(errors, B.good)
        return Solved(solved, B.good)

    def gram(self, X: Batch, Y: Batch | None) -> Array:
        if Y is not None:
            return super().gram(X, Y)
        K = super().gram(X, X)
        return (K + K.T) / 2

    def solved(self, A: Kept) -> Array:
        """The scores times the inverse of the information, as an (n, P) matrix."""
        return (
            map_tiles(self._solve, A, rows_per_solve(self.scorer.model))[0].matrix()
            * A.good[:, None]
        )
