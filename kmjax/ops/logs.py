"""The logarithm of a Gram matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import require_rows
from kmjax.data.batches import Batch
from kmjax.kernel import Kernel, as_kernel, on_plans
from kmjax.ops.dense import dense_batches
from kmjax.plans.base import Plan, embed_pair


def log_gram(k: Kernel, X: Any, Y: Any = None) -> Array:
    """`log(gram(k, X, Y))`, also where the kernel itself would underflow or overflow.

    It is `-inf` where the kernel is 0, and a negative value is an error.
    """
    return _log_gram(as_kernel(k), *dense_batches(X, Y, copies=2))


@on_plans
def _log_gram(plan: Plan, X: Batch, Y: Batch | None) -> Array:
    K = plan.log_block(*embed_pair(plan, X, Y))
    negative = K.mantissa < 0
    require_rows(
        ~negative.any(axis=1),
        "log_gram needs a positive kernel, but row {} of its matrix holds {:.6g}. Use km.gram.",
        jnp.min(jnp.where(negative, K.value(), 0), axis=1, initial=0),
    )
    return K.log()
