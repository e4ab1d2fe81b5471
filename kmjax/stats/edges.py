"""The check that a density falls to 0 at the edge of its support, as Stein's identity needs.

Lines run from a few points of the sample along each axis. Where the log-density on one drops out of
sight, bisection finds the last place before the drop, and the density there must be negligible.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.precision import epsilon
from kmjax._runtime.transforms import detached

_STARTS = 4
# The distances at which a line is probed, in units of the sample's spread along it.
_LADDER = np.append(0, 2.0 ** np.arange(-6, 30))
_BISECTIONS = 56
# A log-density this far below that of the start is out of sight.
_DEPTH = 30.0
# A share p of the peak density at an edge adds about p^2 to a statistic whose noise is 1 / n. So p
# may be this over the root of n.
_HARMLESS_SHARE = 0.1
_REMEDY = (
    "so the Stein kernel does not have mean 0 under the model. Model a transform of x that has no "
    "edge, such as its log or logit, or use a base kernel that is 0 there, as km.weight gives."
)


class _Ray(NamedTuple):
    """The greatest log-density on a ray, and the last place in sight with the log-density there."""

    top: Array
    place: Array
    height: Array
    ends: Array
    only_grows: Array


def _follow(log_density: Callable[[Array], Array], start: Array, step: Array) -> _Ray:
    at = lambda distance: log_density(start + distance * step)
    ladder = jnp.asarray(_LADDER)
    heights = jax.vmap(at)(ladder)
    in_sight = lambda height: height > heights[0] - _DEPTH
    last = jnp.argmin(jnp.append(in_sight(heights), False)) - 1

    def halve(_: int, span: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        near, far, known = span
        inside = in_sight(height := at(middle := (near + far) / 2))
        pick = lambda a, b: jnp.where(inside, a, b)
        return pick(middle, near), pick(far, middle), pick(height, known)

    ends = last < len(ladder) - 1
    span = ladder[last], ladder[last + ends], heights[last]
    near, _, height = jax.lax.fori_loop(0, _BISECTIONS, halve, span)
    top = jnp.where(jnp.arange(len(ladder)) <= last, heights, -jnp.inf).max()
    only_grows = (heights[1:] >= heights[:-1]).all() & (heights[-1] > heights[0] + _DEPTH)
    return _Ray(top, start + near * step, height, ends, only_grows)


def require_vanishing(
    log_density: Callable[[Array], Array],
    lengths: Callable[[Array], Array],
    X: Array,
    must_be_proper: bool,
) -> None:
    """Fail if the density, times the length of the base kernel's features, is not 0 at an edge.

    Args:
        log_density: of one vector.
        lengths: `sqrt(k(x, x))` for each row of a matrix.
        X: the sample, as (n, d) vectors.
        must_be_proper: whether a density that grows without end is refused too. A fit may pass
            through such models.
    """
    X = detached(X)
    (n, dim), spreads = X.shape, X.std(axis=0)
    spreads = jnp.where(spreads > epsilon() * jnp.abs(X[0]), spreads, jnp.maximum(jnp.abs(X[0]), 1))
    starts = X[np.unique(np.linspace(0, n - 1, _STARTS).astype(int))]

    def along(axis: Array) -> tuple[Array, Array, Array]:
        steps = jnp.outer(jnp.array([-1, 1]), jnp.zeros(dim).at[axis].set(spreads[axis]))
        both_ways = jax.vmap(lambda *ray: _follow(log_density, *ray), (None, 0))
        rays = detached(jax.vmap(both_ways, (0, None))(starts, steps))
        places = rays.place.reshape(-1, dim)
        shares = jnp.exp(rays.height - rays.top.max(axis=1, keepdims=True)).ravel()
        at_starts, at_ends = jnp.split(
            detached(lengths(jnp.vstack([starts, places]))), [len(starts)]
        )
        shares = jnp.nan_to_num(shares * at_ends / at_starts.max()) * rays.ends.ravel()
        return shares.max(), places[shares.argmax(), axis], rays.only_grows.any()

    shares, places, grows = jax.lax.map(along, jnp.arange(dim))
    require(
        shares <= _HARMLESS_SHARE / math.sqrt(n),
        "The density does not fall to 0 at the edge of its support, where coordinate {} is "
        "{:.6g}, " + _REMEDY,
        shares.argmax(),
        jnp.round(places[shares.argmax()], 12) + 0.0,
    )
    if must_be_proper:
        require(
            ~grows,
            "The density grows without end along coordinate {}. If its support has an edge there, "
            "make the log-density -inf beyond it. Unless it falls to 0 at that edge, model a "
            "transform of x that has none, such as its log or logit.",
            grows.argmax(),
        )
