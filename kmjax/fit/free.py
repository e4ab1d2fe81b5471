"""Free coordinates: real numbers that stand for hyperparameters, and cannot break a constraint.

Each kind of constraint has a `Chart`, which leads from a leaf to its free coordinates and back. A
tree of free coordinates has the structure of the parameters, with an empty array for each leaf
that is not trained.
"""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._runtime.holding import Pinned
from kmjax._runtime.operations import operation
from kmjax._runtime.precision import epsilon, floats
from kmjax._runtime.transforms import tangent_only
from kmjax.params.charts import chart
from kmjax.params.domains import Leaf, leaves, numeric, require_domains

# A bound lies at infinity in free coordinates, so training starts this far inside it.
MARGIN = 1e-2


def map_trained(fn: Callable[..., Any], otherwise: Callable[..., Any], *trees: Any) -> Any:
    """Map `fn` over the trained leaves of the first tree, as `Leaf`s, and `otherwise` elsewhere."""
    structure: Any = jax.tree.structure(trees[0])
    rows = zip(leaves(trees[0]), *map(structure.flatten_up_to, trees[1:]), strict=True)
    return structure.unflatten(
        fn(leaf, *rest) if leaf.trained else otherwise(leaf.value, *rest) for leaf, *rest in rows
    )


def nothing(*_: Any) -> Array:
    """The free coordinates of a leaf that is not trained."""
    return jnp.zeros(0)


def free_shape(leaf: Leaf) -> tuple[int, ...]:
    """The shape of a leaf's free coordinates."""
    return chart(leaf).shape if leaf.trained else (0,)


def natural_leaf(leaf: Leaf, u: Array) -> Array:
    """The value that the free coordinates `u` stand for."""
    # The slope goes on beyond the reach, and shows the way back.
    return chart(leaf).natural(within_reach(leaf, jax.lax.stop_gradient(u)) + tangent_only(u))


def within_reach(leaf: Leaf, u: Array) -> Array:
    """Free coordinates, clipped where their natural values would underflow or overflow."""
    if not (leaf.domain.semidefinite or leaf.domain.bounded):
        return u
    limit = chart(leaf).reach.astype(u.dtype)
    return jnp.clip(u, -limit, limit)


def to_free(params: Any, margin: float = MARGIN) -> Any:
    """The free coordinates of a tree of arrays."""
    return map_trained(lambda leaf: chart(leaf).free(margin), nothing, params)


def to_natural(params: Any, free: Any) -> Any:
    """`params`, with its trained leaves at these free coordinates."""
    return map_trained(natural_leaf, lambda value, _: value, params, free)


def to_kept(params: Any, free: Any) -> Any:
    """`to_natural` for values that the caller is to keep, perhaps in a narrower type."""
    kept = lambda leaf, u: chart(leaf).kept(natural_leaf(leaf, u))
    return map_trained(kept, lambda value, _: value, params, free)


def split(params: Any) -> tuple[Any, Any]:
    """A user's parameters as a tree of arrays, the trained ones floats, and a tree of the rest."""
    params = map_trained(lambda leaf: floats(leaf.value), lambda value: value, numeric(params))
    return eqx.partition(params, eqx.is_array)


def without_pinned(arrays: Any) -> Any:
    """`arrays` with the same leaves inside an operation, which would make pinned data leaves."""
    is_pinned = lambda x: isinstance(x, Pinned)
    return jax.tree.map(lambda x: None if is_pinned(x) else x, arrays, is_leaf=is_pinned)


def free_vector(arrays: Any, margin: float) -> Array:
    """The free coordinates as one vector, inside an operation, which checks the domains."""
    require_domains(arrays)
    return ravel_pytree(to_free(arrays, margin))[0]


def unravel(arrays: Any, vector: Array) -> Any:
    """The tree of free coordinates that `free_vector` has joined."""
    shapes = [free_shape(leaf) for leaf in leaves(arrays)]
    parts = jnp.split(vector, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
    return jax.tree.unflatten(jax.tree.structure(arrays), map(jnp.reshape, parts, shapes))


@operation
def _exact_vector(arrays: Any) -> Array:
    return free_vector(arrays, epsilon())


def unconstrain(params: Any) -> tuple[Array, Callable[[Array], Any]]:
    """The trained values of `params` as one unconstrained vector, and the function back.

    Any real vector gives parameters within their constraints, with the structure, the marks and
    the untrained values of `params`. This is the door to other optimisers and to samplers.
    """
    arrays, rest = split(params)

    def constrain(vector: Array) -> Any:
        return eqx.combine(to_natural(arrays, unravel(arrays, floats(vector))), rest)

    return _exact_vector(without_pinned(arrays)), constrain
