"""The points with the largest or the least kernel values, without the whole matrix."""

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
from kmjax._runtime.policy import policy
from kmjax._runtime.tiling import count
from kmjax.data.batches import Batch, as_batch
from kmjax.data.streams import Stream
from kmjax.kernel import Kernel, as_kernel, on_plans, set_up
from kmjax.kernels.hosting import host_plan
from kmjax.ops.passes import blocks
from kmjax.plans.base import Plan
from kmjax.plans.ranking import ranking

# A part of the points has at least this many, however many queries meet it.
_LEAST_ROWS = 256


class Nearest(NamedTuple):
    """The kernel values and the numbers of the points, each (queries, top), best first."""

    values: Array
    indices: Array


@checked
def nearest(
    k: Kernel,
    queries: Any,
    X: Any,
    top: int = 10,
    *,
    largest: bool = True,
    mesh: Mesh | None = None,
) -> Nearest:
    """For each of the `queries`, the `top` points of `X` where the kernel is largest.

    The order is that of the exact values, also where they round to 0, to the kernel's peak or to
    infinity. Of equal values, the earlier point comes first.

    Args:
        k: any kernel.
        queries: a batch.
        X: a batch or a `Stream`, which is read once.
        top: how many points to give for each query.
        largest: false for the least values, the least first.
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
    sign = 1 if largest else -1
    rows = max(policy().strip_entries // max(count(queries), 1), _LEAST_ROWS, top)
    with spread_over(mesh):
        k = set_up(k)
        for part, keys in blocks(k if host_plan(k).queries else _Keys(k), X, queries, mesh, rows):
            best = _merged(best, keys, np.int32(part.start), np.int32(part.length), sign)
            total += part.length
        _require_enough(total, top)
        return _with_values(k, queries, best, sign, mesh=mesh)


class _Keys(Kernel):
    """The keys by which the values of `kernel` are ranked."""

    kernel: Kernel

    def _plan(self) -> Plan:
        return ranking(self.kernel._plan()).keys


def _require_enough(total: int, top: int) -> None:
    if total < top:
        raise ValueError(f"top is {top}, but X has only {total} points. Lower top.")


@operation
def _merged(best: Nearest, keys: Array, start: np.int32, length: np.int32, sign: int) -> Nearest:
    """The best keys so far, with the first `length` rows of a block of points from `start` on."""
    if not keys.size:
        return best
    top = best.values.shape[1]
    keys, rows = _candidates(keys, length, sign, top)
    query, place = jnp.unravel_index(jnp.isnan(keys).argmax(), keys.shape)
    message = "The kernel is NaN between query {} and point {}. Drop or fill what holds NaN."
    require(~jnp.isnan(keys), message, query, start + rows[query, place])
    both = Nearest(jnp.hstack([best.values, keys]), jnp.hstack([best.indices, start + rows]))
    places = _places_of_best(both.values, top)
    return Nearest(*(jnp.take_along_axis(x, places, axis=1) for x in both))


def _places_of_best(keys: Array, top: int) -> Array:
    """The places of the `top` keys in each row. NaN counts as the best, and -0 as equal to 0."""
    keys = jax.lax.stop_gradient(keys)
    return jax.lax.top_k(jnp.select([jnp.isnan(keys), keys == 0], [jnp.inf, 0], keys), top)[1]


def _candidates(keys: Array, length: np.int32, sign: int, top: int) -> tuple[Array, Array]:
    """For each query, some of its signed keys and their rows, among them the best and any NaN.

    A selection costs far more for each entry than a maximum. So the rows are cut into runs, and
    only the `top` runs with the greatest maxima are kept.
    """
    total, queries = keys.shape
    size = 1 << (total // top).bit_length() // 2
    runs = keys[: total - total % size].reshape(-1, size, queries)
    maxima = runs.max(axis=1) if sign > 0 else -runs.min(axis=1)
    whole = length // size
    maxima = jnp.where(jnp.arange(len(runs)) < whole, maxima.T, -jnp.inf)
    best = jnp.sort(_places_of_best(maxima, min(top, len(runs))))
    # The run in which the real rows end is always kept, and so must not come twice.
    best = jnp.hstack([jnp.where(best < whole, best, len(runs) + 1), jnp.full((queries, 1), whole)])
    rows = (best[:, :, None] * size + jnp.arange(size)).reshape(queries, -1)
    found = keys[jnp.minimum(rows, total - 1), jnp.arange(queries)[:, None]]
    return jnp.where(rows < length, sign * found, -jnp.inf), rows


@on_plans
def _with_values(plan: Plan, queries: Batch, best: Nearest, sign: int) -> Nearest:
    is_finite = jnp.isfinite(best.values).all(axis=1)
    if is_finite.size:
        message = "The kernel overflows at query {}, so the order is unknown. Scale the points."
        require(is_finite, message, is_finite.argmin())
    return best._replace(values=ranking(plan).values(sign * best.values.T, queries).T)
