"""The checks on the whole numbers that a user's function computes from a point.

JAX clamps an index that is too large, wraps a negative one, encodes a stray label as zeros, and
wraps a sum or a product that overflows, all in silence. So the traced function is run again, with a
change to each result of such a step. If its value changes too, the point is at fault. A label such
as -100 that is masked out passes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

from kmjax._runtime.checks import require
from kmjax._runtime.precision import USE_X64, float_type, is_single
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import any_mapped
from kmjax._tracing.programs import (
    CALLS,
    Closed,
    bind,
    carried_operands,
    equations,
    evaluate,
    opened,
    rows_per_pass,
)
from kmjax.data.points import Points

_ARITHMETIC = {
    *("add", "sub", "neg", "reduce_sum", "cumsum", "scatter-add", "mul", "integer_pow", "square"),
    *("pow", "shift_left", "reduce_prod", "cumprod", "dot_general", "conv_general_dilated"),
}
_LOOK_UPS = {"gather", "dynamic_slice"}
# By convention this label is to be ignored, which `one_hot` does by itself.
_IGNORED_LABEL = -100
# A value has changed if it moves by more than this share, which round-off cannot explain.
_LEAST_CHANGE = 1e-5
# Parameters that are 0 are also tried at this ordinary size, unless they number more than a
# regression's. A network's are not all 0, and each trial costs a pass through it.
_NUDGE, _MOST_NUDGED = 0.1, 2**16


class _Value(NamedTuple):
    array: Any
    from_point: bool = False  # Whether it was computed from the point.
    unwrapped: Any = None  # An index as it was before negative entries were wrapped, if it is one.


class _Fault(NamedTuple):
    """One way for a step to go wrong in silence.

    Attributes:
        is_possible: whether it can happen in a program, which is quick to tell.
        find: for each entry of a step's result, whether it happened. None if it cannot there.
    """

    is_possible: Callable[[Jaxpr], bool]
    find: Callable[[Any, Sequence[_Value], Array], Array | None]


def require_in_range(fn: Callable[[Points], Any], X: Points, domain: str) -> None:
    """Fail if `fn` at a point of `X` depends on an index or an integer that is out of range.

    `domain` names what a point with a stray index lies outside of.
    """
    if not count(X):
        return
    program = jax.make_jaxpr(fn)(take(X, 0))
    messages = {
        _STRAY_INDEX: f"The point at row {{}} lies outside {domain}: as an index, it is out of "
        "range. Labels count from 0, and none is negative. To clamp on purpose, use jnp.clip.",
        _OVERFLOW: "The function needs whole numbers, and its arithmetic on them overflows at row "
        "{}. Convert those that are no index before computing, as in x.astype(float). To wrap on "
        f"purpose, use uint32.{f' {USE_X64} for 64 bits.' if is_single() else ''}",
    }
    for fault, message in messages.items():
        if (bad := _affected(program, X, fault)) is not None:
            require(~bad, message, jnp.argmax(bad))


def overflows(fn: Callable[[Points], Any], x: Points) -> Array | None:
    """Whether `fn` at one point depends on an integer that overflows. None if it cannot."""
    bad = _affected(jax.make_jaxpr(fn)(x), take(x, None), _OVERFLOW)
    return None if bad is None else bad[0]


def has_integers(X: Points) -> bool:
    """Whether some part of the points has an integer type."""
    return any(map(_is_whole, jax.tree.leaves(X)))


def _affected(program: Any, X: Points, fault: _Fault) -> Array | None:
    """For each point, whether the fault changes the result. None if no point can reach it."""
    if not fault.is_possible(program.jaxpr):
        return None
    reached = []

    def find(*args: Any) -> Array | None:
        if (flags := fault.find(*args)) is not None:
            reached.append(True)
        return flags

    def run(x: Points, change: Array, nudge: Array | None = None) -> tuple[list[Array], Array]:
        constants = program.consts if nudge is None else [_nudged(c, nudge) for c in program.consts]
        arguments = [_Value(a, True) for a in jax.tree.leaves(x)]
        values, occurs = _run(Closed(program.jaxpr, constants), arguments, find, change)
        return [jnp.asarray(value.array, float) for value in values], occurs

    def is_affected(x: Points) -> Array:
        # A parameter of 0 hides a fault from the value but not from the score, so it moves too.
        trials = tuple(jnp.array([[False, False, True, True], [False, True, False, True]]))
        if sum(np.size(constant) for constant in program.consts) > _MOST_NUDGED:
            trials = (jnp.array([False, True]),)
        results = jax.lax.map(lambda flags: run(x, *flags)[0], trials)
        return jnp.stack([_differ(*jnp.split(result, 2)).any() for result in results]).any()

    over_points = lambda fn: map_tiles(jax.vmap(fn), X, rows_per_pass(program))
    occurs = over_points(lambda x: run(x, jnp.array(False))[1])
    if not reached:
        return None
    return jax.lax.cond(any_mapped(occurs.any()), lambda: over_points(is_affected), lambda: occurs)


def _nudged(constant: Any, nudge: Array) -> Any:
    """A constant of a program, with its float zeros moved if `nudge`."""
    if not isinstance(constant, jax.core.Tracer) or constant.dtype != float_type():
        return constant
    return jnp.where(nudge & (constant == 0), _NUDGE, constant)


def _differ(before: Array, after: Array) -> Array:
    is_moved = jnp.abs(after - before) > _LEAST_CHANGE * jnp.abs(before)
    return is_moved | (jnp.isnan(before) != jnp.isnan(after))


def _run(
    program: Any, arguments: Sequence[_Value], find: Callable[..., Array | None], change: Array
) -> tuple[list[_Value], Array]:
    """Run a jaxpr, changing what `find` flags if `change`. Also says if it flags anything."""
    makers = {step.outvars[0]: step for step in opened(program)[0].eqns if step.outvars}
    occurrences = [jnp.array(False)]

    def on_step(step: Any, operands: list[_Value]) -> list[_Value]:
        from_point = any(x.from_point for x in operands)
        if from_point and step.primitive.name in (*CALLS, "scan", "cond") and not _is_one_hot(step):
            results, inside = _run_inner(step, operands, find, change)
            occurrences.append(inside)
            return results
        arrays = bind(step, [x.array for x in operands])
        results = [_Value(x, from_point) for x in arrays]
        if from_point and arrays and (flags := find(step, operands, arrays[0])) is not None:
            results[0] = _Value(_changed(arrays[0], flags & change), True)
            occurrences.append(flags.any())
        elif from_point and _wraps_an_index(step, makers):
            results[0] = results[0]._replace(unwrapped=operands[1].array)
        elif any(x.unwrapped is not None for x in operands) and _is_whole(arrays[0]):
            results[0] = results[0]._replace(unwrapped=bind(step, _unwrapped(operands))[0])
        return results

    results = evaluate(program, arguments, _Value, on_step)
    return results, functools.reduce(jnp.logical_or, occurrences)


def _is_whole(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def _changed(x: Array, where: Array) -> Array:
    """`x` with other values at these entries, such that no sum or difference of them stays."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return jnp.where(where, x + 1 + jnp.abs(x), x)
    if jnp.issubdtype(x.dtype, jnp.integer):
        # The last bit changes even a remainder, and the higher one changes a large number too.
        large = jnp.where(x >> 7 == 0, 0, (x >> 1) & ~jnp.ones_like(x))
        return jnp.where(where, x ^ (large | 1), x)
    return x ^ where if x.dtype == bool else x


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


def _is_one_hot(step: Any) -> bool:
    return step.primitive.name == "jit" and step.params["name"] == "_one_hot"


def _looks_up(jaxpr: Jaxpr) -> bool:
    steps = list(equations(jaxpr))
    indices = (x for step in steps if step.primitive.name in _LOOK_UPS for x in step.invars[1:])
    return any(map(_is_one_hot, steps)) or not all(isinstance(x, Literal) for x in indices)


def _lacks_class(step: Any, labels: Array, encoded: Array) -> Array:
    """Marks the first class of each label that `one_hot` has encoded as zeros."""
    (iota,) = (x for x in step.params["jaxpr"].eqns if x.primitive.name == "iota")
    axis = iota.params["dimension"]
    is_stray = ~encoded.any(axis) & (jnp.asarray(labels, float) != _IGNORED_LABEL)
    return jnp.expand_dims(is_stray, axis) & (bind(iota, [])[0] == 0)


def _is_stray(step: Any, operands: Sequence[_Value], result: Array) -> Array | None:
    """For each entry that a step looks up, whether its index was out of range."""
    if _is_one_hot(step):
        return _lacks_class(step, operands[0].array, result)
    if step.primitive.name not in _LOOK_UPS or not any(x.from_point for x in operands[1:]):
        return None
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


def _may_wrap(step: Any) -> bool:
    """Whether a step computes integers that may not fit.

    Long unsigned ones wrap on purpose, as in a hash, unless they are subtracted.
    """
    if not step.outvars or not _is_whole(result := step.outvars[0].aval):
        return False
    name, is_signed = step.primitive.name, jnp.issubdtype(result.dtype, jnp.signedinteger)
    if name == "convert_element_type":
        given = step.invars[0].aval
        return is_signed and _is_whole(given) and not np.can_cast(given.dtype, result.dtype)
    return name in _ARITHMETIC and (is_signed or result.dtype.itemsize < 4 or name == "sub")


def _counts_flags(step: Any, makers: dict[Any, Any]) -> bool:
    """Whether a step sums booleans, as those of a mask, in a type that holds any count."""
    if step.primitive.name not in ("reduce_sum", "cumsum") or isinstance(step.invars[0], Literal):
        return False
    source = step.invars[0]
    while source in makers and makers[source].primitive.name == "convert_element_type":
        if isinstance(source := makers[source].invars[0], Literal):
            return False
    return source.aval.dtype == bool and step.outvars[0].aval.dtype.itemsize >= 4


def _computes_integers(jaxpr: Jaxpr) -> bool:
    """Whether a program has such arithmetic, other than counts and JAX's work on an index."""
    makers = {step.outvars[0]: step for step in jaxpr.eqns if step.outvars}
    wrapped = {step.invars[-1] for step in jaxpr.eqns if _wraps_an_index(step, makers)}
    is_safe = lambda step: step.outvars[0] in wrapped or _counts_flags(step, makers)
    return any(
        (_may_wrap(step) and not is_safe(step))
        or any(map(_computes_integers, jaxprs_in_params(step.params)))
        for step in jaxpr.eqns
    )


def _has_overflowed(step: Any, operands: Sequence[_Value], result: Array) -> Array | None:
    """For each integer that a step computes, whether floats give a number far from it."""
    if not _may_wrap(step):
        return None
    name, arrays = step.primitive.name, [jnp.asarray(x.array) for x in operands]
    real = [x.astype(float) for x in arrays]
    if name == "convert_element_type":
        true = real[0]
    elif name == "shift_left":
        true = real[0] * jnp.exp2(real[1])
    elif name == "scatter-add":
        indices = step.params["dimension_numbers"]
        true = jax.lax.scatter_add(real[0], arrays[1], real[2], indices, mode=step.params["mode"])
    else:
        types = {"preferred_element_type", "out_dtype"} & step.params.keys()
        true = bind(step, real, **dict.fromkeys(types))[0]
    # A wrap moves a number by the whole range of its type, and rounding by far less.
    return ~(jnp.abs(true - result.astype(float)) < 2.0 ** (jnp.iinfo(result.dtype).bits - 1))


_STRAY_INDEX = _Fault(_looks_up, _is_stray)
_OVERFLOW = _Fault(_computes_integers, _has_overflowed)


def _run_inner(
    step: Any, operands: list[_Value], find: Callable[..., Array | None], change: Array
) -> tuple[list[_Value], Array]:
    """`_run` for a call, a scan or a branch."""
    options, name = step.params, step.primitive.name
    if name in CALLS:
        return _run(options[CALLS[name]], operands, find, change)

    def body(program: Any, like: list[_Value], arrays: Sequence[Any]) -> tuple[list[Array], Array]:
        given = [_Value(array, x.from_point) for array, x in zip(arrays, like, strict=True)]
        results, occurs = _run(program, given, find, change)
        return [jnp.asarray(x.array) for x in results], occurs

    arrays = [x.array for x in operands]
    if name == "cond":
        branches = [lambda b=b: body(b, operands[1:], arrays[1:]) for b in options["branches"]]
        results, occurs = jax.lax.switch(arrays[0], branches)
    else:
        start, stop, _ = carried_operands(step).indices(len(operands))
        carried = stop - start
        like = [
            x._replace(from_point=x.from_point or 0 <= i - start < carried)
            for i, x in enumerate(operands)
        ]

        def turn(carry: list[Array], items: list[Array]) -> tuple[list[Array], Any]:
            results, inside = body(options["jaxpr"], like, [*arrays[:start], *carry, *items])
            return results[:carried], (results[carried:], inside)

        carry, items = arrays[start : start + carried], arrays[start + carried :]
        carry, (stacked, flags) = jax.lax.scan(
            turn, carry, items, options["length"], options["reverse"]
        )
        results, occurs = [*carry, *stacked], flags.any()
    return [_Value(x, True) for x in results], occurs
