"""Free coordinates: real numbers that stand for hyperparameters, and cannot break a constraint.

A value with one bound is the log of its distance from it, a value with two is a logit, and a
semi-definite matrix is a triangular factor. A tree of free coordinates has the structure of the
parameters, with an empty array for each leaf that is not trained.
"""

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


def bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """A leaf's bounds in its own precision, rounded inwards."""
    low, high = np.broadcast_arrays(leaf.domain.lower, leaf.domain.upper)
    lower, upper = low.astype(leaf.value.dtype), high.astype(leaf.value.dtype)
    return (
        np.where(lower < low, np.nextafter(lower, upper), lower),
        np.where(upper > high, np.nextafter(upper, lower), upper),
    )


def _free_matrix(M: Array, margin: float) -> Array:
    diagonal = jnp.diagonal(M)
    size = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.where(M.any(), diagonal.max(), 1)))
    unit, slack = M / size / size[:, None], 20 * len(M) * epsilon()
    shift = jnp.where(jnp.linalg.eigvalsh(unit)[0] > slack, 0, max(margin, slack))
    factor = size[:, None] * jnp.linalg.cholesky(unit + shift * jnp.eye(len(M)))
    return factor[np.tril_indices(len(M))].astype(M.dtype)


def free_leaf(leaf: Leaf, margin: float = MARGIN) -> Array:
    """The free coordinates of a leaf, from a share `margin` inside if it is on a bound."""
    x = leaf.value
    if leaf.domain.semidefinite:
        return _free_matrix(x, margin)
    if not leaf.domain.bounded:
        return jnp.where(jnp.isinf(x), 0, x)
    lower, upper = bounds(leaf)

    def log_gap(gap: Array, bound: np.ndarray) -> Array:
        inset = margin * np.minimum(upper - lower, np.where(bound == 0, 1, np.abs(bound)))
        return jnp.log(jnp.where(np.isinf(bound), 1, jnp.where(gap <= 0, inset, gap)))

    open_ended = np.isinf(lower) & np.isinf(upper)
    return jnp.where(open_ended, x, log_gap(x - lower, lower) - log_gap(upper - x, upper))


def within_reach(leaf: Leaf, u: Array) -> Array:
    """Free coordinates, clipped where their natural values would underflow or overflow."""
    if leaf.domain.semidefinite:
        limit = float(jnp.finfo(u.dtype).max) ** 0.4
        return jnp.clip(u, -limit, limit)
    if not leaf.domain.bounded:
        return u
    limit = 0.9 * float(np.log(jnp.finfo(u.dtype).max))
    return jnp.where(np.isfinite(bounds(leaf)).any(axis=0), jnp.clip(u, -limit, limit), u)


def natural_leaf(leaf: Leaf, u: Array) -> Array:
    """The value that the free coordinates `u` stand for. An infinite entry stays as it is."""
    x = leaf.value
    # The slope goes on beyond the reach, and shows the way back.
    v = within_reach(leaf, jax.lax.stop_gradient(u)) + tangent_only(u)
    if leaf.domain.semidefinite:
        factor = jnp.zeros_like(x).at[np.tril_indices(len(x))].set(v)
        M = jnp.matmul(factor, factor.T, precision="highest")
        return (M + M.T) / 2
    if not leaf.domain.bounded:
        return jnp.where(jnp.isinf(x), x, u)
    lower, upper = bounds(leaf)
    below, above = np.isfinite(lower), np.isfinite(upper)
    low, high = np.where(below, lower, 0), np.where(above, upper, 0)
    if below.all() and not above.any():
        return jnp.exp(v) + low
    gap = lambda v: jnp.where(below & above, (high - low) * jax.nn.sigmoid(v), jnp.exp(v))
    from_below = below & (~above | (v < 0))
    v = jnp.where(below | above, v, 0)
    return jnp.where(below | above, jnp.where(from_below, low + gap(v), high - gap(-v)), u)


def to_free(params: Any, margin: float = MARGIN) -> Any:
    """The free coordinates of a tree of arrays."""
    return map_trained(lambda leaf: free_leaf(leaf, margin), nothing, params)


def to_natural(params: Any, free: Any) -> Any:
    """`params`, with its trained leaves at these free coordinates."""
    return map_trained(natural_leaf, lambda value, _: value, params, free)


def split(params: Any) -> tuple[Any, Any]:
    """A user's parameters as a tree of arrays, the trained ones floats, and a tree of the rest."""
    params = map_trained(lambda leaf: floats(leaf.value), lambda value: value, numeric(params))
    return eqx.partition(params, eqx.is_array)


@operation
def _free_leaves(arrays: Any, wide: bool) -> list[Array]:
    require_domains(arrays)
    return jax.tree.leaves(to_free(arrays, MARGIN if wide else epsilon()))


def free_vector(arrays: Any, wide: bool = True) -> tuple[Array, Callable[[Array], Any]]:
    """The free coordinates as one vector, and the function from it back to their tree.

    A value on a bound moves inside by `MARGIN` if `wide`, and otherwise by a rounding.
    """
    is_pinned = lambda x: isinstance(x, Pinned)
    unpinned = jax.tree.map(lambda x: None if is_pinned(x) else x, arrays, is_leaf=is_pinned)
    return ravel_pytree(
        jax.tree.unflatten(jax.tree.structure(arrays), _free_leaves(unpinned, wide))
    )


def unconstrain(params: Any) -> tuple[Array, Callable[[Array], Any]]:
    """The trained values of `params` as one unconstrained vector, and the function back.

    Any real vector gives parameters within their constraints, with the structure, the marks and
    the untrained values of `params`. This is the door to other optimisers and to samplers.
    """
    arrays, rest = split(params)
    vector, unravel = free_vector(arrays, wide=False)

    def constrain(vector: Array) -> Any:
        return eqx.combine(to_natural(arrays, unravel(floats(vector))), rest)

    return vector, constrain
