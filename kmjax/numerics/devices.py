"""The devices that an operation runs on: how work is spread over them, and what fits."""

import contextlib
import contextvars
import math
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from kmjax.numerics.transforms import float_type

T = TypeVar("T")
_mesh: contextvars.ContextVar[Mesh | None] = contextvars.ContextVar("mesh", default=None)


def automatic(mesh: Mesh) -> Mesh:
    """`mesh` with axes on which the compiler chooses the layouts."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh, got {mesh!r}.")
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def run_on(mesh: Mesh | None, fn: Callable[[Any], T], arrays: Any) -> T:
    """`fn(arrays)` on an automatic `mesh`, wherever the arrays lay before."""
    if mesh is None:
        return fn(arrays)
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.sharding.auto_axes(fn, out_sharding=PartitionSpec())(arrays)

    def place(x: Any) -> Any:
        # The compiler places a tracer itself. Moving one would move its gradient back across hosts.
        if isinstance(x, jax.core.Tracer) and not jax.typeof(x).sharding.mesh.explicit_axes:
            return x
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return fn(jax.tree.map(place, arrays))


@contextlib.contextmanager
def spread_over(mesh: Mesh | None) -> Iterator[None]:
    """Make the tiles that are traced inside run on all devices of `mesh`, or on one for None."""
    token = _mesh.set(mesh)
    try:
        yield
    finally:
        _mesh.reset(token)


def device_count() -> int:
    """The number of devices that share the work being traced."""
    mesh = _mesh.get()
    return 1 if mesh is None else mesh.size


def spread(rows: Array) -> Array:
    """`rows` split among the devices. The compiler splits what is computed from them likewise."""
    if (mesh := _mesh.get()) is None:
        return rows
    layout = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.lax.with_sharding_constraint(rows, layout)


def map_devices(fn: Callable[[Any, Any], T], batch: Any, shared: Any) -> T:
    """`fn(batch, shared)`, which treats each point alone, with each device taking some points."""
    total = len(jax.tree.leaves(batch)[0])
    if (mesh := _mesh.get()) is None or not total:
        return fn(batch, shared)
    rows = PartitionSpec(mesh.axis_names)
    index = jnp.minimum(jnp.arange(math.ceil(total / mesh.size) * mesh.size), total - 1)
    mapped = jax.shard_map(
        fn, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows, check_vma=False
    )
    with spread_over(None):
        result = mapped(jax.tree.map(lambda leaf: leaf[index], batch), shared)
    return jax.tree.map(lambda leaf: leaf[:total], result)


def _memory() -> float:
    """The bytes that the devices at work can hold."""
    mesh = _mesh.get()
    if stats := jax.local_devices()[0].memory_stats():
        return stats.get("bytes_limit", math.inf) * device_count()
    hosts = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
    if not hasattr(os, "sysconf"):
        return math.inf
    return hosts * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_memory(shape: tuple[int, ...], what: str, remedy: str, copies: int = 1) -> None:
    """Refuse, before any allocation, work that needs `copies` float arrays of `shape` at once."""
    needed = copies * math.prod(shape) * float_type().itemsize
    if needed > _memory():
        raise ValueError(
            f"{what} is {' x '.join(map(str, shape))} and needs {needed / 1e9:,.1f} GB, but the "
            f"device has {_memory() / 1e9:,.1f} GB. {remedy}"
        )
