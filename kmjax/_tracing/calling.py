"""Calling a user's function on points, through its one trace for their type."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.holding import Function, Static
from kmjax._runtime.island import on_island
from kmjax._runtime.precision import float_type, holds_code, in_working_precision
from kmjax._runtime.slots import blanked, has_slot, with_traces
from kmjax._runtime.tiling import count, take
from kmjax._tracing.programs import equations
from kmjax._tracing.signatures import Call, Signature
from kmjax._tracing.traces import runs_in_float32
from kmjax.data.batches import Batch, Padded, is_padded
from kmjax.data.fields import is_retyped, origins_of, without_origins
from kmjax.data.points import Points, as_points, require_fits_float32

T = TypeVar("T")


def apply(
    fn: Callable[..., T], *points: Points, given: tuple[Any, ...] = (), sampler: bool = False
) -> T:
    """`fn(*given, *points)`, which means what it does in plain JAX on the points as they came.

    Draws depend on their type, so a function that makes any keeps the type of the user's program.
    For a `sampler`, any draws will do.
    """
    function: Any = fn if holds_code(fn) else Function(Static(fn))
    if has_slot(function):
        shell, source = with_traces(function, None), function._traces
    else:
        shell, source = blanked(function)
    with_flags = lambda x: Padded(x.values, without_origins(x.mask).astype(bool))
    points = jax.tree.map(lambda x: with_flags(x) if is_padded(x) else x, points, is_leaf=is_padded)
    call = Call(*in_working_precision((shell, given), keep_16_bits=True), without_origins(points))
    program, constants = source.trace(Signature.of(call, _origins(points), sampler))
    return program(constants, [x for x in jax.tree.leaves(call) if eqx.is_array(x)])


def _origins(points: Points) -> list[tuple[Any, ...]]:
    """The types that each array of the points came in. A mask has none, and stays as it is."""
    found: list[tuple[Any, ...]] = []
    for x in jax.tree.leaves(points, is_leaf=lambda x: is_retyped(x) or is_padded(x)):
        found += [*_origins(x.values), ()] if is_padded(x) else [origins_of(x)]
    return found


def points_for(fn: Callable[[Points], Any], X: Batch) -> Points:
    """`as_points(X)` for a function of one point, which may have to take them in float32."""
    points = as_points(X)
    if on_island.value and count(X):
        program = jax.make_jaxpr(fn)(take(points, 0))
        if runs_in_float32(equations(program.jaxpr)):
            require_fits_float32(X)
    return points


def scalar(value: Any, what: str, remedy: str) -> Array:
    """The result of a user's function, checked to be one real number."""
    shapes = jax.tree.map(jnp.shape, value)
    if shapes != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"{what} must return one real number, but returned shape {shapes}. {remedy}"
        )
    return jnp.asarray(value, float_type())
