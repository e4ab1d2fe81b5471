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

from kmjax._runtime.nodes import Node
from kmjax._runtime.precision import HoldsCode, as_leaf, float_type, holds_code, to_device
from kmjax._runtime.snapshots import Snapshot

T = TypeVar("T")
PyTree = Any
Held = Any  # a tree that `hold` or `pin` has made


class Static(Node):
    """A leaf that is no array, such as a function, kept in the structure of the tree."""

    value: Any = eqx.field(static=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return release(self)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # A jitted function, such as jnp.tanh, does not pickle by itself, but its name does.
        if not isinstance(self.value, types.FunctionType):
            with contextlib.suppress(AttributeError, ImportError, ValueError):
                name = f"{self.value.__module__}:{self.value.__name__}"
                if not name.startswith("__main__") and pkgutil.resolve_name(name) is self.value:
                    return _imported, (type(self), name)
        return type(self), (self.value,)


def _imported(kind: type[Static], name: str) -> Static:
    return kind(pkgutil.resolve_name(name))


class Code(Static):
    """A callable that is part of a user's function, as it was when it was held."""

    snapshot: Snapshot = eqx.field(static=True, repr=False)

    def __init__(self, value: Any):
        self.value, self.snapshot = value, Snapshot(value)


@jax.tree_util.register_static
class Traces:
    """The traces of one function, and the `method` through which it is called, if any.

    Like a snapshot, they take no part in comparisons.
    """

    def __init__(self, method: Any = None):
        self.method = Snapshot(method)
        self.known: dict[Any, Any] = {}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traces)

    def __hash__(self) -> int:
        return 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"known": {}}


class Function(HoldsCode):
    """A user's function, held as `value`. Inside an operation, call it through `apply`."""

    value: Held

    def __init__(self, value: Held):
        self.value = value
        method = None if isinstance(value, Static | Partial) else type(value).__call__
        self._traces = Traces(method if isinstance(method, types.FunctionType) else None)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return release(self.value)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        # The weights of a network stay where users look for them, as in `k.phi.layers`.
        if name.startswith("_") or name == "value":
            raise AttributeError(name)
        return getattr(self.value, name)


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

    def __repr__(self) -> str:
        # JAX prints this where two trees differ here, as when frozen kernels are stacked.
        return (
            f"<pinned array {self.array.shape}, which is no leaf. To stack kernels that hold other "
            "such arrays, build them inside jax.vmap, as in jax.vmap(km.freeze)(stacked)>"
        )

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


class Derived(eqx.Module):
    """What set-up work has derived from the rest of a kernel. It is neither trained nor stored."""

    value: Any


class Partial(eqx.Module):
    """`functools.partial` as a pytree, so that the bound arrays can be traced."""

    function: Any
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.function(*self.args, *args, **self.keywords, **keywords)


def hold(tree: PyTree, convert: Callable[[Any], Any] = as_leaf) -> Held:
    """`tree` with its floats as its only leaves. Python integers and booleans are static."""
    return _hide(tree, convert, Static)


def pin(tree: PyTree) -> Held:
    """`hold` for reference data, whose floats are no leaves either, unless they are traced."""
    return _hide(tree, _pinned, Static)


def _pinned(x: Any) -> Any:
    return x if isinstance(x, jax.core.Tracer) else Pinned(x)


def _hide(tree: PyTree, hide_floats: Callable[[Any], Any], hide_callable: type[Static]) -> Held:
    def leaf(x: Any) -> Any:
        if isinstance(x, functools.partial):
            return walk(Partial(x.func, x.args, x.keywords))
        if isinstance(x, types.MethodType) and not jax.tree_util.all_leaves([x.__self__]):
            return walk(Partial(x.__func__, (x.__self__,), {}))
        if not (isinstance(x, float | Array) or hasattr(x, "__array__")):
            return hide_callable(x) if callable(x) else Static(x)
        x = x if isinstance(x, Array) else np.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return hide_floats(x)
        return Encoded(x) if isinstance(x, jax.core.Tracer) else Pinned(x)

    def walk(tree: PyTree) -> Held:
        return jax.tree.map(leaf, tree, is_leaf=lambda x: isinstance(x, functools.partial))

    return walk(tree)


def require_function(fn: T, name: str) -> T:
    """The argument `name`, checked to be callable."""
    if not callable(fn):
        raise TypeError(
            f"{name} must be a function, got {type(fn).__name__}. Are the arguments swapped?"
        )
    return fn


def hold_function(fn: Callable[..., Any], name: str) -> Function:
    """`hold` for the argument `name`, a function whose arrays are hyperparameters."""
    return _function(_hide(require_function(fn, name), as_leaf, Code))


def pin_function(fn: Callable[..., Any], name: str) -> Function:
    """`pin` for the argument `name`, a function whose arrays are reference data."""
    return _function(_hide(require_function(fn, name), _pinned, Code))


def _function(held: Held) -> Function:
    return held if isinstance(held, Function) else Function(held)


def require_key(key: Array) -> Array:
    """`key`, checked to be a JAX array."""
    if not isinstance(key, Array):
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r:.60}.")
    return key


def _array(x: Any) -> Any:
    return x.decode() if isinstance(x, Encoded) else x.array if isinstance(x, Pinned) else x


def decode(tree: Held) -> Held:
    """`tree` with its hidden arrays as leaves again. Its functions stay hidden."""
    return jax.tree.map(_array, tree, is_leaf=lambda x: isinstance(x, Pinned | Encoded))


def release(tree: Held) -> PyTree:
    """The tree that `hold` or `pin` was given. A `Function` in it stays one, and is callable."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Static):
            return x.snapshot.function() if isinstance(x, Code) else x.value
        return decode(x) if holds_code(x) else _array(x)

    is_whole = lambda x: isinstance(x, Pinned | Encoded | Static) or holds_code(x)
    return jax.tree.map(leaf, tree, is_leaf=is_whole)
