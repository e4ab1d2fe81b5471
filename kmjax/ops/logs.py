"""The logarithm of a Gram matrix."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import as_batches
from kmjax.core.kernel import Kernel, as_kernel, embed_pair, ready
from kmjax.numerics.checks import operation, require_rows
from kmjax.ops.dense import require_dense


def log_gram(k: Kernel, X: Any, Y: Any = None) -> Array:
    """`log(gram(k, X, Y))`, also where the kernel itself would underflow or overflow.

    It is `-inf` where the kernel is 0, and a negative value is an error.
    """
    return _log_gram(as_kernel(k), *as_batches(X, Y))


@operation
def _log_gram(k: Kernel, X: Any, Y: Any) -> Array:
    require_dense(X, Y)
    k = ready(k)
    K = k.log_block(*embed_pair(k, X, Y))
    negative = K.mantissa < 0
    require_rows(
        ~negative.any(axis=1),
        "log_gram needs a positive kernel, but row {} of its matrix holds {:.6g}. Use km.gram.",
        jnp.min(jnp.where(negative, K.value(), 0), axis=1, initial=0),
    )
    return K.log()
