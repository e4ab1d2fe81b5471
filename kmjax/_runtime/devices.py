"""The devices that an operation runs on, and how work is spread over them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

T = TypeVar("T")
# Part of the key of every `jit`, since tiles are traced differently for each mesh.
_mesh = jax.make_user_context(None)


@contextlib.contextmanager
def spread_over(mesh: Mesh | None) -> Iterator[None]:
    """Make the operations inside run on all devices of `mesh`, or on one for None."""
    if mesh is not None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh, as from jax.make_mesh, got {mesh!r}.")
        mesh = Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))
    with _mesh(mesh):
        yield


def current_mesh() -> Mesh | None:
    """The mesh of `spread_over`, with axes on which the compiler chooses the layouts."""
    return _mesh.value


def run_on_mesh(fn: Callable[[Any], T], arrays: Any) -> T:
    """`fn(arrays)` on the current mesh, wherever the arrays lay before."""
    if (mesh := current_mesh()) is None:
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


def device_count() -> int:
    """The number of devices that share the work being traced."""
    mesh = current_mesh()
    return 1 if mesh is None else mesh.size


def spread(rows: Array) -> Array:
    """`rows` split among the devices. The compiler splits what is computed from them likewise."""
    if (mesh := current_mesh()) is None:
        return rows
    layout = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    return jax.lax.with_sharding_constraint(rows, layout)


def map_devices(fn: Callable[[Any, Any], T], batch: Any, shared: Any) -> T:
    """`fn(batch, shared)`, which treats each point alone, with each device taking some points."""
    total = len(jax.tree.leaves(batch)[0])
    if (mesh := current_mesh()) is None or not total:
        return fn(batch, shared)
    rows = PartitionSpec(mesh.axis_names)
    index = jnp.minimum(jnp.arange(math.ceil(total / mesh.size) * mesh.size), total - 1)
    mapped = jax.shard_map(
        fn, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows, check_vma=False
    )
    with spread_over(None):
        result = mapped(jax.tree.map(lambda leaf: leaf[index], batch), shared)
    return jax.tree.map(lambda leaf: leaf[:total], result)
