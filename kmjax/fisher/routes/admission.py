"""What every plan of a Fisher kernel does to a user's points."""

from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import Check, report
from kmjax._runtime.holding import decode
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import detached, nan_unless
from kmjax._tracing.calling import points_for
from kmjax.data.batches import Batch
from kmjax.data.points import Points, holds_nan
from kmjax.density.discrete import Finite
from kmjax.density.model import Model, require_support
from kmjax.density.support import Support
from kmjax.fisher.problem import Problem
from kmjax.fisher.sources.conditional import ByRow


def points_of(problem: Problem, X: Batch) -> Points:
    """A user's batch as the log-density will see it."""
    model, source = problem.model, problem.source
    return source.snap(model.points(source.accept(X)))


def are_alike(X: Points, Y: Points) -> bool:
    """Whether the points of two plain batches have the same parts, shapes and types."""
    kind = lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    return jax.tree.flatten(jax.tree.map(kind, X)) == jax.tree.flatten(jax.tree.map(kind, Y))


def lies_outside(problem: Problem, X: Points) -> Array:
    """For each point, whether the declared support lacks it."""
    source, outside = problem.source, problem.source.excludes(X)
    if not problem.normalized and isinstance(source, Finite):
        # Without a normaliser, a list of reals may be a grid that stands for a larger support.
        return outside & (holds_nan(X) | ~source.holds_reals)
    return outside


def admit(problem: Problem, X: Points, log_probs: Array, finite: Array) -> Array:
    """Fail at a point outside the support. Gives a factor for each row: 1, or NaN for a bad one."""
    source, outside = problem.source, lies_outside(problem, X)
    if count(X) and isinstance(source.support, Support | ByRow):
        if cast(Support, source.support_of(take(X, 0))).dimension:
            # NaN in a real outcome gives a row of NaN, unless the log-density swallows it.
            outside &= jnp.isfinite(log_probs) | ~holds_nan(X)
        row = jnp.argmax(outside)
        leaves, structure = jax.tree.flatten(detached(decode(source.support_of(take(X, row)))))

        def describe(row: int, *leaves: Any) -> str:
            return (
                f"The point at row {row} lies outside the support "
                f"{jax.tree.unflatten(structure, leaves)!r}. Drop the point or widen the support."
            )

        report([Check(~outside.any(), describe, (row, *leaves), spoils_result=False)])
    return require_support(X, log_probs, finite) * nan_unless(~outside)


def as_saved(model: Model, X: Batch) -> Points:
    """Stored points as the log-density saw them, though it may now run in a wider type."""
    return points_for(model.log_prob, X)
