"""Functions and data inside a kernel, held so that its only leaves are its hyperparameters.

Plain `jax.jit` and `jax.grad` accept only float arrays as leaves, and an optimiser moves every
leaf that it sees. So `hold` and `pin` hide everything else, and `release` brings it back. An
operation hands hidden arrays to its compiled code as arguments, so new values do not recompile.
"""

import contextlib
import functools
import pkgutil
import types
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.editions import Stamp, review, stamp
from kmjax._runtime.precision import float_type, rounded, to_device, unrounded

T = TypeVar("T")
PyTree = Any
Held = Any  # a tree that `hold` or `pin` has made


class Static(eqx.Module):
    """A leaf that is no array, such as a function, kept in the structure of the tree.

    Its stamp records what it reads, so that holding it again after a change gives a new structure.
    """

    value: Any = eqx.field(static=True)
    stamp: Stamp | None = eqx.field(static=True, repr=False)

    def __init__(self, value: Any):
        self.value = value
        self.stamp = stamp(value)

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


def is_key(x: Any) -> bool:
    """Whether `x` is a typed JAX key."""
    return jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)


@jax.tree_util.register_static
class Pinned:
    """A concrete array, with all its digits, kept in the structure of the tree."""

    def __init__(self, array: Array | np.ndarray):
        self.array = to_device(array)

    def __hash__(self) -> int:
        return hash((self.array.shape, self.array.dtype))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Pinned) or hash(self) != hash(other):
            return False
        return self.array is other.array or self._bytes() == other._bytes()

    def _bytes(self) -> bytes:
        with jax.ensure_compile_time_eval():
            data = jax.random.key_data(self.array) if is_key(self.array) else self.array
        return np.asarray(data).tobytes()

    def __reduce__(self) -> tuple[Any, ...]:
        return Pinned, (self.array if is_key(self.array) else np.asarray(self.array),)


class Encoded(eqx.Module):
    """Traced integers, booleans or keys, which cannot be pinned, as floats.

    Each bit is the sign of a float, so that weight decay leaves it as it is.
    """

    signs: Array
    dtype: np.dtype = eqx.field(static=True)
    key_kind: Any = eqx.field(static=True)

    def __init__(self, x: Array):
        self.key_kind = jax.random.key_impl(x) if is_key(x) else None
        x = jax.random.key_data(x) if is_key(x) else x
        self.dtype = x.dtype
        octets = x[..., None].view(jnp.uint8)
        self.signs = jnp.unpackbits(octets, axis=-1).astype(float_type()) - 0.5

    def decode(self) -> Array:
        x = jnp.packbits(self.signs > 0, axis=-1).view(self.dtype)[..., 0]
        return x if self.key_kind is None else jax.random.wrap_key_data(x, impl=self.key_kind)


class Partial(eqx.Module):
    """`functools.partial` as a pytree, so that the bound arrays can be traced."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*self.args, *args, **self.keywords, **keywords)


def hold(tree: PyTree, convert: Callable[[Any], Array] = rounded) -> Held:
    """`tree` with its floats as its only leaves. Python integers and booleans are static."""
    return _hide(tree, convert)


def pin(tree: PyTree) -> Held:
    """`hold` for reference data, whose floats are no leaves either, unless they are traced."""
    return _hide(tree, lambda x: x if isinstance(x, jax.core.Tracer) else Pinned(unrounded(x)))


def _hide(tree: PyTree, hide_floats: Callable[[Any], Any]) -> Held:
    def leaf(x: Any) -> Any:
        if isinstance(x, functools.partial):
            return _hide(Partial(x.func, x.args, x.keywords), hide_floats)
        if isinstance(x, types.MethodType) and not jax.tree_util.all_leaves([x.__self__]):
            return _hide(Partial(x.__func__, (x.__self__,), {}), hide_floats)
        if not (isinstance(x, float | Array) or hasattr(x, "__array__")):
            return Static(x)
        x = x if isinstance(x, Array) else np.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return hide_floats(x)
        return Encoded(x) if isinstance(x, jax.core.Tracer) else Pinned(x)

    held = jax.tree.map(leaf, tree, is_leaf=lambda x: isinstance(x, functools.partial))
    review(nodes(held))
    return held


def nodes(tree: Held, is_whole: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """The nodes and leaves of `tree`, without each `Static` and each node that `is_whole`."""
    found = []

    def visit(x: Any) -> bool:
        if isinstance(x, Static) or is_whole(x):
            return True
        found.append(x)
        return False

    jax.tree.leaves(tree, is_leaf=visit)
    return found


def require_function(fn: T, name: str) -> T:
    """The argument `name`, checked to be callable."""
    if not callable(fn):
        raise TypeError(
            f"{name} must be a function, got {type(fn).__name__}. Are the arguments swapped?"
        )
    return fn


def hold_function(fn: Callable[..., Any], name: str) -> Held:
    """`hold` for the argument `name`, a function whose arrays are hyperparameters."""
    return hold(require_function(fn, name))


def pin_function(fn: Callable[..., Any], name: str) -> Held:
    """`pin` for the argument `name`, a function whose arrays are reference data."""
    return pin(require_function(fn, name))


def require_key(key: Array) -> Array:
    """`key`, checked to be a JAX array."""
    if not isinstance(key, Array):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r:.60}.")
    return key


def _reveal(tree: Held, kinds: Any) -> PyTree:
    def leaf(x: Any) -> Any:
        if not isinstance(x, kinds):
            return x
        return x.decode() if isinstance(x, Encoded) else x.array if type(x) is Pinned else x.value

    return jax.tree.map(leaf, tree, is_leaf=lambda x: isinstance(x, kinds))


def decode(tree: Held) -> Held:
    """`tree` with its hidden arrays as leaves again. Its functions stay hidden."""
    return _reveal(tree, Pinned | Encoded)


def release(tree: Held) -> PyTree:
    """The tree that `hold` or `pin` was given."""
    return _reveal(tree, Pinned | Encoded | Static)
