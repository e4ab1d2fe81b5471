"""The covariance of the derivatives of a Gaussian process."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import Wide, as_batches
from kmjax.core.kernel import Kernel, as_kernel, embed_pair, parts, ready
from kmjax.core.points import coordinates
from kmjax.kernels.characteristic import Cusps
from kmjax.numerics.checks import operation, require
from kmjax.numerics.transforms import tangent_only


def gradient_gram(k: Kernel, X: Any, Y: Any = None) -> Array:
    """The (n, d, m, d) array of `d^2 k(x, y) / dx_i dy_j`, the covariance of the gradients.

    Reshaped to (n d, m d) it is a Gram matrix. The d coordinates of a point that is a pytree are
    in `ravel_pytree` order. A kernel with a cusp, such as `Laplace`, is an error.
    """
    return _gradient_gram(as_kernel(k), *as_batches(X, Y))


def _movable(X: Any, shift: Array) -> Any:
    """The batch, as floats that have the derivatives of adding `shift` to every point."""
    fields, structure = jax.tree.flatten(X, is_leaf=lambda x: isinstance(x, Wide))
    moved, start = [], 0
    for field in fields:
        shape = jax.tree.leaves(field)[0].shape
        high, low = coordinates(field)
        high += tangent_only(shift[start : (start := start + math.prod(shape[1:]))])
        high = high.reshape(shape)
        moved.append(high if low is None else Wide(high, low.reshape(shape)))
    return jax.tree.unflatten(structure, moved)


def _require_smooth(k: Kernel, A: Any) -> None:
    found = jax.tree.leaves(A, is_leaf=lambda x: isinstance(x, Cusps))
    cusps: list[Any] = [x.found > 0 for x in found if isinstance(x, Cusps)]
    cusps += [part.has_cusp for part in parts(k) if part.has_cusp is not False]
    require(
        ~jnp.array([jnp.any(cusp) for cusp in cusps], bool),
        "gradient_gram needs a kernel with a second derivative at s == t, but this one has a cusp "
        "there, so its sample paths have no gradient. Use a smooth kernel, such as RBF or Matern "
        "with nu > 1.",
    )


@operation
def _moved_gram(k: Kernel, X: Any, Y: Any, s: Array, t: Array) -> Array:
    return k.block(k.embed(_movable(X, s)), k.embed(_movable(Y, t)))


@operation
def _gradient_gram(k: Kernel, X: Any, Y: Any) -> Array:
    k = ready(k)
    origin = jnp.zeros(coordinates(X).high.shape[1])
    # The checks in `embed` cannot report from inside a derivative, so they also run here.
    A, B = embed_pair(k, X, Y)
    _require_smooth(k, A)
    # An entry depends on its own two points alone, so all points can move at once.
    moved = lambda s, t: _moved_gram(k, X, X if Y is None else Y, s, t)
    second = jax.jacfwd(jax.jacfwd(moved, 1))(origin, origin).transpose(0, 3, 1, 2)
    spoiled = jnp.isnan(k.diagonal(A))[:, None] | jnp.isnan(k.diagonal(B))
    return jnp.where(spoiled[:, None, :, None], jnp.nan, second)
