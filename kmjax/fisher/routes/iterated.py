"""The damped full information at any size, inverted by conjugate gradients.

Each product with the information is one pass over its points. Kronecker factors precondition it.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import Check, require_rows
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import operation, operation_in
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, in_working_precision
from kmjax._runtime.tiling import count, map_tiles, sum_tiles, take
from kmjax._runtime.transforms import detached
from kmjax._storage.forms import Form, Quantities
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.data.streams import Part
from kmjax.density.model import Model
from kmjax.density.source import Measure
from kmjax.fisher import conjugate_gradients as cg
from kmjax.fisher import streaming
from kmjax.fisher.conjugate_gradients import Vectors
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.admission import as_saved
from kmjax.fisher.routes.base import Metric, Summary, most_lost
from kmjax.fisher.routes.kronecker import KRONECKER, ByKronecker, Kronecker
from kmjax.fisher.routes.large import Large, Solved
from kmjax.fisher.rows import Rows
from kmjax.fisher.scores.records import Dense, Scores
from kmjax.fisher.scores.scorer import Kept, LargeScorer, plain_blocks, plain_products, room
from kmjax.kernel import Kernel, on_plans
from kmjax.kernels.hosting import HostPlan
from kmjax.plans.base import Plan, Traits


class Reference(NamedTuple):
    """Weighted points that are kept. Runs of equal length share one of the `covariates`, if any."""

    points: Points
    weights: Array
    covariates: Points = None

    @staticmethod
    def of(measure: Measure) -> "Reference":
        indices = jnp.arange(measure.length)
        if measure.group_size == 1 or measure.groups == 1:
            return Reference(*map_tiles(measure.weighted, indices, rows_per_tile(1)))

        def outcomes(indices: Array) -> tuple[Points, Array]:
            X, weights = measure.weighted(indices)
            return X[1], weights

        covariates = measure.tile(indices[:: measure.group_size])[0][0]
        return Reference(*map_tiles(outcomes, indices, rows_per_tile(1)), covariates)

    def at(self, indices: Array) -> Points:
        if self.covariates is None:
            return take(self.points, indices)
        each = len(self.weights) // count(self.covariates)
        return take(self.covariates, indices // each), take(self.points, indices)

    def times(self, scorer: LargeScorer, V: Vectors) -> Vectors:
        """The vectors times the undamped information of these points."""

        def term(indices: Array, real: Array) -> Vectors:
            scores = scorer.scores(self.at(indices))[1]
            along = plain_products(scores, Scores(tuple(map(Dense, V))))
            return [x.sums(along.T * (self.weights[indices] * real)) for x in scores.records]

        return sum_tiles(term, V, len(self.weights), scorer.tile_rows(self.at(jnp.arange(1))))


class Iterated(Metric):
    """`reference` is None if the points come from a stream, which only the host can read."""

    preconditioner: Kronecker
    reference: Reference | None
    damping: Array
    centre: Array | None

    def scorer(self, model: Model) -> LargeScorer:
        return LargeScorer(model, plain_blocks(model), self.centre)

    def times(self, model: Model, V: Vectors) -> Vectors:
        if self.reference is None:
            raise TypeError(
                "This information is inverted by passes over a km.Stream. Use the Fisher kernel "
                "alone, in km.gram, km.diag or km.nearest and outside jit. Or give its points as "
                'arrays, or use structure="kronecker".'
            )
        return self.damped(self.reference.times(self.scorer(model), V), V)

    def damped(self, products: Vectors, V: Vectors) -> Vectors:
        return [product + self.damping * x for product, x in zip(products, V, strict=True)]

    def precondition(self, V: Vectors) -> Vectors:
        blocks = detached(self.preconditioner).blocks
        return [block.solve(Dense(x)) for block, x in zip(blocks, V, strict=True)]

    def matrix(self, model: Model) -> Array:
        identity = self.preconditioner.split(jnp.eye(model.size))
        return jnp.hstack(self.times(model, [x.values for x in identity]))

    def large_plan(self, problem: Problem, centre: Array | None) -> Plan:
        return IteratedPlan(problem, self.scorer(problem.model), self)

    def host_plan(self, k: Kernel, problem: Problem) -> HostPlan | None:
        if self.reference is not None:
            return None
        solver = _StreamSolver(k, problem, Wide(self))
        return HostPlan(queries=solver.queries, diagonal=solver.diagonal)


class ByIteration(ByKronecker):
    """Builds the preconditioner, and keeps the points if `keeps_points`."""

    keeps_points: bool = eqx.field(static=True)

    def _metric(self, preconditioner: Any, rows: Rows, damping: Array) -> Iterated:
        reference = Reference.of(rows.measure) if self.keeps_points else None
        centre = None if rows.centres is None else rows.centres[0]
        return Iterated(preconditioner, reference, damping, centre)

    def finish(
        self, state: Any, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        preconditioner, summary = super().finish(state, rows, damping, means)
        is_damped = Check(damping > 0, "The damping must be above 0 here, got {}.", (damping,))
        return self._metric(preconditioner, rows, damping), summary._replace(checks=(is_damped,))

    def moving(self, metric: Any, rows: Rows, damping: Array) -> Metric:
        return self._metric(metric.preconditioner, rows, damping)


def _require_solved(errors: Array, good: Array) -> None:
    """Fail if the solve for a `good` point has missed its tolerance."""
    is_solved = (errors <= most_lost()) | jnp.isnan(good)
    require_rows(is_solved, cg.describe_failure, errors)


def _rows_per_solve(model: Model) -> int:
    """How many points share the passes of one solve, which holds several vectors for each."""
    return room(model) // model.size


def _require_room_for_queries(number: int, size: int) -> None:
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
        V, errors = cg.solve(self.metric, self.scorer.model, self.vectors(A))
        return Scores(tuple(map(Dense, V))), errors

    def embed(self, X: Batch) -> Kept:
        def tile(A: Kept) -> tuple[Array, Array]:
            solved, errors = self._solve(A)
            return cg.dot(self.vectors(A), [x.matrix() for x in solved.records]), errors

        A = self.kept(X)
        squares, errors = map_tiles(tile, A, _rows_per_solve(self.scorer.model))
        _require_solved(errors, A.good)
        return A._replace(squares=squares)

    def block(self, A: Kept, B: Kept) -> Array:
        if count(A) < count(B):
            return self.block(B, A).T

        def columns(B: Kept) -> Array:
            solved = self._solve(B)[0]
            rows = lambda A: plain_products(self.scorer.scores_of(A), solved)
            return map_tiles(rows, A, self.scorer.tile_rows(A.points)).T

        return map_tiles(columns, B, _rows_per_solve(self.scorer.model)).T * (
            A.good[:, None] * B.good
        )

    def diagonal(self, A: Kept) -> Array:
        return A.squares * A.good

    def queries(self, Y: Batch, points: float) -> Solved:
        _require_room_for_queries(count(Y), self.scorer.model.size)
        B = self.kept(Y)
        solved, errors = map_tiles(self._solve, B, _rows_per_solve(self.scorer.model))
        _require_solved(errors, B.good)
        return Solved(solved, B.good)

    def gram(self, X: Batch, Y: Batch | None) -> Array:
        if Y is not None:
            return super().gram(X, Y)
        K = super().gram(X, X)
        return (K + K.T) / 2

    def solved(self, A: Kept) -> Array:
        """The scores times the inverse of the information, as an (n, P) matrix."""
        return (
            map_tiles(self._solve, A, _rows_per_solve(self.scorer.model))[0].matrix()
            * A.good[:, None]
        )


class _StreamSolver(NamedTuple):
    """The solves of the kernel `k`, with a pass over a stream for each product."""

    k: Kernel
    problem: Problem
    metric: Wide[Iterated]

    def queries(self, Y: Batch) -> Solved:
        _require_room_for_queries(count(Y), self.problem.model.size)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *(x for x, _ in self._solves(Y)))

    def diagonal(self, X: Batch) -> Array:
        return jnp.concatenate([squares for _, squares in self._solves(X)])

    def _solves(self, Y: Batch) -> Iterator[tuple[Solved, Array]]:
        streaming.require_concrete((self, Y))
        rows, metric = _rows_per_solve(self.problem.model), self.metric
        for start in range(0, max(count(Y), 1), rows):
            with Part(None, start, rows).named_in_errors():
                B, good = _vectors(self.k, take(Y, slice(start, start + rows)))
                state = _on_metric(cg.begin, metric, B)
                while state.goes_on:
                    state = _on_metric(cg.advance, metric, state, self._times(state.direction))
                V = state.solution
                _require_solved(_on_metric(cg.errors, metric, B, state, self._times(V)), good)
            yield Solved(Scores(tuple(map(Dense, V))), good), cg.dot(B, V) * good

    def _times(self, V: Vectors) -> Vectors:
        reference = operation_in(self.problem.source.num_points() is None, _portion_reference)
        add = lambda portion, sums: _add_product(
            reference(portion), self.problem.model, self.metric, V, sums
        )
        return streaming.fold(add, _damped(self.metric, V), self.problem, "solving")


@on_plans
def _vectors(plan: IteratedPlan, Y: Batch) -> tuple[Vectors, Array]:
    B = plan.kept(Y)
    return plan.vectors(B), B.good


def _portion_reference(portion: streaming.Portion) -> Reference:
    return Reference.of(portion.in_whole(portion.measure()))


@operation
def _on_metric(fn: Callable[..., Any], metric: Wide[Iterated], *arguments: Any) -> Any:
    return fn(in_working_precision(metric.value), *arguments)


@operation
def _damped(metric: Wide[Iterated], V: Vectors) -> Vectors:
    return [in_working_precision(metric.value.damping) * x for x in V]


@operation
def _add_product(
    reference: Reference, model: Model, metric: Wide[Iterated], V: Vectors, sums: Vectors
) -> Vectors:
    scorer = in_working_precision(metric.value).scorer(model)
    return jax.tree.map(jnp.add, sums, reference.times(scorer, V))


def _quantities(metric: Iterated) -> Quantities:
    quantities = KRONECKER.quantities(metric.preconditioner)
    if (reference := metric.reference) is not None:
        quantities |= {
            "points": (reference.points, reference.covariates),
            "weights": reference.weights,
        }
    return quantities | {"damping": metric.damping, "centre": metric.centre}


@operation
def _reference(q: Quantities, model: Model) -> Reference:
    (points, covariates), weights = q["points"], q["weights"]
    if covariates is None:
        return Reference(as_saved(model, points), weights)
    runs = jax.tree.map(lambda y: y.reshape(count(covariates), -1, *y.shape[1:]), points)
    X, runs = jax.vmap(lambda y: as_saved(model, (covariates, y)), in_axes=1, out_axes=1)(runs)
    outcomes = jax.tree.map(lambda y: y.reshape(len(weights), *y.shape[2:]), runs)
    return Reference(outcomes, weights, jax.tree.map(lambda x: x[:, 0], X))


def _restore(q: Quantities, model: Model) -> Metric:
    reference = _reference(q, model) if "points" in q else None
    return Iterated(KRONECKER.restore(q, model), reference, q["damping"], q.get("centre"))


ITERATED = Form(Iterated, _quantities, _restore)
