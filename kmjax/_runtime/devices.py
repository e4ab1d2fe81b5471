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
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a Mesh, as from jax.make_mesh, got {mesh!r}.")
    with _mesh(mesh):
        yield


def current_mesh() -> Mesh | None:
    """The mesh of `spread_over`, with axes on which the compiler chooses the layouts."""
    return None if _mesh.value is None else _automatic(_mesh.value)


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _explicit_mesh(x: Any) -> Any:
    """The mesh of `x`, if that has explicit axes. A tracer's is abstract."""
    if not isinstance(x, Array):
        return None
    sharding = jax.typeof(x).sharding if isinstance(x, jax.core.Tracer) else x.sharding
    return (
        sharding.mesh
        if isinstance(sharding, NamedSharding) and sharding.mesh.explicit_axes
        else None
    )


def run_on_mesh(fn: Callable[[Any], T], arrays: Any) -> T:
    """`fn(arrays)` on the current mesh, or else on that of the arrays, wherever they lay before.

    Inside, the compiler chooses all layouts. The results lie on the mesh as the user made it.
    """
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return jax.sharding.auto_axes(fn, out_sharding=PartitionSpec())(arrays)
    found = next(filter(None, map(_explicit_mesh, jax.tree.leaves(arrays))), None)
    if (given := _mesh.value or found) is None:
        return fn(arrays)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays))
    if found is not None and is_traced:
        with jax.sharding.use_abstract_mesh(found.abstract_mesh):
            return jax.sharding.auto_axes(fn, out_sharding=PartitionSpec())(arrays)
    mesh = _automatic(given)

    def place(x: Any) -> Any:
        # The compiler places a tracer itself. Moving one would move its gradient back across hosts.
        if isinstance(x, jax.core.Tracer):
            return x
        with jax.enable_x64(True):
            return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))

    def give_back(x: Array) -> Array:
        spec = (
            PartitionSpec()
            if isinstance(x, jax.core.Tracer)
            else getattr(x.sharding, "spec", PartitionSpec())
        )
        with jax.enable_x64(True):
            return jax.device_put(x, NamedSharding(given, spec))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        result = fn(jax.tree.map(place, arrays))
    is_inner = jax.sharding.get_abstract_mesh().auto_axes
    return result if is_inner or not given.explicit_axes else jax.tree.map(give_back, result)


def gathered(x: Array) -> Array:
    """`x`, whole on every device, so that it combines with an array of any layout."""
    if (mesh := current_mesh()) is None:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec()))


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
