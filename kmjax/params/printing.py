"""Kernels and their parts as the expressions that build them."""

import dataclasses
import inspect
from typing import Any

import equinox as eqx
import jax
import numpy as np

from kmjax._runtime.holding import Encoded, Function, Partial, Pinned, Static, is_key
from kmjax.data.fields import holds_one_array

_SHOWN = 16  # larger arrays appear as their shape


def show(x: Any) -> str:
    """A hyperparameter, a held function or a pytree of them, with natural values."""
    if isinstance(x, Static | Function):
        return show(x.value)
    if isinstance(x, Encoded | Pinned):
        array = x.array if isinstance(x, Pinned) else x.decode()
        return "key" if is_key(array) else show(array)
    if holds_one_array(x):
        return show(x.value)
    if isinstance(x, Partial):
        return call("partial", x.function, *x.args, **x.keywords)
    if isinstance(x, jax.tree_util.Partial):
        return call("Partial", x.func, *x.args, **x.keywords)
    if isinstance(x, eqx.Module) and type(x).__repr__ is eqx.Module.__repr__:
        ours = type(x).__module__.startswith("kmjax.")
        return construction(x) if ours else f"{type(x).__name__}(...)"
    if isinstance(x, dict):
        return "{" + ", ".join(f"{key!r}: {show(value)}" for key, value in x.items()) + "}"
    if isinstance(x, tuple) and hasattr(x, "_asdict"):
        return call(type(x).__name__, **x._asdict())
    if isinstance(x, list | tuple):
        items = ", ".join(map(show, x))
        return f"[{items}]" if isinstance(x, list) else f"({items})"
    if eqx.is_array(x):
        hidden = isinstance(x, jax.core.Tracer) or x.size > _SHOWN
        return f"{x.dtype}{list(x.shape)}" if hidden else show(np.asarray(x).tolist())
    if x is ...:
        return "..."
    if isinstance(x, float):
        return f"{x:.6g}"
    return getattr(x, "__name__", None) or repr(x)


def call(name: str, /, *args: Any, **keywords: Any) -> str:
    """The text of a call."""
    named = (f"{key}={show(value)}" for key, value in keywords.items())
    return f"{name}({', '.join([*map(show, args), *named])})"


def construction(x: eqx.Module) -> str:
    """The call of a module's class, in its constructor's order and without unused options."""
    parameters = inspect.signature(type(x).__init__).parameters
    is_shown = lambda f: f.name in parameters or (f.repr and "static" not in f.metadata)
    fields = {f.name: getattr(x, f.name) for f in filter(is_shown, dataclasses.fields(x))}
    values = {name: fields[name] for name in parameters if name in fields} | fields

    def unused(name: str, value: Any) -> bool:
        option = isinstance(value, str | bool) and name in parameters
        return value is None or (option and value == parameters[name].default)

    return call(type(x).__name__, **{k: v for k, v in values.items() if not unused(k, v)})
