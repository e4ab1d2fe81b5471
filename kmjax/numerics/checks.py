"""Checks on values inside compiled code: an error where values are concrete, NaN elsewhere.

An `operation` returns the flags of its checks beside its result, and reads them once the
compiled code has run. That needs no host callback, and composes with every transformation.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kmjax.numerics.devices import automatic, run_on, spread_over
from kmjax.numerics.transforms import concrete, float_type

P = ParamSpec("P")
T = TypeVar("T")
Message = str | Callable[..., str]


class _Check(eqx.Module):
    ok: Array
    values: tuple[Array, ...]
    message: Message = eqx.field(static=True)
    spoils_result: bool = eqx.field(static=True)


_checks: contextvars.ContextVar[list[_Check]] = contextvars.ContextVar("checks")


def require(ok: ArrayLike, message: Message, *values: Any) -> None:
    """Fail the running operation unless all of `ok` holds.

    `message` is a format string for `values`, or a function of them. Call this at the top level
    of an operation (so in `prepare` or `embed`), never inside a `vmap`, `scan` or `cond`.
    """
    _checks.get().append(_Check(jnp.all(ok), jax.lax.stop_gradient(values), message, True))


def require_rows(ok: Array, message: Message, *values: Array) -> None:
    """`require` for one flag per point. The message gets the first bad row, then its `values`.

    Under `jit` the result is left alone: the caller puts NaN in the bad rows.
    """
    if ok.size:
        row = jnp.argmin(ok)
        shown = jax.lax.stop_gradient((row, *(value[row] for value in values)))
        _checks.get().append(_Check(jnp.all(ok), shown, message, False))


def require_finite(values: Array, name: str) -> None:
    """`require` that each row of `values` is finite."""
    finite = jnp.isfinite(values).all(axis=range(1, values.ndim))
    if finite.size:
        require(finite, name + " is not finite at row {}.", jnp.argmin(finite))


def _is_traced(leaf: Any) -> bool:
    return eqx.is_array(leaf) or isinstance(leaf, float)


def _in_precision(leaf: Any) -> Any:
    floating = jnp.issubdtype(leaf.dtype, jnp.floating)
    return jnp.asarray(leaf, float_type()) if floating else leaf


def operation(fn: Callable[P, T]) -> Callable[P, T]:
    """Compile `fn` once per structure and shape, with full-precision matmuls and `require`.

    Arrays and floats in the arguments are traced, in the current precision. All else is static.
    A keyword argument `mesh` spreads the tiles over its devices.
    """

    @functools.wraps(fn, assigned=("__name__",))
    def run(traced: list[Any], static: tuple[Any, ...], structure: Any) -> tuple[T, list[_Check]]:
        leaves = [s if t is None else _in_precision(t) for t, s in zip(traced, static, strict=True)]
        args, kwargs = jax.tree.unflatten(structure, leaves)
        checks: list[_Check] = []
        token = _checks.set(checks)
        try:
            with jax.default_matmul_precision("highest"), spread_over(kwargs.get("mesh")):
                result = fn(*args, **kwargs)
        finally:
            _checks.reset(token)
        if flags := [check.ok for check in checks if check.spoils_result]:
            # A factor, where a `where` would leave plausible zeros in the gradient.
            factor = jnp.where(jnp.stack(flags).all(), 1, jnp.nan).astype(float_type())
            result = jax.tree.map(lambda x: x * factor if eqx.is_inexact_array(x) else x, result)
        return result, checks

    del run.__wrapped__
    compiled = jax.jit(run, static_argnums=(1, 2))

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        mesh: Any = kwargs.get("mesh")
        if mesh is not None:
            mesh = kwargs["mesh"] = automatic(mesh)
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = [leaf if _is_traced(leaf) else None for leaf in leaves]
        static = tuple(None if _is_traced(leaf) else leaf for leaf in leaves)
        result, checks = run_on(mesh, lambda traced: compiled(traced, static, structure), traced)
        for check in checks:
            if (ok := concrete(check.ok)) is not None and not ok:
                values = [np.asarray(concrete(value))[()] for value in check.values]
                describe = check.message.format if isinstance(check.message, str) else check.message
                raise ValueError(describe(*values))
        return result

    return call
