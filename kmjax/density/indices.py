"""The check on points that a log-density uses as indices, which JAX would clamp in silence."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify

from kmjax.core.points import apply, cast
from kmjax.numerics.checks import require
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile


def require_in_range(log_density: Callable[[Any], Array], X: Any) -> None:
    """Fail if `log_density` needs whole numbers, and a point of `X` is an index out of range."""
    if not count(X) or not any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(X)):
        return
    try:
        jax.eval_shape(jax.vmap(log_density), cast(X, float, bool))
    except (TypeError, IndexError, ValueError):
        checked = checkify.checkify(lambda x: apply(log_density, x), checkify.index_checks)

        def in_range(x: Any) -> Array:
            flags = [leaf.any() for leaf in jax.tree.leaves(checked(x)[0]) if leaf.dtype == bool]
            return ~jnp.array(flags, bool).any()

        good = map_tiles(jax.vmap(in_range), X, rows_per_tile(1))
        require(
            good,
            "The point at row {} lies outside the model's support: as an index, it is out of "
            "range. Labels count from 0. To clamp on purpose, use jnp.clip.",
            jnp.argmin(good),
        )
