"""Checks on values inside compiled code: an error where values are concrete, and NaN elsewhere.

Compiled code returns the flags of its checks beside its result, and they are read once it has
run. That needs no host callback, and composes with every transformation.
"""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from kmjax._runtime.island import island
from kmjax._runtime.nodes import Node
from kmjax._runtime.transforms import any_mapped, concrete, is_traced, nan_unless, usual_promotion

P = ParamSpec("P")
T = TypeVar("T")
Message = str | Callable[..., str]


class Check(Node):
    """One flag, and the message for its failure: a format string for `values`, or a function."""

    ok: Array
    message: Message = eqx.field(static=True)
    values: tuple[Any, ...] = ()
    spoils_result: bool = eqx.field(static=True, default=True)

    def failure(self) -> str | None:
        """The message, if the check is known to have failed."""
        if (ok := concrete(self.ok)) is None or ok:
            return None
        describe = self.message.format if isinstance(self.message, str) else self.message
        return describe(*(np.asarray(concrete(value))[()] for value in self.values))


class _Scope(NamedTuple):
    trace: object
    checks: list[Check]


_scope: contextvars.ContextVar[_Scope] = contextvars.ContextVar("scope")


def collect(work: Callable[[], T]) -> tuple[T, list[Check]]:
    """`work()`, and those of its checks that cannot be read yet."""
    scope = _Scope(get_opaque_trace_state(), [])
    token = _scope.set(scope)
    try:
        return work(), scope.checks
    finally:
        _scope.reset(token)


def report(checks: Iterable[Check]) -> None:
    """Raise for the first check that is known to have failed, and pass on those still unknown."""
    checks = list(checks)
    # All flags leave the device together, so that the host waits for it once.
    jax.copy_to_host_async([check.ok for check in checks if not is_traced(check.ok)])
    for check in checks:
        if concrete(check.ok) is None:
            _scope.get().checks.append(check)
        elif failure := check.failure():
            raise ValueError(failure)


def require(ok: ArrayLike, message: Message, *values: Any) -> None:
    """Fail the running operation unless all of `ok` holds.

    Call this at the top level of an operation, so while planning or in `embed`, and never inside
    a `vmap`, `scan` or `cond`.
    """
    report([Check(jnp.all(ok), message, jax.lax.stop_gradient(values))])


def require_rows(ok: Array, message: Message, *values: Array) -> None:
    """`require` for one flag per point. The message gets the first bad row, then its `values`.

    Under `jit` the result is left alone: the caller puts NaN in the bad rows.
    """
    if ok.size:
        row = jnp.argmin(ok)
        shown = jax.lax.stop_gradient((row, *(value[row] for value in values)))
        report([Check(jnp.all(ok), message, shown, spoils_result=False)])


def require_finite(values: Array, name: str) -> None:
    """`require` that each row of `values` is finite."""
    finite = jnp.isfinite(values).all(axis=range(1, values.ndim))
    if finite.size:
        require(finite, name + " is not finite at row {}.", jnp.argmin(finite))


def unless(is_known: Array, known: T, work: Callable[[], T]) -> T:
    """`known` if `is_known`, and otherwise `work()`, which may `require`."""
    traced, shapes = jax.make_jaxpr(lambda: collect(work), return_shape=True)()
    run = lambda: jax.core.eval_jaxpr(traced.jaxpr, traced.consts)
    passed = jax.tree.map(lambda x: jnp.ones(x.shape, x.dtype), shapes[1])
    leaves = jax.lax.cond(~any_mapped(~is_known), lambda: jax.tree.leaves((known, passed)), run)
    result, checks = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
    report(checks)
    return result


def checked(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, which may `require`. A check that cannot be read makes the result NaN if it fails.

    Called at the top level of another such function, it hands its checks on instead.
    """

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        outer = _scope.get(None)
        if outer is not None and outer.trace == get_opaque_trace_state():
            return fn(*args, **kwargs)
        with usual_promotion():
            result, checks = collect(lambda: fn(*args, **kwargs))
            if not (flags := [check.ok for check in checks if check.spoils_result]):
                return result
            return jax.tree.map(functools.partial(_spoiled, jnp.stack(flags).all()), result)

    return call


def _spoiled(ok: Array, x: Any) -> Any:
    if not eqx.is_inexact_array(x):
        return x
    spoil = lambda: x * nan_unless(ok).astype(x.dtype)
    return spoil() if x.dtype == jax.dtypes.canonicalize_dtype(x.dtype) else island(spoil)
