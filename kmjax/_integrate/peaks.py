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


def find_peaks(log_f: Callable[[Array], Array], dim: int) -> Peak:
    """Maxima of `log_f` over all of space, stacked, the highest first and with repeats.

    Climbs start at many distances from zero, and then again around the highest maximum.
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
    return jax.tree.map(lambda a: jnp.roll(a, -first, axis=0), peaks)
