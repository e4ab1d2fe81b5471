"""What the traces of a function show about its use of integers and booleans."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from kmjax._tracing.programs import JAX_FOLDER

# On integers these wrap, and on booleans they saturate. `or` is also the sum of booleans.
_PRODUCTS = {
    *("mul", "integer_pow", "square", "pow", "shift_left", "reduce_prod", "cumprod"),
    *("dot_general", "conv_general_dilated"),
}
ARITHMETIC = _PRODUCTS | {"add", "sub", "neg", "reduce_sum", "cumsum", "scatter-add"}
# JAX adds or omits these steps by type, as `floor` does nothing to an integer.
_INCIDENTAL = {
    *("convert_element_type", "broadcast_in_dim", "copy", "abs", "floor", "ceil", "round"),
    *("is_finite", "ne", "not", "stop_gradient"),
}
# JAX's steps for one operator on booleans or integers, and on floats.
_ALIASES = {"or": "add", "and": "mul"}
# A constant with more entries than this is a weight, and no scale or offset chosen by type.
_MOST_COMPARED = 4096
# Constants agree if they differ by a few roundings of float32, in which JAX divides integers.
_ROUNDING = 1e-6
# In 32 bits or more, sums and multiples up to this are taken to fit: indices are made of them.
_SMALL_FACTOR = 2**10


class _Step(NamedTuple):
    name: str
    constants: list[np.ndarray]


def _is_from_jax(jaxpr: Jaxpr) -> bool:
    return JAX_FOLDER in (jaxpr.debug_info.func_src_info or "")


def _is_whole_power(call: list[JaxprEqn]) -> bool:
    """Whether these are the steps by which JAX raises integers to integer powers."""
    return {"shift_right_logical", "mul"} <= {equation.primitive.name for equation in call}


def _steps(jaxpr: Jaxpr, known: dict[Any, Any]) -> Iterator[_Step]:
    """The work of a program. `known` holds the values of its constants."""
    # The steps of one inlined call of JAX's share their traceback.
    for _, group in itertools.groupby(jaxpr.eqns, lambda x: id(x.source_info.traceback)):
        if _is_whole_power(call := list(group)):
            yield _Step("pow", [])
        else:
            yield from (step for equation in call for step in _steps_of(equation, known))


def constants_of(equation: JaxprEqn, known: dict[Any, Any]) -> list[np.ndarray] | None:
    """The constant operands of a step, or None if it is incidental and only passes them on."""
    values = (x.val if isinstance(x, Literal) else known.get(x) for x in equation.invars)
    constants = [np.asarray(value) for value in values if value is not None]
    if equation.primitive.name not in _INCIDENTAL:
        return constants
    if len(constants) == len(equation.invars) == 1:
        known[equation.outvars[0]] = constants[0]
    return None


def _steps_of(equation: JaxprEqn, known: dict[Any, Any]) -> Iterator[_Step]:
    """The work of one equation. A compiled function of JAX's own counts as one step."""
    if (constants := constants_of(equation, known)) is None:
        return
    name, inner = equation.primitive.name, list(jaxprs_in_params(equation.params))
    if name == "jit" and _is_from_jax(inner[0]):
        yield _Step(equation.params["name"], constants)
    else:
        yield _Step(_ALIASES.get(name, name), [] if name == "pow" else constants)
        for program in inner:
            yield from _steps(program, {})


def small_constants(program: ClosedJaxpr) -> dict[Any, Any]:
    """The values of those constants of a program that can be compared."""
    return {
        var: value
        for var, value in zip(program.jaxpr.constvars, program.consts, strict=True)
        if not isinstance(value, jax.core.Tracer)
        and value.size <= _MOST_COMPARED
        and not jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
    }


def _work(program: ClosedJaxpr) -> list[_Step]:
    return list(_steps(program.jaxpr, small_constants(program)))


def is_cast(narrow: np.ndarray, wide: np.ndarray) -> bool:
    """Whether the constant `narrow` is `wide`, rounded or wrapped into its type."""
    if narrow.shape != wide.shape:
        return False
    if jnp.issubdtype(narrow.dtype, jnp.inexact):
        with np.errstate(over="ignore"):
            rounded = wide.astype(narrow.dtype)
        return np.allclose(narrow.astype(float), rounded.astype(float), _ROUNDING, 0, True)
    with np.errstate(invalid="ignore"):
        cast = (wide if narrow.dtype == bool else wide.astype(np.int64)).astype(narrow.dtype)
    # An infinity stands where integers have the end of their range, as at the start of a maximum.
    return bool(np.all((narrow == cast) | (narrow.astype(wide.dtype) == wide) | np.isinf(wide)))


def is_same_work(narrow: ClosedJaxpr, wide: ClosedJaxpr) -> bool:
    """Whether two traces of a function, on points of two types, differ only in their types."""
    first, second = _work(narrow), _work(wide)
    outline = lambda steps: [(step.name, len(step.constants)) for step in steps]
    return outline(first) == outline(second) and all(
        all(map(is_cast, a.constants, b.constants)) for a, b in zip(first, second, strict=True)
    )


def _uses(jaxpr: Jaxpr, inputs: list[int], dtypes: set[Any]) -> Iterator[JaxprEqn]:
    """The steps that compute from these inputs, as long as the results stay in one of `dtypes`."""
    reached = {jaxpr.invars[i] for i in inputs}
    stays = lambda var: getattr(var.aval, "dtype", None) in dtypes
    for equation in jaxpr.eqns:
        operands = equation.invars
        used = [i for i, x in enumerate(operands) if not isinstance(x, Literal) and x in reached]
        if not used:
            continue
        if results := list(filter(stays, equation.outvars)):
            reached.update(results)
            yield equation
        for inner in jaxprs_in_params(equation.params):
            # Loops and branches pass their operands on in other orders.
            any_order = [i for i, var in enumerate(inner.invars) if stays(var)]
            yield from _uses(inner, used if equation.primitive.name == "jit" else any_order, dtypes)


def may_wrap(jaxpr: Jaxpr, inputs: list[int]) -> bool:
    """Whether the program does arithmetic on these inputs in their own types."""
    own = {jaxpr.invars[i].aval.dtype for i in inputs}  # type: ignore[attr-defined]
    # JAX sums small unsigned integers in wide ones, whose differences wrap too.
    sums = {np.dtype(np.uint32), np.dtype(np.uint64)} if any(t.kind == "u" for t in own) else set()

    def wraps(step: Any) -> bool:
        name, dtype = step.primitive.name, step.outvars[0].aval.dtype
        if dtype not in own:
            return name in ("sub", "neg")
        if dtype.kind == "i" and dtype.itemsize >= 4:
            factors = [np.abs(x.val).max() for x in step.invars if isinstance(x, Literal)]
            is_small = name == "mul" and any(factor <= _SMALL_FACTOR for factor in factors)
            return name in _PRODUCTS and not is_small
        return name in ARITHMETIC or (name == "or" and dtype == np.bool)

    return any(map(wraps, _uses(jaxpr, inputs, own | sums)))


def negates_bits(jaxpr: Jaxpr, inputs: list[int]) -> bool:
    """Whether the program applies `~` to these inputs, which has another result in other types."""
    own = {jaxpr.invars[i].aval.dtype for i in inputs}  # type: ignore[attr-defined]
    return any(step.primitive.name == "not" for step in _uses(jaxpr, inputs, own))
