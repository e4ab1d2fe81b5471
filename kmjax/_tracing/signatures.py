"""A call of a user's function without its arrays, which is all that tracing it takes."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax

from kmjax._runtime.holding import Function, Static, release
from kmjax._runtime.island import on_island
from kmjax._runtime.slots import Source, Trace
from kmjax._tracing.types import Tracing
from kmjax.data.labels import require_unlabelled

_LABELLED = (
    "The result of a function goes by position, so its labels would be ignored. Put its entries "
    "in order, in which the keys of a dict are sorted, and drop the labels with .to_numpy()."
)


class Call(NamedTuple):
    """A function without its code, and its arguments."""

    shell: Any
    given: tuple[Any, ...]
    points: tuple[Any, ...]


class Signature(NamedTuple):
    """The structure and the types of a `Call`.

    Attributes:
        others: the leaves that are no arrays, with their positions and types, in a structure. That
            can be hashed whatever they are.
        origins: for each array, the types that it came in if it is part of a point.
        settings: those of JAX under which the call is made.
    """

    structure: Any
    others: Any
    avals: tuple[Any, ...]
    origins: tuple[tuple[Any, ...], ...]
    is_sampler: bool
    settings: tuple[bool, bool, Any]

    @staticmethod
    def of(call: Call, origins: Sequence[tuple[Any, ...]], is_sampler: bool) -> "Signature":
        leaves, structure = jax.tree.flatten(call)
        kept = [(i, type(x), x) for i, x in enumerate(leaves) if not eqx.is_array(x)]
        others = jax.tree.structure(Static(kept))
        avals = tuple(jax.typeof(x).update(weak_type=False) for x in leaves if eqx.is_array(x))
        origins = ((),) * (len(avals) - len(origins)) + tuple(origins)
        settings = jax.enable_x64.value, on_island.value, jax.sharding.get_abstract_mesh()
        return Signature(structure, others, avals, origins, is_sampler, settings)

    def trace(self, source: Source) -> Trace:
        x64, is_island, mesh = self.settings
        fn = self._function_of_arrays(source)
        with (
            jax.enable_x64(x64),
            on_island(is_island),
            jax.sharding.use_abstract_mesh(mesh),
            jax.default_matmul_precision("highest"),
        ):
            return Tracing(fn, self.avals, self.origins, self.is_sampler).trace()

    def _function_of_arrays(self, source: Source) -> Callable[..., Any]:
        def call(*arrays: Any) -> Any:
            leaves = list(arrays)
            for i, _, x in self.others.unflatten(()).value:
                leaves.insert(i, x)
            shell, given, points = jax.tree.unflatten(self.structure, leaves)
            function, method = source.filled(shell), source.traces.method.function()
            held = release(function.value) if isinstance(function, Function) else function
            result = held(*given, *points) if method is None else method(held, *given, *points)
            for leaf in jax.tree.leaves(result):
                require_unlabelled(leaf, _LABELLED)
            return eqx.filter(result, eqx.is_array_like)

        return call
