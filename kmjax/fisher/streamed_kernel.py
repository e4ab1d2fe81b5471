"""A Fisher kernel whose inverse takes passes over a stream, and so cannot be compiled whole."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch
from kmjax.data.streams import Part
from kmjax.fisher import streaming
from kmjax.fisher.kernel import ReadyFisher, fisher_in, ready
from kmjax.fisher.routes.iterated_plan import (
    IteratedPlan,
    require_room_for_queries,
    require_solved,
    rows_per_solve,
)
from kmjax.fisher.routes.iterative import Iterated, Vectors, dot
from kmjax.fisher.routes.large import Solved
from kmjax.fisher.scores.records import Dense, Scores
from kmjax.kernel import Kernel, on_plans
from kmjax.kernels.freezing import Frozen


def solves_on_host(k: Kernel) -> bool:
    """Whether `k`, whose set-up work is done, is such a kernel."""
    while isinstance(k, Frozen):
        k = k.kernel
    metric = k.information.value.metric if isinstance(k, ReadyFisher) else None
    return isinstance(metric, Iterated) and metric.reference is None


def _solves(k: Kernel, Y: Batch) -> Iterator[tuple[Solved, Array]]:
    streaming.require_concrete((k, Y))
    fisher = ready(fisher_in(k, "A solve"))
    problem, metric = fisher.problem.value, fisher.information.value.metric
    assert isinstance(metric, Iterated)
    rows = rows_per_solve(problem.model)
    for start in range(0, max(count(Y), 1), rows):
        with Part(None, start, rows).named_in_errors():
            B, good = _vectors(k, take(Y, slice(start, start + rows)))
            V, errors = streaming.solve(problem, Wide(metric), B)
            require_solved(errors, good)
        yield Solved(Scores(tuple(map(Dense, V))), good), dot(B, V) * good


def solve_on_host(k: Kernel, Y: Batch) -> Solved:
    """What `Plan.queries` would give."""
    require_room_for_queries(count(Y), ready(fisher_in(k, "A solve")).problem.value.model.size)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *(x for x, _ in _solves(k, Y)))


def diagonal_on_host(k: Kernel, X: Batch) -> Array:
    """`k(x, x)` for each point."""
    return jnp.concatenate([squares for _, squares in _solves(k, X)])


@on_plans
def _vectors(plan: IteratedPlan, Y: Batch) -> tuple[Vectors, Array]:
    B = plan.kept(Y)
    return plan.vectors(B), B.good
