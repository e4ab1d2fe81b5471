"""The check on points that a log-density uses as indices, which JAX would clamp in silence."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import checkify

from kmjax._runtime.checks import require
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax.data.calling import equations
from kmjax.data.points import Points

_LOOK_UPS = {"gather", "dynamic_slice"}


def require_in_range(log_prob: Callable[[Points], Array], X: Points) -> None:
    """Fail if a point of `X` holds an integer that `log_prob` uses as an index out of range."""
    if not count(X) or not any(jnp.issubdtype(x.dtype, jnp.integer) for x in jax.tree.leaves(X)):
        return
    steps = equations(jax.make_jaxpr(log_prob)(take(X, 0)).jaxpr)
    if not any(step.primitive.name in _LOOK_UPS for step in steps):
        return
    checked = checkify.checkify(log_prob, checkify.index_checks)

    def in_range(x: Points) -> Array:
        flags = [leaf.any() for leaf in jax.tree.leaves(checked(x)[0]) if leaf.dtype == bool]
        return ~jnp.array(flags, bool).any()

    good = map_tiles(jax.vmap(in_range), X, rows_per_tile(1))
    require(
        good,
        "The point at row {} lies outside the model's support: as an index, it is out of "
        "range. Labels count from 0. To clamp on purpose, use jnp.clip.",
        jnp.argmin(good),
    )
