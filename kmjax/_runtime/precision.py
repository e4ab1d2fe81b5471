"""The precision policy.

The working precision is JAX's own setting, and bulk work stays in it: Gram tiles, products, and
the scores of large networks. Work that is small and delicate goes through `in_float64`, which
raises the working precision for that stretch alone. No global setting changes.

Three things carry float64 digits through a float32 program to such a stretch: `Wide` for points
and for the results of earlier stretches, `holding.Pinned` for reference data, and NumPy leaves for
hyperparameters.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kmjax._runtime.checks import collect, report
from kmjax._runtime.devices import default_device
from kmjax._runtime.island import island, on_island
from kmjax._runtime.nodes import Node
from kmjax._runtime.transforms import is_traced

P = ParamSpec("P")
T = TypeVar("T")

USE_X64 = 'Turn on float64 with jax.config.update("jax_enable_x64", True)'
# A hyperparameter with more entries than this is a weight matrix, which is bulk data.
_FEW_ENTRIES = 2**16
# On a CPU, JAX shares the memory of an array that starts at a multiple of this many bytes.
_ALIGNMENT = 64


def float_type() -> np.dtype:
    """The float type of the working precision."""
    return jax.dtypes.canonicalize_dtype(float)


def is_single() -> bool:
    """Whether the working precision is float32."""
    return float_type() == np.float32


def epsilon() -> float:
    """The spacing of floats at 1, in the working precision."""
    return float(jnp.finfo(float_type()).eps)


def callers_type() -> np.dtype:
    """The float type of the user's own program, which results keep."""
    return np.dtype(np.float32) if on_island.value else float_type()


@contextlib.contextmanager
def in_float32() -> Iterator[None]:
    """Lower the working precision, for bulk work inside `in_float64`."""
    with jax.enable_x64(False), on_island(False):
        yield


def floats(x: Any) -> Array:
    """`x` as an array of the working precision, never weakly typed."""
    return jnp.asarray(x if isinstance(x, Array | list | tuple) else np.asarray(x), float_type())


def to_device(x: ArrayLike) -> Array:
    """A concrete JAX array with every digit of `x`, inside `jit` too."""
    if isinstance(x, Array):
        return x
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        return jax.device_put(_aligned_copy(np.asarray(x)))


def _aligned_copy(x: np.ndarray) -> np.ndarray:
    """A copy that the user cannot write to, and that JAX takes over without a second one."""
    room = np.empty(x.nbytes + _ALIGNMENT, np.uint8)
    copy = np.ndarray(x.shape, x.dtype, room, -room.ctypes.data % _ALIGNMENT)
    copy[...] = x
    return copy


def rounded_to(x: Array, dtype: Any) -> Array:
    """`x` with the digits of `dtype`, in its own type."""
    return jax.lax.reduce_precision(x, jnp.finfo(dtype).nexp, jnp.finfo(dtype).nmant)


def as_leaf(x: Any) -> Any:
    """A hyperparameter as a float array. One that is given in float64 stays a NumPy array.

    JAX would round it in a float32 program. As it is, its digits survive copies and pickles.
    """
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(x)):
        return floats(x)
    given = np.asarray(x)
    if given.dtype.itemsize > 4 and given.size <= _FEW_ENTRIES:
        # One number is a NumPy scalar, into which Equinox restores a checkpoint of any float type.
        return given.astype(np.float64, casting="same_kind")[()]
    with np.errstate(over="ignore"):
        return to_device(given.astype(float_type(), casting="same_kind"))


def with_all_digits(leaf: Any) -> Any:
    """A concrete float array or number in float64, unless it is bulk data in another type."""
    is_concrete = isinstance(leaf, float) or (eqx.is_array(leaf) and not is_traced(leaf))
    if not is_concrete or not jnp.issubdtype(getattr(leaf, "dtype", float), jnp.floating):
        return leaf
    if isinstance(leaf, Array) and (leaf.dtype.itemsize != 4 or leaf.size > _FEW_ENTRIES):
        return leaf
    return to_device(np.asarray(leaf, np.float64))


class Wide(Node, Generic[T]):
    """An array, or a tree of them, that stays in float64 whatever the working precision.

    Compute with `value` only inside `in_float64`, or after `in_working_precision`.
    """

    value: T

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (jax.tree.map(np.asarray, self.value),)


def _restored(value: T) -> Wide[T]:
    return Wide(jax.tree.map(to_device, value))


def is_wide(x: object) -> bool:
    return isinstance(x, Wide)


def is_16_bit(x: object) -> bool:
    """Whether `x` is an array of bfloat16 or float16."""
    return getattr(x, "dtype", None) in (jnp.bfloat16, jnp.float16) and eqx.is_array(x)


class Keeps16Bits(eqx.Module):
    """A module that holds a user's network, whose 16-bit weights keep their type."""


class HoldsCode(eqx.Module):
    """A module that is a user's function, if it has `_traces`. See `holding.Function`.

    Its arrays keep their types until it is called, which may be in float64.
    """

    _traces: Any = eqx.field(init=False, repr=False, default=None)


def holds_code(x: object) -> bool:
    return isinstance(x, HoldsCode) and x._traces is not None


def in_working_precision(tree: T, keep_16_bits: bool = False) -> T:
    """`tree` with its floats, and any 64-bit integers, in the working precision. `Wide` is kept."""
    is_keeper = lambda x: isinstance(x, Keeps16Bits) and not keep_16_bits

    def leaf(x: Any) -> Any:
        if is_keeper(x):
            return in_working_precision(x, keep_16_bits=True)
        if not eqx.is_array(x) or jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return x
        if keep_16_bits and is_16_bit(x):
            return x
        if jnp.issubdtype(x.dtype, jnp.floating):
            dtype = float_type()
        else:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
        is_ready = isinstance(x, Array) and x.dtype == dtype and not jax.typeof(x).weak_type
        return x if is_ready else jax.lax.convert_element_type(x, dtype)

    return jax.tree.map(leaf, tree, is_leaf=lambda x: is_wide(x) or holds_code(x) or is_keeper(x))


def in_float64(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, working in float64. Results that are not `Wide` return to the caller's precision."""

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        def widened() -> T:
            wide_args, wide_kwargs = in_working_precision((args, kwargs))
            return fn(*wide_args, **wide_kwargs)

        if not is_single():
            return widened()
        if (backend := default_device().platform) not in ("cpu", "gpu"):
            raise ValueError(f"This needs float64, which a {backend} lacks. Run it on the CPU.")
        result, checks = island(lambda: collect(widened))
        report(checks)
        return in_working_precision(result)

    return call
