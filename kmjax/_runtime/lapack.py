"""A guard against a deadlock in the batched linear algebra of jaxlib 0.10 on a CPU.

A large batch of solves or factorisations hands its parts to XLA's pool of threads, and waits for
them on a thread of that pool. With few cores, the solves of one program can hold all the threads,
as those in the Hessian of a multivariate Normal do. A small batch hands nothing on.
"""

import functools
import math
import os
from typing import Any

import jax
import jaxlib
from jax.interpreters import mlir

# jaxlib keeps a batch on its own thread if it takes fewer operations than this.
_SMALL_BATCH = 200_000
# With more cores than this, no program has as many such steps ready at once as there are threads.
_FEW_CORES = 8


def run_batches_in_turn() -> None:
    """Where the deadlock can occur, compile a large batch as a loop over small ones."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if not jaxlib.__version__.startswith("0.10.") or (cores or 1) > _FEW_CORES:
        return
    from jax._src.interpreters.mlir import _platform_specific_lowerings as rules

    linalg = jax.lax.linalg
    for primitive in linalg.triangular_solve_p, linalg.cholesky_p, linalg.lu_p:
        rule = functools.partial(_in_turn, primitive, rules["cpu"][primitive].rule)
        mlir.register_lowering(primitive, rule, platform="cpu")


def _in_turn(primitive: Any, own_rule: Any, context: Any, *operands: Any, **options: Any) -> Any:
    first, last = context.avals_in[0].shape, context.avals_in[-1].shape
    if not all(isinstance(length, int) for length in first + last):
        return own_rule(context, *operands, **options)
    batch, work = first[:-2], 2 * first[-1] * last[-2] * last[-1]
    if math.prod(batch) <= (together := max(_SMALL_BATCH // max(work, 1), 1)):
        return own_rule(context, *operands, **options)

    def looped(*arrays: Any) -> Any:
        flat = [x.reshape(-1, *x.shape[-2:]) for x in arrays]
        results = jax.lax.map(lambda xs: primitive.bind(*xs, **options), flat, batch_size=together)
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)

    return mlir.lower_fun(looped, primitive.multiple_results)(context, *operands)
