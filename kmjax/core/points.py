"""The views that kernels take of a batch: as vectors, or as the points a user's function sees."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import USE_X64, Padded, Table, Unusable, Wide, is_field
from kmjax.numerics.checks import require
from kmjax.numerics.distances import Coordinates
from kmjax.numerics.transforms import float_type

T = TypeVar("T")


def _join(parts: list[Coordinates]) -> Coordinates:
    flat = lambda x: x.reshape(len(x), math.prod(x.shape[1:]))
    high = jnp.concatenate([flat(part.high) for part in parts], axis=1)
    if all(part.low is None for part in parts):
        return Coordinates(high)
    lows = [jnp.zeros_like(high) if low is None else low for high, low in parts]
    return Coordinates(high, jnp.concatenate([flat(low) for low in lows], axis=1))


def _split(field: Any) -> Coordinates:
    if isinstance(field, Unusable):
        raise ValueError(field.reason)
    if isinstance(field, Table):
        return _join([_split(column) for column in field.columns])
    if isinstance(field, Wide):
        return Coordinates(field.high, field.low)
    if jnp.issubdtype(field.dtype, jnp.integer) and field.dtype.itemsize >= float_type().itemsize:
        top, rest = (part.astype(float_type()) for part in (field - (field & 4095), field & 4095))
        high = field.astype(float_type())
        return Coordinates(high, (top - high) + rest)
    return Coordinates(field.astype(float_type()))


def coordinates(X: Any) -> Coordinates:
    """Each point as one float vector, with the digits that its differences need."""
    fields = jax.tree.leaves(X, is_leaf=lambda x: is_field(x) or isinstance(x, Padded))
    if any(isinstance(field, Padded) for field in fields):
        raise TypeError(
            "This kernel takes vectors, not padded sequences. Map them to features first, as in "
            "km.warp(km.RBF(), fisher)."
        )
    return _join([_split(field) for field in fields])


def vectors(X: Any) -> Array:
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


def plain(X: Any) -> Any:
    """The batch as a pytree of bare arrays, for a user's function. Call it once, in `embed`."""

    def bare(field: Any) -> Array:
        high, low = _split(field)
        if low is not None:
            _require_resolved(high, low)
        if isinstance(field, Table) and not any(map(is_field, field.columns)):
            return jnp.column_stack(field.columns)
        return high if is_field(field) else field

    return jax.tree.map(bare, X, is_leaf=is_field)


def cast(points: Any, integers: type, booleans: type) -> Any:
    """Plain points with their integers and their booleans as these types. Masks stay boolean."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Padded):
            return Padded(jax.tree.map(leaf, x.values), x.mask.astype(bool))
        whole = jnp.issubdtype(x.dtype, jnp.integer)
        return x.astype(booleans if x.dtype == bool else integers if whole else float)

    return jax.tree.map(leaf, points, is_leaf=lambda x: isinstance(x, Padded))


def apply(fn: Callable[..., T], *points: Any) -> T:
    """`fn(*points)`, with integers and booleans passed as floats unless `fn` needs them whole.

    Integer arithmetic wraps and boolean sums saturate, both in silence, so floats come first. An
    index or a bit operation refuses floats while it is traced, and then gets integers.
    """
    attempts = [(float, float), (float, bool), (int, bool), (int, int)]
    by_types = {str(jax.tree.map(jnp.result_type, cast(points, *a))): a for a in attempts}
    *earlier, last = by_types.values()
    for attempt in earlier:
        try:
            return fn(*cast(points, *attempt))
        except (TypeError, IndexError, ValueError):
            continue
    return fn(*cast(points, *last))


def scalar(value: Any, what: str, remedy: str) -> Array:
    """The result of a user's function, checked to be one real number."""
    shapes = jax.tree.map(jnp.shape, value)
    if shapes != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"{what} must return one real number, but returned shape {shapes}. {remedy}"
        )
    return jnp.asarray(value, float_type())
