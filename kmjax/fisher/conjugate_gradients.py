"""Conjugate gradients on a damped information, in steps that the host can take too."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.transforms import detached
from kmjax.density.model import Model
from kmjax.fisher.routes.base import most_lost
from kmjax.fisher.scores.records import total

# Vectors over the parameters: one (m, size) matrix for each leaf of theta.
Vectors = list[Array]

MOST_STEPS = 1000
# The iteration aims at this share of the tolerance, which leaves the rest to round-off.
_AIM = 0.3


class System(Protocol):
    """The damped information, and an approximate inverse of it."""

    @property
    def damping(self) -> Array: ...

    def times(self, model: Model, V: Vectors) -> Vectors: ...

    def precondition(self, V: Vectors) -> Vectors: ...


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


def begin(metric: System, B: Vectors) -> Progress:
    direction = metric.precondition(B)
    alignment, zeros = dot(B, direction), jax.tree.map(jnp.zeros_like, B)
    energy, steps = jnp.zeros_like(alignment), jnp.zeros((), int)
    return Progress(zeros, B, direction, alignment, energy, alignment > 0, steps)


def advance(metric: System, old: Progress, product: Vectors) -> Progress:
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


def errors(metric: System, B: Vectors, last: Progress, product: Vectors) -> Array:
    """The relative error of each solution, given its `product` with the damped information.

    The residual that the iteration carries drifts below the truth, so it is measured afresh. The
    drift lies where the information is large, and so is weighed by the preconditioner.
    """
    residual = _plus(B, -jnp.ones_like(last.energy), product)
    drift = dot(residual, metric.precondition(residual))
    bound = dot(last.residual, last.residual) / metric.damping
    return jnp.sqrt(jnp.maximum(drift, bound) / jnp.where(dot(B, B) > 0, last.energy, 1))


def solve(metric: System, model: Model, B: Vectors) -> tuple[Vectors, Array]:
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
