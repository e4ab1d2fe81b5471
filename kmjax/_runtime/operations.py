"""Compiled operations: what crosses their border, and in which precision."""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kmjax._runtime.checks import Check, checked, collect, report
from kmjax._runtime.devices import run_on_mesh
from kmjax._runtime.holding import Pinned, decode
from kmjax._runtime.lapack import run_batches_in_turn
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import (
    callers_type,
    float_type,
    holds_code,
    in_float64,
    in_working_precision,
    with_all_digits,
)
from kmjax._runtime.slots import occasion, with_slots
from kmjax._runtime.transforms import concrete

P = ParamSpec("P")
T = TypeVar("T")

run_batches_in_turn()

# The name of an operation in a trace starts with this.
NAME_PREFIX = "kmjax_"
# Where `repeated` learns which program an operation has run, and on which arrays.
_noted: contextvars.ContextVar[list[Any]] = contextvars.ContextVar("noted")


def operation(fn: Callable[P, T]) -> Callable[P, T]:
    """Compile `fn` once per structure and shape, with full-precision matmuls and `require`.

    Arrays and floats in the arguments are traced, in the working precision, and so are the arrays
    that `holding` has hidden. A user's function counts by its traces, and all else is static.
    """

    def convert(*args: Any, **kwargs: Any) -> T:
        args, kwargs = in_working_precision((args, kwargs))
        return fn(*args, **kwargs)

    return functools.wraps(fn)(_compiled(convert, fn.__name__, lambda leaf: leaf))


def float64_operation(fn: Callable[P, T]) -> Callable[P, T]:
    """`operation` with float64 as the working precision, as in `precision.in_float64`."""
    return functools.wraps(fn)(_compiled(in_float64(fn), fn.__name__, _widened))


def _widened(leaf: Any) -> Any:
    """With x64 on, `jit` itself keeps the digits of a NumPy array, and far sooner."""
    is_kept = type(leaf) is np.ndarray and leaf.dtype == float_type() == np.float64
    return leaf if is_kept else with_all_digits(leaf)


@functools.cache
def operation_in(float64: bool, fn: Callable[P, T]) -> Callable[P, T]:
    """The `float64_operation` of `fn`, or its `operation`."""
    return float64_operation(fn) if float64 else operation(fn)


def _compiled(fn: Callable[..., T], name: str, admit: Callable[[Any], Any]) -> Callable[..., T]:
    def run(traced: list[Any], static: tuple[Any, ...], structure: Any) -> Any:
        leaves = [s if t is None else t for t, s in zip(traced, static, strict=True)]
        args, kwargs = decode(jax.tree.unflatten(structure, leaves))
        with jax.default_matmul_precision("highest"):
            result, checks = collect(lambda: fn(*args, **kwargs))
        for x in filter(eqx.is_inexact_array, jax.tree.leaves(result)):
            require_memory(x.shape, "The result", "Work on fewer points at a time.", dtype=x.dtype)
        return result, checks, jnp.array([check.ok for check in checks], bool).all()

    run.__name__ = NAME_PREFIX + name
    compiled = jax.jit(run, static_argnums=(1, 2))

    def on_leaves(leaves: list[Any], structure: Any) -> Any:
        leaves = [leaf.array if isinstance(leaf, Pinned) else leaf for leaf in leaves]
        is_traced = [eqx.is_array(leaf) or isinstance(leaf, float) for leaf in leaves]
        traced = [admit(x) if flag else None for x, flag in zip(leaves, is_traced, strict=True)]
        static = tuple(None if flag else x for x, flag in zip(leaves, is_traced, strict=True))
        program = lambda arrays: compiled(arrays, static, structure)
        outcome = run_on_mesh(program, traced)
        # Operations inside this one have ended by now, so the outermost is noted last.
        _noted.get([])[:] = program, traced
        return outcome

    def on_arguments(arguments: Any) -> Any:
        is_pinned = lambda x: type(x) is Pinned
        leaves, structure = jax.tree.flatten(arguments, lambda x: is_pinned(x) or holds_code(x))
        if not any(map(holds_code, leaves)):
            return on_leaves(leaves, structure)

        def slotted(leaves: list[Any]) -> Any:
            return on_leaves(*jax.tree.flatten(jax.tree.unflatten(structure, leaves), is_pinned))

        return with_slots(slotted, leaves, (run, structure, float_type(), callers_type()))

    @checked
    def call(*args: Any, **kwargs: Any) -> T:
        # An operation is keyed on its own functions, also inside the trace of another function.
        with occasion(0):
            return _reported(*on_arguments((args, kwargs)))

    return call


def _reported(result: T, checks: list[Check], ok: Any) -> T:
    # One flag stands for all, so that a sound call costs one read from the device.
    if checks and not concrete(ok):
        report(checks)
    return result


def repeated(compiled: Callable[..., T], *shared: Any) -> Callable[..., T]:
    """`partial(compiled, *shared)` for a loop on the host, whose other arguments hold NumPy arrays.

    Only the first call with such arrays crosses the border. Later ones go straight to its program.
    """
    known: dict[Any, list[Any]] = {}

    def call(*rest: Any) -> T:
        arrays, structure = jax.tree.flatten(rest)
        if noted := known.setdefault((structure, *((x.shape, x.dtype) for x in arrays)), []):
            program, first = noted
            kept, former = first[: -len(arrays)], first[-len(arrays) :]
            with occasion(0):
                return _reported(*program(kept + list(map(_in_type_of, arrays, former))))
        token = _noted.set(found := list[Any]())
        try:
            result = compiled(*shared, *rest)
        finally:
            _noted.reset(token)
        noted += found
        return result

    return call


def _in_type_of(x: Any, former: Any) -> Any:
    return x if x.dtype == former.dtype else x.astype(former.dtype)
