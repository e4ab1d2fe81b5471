"""The devices that an operation runs on, and how work is spread over them."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.sharding import GSPMDSharding
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from kmjax._runtime.varying import run_unvarying

T = TypeVar("T")
# Part of the key of every `jit`, since tiles are traced differently for each mesh.
_mesh = jax.make_user_context(None)


@contextlib.contextmanager
def spread_over(mesh: Mesh | None) -> Iterator[None]:
    """Make the operations inside run on all devices of `mesh`, or on one for None."""
    if mesh is not None:
        if not isinstance(mesh, Mesh):
            raise TypeError(f"mesh must be a Mesh, as from jax.make_mesh, got {mesh!r}.")
        mesh = _automatic(mesh)
    with _mesh(mesh):
        yield


def current_mesh() -> Mesh | None:
    """The mesh of `spread_over`, with axes on which the compiler chooses the layouts."""
    return _mesh.value


def default_device() -> Any:
    """The first device of the mesh at work, or else the one that JAX puts new arrays on."""
    if (mesh := current_mesh()) is not None:
        return mesh.local_devices[0]
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def _automatic(mesh: Mesh) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, (AxisType.Auto,) * len(mesh.axis_names))


def _is_explicit(x: Any) -> bool:
    """Whether `x` lies on a mesh with explicit axes, as `jax.make_mesh` gives by default."""
    return isinstance(x, Array) and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def run_on_mesh(fn: Callable[[Any], T], arrays: Any) -> T:
    """`fn(arrays)` on the current mesh, or else on that of the arrays, wherever they lay before.

    Inside, the compiler chooses all layouts.
    """
    explicit = list(filter(_is_explicit, jax.tree.leaves(arrays)))
    if (mesh := current_mesh()) is None and not explicit:
        return run_unvarying(fn, arrays)
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return _run_automatically(fn, arrays)
    if mesh is not None:
        return _run_replicated(fn, arrays, mesh)
    if known := [x for x in explicit if not isinstance(x, jax.core.Tracer)]:
        mesh = _automatic(known[0].sharding.mesh)
        return gathered(_run_replicated(fn, arrays, mesh), mesh)
    # A tracer knows the axes of its mesh, but not the devices.
    with jax.sharding.use_abstract_mesh(jax.typeof(explicit[0]).sharding.mesh):
        return _run_automatically(fn, arrays)


def _run_automatically(fn: Callable[[Any], T], arrays: Any) -> T:
    # A tracer that names no mesh would get a gradient with the automatic axes.
    name_mesh = lambda x: jax.reshard(x, PartitionSpec()) if isinstance(x, jax.core.Tracer) else x
    return jax.sharding.auto_axes(fn, out_sharding=PartitionSpec())(jax.tree.map(name_mesh, arrays))


def _run_replicated(fn: Callable[[Any], T], arrays: Any, mesh: Mesh) -> T:
    def place(x: Any) -> Any:
        # The compiler places a tracer itself. Moving one would move its gradient back across hosts.
        if isinstance(x, jax.core.Tracer) and not _is_explicit(x):
            return x
        if isinstance(x, Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            # JAX sends a key to other hosts only as plain numbers.
            data = place(jax.random.key_data(x))
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
        return jax.device_put(x, NamedSharding(mesh, PartitionSpec()))

    placed = jax.tree.map(place, arrays)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return fn(placed)


def gathered(tree: T, mesh: Mesh | None) -> T:
    """`tree`, whole on each device of `mesh`. Naming no mesh, it combines with arrays on any.

    JAX has no such layout across hosts, where `tree` stays as it is.
    """
    if mesh is None or mesh.is_multi_process or jax.sharding.get_abstract_mesh().explicit_axes:
        return tree
    return jax.device_put(tree, GSPMDSharding.get_replicated(tuple(mesh.devices.flat)))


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
