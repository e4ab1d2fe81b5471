"""Work that Python drives on concrete values: loops over tiles of a fixed size, and small sums.

A compiled program waits about 10 ms for each of its steps, and serves one shape. So where values
are concrete, the host cuts a batch into tiles for one small program, and does the bookkeeping in
NumPy. Code that takes its functions from `namespace` runs both there and under a transformation.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from kmjax._runtime.devices import current_mesh
from kmjax._runtime.island import on_island
from kmjax._runtime.precision import callers_type, float_type
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import detached, is_traced

T = TypeVar("T")

# A short job takes tiles of up to so many rows and numbers, and a long job takes those after them.
_SHORT_TILE, _LONG_TILE = (2**10, 2**16), (2**13, 2**20)
# A job is long if it would take more than this many of the short tiles.
_FEW_TILES = 16

# With more points than this, one program for all of them is quick enough to repay its wait.
MOST_POINTS = 2**16

# What `remembered` keeps, by the identity of its tree.
_memory: dict[int, tuple[Any, Any]] = {}

with jax.core.eval_context():
    _UNTRANSFORMED = get_opaque_trace_state()


def namespace(x: Any) -> Any:
    """NumPy for an array on the host, and otherwise `jax.numpy`."""
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def is_untransformed() -> bool:
    """Whether the running code was called directly, and not under `jit`, `grad` or `vmap`."""
    return get_opaque_trace_state() == _UNTRANSFORMED


def is_local(tree: Any) -> bool:
    """Whether every array of `tree` is concrete and lies on one device, with no mesh at work."""
    is_spread = lambda x: isinstance(x, jax.core.Tracer) or len(x.sharding.device_set) > 1
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    return current_mesh() is None and not any(map(is_spread, arrays))


def is_direct_call(*trees: Any) -> bool:
    """Whether the host can drive the work on these values."""
    return is_untransformed() and is_local(trees)


def has_values(tree: Any, constant: Any) -> bool:
    """Whether the host can read `tree`, in a direct call or under a `grad` that reaches it.

    No derivative may reach the tree that is `constant`.
    """
    return (is_untransformed() or is_traced(tree)) and is_local((detached(tree), constant))


def to_host(tree: T) -> T:
    """`tree` with NumPy arrays. On a CPU they share the memory of JAX's."""
    return jax.tree.map(np.asarray, detached(tree))


@contextlib.contextmanager
def float64_on_host() -> Iterator[None]:
    """`precision.in_float64` for concrete values, which need no island.

    The work inside looks at points without mass on purpose, so NaN and infinity raise no alarm.
    """
    with (
        on_island(callers_type() == np.float32),
        jax.enable_x64(True),
        jax.debug_nans(False),
        jax.debug_infs(False),
        np.errstate(all="ignore"),
    ):
        yield


def tile_size(rows: int, width: int) -> int:
    """One of two sizes of tile, for a job on so many `rows` of `width` numbers."""
    short, long = (
        max(min(most, entries >> (width - 1).bit_length()), 1)
        for most, entries in (_SHORT_TILE, _LONG_TILE)
    )
    return short if rows <= _FEW_TILES * short else long


def host_tiles(batch: T, size: int) -> Iterator[tuple[T, int]]:
    """Each tile of a batch, in NumPy, and how many of its rows are real.

    The last tile repeats a real point to fill up, as zeros may lie outside a model's support.
    """
    leaves, structure = jax.tree.flatten(to_host(batch))
    for start in range(0, total := count(leaves), size):
        real = min(size, total - start)
        if real == size:
            tile = [x[start : start + size] for x in leaves]
        else:
            rows = np.arange(start, start + size)
            tile = [x.take(rows, axis=0, mode="clip") for x in leaves]
        yield jax.tree.unflatten(structure, tile), real


def map_on_host(fn: Callable[[Any, int], T], batch: Any, size: int) -> T:
    """`fn(tile, real)` over the `host_tiles` of a batch that is not empty, joined in NumPy."""
    total, wholes = count(batch), list[np.ndarray]()
    for number, (tile, real) in enumerate(host_tiles(batch, size)):
        parts, structure = jax.tree.flatten(to_host(fn(tile, real)))
        # Each tile is copied at once, so that the next can take its memory.
        wholes = wholes or [np.empty((total, *x.shape[1:]), x.dtype) for x in parts]
        for whole, part in zip(wholes, parts, strict=True):
            whole[number * size :][:real] = part[:real]
    return jax.tree.unflatten(structure, wholes)


def remembered(tree: Any, work: Callable[[], T]) -> T:
    """`work()`, which depends only on a small tree and the precision, kept while that tree lives.

    Under a transformation or on a mesh, the work is done afresh.
    """
    leaves = jax.tree.leaves(tree)
    if not is_direct_call(leaves):
        return work()
    # A tree is immutable, but a NumPy leaf may be the user's own, and be written to.
    contents = [x.tobytes() for x in leaves if isinstance(x, np.ndarray)]
    state, known = (float_type(), callers_type(), contents), _memory.get(id(tree))
    if known is None or known[0] != state:
        _memory[id(tree)] = known = state, work()
        weakref.finalize(tree, _memory.pop, id(tree), None)
    return known[1]
