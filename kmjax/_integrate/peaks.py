"""The local maxima of a log-density in a few dimensions, with the spread around each."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_STARTS = 32
_SWEEPS = 40
_STEPS = np.concatenate([[0], 3.0 ** np.arange(-30, 20), -(3.0 ** np.arange(-30, 20))])

# The scan for spikes has 2^18 points in 2 or 3 coordinates, about as many as a rule has nodes. It
# reaches this many standard deviations to each side.
_SCAN_BITS, _SCAN_REACH = 18, 4.0
# A spike tops its neighbours in the scan by this much. A smooth mode does by at most 0.016.
_LEAST_RISE = 0.05
_MOST_SPIKES = 4
# A peak whose log-mass is this far below that of the highest one does not matter.
NEGLIGIBLE_DROP = 20


class Peak(NamedTuple):
    """A maximum, a lower-triangular root of the covariance there, and the log of its mass."""

    centre: Array
    frame: Array
    log_mass: Array


def _reframe(height: Callable[[Array], Array], centre: Array, frame: Array) -> tuple[Array, Array]:
    """A frame in which second differences are nearer the identity, and the height at the centre.

    Differences over the peak's own width stay meaningful at a kink, where derivatives do not.
    """
    dim = len(centre)
    stencil = np.array(list(itertools.product([0, 1, -1], repeat=dim)))
    values = jax.vmap(lambda step: height(centre + (frame * step[None]).sum(1)))(
        jnp.asarray(stencil, centre.dtype)
    ).reshape((3,) * dim)
    unit = np.eye(dim, dtype=int)

    def bend(direction: np.ndarray) -> Array:
        return 2 * values[(0,) * dim] - values[tuple(direction)] - values[tuple(-direction)]

    diagonal = jnp.stack([bend(u) for u in unit])
    shrink = jnp.sqrt(jnp.clip(jnp.nan_to_num(diagonal, nan=jnp.inf), 1 / 16, 256))
    coupling = jnp.array(
        [[(bend(u + v) - bend(u - v)) / 4 if u @ v == 0 else 0 for v in unit] for u in unit]
    ) / jnp.sqrt(jnp.outer(diagonal, diagonal))
    identity = jnp.eye(dim, dtype=centre.dtype)
    shear = jnp.linalg.cholesky(jnp.linalg.inv(identity + 0.99 * coupling))
    shear = jnp.where(jnp.isfinite(shear).all(), shear, identity)
    return jnp.matmul(frame / shrink[None], shear, precision="highest"), values[(0,) * dim]


def _climb(height: Callable[[Array], Array], centre: Array, frame: Array) -> Peak:
    """Ascend by searching along each direction of the frame at every scale."""
    steps = jnp.asarray(_STEPS, centre.dtype)

    def search(centre: Array, direction: Array) -> tuple[Array, None]:
        line = centre[None] + steps[:, None] * direction[None]
        return line[jax.vmap(height)(line).argmax()], None

    def sweep(_: int, peak: Peak) -> Peak:
        centre = jax.lax.scan(search, peak.centre, peak.frame.T)[0]
        frame, top = _reframe(height, centre, peak.frame)
        return Peak(centre, frame, top + jnp.log(jnp.diag(frame)).sum())

    return jax.lax.fori_loop(0, _SWEEPS, sweep, Peak(centre, frame, jnp.zeros_like(centre[0])))


def _spikes(height: Callable[[Array], Array], peaks: Peak) -> Peak:
    """Sharp maxima of a grid over the widest peak, which climbs from elsewhere step over."""
    dim = peaks.centre.shape[1]
    matters = peaks.log_mass > peaks.log_mass[0] - NEGLIGIBLE_DROP
    volumes = jnp.log(jnp.diagonal(peaks.frame, axis1=1, axis2=2)).sum(1)
    widest = jnp.where(matters, volumes, -jnp.inf).argmax()
    centre, frame = peaks.centre[widest], peaks.frame[widest]
    side = 2 ** (_SCAN_BITS // dim)
    spacing = 2 * _SCAN_REACH / side

    def place(index: Array) -> Array:
        steps = jnp.stack([index // side**axis % side for axis in range(dim)])
        return centre + (frame * ((steps - (side - 1) / 2) * spacing)[None]).sum(1)

    indices = jnp.arange(side**dim)
    heights = jax.lax.map(jax.vmap(lambda i: height(place(i))), indices.reshape(-1, 2**12))
    grid = heights.reshape((side,) * dim)
    beside = jnp.stack([jnp.roll(grid, step, axis) for axis in range(dim) for step in (1, -1)])
    rises = jnp.nan_to_num(grid - beside.max(0), posinf=0).ravel().astype(jnp.float32)
    most, found = jax.lax.top_k(rises, _MOST_SPIKES)
    frames = jnp.broadcast_to(frame * spacing / 2, (_MOST_SPIKES, dim, dim))
    # The mass of a spike is not known, so it counts as much as the highest peak.
    log_masses = jnp.where(most > _LEAST_RISE, peaks.log_mass[0], -jnp.inf)
    return Peak(jax.vmap(place)(found), frames, log_masses)


def find_peaks(log_f: Callable[[Array], Array], dim: int) -> Peak:
    """Maxima of `log_f` over all of space, stacked, the highest first and with repeats.

    Climbs start at many distances from zero, and then again around the highest maximum. A scan
    adds the places of spikes.
    """
    dtype = jnp.result_type(float)
    scatter = np.random.default_rng(0).normal(size=(_STARTS, dim))
    scatter *= np.geomspace(0.5, 3e4, _STARTS)[:, None]

    def height(point: Array) -> Array:
        value = jax.lax.stop_gradient(log_f(point)).astype(dtype)
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def explore(around: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Peak]:
        centre, frame = around
        starts = centre[None] + jnp.asarray(scatter, dtype) @ frame.T
        peaks = jax.vmap(lambda start: _climb(height, start, frame))(starts.at[0].set(centre))
        best = jax.vmap(height)(peaks.centre).argmax()
        return (peaks.centre[best], peaks.frame[best]), peaks

    origin = (jnp.zeros(dim, dtype), jnp.eye(dim, dtype=dtype))
    best, rounds = jax.lax.scan(explore, origin, length=2)
    peaks = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), rounds)
    first = (peaks.centre == best[0][None]).all(1).argmax()
    peaks = jax.tree.map(lambda a: jnp.roll(a, -first, axis=0), peaks)
    return jax.tree.map(lambda *a: jnp.concatenate(a), peaks, _spikes(height, peaks))
