"""Grids that cover a density and its far tails, for integrands that are not known yet.

An adaptive rule suits one integrand. The trapezoid rule on a smoothly stretched grid suits all
that are smooth at its spacing, and the terms of each sum show whether it was.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

# By dimension: the nodes on each axis, and how far in logs the density falls to the grid's edge.
SIDES = {1: 8192, 2: 160, 3: 44}
_DEPTHS = {1: 300.0, 2: 60.0, 3: 30.0}
_EVEN_SPAN = 3.0  # spacing is about even this many spreads from the centre, then geometric


def _ends(lower: Array, upper: Array) -> tuple[Array, Array, Array, Array]:
    below, above = jnp.isfinite(lower), jnp.isfinite(upper)
    return below, above, jnp.where(below, lower, 0), jnp.where(above, upper, 0)


def _log_room(x: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The log of the distance to each bound, or 0 where there is none."""
    below, above, low, high = _ends(lower, upper)
    return jnp.log(jnp.where(below, x - low, 1)), jnp.log(jnp.where(above, high - x, 1))


def place(z: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The points in a box for rows of unbounded coordinates, and the log of each one's volume."""
    below, above, low, high = _ends(lower, upper)
    width = jnp.where(below & above, high - low, 1)
    near = width * jax.nn.sigmoid(-jnp.abs(z))
    grown = jnp.exp(jnp.where(below ^ above, jnp.where(below, z, -z), 0))
    cases = [jnp.where(z < 0, low + near, high - near), low + grown, high - grown]
    x = jnp.select([jnp.broadcast_to(c, z.shape) for c in (below & above, below, above)], cases, z)
    # From the rounded point, so that it cancels a density that is singular at the bound.
    return x, jnp.sum(sum(_log_room(x, lower, upper)) - jnp.log(width), axis=-1)


def quantile(values: Array, shares: Array, level: float) -> Array:
    """The value below which `level` of the `shares`, which sum to 1, lie."""
    order = jnp.argsort(values)
    return values[order[jnp.argmax(jnp.cumsum(shares[order]) >= level)]]


def cover(
    log_f: Callable[[Array], Array], nodes: Array, shares: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """A grid in unbounded coordinates, for `place`, and the log of each node's volume.

    `nodes`, of shape (n, d), and their `shares` of the mass say where the density `log_f` lies.
    """
    dim = nodes.shape[1]
    z = jnp.nan_to_num(jnp.subtract(*_log_room(nodes, lower, upper)))
    z = jnp.where(jnp.isfinite(lower) | jnp.isfinite(upper), z, nodes)
    at = lambda level: jax.vmap(quantile, (1, None, None))(z, shares, level)
    centre = at(0.5)
    spread = jnp.minimum((at(0.95) - at(0.05)) / 3.3, (at(0.75) - at(0.25)) / 1.35)
    units = jnp.clip((z - centre) / spread, -4, 4)
    frame = spread[:, None] * jnp.linalg.cholesky((units.T * shares) @ units)
    stretch = lambda u: centre + _EVEN_SPAN * jnp.sinh(u) @ frame.T

    steps = jnp.linspace(0, 24, 6145)
    rays = steps[:, None, None, None] * jnp.stack([-jnp.eye(dim), jnp.eye(dim)])
    x, log_volume = place(stretch(rays.reshape(-1, dim)), lower, upper)
    height = (jax.vmap(log_f)(x) + log_volume).reshape(len(steps), 2, dim)
    height = jnp.where(jnp.isfinite(height), height, -jnp.inf)
    start, stop = jnp.where(height > height.max() - _DEPTHS[dim], steps[:, None, None], 0).max(0)

    fractions = np.indices((SIDES[dim],) * dim).reshape(dim, -1).T / (SIDES[dim] - 1)
    u = (start + stop) * jnp.asarray(fractions) - start
    cell = _EVEN_SPAN * jnp.diag(frame) * (start + stop) / (SIDES[dim] - 1)
    return stretch(u), jnp.log(cell * jnp.cosh(u)).sum(axis=1)


def edge_share(shares: Array, dim: int) -> Array:
    """For rows of terms on a grid that each sum to 1, how much lies in its outermost layers."""
    index = np.arange(SIDES[dim])
    outer = np.minimum(index, index[::-1]) < max(SIDES[dim] // 100, 1)
    return _marginals(shares, dim).sum(axis=0) @ jnp.asarray(outer, shares.dtype)


def roughness(shares: Array, dim: int) -> Array:
    """For rows of terms on a grid that each sum to 1, an estimate of the sum's relative error.

    That error is the Fourier coefficient at the grid's own frequency, which the grid cannot show.
    It does show the one at 0.4 of that, which is three times the error at a kink, and far more
    where the terms are smooth.
    """
    angle = 0.8 * math.pi * np.arange(SIDES[dim])
    wave = jnp.asarray(np.stack([np.cos(angle), np.sin(angle)], axis=1))
    return jnp.linalg.norm(_marginals(shares, dim) @ wave, axis=2).sum(axis=0) / 3


def _marginals(shares: Array, dim: int) -> Array:
    cube = shares.reshape(len(shares), *(SIDES[dim],) * dim)
    return jnp.stack([cube.sum([a + 1 for a in range(dim) if a != axis]) for axis in range(dim)])
