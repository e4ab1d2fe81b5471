"""The points with the largest kernel values, without the whole matrix."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from kmjax._runtime.checks import checked, require
from kmjax._runtime.devices import spread_over
from kmjax._runtime.limits import positive_integer, require_memory
from kmjax._runtime.operations import operation
from kmjax._runtime.policy import rows_held
from kmjax._runtime.tiling import count
from kmjax.data.batches import as_batch
from kmjax.data.streams import Stream
from kmjax.kernel import Kernel, as_kernel, set_up
from kmjax.ops.passes import blocks


class Nearest(NamedTuple):
    """The kernel values and the numbers of the points, each (queries, top), largest first."""

    values: Array
    indices: Array


@checked
def nearest(k: Kernel, queries: Any, X: Any, top: int = 10, *, mesh: Mesh | None = None) -> Nearest:
    """For each of the `queries`, the `top` points of `X` where the kernel is largest.

    Of equal values, the earlier point comes first.

    Args:
        k: any kernel.
        queries: a batch.
        X: a batch or a `Stream`, which is read once.
        top: how many points to give for each query.
        mesh: its devices share the points of `X`.

    Examples:
        >>> km.nearest(km.RBF(), [0.9], [0.0, 1.0, 2.0, 3.0], top=2).indices.tolist()
        [[1, 0]]
    """
    k, queries, top = as_kernel(k), as_batch(queries), positive_integer(top, "top")
    if not isinstance(X, Stream):
        _require_enough(count(X := as_batch(X)), top)
    require_memory(shape := (count(queries), top), "The result", "Lower top.", copies=6)
    best, total = Nearest(jnp.full(shape, -jnp.inf), jnp.zeros(shape, int)), 0
    with spread_over(mesh):
        for part, block in blocks(set_up(k), X, queries, mesh, rows_held(count(queries))):
            best = _merged(best, block, np.int32(part.start), np.int32(part.length))
            total += part.length
    _require_enough(total, top)
    return best


def _require_enough(total: int, top: int) -> None:
    if total < top:
        raise ValueError(f"top is {top}, but X has only {total} points. Lower top.")


@operation
def _merged(best: Nearest, block: Array, start: np.int32, length: np.int32) -> Nearest:
    """The best so far, with the first `length` rows of a block of points from `start` on."""
    is_real = jnp.arange(len(block)) < length
    is_nan = jnp.isnan(block) & is_real[:, None]
    if block.size:
        point, query = jnp.divmod(is_nan.argmax(), block.shape[1])
        message = "The kernel is NaN between query {} and point {}. Drop or fill what holds NaN."
        require(~is_nan, message, query, start + point)
    top, values = best.values.shape[1], jnp.where(is_real, block.T, -jnp.inf)
    values, places = jax.lax.top_k(jnp.hstack([best.values, values]), top)
    earlier = jnp.take_along_axis(best.indices, jnp.minimum(places, top - 1), axis=1)
    return Nearest(values, jnp.where(places < top, earlier, start + places - top))
