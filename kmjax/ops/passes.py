"""Operations that the host drives: some queries are prepared, and then batches pass by."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kmjax._runtime.devices import gathered
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch, match
from kmjax.data.streams import Part, Stream
from kmjax.fisher.streaming import require_concrete
from kmjax.kernel import Kernel, on_plans
from kmjax.kernels.hosting import host_plan
from kmjax.plans.base import Plan

# The parts of a batch have a multiple of this many rows, so that they divide without a copy.
_ROUND_ROWS = 64


def parts_of(X: Stream | Batch, label: str, rows: float = math.inf) -> Iterator[Part]:
    """The parts of a stream, or of a batch in equal runs of about so many `rows`."""
    if isinstance(X, Stream):
        require_concrete(None)
        yield from X.parts(label)
    elif (total := count(X)) <= rows:
        yield Part(X, 0, total)
    else:
        rows = math.ceil(total / math.ceil(total / rows) / _ROUND_ROWS) * _ROUND_ROWS
        for start in range(0, total, rows):
            if start + rows <= total:
                yield Part(take(X, slice(start, start + rows)), start, rows)
            else:
                filled = np.minimum(start + np.arange(rows), total - 1)
                yield Part(take(X, filled), start, total - start)


def blocks(
    k: Kernel, X: Stream | Batch, Y: Batch, mesh: Mesh | None, rows: float = math.inf
) -> Iterator[tuple[Part, Array]]:
    """Each part of `X`, and its block with `Y` under a kernel whose set-up work is done."""
    queries, is_stream = None, isinstance(X, Stream)
    for part in parts_of(X, "points", rows):
        if queries is None:
            Y, points = match(Y, part.batch), None if is_stream else count(X)
            prepare = host_plan(k).queries
            queries = prepare(Y) if prepare else _queries(k, Y, points, mesh=mesh)
        with part.named_in_errors():
            block = gathered(_against(k, part.batch, queries, mesh=mesh), mesh)
        # Waiting keeps the host from reading batches faster than they are used.
        yield part, jax.block_until_ready(block) if is_stream else block


@on_plans
def _queries(plan: Plan, Y: Batch, points: int | None) -> Any:
    return plan.queries(Y, math.inf if points is None else points)


@on_plans
def _against(plan: Plan, X: Batch, queries: Any) -> Array:
    return plan.against(X, queries)


def gram_by_parts(k: Kernel, X: Stream | Batch, Y: Batch, mesh: Mesh | None) -> Array:
    """`gram`, in one pass over `X`."""
    if not isinstance(X, Stream) and count(X) < count(Y):
        return gram_by_parts(k, Y, X, mesh).T
    return jnp.concatenate([block[: part.length] for part, block in blocks(k, X, Y, mesh)])
