"""The damped full information at any size, inverted by conjugate gradients.

Each product with the information is one pass over its points. Kronecker factors precondition it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.checks import Check
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, sum_tiles, take
from kmjax._runtime.transforms import detached
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.density.source import Measure
from kmjax.fisher.routes.base import Metric, Summary, most_lost
from kmjax.fisher.routes.kronecker import ByKronecker, Kronecker
from kmjax.fisher.rows import Rows
from kmjax.fisher.scores.records import Dense, Scores, total
from kmjax.fisher.scores.scorer import Scorer, plain_blocks, plain_products

# Vectors over the parameters: one (m, size) matrix for each leaf of theta.
Vectors = list[Array]

MOST_STEPS = 1000
# The iteration aims at this share of the tolerance, which leaves the rest to round-off.
_AIM = 0.3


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

    def times(self, scorer: Scorer, V: Vectors) -> Vectors:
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

    def scorer(self, model: Model) -> Scorer:
        return Scorer(model, plain_blocks(model), self.centre)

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


class Progress(NamedTuple):
    """The state of conjugate gradients for each of several right-hand sides."""

    solution: Vectors
    residual: Vectors
    direction: Vectors
    alignment: Array  # The residual times the preconditioned residual.
    energy: Array  # The right-hand side times the solution, which rises to k(x, x).
    is_open: Array
    steps: Array

    @property
    def goes_on(self) -> Array:
        return self.is_open.any() & (self.steps < MOST_STEPS)


def dot(U: Vectors, V: Vectors) -> Array:
    return total(jnp.sum(u * v, axis=1) for u, v in zip(U, V, strict=True))


def _plus(U: Vectors, factors: Array, V: Vectors) -> Vectors:
    return [u + factors[:, None] * v for u, v in zip(U, V, strict=True)]


def begin(metric: Iterated, B: Vectors) -> Progress:
    direction = metric.precondition(B)
    alignment, zeros = dot(B, direction), jax.tree.map(jnp.zeros_like, B)
    energy, steps = jnp.zeros_like(alignment), jnp.zeros((), int)
    return Progress(zeros, B, direction, alignment, energy, alignment > 0, steps)


def advance(metric: Iterated, old: Progress, product: Vectors) -> Progress:
    """One step, given the `product` of the damped information with the direction.

    No eigenvalue is below the damping d, so `r'r / d` bounds the squared error for a residual r.
    """
    length = jnp.where(old.is_open, old.alignment * reciprocal(dot(old.direction, product)), 0)
    residual, energy = _plus(old.residual, -length, product), old.energy + length * old.alignment
    preconditioned = metric.precondition(residual)
    alignment = dot(residual, preconditioned)
    is_rough = dot(residual, residual) > (_AIM * most_lost()) ** 2 * metric.damping * energy
    return Progress(
        _plus(old.solution, length, old.direction),
        residual,
        _plus(preconditioned, jnp.where(length > 0, alignment / old.alignment, 0), old.direction),
        alignment,
        energy,
        is_rough & (length > 0),
        old.steps + 1,
    )


def errors(metric: Iterated, B: Vectors, last: Progress, product: Vectors) -> Array:
    """The relative error of each solution, given its `product` with the damped information.

    The residual that the iteration carries drifts below the truth, so it is measured afresh. The
    drift lies where the information is large, and so is weighed by the preconditioner.
    """
    residual = _plus(B, -jnp.ones_like(last.energy), product)
    drift = dot(residual, metric.precondition(residual))
    bound = dot(last.residual, last.residual) / metric.damping
    return jnp.sqrt(jnp.maximum(drift, bound) / jnp.where(dot(B, B) > 0, last.energy, 1))


def solve(metric: Iterated, model: Model, B: Vectors) -> tuple[Vectors, Array]:
    """The vectors times the inverse, and the error of each. One that has failed is NaN."""

    def iterate(times: Callable[[Vectors], Vectors], B: Vectors) -> tuple[Vectors, Array]:
        step = lambda state: advance(still, state, times(state.direction))
        last = jax.lax.while_loop(lambda state: state.goes_on, step, begin(still, B))
        error = errors(still, B, last, times(last.solution))
        return [jnp.where(error[:, None] <= most_lost(), x, jnp.nan) for x in last.solution], error

    still = detached(metric)
    times = lambda V: metric.times(model, V)
    return jax.lax.custom_linear_solve(times, B, iterate, symmetric=True, has_aux=True)


def describe_failure(row: int, error: float) -> str:
    return (
        f"Conjugate gradients left a relative error of {error:.2g} at row {row}, after at most "
        f"{MOST_STEPS} passes over the information's points. Raise the damping, or use structure="
        '"kronecker".'
    )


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
