"""Reading and running traced programs step by step."""

import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from kmjax._runtime.operations import NAME_PREFIX
from kmjax._runtime.policy import policy

T = TypeVar("T")

# The parameter that holds the body of each kind of call.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}
LAYERS = "dot_general", "conv_general_dilated"


class Closed(NamedTuple):
    """A jaxpr with other constants than its own."""

    jaxpr: Jaxpr
    consts: Sequence[Any]


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr of a program, open or closed, and its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def evaluate(
    program: Any,
    arguments: Sequence[T],
    constant: Callable[[Any], T],
    on_step: Callable[[Any, list[T]], Sequence[T]],
) -> list[T]:
    """Run a program on values of any kind, which `constant` and `on_step` make."""
    jaxpr, constants = opened(program)
    inputs = [*map(constant, constants), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    read = lambda atom: constant(atom.val) if isinstance(atom, Literal) else values[atom]
    for step in jaxpr.eqns:
        values.update(zip(step.outvars, on_step(step, list(map(read, step.invars))), strict=True))
    return list(map(read, jaxpr.outvars))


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


def is_operation(step: JaxprEqn) -> bool:
    """Whether a step is an operation of kmjax or a held function, which has a key of its own."""
    return step.primitive.name == "jit" and step.params["name"].startswith(NAME_PREFIX)


def file_within(program: Any, *packages: str) -> str | None:
    """The file that defines the function behind an inner program, if one of `packages` has it."""
    file = opened(program)[0].debug_info.func_filename
    folders = tuple(os.path.join(sys.modules[name].__path__[0], "") for name in packages)
    return file if file and file.startswith(folders) else None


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
