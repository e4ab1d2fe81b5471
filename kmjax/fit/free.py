"""Free coordinates: real numbers that stand for hyperparameters, and cannot break a constraint.

A value with one bound is the log of its distance from it, a value with two is a logit, and a
semi-definite matrix is a triangular factor. A tree of free coordinates has the structure of the
parameters, with an empty array for each leaf that is not trained.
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
from kmjax._runtime.precision import callers_type, epsilon, floats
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


def _kept_type(leaf: Leaf) -> np.dtype:
    """The type in which the caller keeps a leaf, which float64 work may have widened."""
    return min(leaf.value.dtype, callers_type(), key=lambda dtype: dtype.itemsize)


def free_shape(leaf: Leaf) -> tuple[int, ...]:
    """The shape of a leaf's free coordinates."""
    if not leaf.trained:
        return (0,)
    shape = leaf.value.shape
    return (shape[0] * (shape[0] + 1) // 2,) if leaf.domain.semidefinite else shape


def reach(leaf: Leaf) -> np.ndarray:
    """The size of free coordinates beyond which their values would underflow or overflow."""
    largest = float(jnp.finfo(_kept_type(leaf)).max)
    if leaf.domain.semidefinite:
        return np.asarray(largest**0.4)
    return np.where(np.isfinite(bounds(leaf)).any(axis=0), 0.9 * np.log(largest), largest**0.9)


def bounds(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """A leaf's bounds in the type in which it is kept, rounded inwards."""
    low, high = np.broadcast_arrays(leaf.domain.lower, leaf.domain.upper)
    lower, upper = low.astype(_kept_type(leaf)), high.astype(_kept_type(leaf))
    return (
        np.where(lower < low, np.nextafter(lower, upper), lower),
        np.where(upper > high, np.nextafter(upper, lower), upper),
    )


def _free_matrix(M: Array, margin: float) -> Array:
    diagonal = jnp.diagonal(M)
    size = jnp.sqrt(jnp.where(diagonal > 0, diagonal, jnp.where(M.any(), diagonal.max(), 1)))
    unit, slack = M / size / size[:, None], 20 * len(M) * float(np.finfo(callers_type()).eps)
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
    lower, upper = (bound.astype(x.dtype) for bound in bounds(leaf))

    def log_gap(gap: Array, bound: np.ndarray) -> Array:
        inset = margin * np.minimum(upper - lower, np.where(bound == 0, 1, np.abs(bound)))
        return jnp.log(jnp.where(np.isinf(bound), 1, jnp.where(gap <= 0, inset, gap)))

    open_ended = np.isinf(lower) & np.isinf(upper)
    return jnp.where(open_ended, x, log_gap(x - lower, lower) - log_gap(upper - x, upper))


def within_reach(leaf: Leaf, u: Array) -> Array:
    """Free coordinates, clipped where their natural values would underflow or overflow."""
    if not (leaf.domain.semidefinite or leaf.domain.bounded):
        return u
    limit = reach(leaf).astype(u.dtype)
    return jnp.clip(u, -limit, limit)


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
    lower, upper = (bound.astype(x.dtype) for bound in bounds(leaf))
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
