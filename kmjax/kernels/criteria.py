"""Numerical tests that a user's function is a characteristic function."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.checks import require
from kmjax._runtime.precision import callers_type

Function = Callable[[Array], Array]
_PROBES = 64


def _epsilon() -> float:
    """The round-off to allow for. A function may hold constants of the caller's type."""
    return float(np.finfo(callers_type()).eps)


def _probe_sets(dim: int) -> np.ndarray:
    """Sets of points at many scales: evenly spaced on lines, on lattices, and scattered."""
    rng = np.random.default_rng(0)
    steps = np.arange(_PROBES)[:, None]

    def lattice(axes: int) -> np.ndarray:
        side = round(_PROBES ** (1 / axes))
        return (steps // side ** np.arange(axes) % side) @ np.eye(axes, dim)

    shapes = [lattice(axes) for axes in (1, 2, 3, 6) if axes <= dim]
    if dim > 1:
        shapes += [steps * np.ones(dim) / dim**0.5, rng.normal(size=(_PROBES, dim)) * 3 / dim**0.5]
    scales = 2.0 ** np.concatenate([[-13, -10, -8, -6], np.arange(-4, 2, 0.5), [2, 4, 7, 10]])
    return np.stack([1.03 * scale * shape for shape in shapes for scale in scales])


def require_characteristic(psi: Function, dim: int) -> None:
    """Fail the running operation unless `psi` looks like a real characteristic function."""
    slack = 100 * _epsilon()
    peak = psi(jnp.zeros(dim))
    require(
        jnp.abs(peak - 1) <= slack,
        "Bochner needs psi(0) = 1, got {:.6g}. Write a scale as c * k, and guard any 0 / 0.",
        peak,
    )

    def examine(points: Array) -> tuple[Array, Array]:
        u = points[:, None] - points
        K, nudged = jnp.vectorize(psi, signature="(d)->()")(
            jnp.stack([u, u * (1 + 8 * _epsilon())])
        )
        # Far out, the rounding of u itself moves a psi that oscillates.
        allowed = _PROBES * (slack + jnp.abs(nudged - K).max())
        return K, jnp.isfinite(jnp.linalg.cholesky(K + allowed * jnp.eye(_PROBES))[-1, -1])

    probes = _probe_sets(dim)
    grams, definite = jax.lax.map(examine, jnp.asarray(probes))

    def uneven(grams: np.ndarray) -> str:
        odd = np.nan_to_num(np.abs(grams - grams.mT), nan=np.inf)
        n, i, j = np.unravel_index(odd.argmax(), odd.shape)
        return (
            f"Bochner needs a finite, even psi, but at u = {probes[n, i] - probes[n, j]} it is "
            f"{grams[n, i, j]:.6g}, and at -u it is {grams[n, j, i]:.6g}."
        )

    def indefinite(grams: np.ndarray) -> str:
        return (
            f"psi is not positive semi-definite in {dim} dimension(s), so it is no characteristic "
            "function there: on probe points its Gram matrix has the eigenvalue "
            f"{np.linalg.eigvalsh(grams).min():.3g}. A formula for one dimension stays valid as a "
            "product over the coordinates, but need not on a norm."
        )

    require(jnp.abs(grams - grams.mT) <= slack, uneven, grams)
    require(definite, indefinite, grams)


def is_smooth(psi: Function, dim: int) -> Array:
    """Whether `psi` has a second derivative at 0, which automatic differentiation finds."""
    direction = jnp.asarray(np.random.default_rng(0).uniform(0.5, 1, dim) / dim**0.5)
    along = lambda t: psi(t * direction)
    curvature = -jax.grad(jax.grad(along))(jnp.zeros(()))
    step = _epsilon() ** 0.3 * jax.lax.rsqrt(jnp.where(curvature > 0, curvature, 1))
    fall = 1 - (along(step) + along(-step)) / 2
    return jnp.abs(fall - curvature * step**2 / 2) <= 0.1 * _epsilon() ** 0.6


def require_polya(g: Function) -> None:
    """Fail the running operation unless the elementwise `g` meets Polya's criterion on a grid."""
    slack = 16 * _epsilon()
    t = jnp.asarray(np.concatenate([[0], 2 ** np.arange(-24, 24, 1 / 64)]))
    values = g(t)

    def demand(ok: Array, condition: str, finding: str, *shown: Array) -> None:
        text = f"Polya's criterion needs {condition}, but {finding}."
        require(ok, lambda ok, *shown: text.format(*(x[ok.argmin()] for x in shown)), ok, *shown)

    at = "g({:.4g}) = {:.6g}"
    demand(jnp.abs(values[0] - 1) <= slack, "g(0) = 1", at + ". Write a scale as c * k", t, values)
    hint = ". To cut it off at 0, use jnp.maximum(g(t), 0)"
    demand(~jnp.isnan(values), "g to be continuous", at, t, values)
    demand(values >= -slack, "g to be non-negative", at + hint, t, values)

    def bisect(_: int, ends: Array) -> Array:
        three = jnp.stack([ends[0], ends.mean(), ends[1]])
        steps = jnp.abs(jnp.diff(g(three)))
        return jnp.where(steps[0] >= steps[1], three[:2], three[1:])

    steps = jnp.abs(jnp.diff(values))
    steepest = jnp.argmax(steps)
    ends = jax.lax.fori_loop(0, 96, bisect, t[steepest + jnp.arange(2)])
    jump = jnp.abs(jnp.diff(g(ends)))
    stays = jump > jnp.maximum(0.5 * steps[steepest], 100 * slack)
    demand(~stays, "g to be continuous", "it jumps by {:.3g} at t = {:.4g}", jump, ends[:1])

    rise = values[8:] - values[:-8]
    demand(rise <= slack, "g to be decreasing", "it rises to " + at, t[8:], values[8:])
    for stride in 64, 8, 1:
        a, b, c = (slice(i * stride, len(t) - (2 - i) * stride) for i in range(3))
        chord = values[a] + (values[c] - values[a]) * ((t[b] - t[a]) / (t[c] - t[a]))
        bulge = values[b] - chord
        ok = (bulge <= slack) | (bulge < bulge.max())
        demand(ok, "g to be convex", "it bulges above a chord at " + at, t[b], values[b])
