"""User functions and data, held so that every leaf of a kernel is a float array.

Plain `jax.jit`, `jax.grad` and optax accept nothing else. `hold` hides each other leaf in a node,
and `release` brings it back.
"""

import contextlib
import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax.numerics.transforms import float_type


class Static(eqx.Module):
    """A leaf that is no array, such as a function, kept in the structure of the tree."""

    value: Any = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A jitted function, such as jnp.tanh, does not pickle by itself, but its name does.
        if not isinstance(self.value, types.FunctionType):
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                name = f"{self.value.__module__}:{self.value.__name__}"
                if not name.startswith("__main__") and pkgutil.resolve_name(name) is self.value:
                    return _imported, (name,)
        return Static, (self.value,)


def _imported(name: str) -> Static:
    return Static(pkgutil.resolve_name(name))


class Encoded(eqx.Module):
    """Integers, booleans or a random key as exact floats: a new value does not recompile."""

    digits: Array
    dtype: np.dtype = eqx.field(static=True)
    key_kind: Any = eqx.field(static=True)

    def __init__(self, x: Array):
        is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
        self.key_kind = jax.random.key_impl(x) if is_key else None
        x = jax.random.key_data(x) if is_key else x
        self.dtype = x.dtype
        digits = jax.lax.bitcast_convert_type(x, jnp.uint16) if x.dtype.itemsize > 2 else x
        self.digits = digits.astype(float_type())

    def decode(self) -> Array:
        x = jnp.round(self.digits)
        if self.dtype.itemsize > 2:
            x = jax.lax.bitcast_convert_type(x.astype(jnp.uint16), self.dtype)
        x = x.astype(self.dtype)
        return x if self.key_kind is None else jax.random.wrap_key_data(x, impl=self.key_kind)


class Bound(eqx.Module):
    """`functools.partial` as a pytree, so that the bound arrays are leaves."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*self.args, *args, **self.keywords, **keywords)


def floats(x: Any) -> Array:
    """`x` as an array of the current float type, never weakly typed."""
    return jnp.asarray(
        x if isinstance(x, jax.Array | list | tuple) else np.asarray(x), float_type()
    )


def hold(tree: Any) -> Any:
    """`tree` with float arrays as its only leaves. Python integers and booleans are static."""

    def leaf(x: Any) -> Any:
        if isinstance(x, functools.partial):
            return hold(Bound(x.func, x.args, x.keywords))
        if isinstance(x, types.MethodType) and not jax.tree_util.all_leaves([x.__self__]):
            return hold(Bound(x.__func__, (x.__self__,), {}))
        if not (isinstance(x, float | jax.Array) or hasattr(x, "__array__")):
            return Static(x)
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        return floats(x) if jnp.issubdtype(x.dtype, jnp.floating) else Encoded(jnp.asarray(x))

    return jax.tree.map(leaf, tree, is_leaf=lambda x: isinstance(x, functools.partial))


def hold_function(fn: Callable[..., Any], name: str) -> Any:
    """`hold` for the argument `name`, which must be callable."""
    if not callable(fn):
        raise TypeError(
            f"{name} must be a function, got {type(fn).__name__}. Are the arguments swapped?"
        )
    return hold(fn)


def hold_key(key: Array) -> Any:
    """`hold` for a random key."""
    if not isinstance(key, jax.Array):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r}.")
    return hold(key)


def release(tree: Any) -> Any:
    """The tree that `hold` was given."""

    def leaf(x: Any) -> Any:
        return x.value if isinstance(x, Static) else x.decode() if isinstance(x, Encoded) else x

    return jax.tree.map(leaf, tree, is_leaf=lambda x: isinstance(x, Static | Encoded))
