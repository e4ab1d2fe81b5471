"""Operations inside a user's `jax.shard_map`, whose types say over which axes a value varies.

Every loop and branch would have to declare that for its constants. But an operation exchanges
nothing between devices. So it runs as if no input varied, and its results vary as any input does.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def _declared(x: Any, *, before: frozenset[Any], after: frozenset[Any]) -> Any:
    # The type of a constant may name no mesh.
    sharding = x.sharding.update(mesh=jax.sharding.get_abstract_mesh())
    return x.update(sharding=sharding, manual_axis_type=x.manual_axis_type.update(varying=after))


# The identity, which changes only the axes that its value is said to vary over.
_declare_p = Primitive("declare_varying")
_declare_p.def_abstract_eval(_declared)
mlir.register_lowering(_declare_p, lambda _context, x, **_: [x])
ad.deflinear2(
    _declare_p,
    lambda cotangent, _, *, before, after: [_declare_p.bind(cotangent, before=after, after=before)],
)
batching.defvectorized(_declare_p)


def _axes(x: Any) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def run_unvarying(fn: Callable[[Any], T], arrays: Any) -> T:
    """`fn(arrays)`, which gives a tree of arrays, and sees no input that varies."""
    is_traced = lambda x: isinstance(x, jax.core.Tracer)
    axes = frozenset().union(*map(_axes, filter(is_traced, jax.tree.leaves(arrays))))
    if not axes:
        return fn(arrays)

    def hidden(x: Any) -> Any:
        # The cast makes the gradient of a shared value the sum over the devices.
        x = jax.lax.pcast(x, tuple(axes - _axes(x)), to="varying")
        return _declare_p.bind(x, before=axes, after=frozenset())

    def run() -> T:
        result = fn(jax.tree.map(lambda x: hidden(x) if is_traced(x) else x, arrays))
        return jax.tree.map(lambda x: _declare_p.bind(x, before=_axes(x), after=axes), result)

    # Without the `jit`, JAX would store the values in between once for all devices.
    return jax.jit(run)()
