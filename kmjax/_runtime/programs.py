"""Reading and running traced programs step by step."""

from collections.abc import Sequence
from typing import Any

from jax import Array
from jax.extend.core import JaxprEqn

# The parameter that holds the body of each kind of call.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """The jaxpr of a program, open or closed, and its constants."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def bind(step: JaxprEqn, arrays: Sequence[Any], **changes: Any) -> list[Array]:
    """The results of one step on these arrays, with some `changes` to its parameters."""
    with step.ctx.manager:
        options = step.primitive.get_bind_params(step.params | changes)
        result = step.primitive.bind(*arrays, **options)
    return result if step.primitive.multiple_results else [result]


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
