"""The check on the entries of a point that a log-density uses as indices.

JAX clamps an index that is too large, and wraps a negative one, both in silence. So the traced
log-density is run again, with a change to whatever such an index has looked up. If the value
changes too, the point is at fault. A label such as -100 that is masked out passes.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal

from kmjax._runtime.checks import require
from kmjax._runtime.programs import CALLS, bind, carried_operands, opened
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import any_mapped
from kmjax.data.calling import equations
from kmjax.data.points import Points

_LOOK_UPS = {"gather", "dynamic_slice"}
# A value has changed if it moves by more than this share, which round-off cannot explain.
_LEAST_CHANGE = 1e-5


class _Value(NamedTuple):
    array: Any
    from_point: bool = False  # Whether it was computed from the point.
    unwrapped: Any = None  # An index as it was before negative entries were wrapped, if it is one.


def require_in_range(
    log_prob: Callable[[Points], Array], X: Points, tile_rows: Callable[[Points], int]
) -> None:
    """Fail if the value at a point of `X` depends on an index in it that is out of range."""
    if not count(X):
        return
    program = jax.make_jaxpr(log_prob)(take(X, 0))
    look_ups = (step for step in equations(program.jaxpr) if step.primitive.name in _LOOK_UPS)
    if all(isinstance(index, Literal) for step in look_ups for index in step.invars[1:]):
        return

    def run(x: Points, change: Array) -> tuple[Array, Array]:
        (value,), has_strayed = _run(program, [_Value(a, True) for a in jax.tree.leaves(x)], change)
        return value.array, has_strayed

    def is_affected(x: Points) -> Array:
        before, after = jax.lax.map(lambda change: run(x, change)[0], jnp.array([False, True]))
        return jnp.abs(after - before) > _LEAST_CHANGE * (1 + jnp.abs(before))

    over_points = lambda fn: map_tiles(jax.vmap(fn), X, tile_rows(X))
    has_strayed = over_points(lambda x: run(x, jnp.array(False))[1])
    bad = jax.lax.cond(
        any_mapped(has_strayed.any()), lambda: over_points(is_affected), lambda: has_strayed
    )
    require(
        ~bad,
        "The point at row {} lies outside the model's support: as an index, it is out of range. "
        "Labels count from 0, and none is negative. To clamp on purpose, use jnp.clip.",
        jnp.argmax(bad),
    )


def _run(program: Any, arguments: Sequence[_Value], change: Array) -> tuple[list[_Value], Array]:
    """Run a jaxpr, changing what stray indices look up if `change`. Also says if there are any."""
    jaxpr, constants = opened(program)
    values = dict(
        zip([*jaxpr.constvars, *jaxpr.invars], [*map(_Value, constants), *arguments], strict=True)
    )
    read = lambda atom: _Value(atom.val) if isinstance(atom, Literal) else values[atom]
    makers, has_strayed = (
        {step.outvars[0]: step for step in jaxpr.eqns if step.outvars},
        jnp.array(False),
    )
    for step in jaxpr.eqns:
        name, operands = step.primitive.name, list(map(read, step.invars))
        from_point = any(x.from_point for x in operands)
        if from_point and name in (*CALLS, "scan", "cond"):
            results, strayed = _run_inner(step, operands, change)
            has_strayed |= strayed
        else:
            arrays = bind(step, [x.array for x in operands])
            results = [_Value(x, from_point) for x in arrays]
            if name in _LOOK_UPS and any(x.from_point for x in operands[1:]):
                is_stray = _is_stray(step, operands)
                results[0] = _Value(_changed(arrays[0], is_stray & change), True)
                has_strayed |= is_stray.any()
            elif from_point and _wraps_an_index(step, makers):
                results[0] = results[0]._replace(unwrapped=operands[1].array)
            elif any(x.unwrapped is not None for x in operands) and jnp.issubdtype(
                arrays[0].dtype, jnp.integer
            ):
                results[0] = results[0]._replace(unwrapped=bind(step, _unwrapped(operands))[0])
        values.update(zip(step.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars)), has_strayed


def _changed(x: Array, where: Array) -> Array:
    """`x` with other values at these entries, such that no sum or difference of them stays."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.where(where, x + 1 + jnp.abs(x), x)
    return (
        jnp.where(where, x ^ jnp.ones_like(x), x)
        if jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
        else x
    )


def _unwrapped(operands: Sequence[_Value]) -> list[Any]:
    return [x.array if x.unwrapped is None else x.unwrapped for x in operands]


def _wraps_an_index(step: Any, makers: dict[Any, Any]) -> bool:
    """Whether a step is the `i + n if i < 0 else i` with which JAX prepares an index."""
    if step.primitive.name != "select_n" or any(isinstance(x, Literal) for x in step.invars):
        return False
    test, index, wrapped = (makers.get(step.invars[0]), step.invars[1], makers.get(step.invars[-1]))
    if (
        test is None
        or wrapped is None
        or (test.primitive.name, wrapped.primitive.name) != ("lt", "add")
    ):
        return False
    return test.invars[0] is index


def _is_stray(step: Any, operands: Sequence[_Value]) -> Array:
    """For each entry that a step looks up, whether its index was out of range."""
    shape, indices = jnp.shape(operands[0].array), _unwrapped(operands[1:])
    if step.primitive.name == "dynamic_slice":
        ends = zip(indices, shape, step.params["slice_sizes"], strict=True)
        return jnp.stack([(i < 0) | (i > length - size) for i, length, size in ends]).any()
    modes = jax.lax.GatherScatterMode
    outside = lambda i: bind(
        step, [jnp.zeros(shape, bool), i], mode=modes.FILL_OR_DROP, fill_value=True
    )[0]
    if step.params["mode"] in (modes.CLIP, modes.FILL_OR_DROP):
        # The user has chosen what happens past the end, so only the wrap is silent.
        return outside(indices[0]) & ~outside(operands[1].array)
    return outside(indices[0])


def _run_inner(step: Any, operands: list[_Value], change: Array) -> tuple[list[_Value], Array]:
    """`_run` for a call, a scan or a branch."""
    options, name = step.params, step.primitive.name
    if name in CALLS:
        return _run(options[CALLS[name]], operands, change)

    def body(program: Any, like: list[_Value], arrays: Sequence[Any]) -> tuple[list[Array], Array]:
        given = [_Value(array, x.from_point) for array, x in zip(arrays, like, strict=True)]
        results, has_strayed = _run(program, given, change)
        return [jnp.asarray(x.array) for x in results], has_strayed

    arrays = [x.array for x in operands]
    if name == "cond":
        branches = [lambda b=b: body(b, operands[1:], arrays[1:]) for b in options["branches"]]
        results, has_strayed = jax.lax.switch(arrays[0], branches)
    else:
        start, stop, _ = carried_operands(step).indices(len(operands))
        carried = stop - start
        like = [
            x._replace(from_point=x.from_point or 0 <= i - start < carried)
            for i, x in enumerate(operands)
        ]

        def turn(carry: list[Array], items: list[Array]) -> tuple[list[Array], Any]:
            results, strayed = body(options["jaxpr"], like, [*arrays[:start], *carry, *items])
            return results[:carried], (results[carried:], strayed)

        carry, items = arrays[start : start + carried], arrays[start + carried :]
        carry, (stacked, flags) = jax.lax.scan(
            turn, carry, items, options["length"], options["reverse"]
        )
        results, has_strayed = [*carry, *stacked], flags.any()
    return [_Value(x, True) for x in results], has_strayed
