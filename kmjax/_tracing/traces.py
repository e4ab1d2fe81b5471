"""The trace of a user's function as a program that runs. Equal traces share one."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from kmjax._runtime import precision
from kmjax._runtime.operations import NAME_PREFIX
from kmjax._runtime.precision import float_type, in_working_precision, is_single, to_device
from kmjax._runtime.slots import Trace, occasion
from kmjax._runtime.transforms import full_precision
from kmjax._tracing.keys import Reading
from kmjax._tracing.programs import Closed
from kmjax._tracing.replay import replay

# In a trace, these are the names of a function, and of one that runs in float32 in float64 work.
_NAME, _IN_FLOAT32 = NAME_PREFIX + "function", NAME_PREFIX + "function_in_float32"

_programs: weakref.WeakValueDictionary[Any, "Program"] = weakref.WeakValueDictionary()


class Traced(NamedTuple):
    """A closed program, the structure of its result, and the `origins` for its replay."""

    program: Any
    structure: Any
    reading: Reading
    origins: tuple[Any, ...]


class Program:
    """A trace as a function of its constants and its inputs. Compiled code is keyed on it."""

    def __init__(self, traced: Traced, in_float32: bool):
        self._structure, self._in_float32 = traced.structure, in_float32
        jaxpr, origins = traced.program.jaxpr, (None,) * len(traced.program.consts) + traced.origins
        avals = [x.aval for x in (*jaxpr.constvars, *jaxpr.invars)]
        is_replayed = any(x is not None and (x.itemsize < 4 or not is_single()) for x in origins)
        widened = lambda aval, origin: aval.update(dtype=float_type()) if origin else aval
        self._avals = list(map(widened, avals, origins)) if is_replayed else avals

        def run(*arrays: Array) -> list[Array]:
            constants, inputs = arrays[: len(jaxpr.constvars)], arrays[len(jaxpr.constvars) :]
            if is_replayed:
                return replay(Closed(jaxpr, constants), inputs, traced.origins)
            return jax.core.eval_jaxpr(jaxpr, constants, *inputs)

        # The new program holds none of the constants, and so does not keep them alive.
        program = jax.make_jaxpr(run)(*self._avals)
        function = lambda *arrays: jax.core.eval_jaxpr(program.jaxpr, program.consts, *arrays)
        if any(step.primitive.name == "custom_vjp_call" for step in traced.reading.steps):
            function = _with_precise_pullback(function)
        function.__name__ = _IN_FLOAT32 if in_float32 else _NAME
        self._function = jax.jit(function)

    def __call__(self, constants: Sequence[Array], inputs: Sequence[Array]) -> Any:
        with occasion(0), precision.in_float32() if self._in_float32 else contextlib.nullcontext():
            results = self._function(*map(_cast, (*constants, *inputs), self._avals))
        return self._structure.unflatten(in_working_precision(results, keep_16_bits=True))


def _with_precise_pullback(function: Callable[..., Any]) -> Any:
    """`function`, with full-precision matmuls in backward rules, which JAX traces much later."""
    wrapped = jax.custom_vjp(function)
    pull_back = full_precision(lambda pull, cotangents: pull(cotangents))
    wrapped.defvjp(full_precision(functools.partial(jax.vjp, function)), pull_back)
    return lambda *arrays: wrapped(*arrays)


def _cast(x: Array, aval: Any) -> Array:
    return x if x.dtype == aval.dtype else jax.lax.convert_element_type(x, aval.dtype)


def shared_trace(traced: Traced, in_float32: bool = False) -> Trace:
    """The constants of a trace, and its program, which is that of an equal one if there is any."""
    key = traced.reading.key, traced.structure, traced.origins, is_single(), in_float32
    if (program := _programs.get(key)) is None:
        program = _programs[key] = Program(traced, in_float32)
    return Trace(program, tuple(map(to_device, traced.program.consts)))


def runs_in_float32(steps: Iterable[Any]) -> bool:
    """Whether any of these steps is a function that takes float32 inside float64 work."""
    return any(x.primitive.name == "jit" and x.params["name"] == _IN_FLOAT32 for x in steps)
