"""Reading and running traced programs step by step."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from kmjax._runtime.policy import policy

# The parameter that holds the body of each kind of call.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
LAYERS = "dot_general", "conv_general_dilated"
JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
KMJAX_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr of a program, open or closed, and its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def file_of(jit: JaxprEqn) -> str:
    """The file that defines the function of a `jit` step. One that has none counts as JAX's."""
    return jit.params["jaxpr"].jaxpr.debug_info.func_filename or JAX_FOLDER


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every step of a traced program, those inside its calls and loops too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def rows_per_pass(program: Any, entries: int = 0) -> int:
    """How many points to take at a time through the closed `program` of one point.

    Each keeps so many `entries` beside its activations. A program with more weights takes more
    points, since each pass reads them all.
    """
    results: list[Any] = [
        x.outvars[0].aval for x in equations(program.jaxpr) if x.primitive.name in LAYERS
    ]
    room = max(policy().pass_entries, sum(math.prod(np.shape(x)) for x in program.consts))
    rows = room // max(entries + sum(math.prod(x.shape) for x in results), 1)
    return min(max(rows, 1), policy().tile_rows)


def bind(step: JaxprEqn, arrays: Sequence[Any], **changes: Any) -> list[Array]:
    """The results of one step on these arrays, with some `changes` to its parameters."""
    with step.ctx.manager:
        options = step.primitive.get_bind_params(step.params | changes)
        result = step.primitive.bind(*arrays, **options)
    return result if step.primitive.multiple_results else [result]


def body_of(step: JaxprEqn) -> Any:
    """The program that a step calls once, if any.

    JAX 0.12 traces some functions, such as `nonzero`, to one step that it expands only to compile.
    """
    if step.primitive.name != "call_hi_primitive":
        return step.params[CALLS[name]] if (name := step.primitive.name) in CALLS else None
    types = [x.aval for x in step.invars]
    return jax.jit(lambda *arrays: bind(step, arrays)).trace(*types).lojax.jaxpr


def carried_operands(scan: JaxprEqn) -> slice:
    """Which operands of a scan it carries. Constants come before them, and sequences after.

    What is scanned over or stacked has one axis more outside the body than inside it.
    """
    body = scan.params["jaxpr"]
    unstacked = lambda outer, inner: sum(
        a.aval.ndim == b.ndim for a, b in zip(outer, inner, strict=True)
    )
    stop = unstacked(scan.invars, body.in_avals)
    return slice(stop - unstacked(scan.outvars, body.out_avals), stop)
