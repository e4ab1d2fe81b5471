"""The covariance of the derivatives of a Gaussian process."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.checks import checked, require
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import Wide, in_float64, is_wide
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import tangent_only
from kmjax.data.batches import Batch, as_batches
from kmjax.data.fields import holds_one_array, standing_for, without_origins
from kmjax.data.points import coordinates
from kmjax.kernel import Kernel, as_kernel, on_plans
from kmjax.plans.base import Embedding, Plan, embed_pair, is_smooth


def gradient_gram(k: Kernel, X: Any, Y: Any = None) -> Array:
    """The (n, d, m, d) array of `d^2 k(x, y) / dx_i dy_j`, the covariance of the gradients.

    Reshaped to (n d, m d) it is a Gram matrix. The d coordinates of a point that is a pytree are
    in `ravel_pytree` order. A kernel with a cusp, such as `Laplace`, is an error.
    """
    return _gradient_gram(as_kernel(k), *as_batches(X, Y))


def movable(X: Batch, shift: Array) -> Batch:
    """The batch, as floats that have the derivatives of adding `shift` to every point."""
    fields, structure = jax.tree.flatten(X, is_leaf=holds_one_array)
    moved, start = [], 0
    for field in fields:
        value, shape = without_origins(field), jax.tree.leaves(field)[0].shape[1:]
        part = tangent_only(shift[start : (start := start + math.prod(shape))]).reshape(shape)
        if is_wide(value) or jnp.issubdtype(value.dtype, jnp.integer):
            moved.append(standing_for(_shifted_in_float64(value, part), field))
        else:
            moved.append(standing_for(value + part, field))
    return jax.tree.unflatten(structure, moved)


@in_float64
def _shifted_in_float64(field: Wide[Array] | Array, shift: Array) -> Wide[Array]:
    return Wide((field.value if isinstance(field, Wide) else field) + shift)


def require_smooth(plan: Plan, A: Embedding, who: str) -> None:
    """Fail unless the kernel has a second derivative at `s == t`, which `who` needs."""
    require(
        is_smooth(plan, A),
        f"{who} needs a kernel with a second derivative at s == t, but this one has a cusp there, "
        "so its sample paths have no gradient. Use a smooth kernel, such as RBF or Matern with "
        "nu > 1.",
    )


@on_plans
def _gradient_gram(plan: Plan, X: Batch, Y: Batch | None) -> Array:
    origin = jnp.zeros(coordinates(X).high.shape[1])
    shape = count(X), len(origin), count(X if Y is None else Y), len(origin)
    require_memory(shape, "The result of gradient_gram", "Take fewer points at a time.", copies=3)
    # The checks in `embed` cannot report from inside a derivative, so they also run here.
    A, B = embed_pair(plan, X, Y)
    require_smooth(plan, A, "gradient_gram")

    # An entry depends on its own two points alone, so all points can move at once.
    @checked
    def moved(s: Array, t: Array) -> Array:
        return plan.block(*embed_pair(plan, movable(X, s), movable(X if Y is None else Y, t)))

    second = jax.jacfwd(jax.jacfwd(moved, 1))(origin, origin).transpose(0, 3, 1, 2)
    spoiled = jnp.isnan(plan.diagonal(A))[:, None] | jnp.isnan(plan.diagonal(B))
    return jnp.where(spoiled[:, None, :, None], jnp.nan, second)
