"""The views that kernels take of a batch: as vectors, or as the points a user's function sees."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.distances import Coordinates
from kmjax._runtime.checks import require
from kmjax._runtime.precision import (
    USE_X64,
    Wide,
    callers_type,
    float_type,
    floats,
    is_single,
    rounded_to,
)
from kmjax.data.batches import Batch, Padded
from kmjax.data.fields import Retyped, Table, Unusable, is_field, origins_of, without_origins

# A batch whose fields are arrays, bare or `Retyped`, or one point of such a batch.
Points = Any


def _side_by_side(arrays: Sequence[Array]) -> Array:
    return jnp.concatenate([x.reshape(len(x), math.prod(x.shape[1:])) for x in arrays], axis=1)


def _join(
    parts: list[Coordinates], join: Callable[[Sequence[Array]], Array] = _side_by_side
) -> Coordinates:
    high = join([part.high for part in parts])
    if all(part.low is None for part in parts):
        return Coordinates(high)
    return Coordinates(high, join([jnp.zeros_like(x) if low is None else low for x, low in parts]))


def _split_wide(x: Array) -> Coordinates:
    """A float64 array as two float32 ones. With x64 off, only `lax` leaves its type alone."""
    high = rounded_to(x, jnp.float32)
    low = jax.lax.convert_element_type(jax.lax.stop_gradient(jax.lax.sub(x, high)), jnp.float32)
    return Coordinates(jax.lax.convert_element_type(x, jnp.float32), jnp.nan_to_num(low))


def _split(field: Any) -> Coordinates:
    if isinstance(field, Unusable):
        raise ValueError(field.reason)
    if isinstance(field, Table):
        return _join([_split(block) for block in field.blocks], field.join)
    if isinstance(field, Retyped):
        return _split(field.value)
    if isinstance(field, Wide):
        return _split_wide(field.value) if is_single() else Coordinates(field.value)
    if jnp.issubdtype(field.dtype, jnp.integer) and field.dtype.itemsize >= float_type().itemsize:
        top, rest = (part.astype(float_type()) for part in (field - (field & 4095), field & 4095))
        high = field.astype(float_type())
        return Coordinates(high, (top - high) + rest)
    return Coordinates(field.astype(float_type()))


def coordinates(X: Batch | Coordinates) -> Coordinates:
    """Each point as one float vector, with the digits that its differences need."""
    if isinstance(X, Coordinates):
        return X
    fields = jax.tree.leaves(X, is_leaf=lambda x: is_field(x) or isinstance(x, Padded))
    if any(isinstance(field, Padded) for field in fields):
        raise TypeError(
            "This kernel takes vectors, not padded sequences. Map them to features first, as in "
            "km.warp(km.RBF(), fisher)."
        )
    return _join([_split(field) for field in fields])


def vectors(X: Batch) -> Array:
    """Each point as one float vector, shape (n, d)."""
    return coordinates(X).high


def _require_resolved(high: Array, low: Array) -> None:
    """Fail if rounding moved the points by a real part of their spread."""
    if not high.size:
        return
    offsets = (high - high[0]) + (low - low[0])
    spread = jnp.nanmax(offsets, axis=0) - jnp.nanmin(offsets, axis=0)
    lost, size = jnp.abs(low).max(axis=0), jnp.nanmax(jnp.abs(high), axis=0)
    blurred = (lost > 1e-3 * spread) & (spread > 1e-12 * size)
    bad = blurred | ((lost >= 0.5) & (size > 10 * spread))
    require(
        ~bad,
        "Rounding to float32 moves points near {:.10g} by up to {:.2g}, too much for their "
        f"spread. {USE_X64}, or subtract an offset from the data first.",
        jnp.where(bad, size, 0).max(),
        jnp.where(bad, lost, 0).max(),
    )


def require_fits_float32(X: Batch) -> None:
    """In float64 work, fail where a float32 program would refuse to round these points."""
    for leaf in jax.tree.leaves(X):
        if leaf.dtype == np.float64:
            high, low = _split_wide(leaf)
            assert low is not None
            _require_resolved(high, low)


def _whole_type(table: Table) -> np.dtype | None:
    """The type of integer or boolean that holds every column of `table`, if there is one."""
    types = [leaf.dtype for leaf in jax.tree.leaves(table)]
    if any(jnp.issubdtype(dtype, jnp.floating) for dtype in types):
        return None
    common = np.result_type(*types)
    return common if common.kind != "f" and common.itemsize <= float_type().itemsize else None


def _in_place_of(field: Any, array: Array) -> Array | Retyped:
    """`array`, `Retyped` if the field came in a narrower type, or as whole numbers."""
    held = lambda dtype: float_type() if dtype == np.float64 else dtype
    origins = tuple(dict.fromkeys(map(held, origins_of(field))))
    return array if origins == (array.dtype,) else Retyped(array, origins)


def needs_float64(X: Batch) -> bool:
    """Whether a float32 program would round some of these points for a user's function."""
    is_long = lambda x: x.dtype.itemsize >= (8 if jnp.issubdtype(x.dtype, jnp.floating) else 4)
    return is_single() and any(map(is_long, jax.tree.leaves(X)))


def as_points(X: Batch) -> Points:
    """The batch as a pytree of arrays, for `calling.apply`. Call it once, in `embed`."""

    def bare(field: Any) -> Array:
        high, low = _split(field)
        if low is not None and is_single():
            _require_resolved(high, low)
        if isinstance(field, Table) and (whole := _whole_type(field)) is not None:
            return field.join([block.astype(whole) for block in without_origins(field.blocks)])
        return high if is_field(value := without_origins(field)) else value

    return jax.tree.map(lambda field: _in_place_of(field, bare(field)), X, is_leaf=is_field)


def as_float_points(X: Batch) -> Points:
    """`as_points`, with integers and booleans as floats, in which to differentiate."""
    real = lambda x: _in_place_of(x, floats(without_origins(x)))
    return jax.tree.map(real, as_points(X), is_leaf=is_field)


def coarsest_type(*batches: Batch) -> np.dtype:
    """The float type in which to compare some batches: the caller's, or one's own if narrower."""

    def own(X: Batch) -> np.dtype:
        types = (x for field in jax.tree.leaves(X, is_leaf=is_field) for x in origins_of(field))
        real = (dtype for dtype in types if jnp.issubdtype(dtype, jnp.floating))
        return max(real, key=width, default=callers_type())

    width = lambda dtype: dtype.itemsize
    return min([callers_type(), *map(own, batches)], key=width)


def holds_nan(X: Points) -> Array:
    """For each point, whether it holds NaN."""
    flags = [jnp.isnan(x).any(axis=range(1, x.ndim)) for x in jax.tree.leaves(X)]
    return jnp.stack(flags).any(axis=0)
