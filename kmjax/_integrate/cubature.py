"""A rule for integrals over points of two or three coordinates, wherever the mass lies."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kmjax._integrate.panels import TAIL_SPAN, Geometric, Panel
from kmjax._integrate.peaks import NEGLIGIBLE_DROP, find_peaks
from kmjax._integrate.quadrature import FARTHEST, nearest_offset
from kmjax._integrate.refinement import Rule, refine

_ORDER_AND_PANELS = {2: (14, 768), 3: (11, 512)}
_TARGET = 1e-8
_SIMPLEX_PROBES = 64
_BREAKS = np.array([0, 3, 9, np.inf])


def _from_free(z: Array, lower: Array, upper: Array) -> tuple[Array, Array]:
    """The point in the box for unbounded coordinates z, and the log of each slope."""
    below, above = jnp.isfinite(lower), jnp.isfinite(upper)
    width = upper - lower
    cases = [below & above, below, above]
    inside = jnp.where(z < 0, lower + width * jax.nn.sigmoid(z), upper - width * jax.nn.sigmoid(-z))
    log_slope = jnp.log(width) - jax.nn.softplus(z) - jax.nn.softplus(-z)
    return (
        jnp.select(cases, [inside, lower + jnp.exp(z), upper - jnp.exp(-z)], z),
        jnp.select(cases, [log_slope, z, -z], 0),
    )


def _to_free(x: Array, lower: Array, upper: Array) -> Array:
    below, above = jnp.isfinite(lower), jnp.isfinite(upper)
    z = jnp.where(below, jnp.log(x - lower), 0) - jnp.where(above, jnp.log(upper - x), 0)
    return jnp.where(below | above, z, x)


def _half_axis(centre: Array, spread: Array, lower: Array, upper: Array, side: int) -> Panel:
    """Three panels from the centre of one axis to its lower (-1) or upper (+1) end."""
    dtype = centre.dtype
    near, far = (lower, upper) if side < 0 else (upper, lower)
    steps = spread * jnp.asarray(_BREAKS, dtype)
    z = side * centre + steps
    cases = [jnp.isfinite(near) & jnp.isfinite(far), jnp.isfinite(near), jnp.isfinite(far)]
    origin = jnp.select(cases, [near, near, far], centre - side * 2 * spread)
    direction = jnp.where(jnp.isfinite(near), -side, side).astype(dtype)
    offsets = jnp.select(
        cases, [(upper - lower) * jax.nn.sigmoid(-z), jnp.exp(-z), jnp.exp(z)], 2 * spread + steps
    )
    offsets = jnp.clip(offsets, nearest_offset(origin, direction), FARTHEST)
    zeros = jnp.zeros(3, dtype)
    start, stop = jnp.minimum(offsets[:-1], offsets[1:]), jnp.maximum(offsets[:-1], offsets[1:])
    return Panel(
        origin=zeros + origin,
        start=direction * start,
        stop=direction * stop,
        start_tail=jnp.where(start == offsets[-1], TAIL_SPAN, zeros),
        stop_tail=jnp.where(stop == offsets[-1], TAIL_SPAN, zeros),
    )


def _layout(centre: Array, spread: Array, lower: Array, upper: Array) -> Panel:
    """The product of six panels on each axis."""
    dim = len(centre)
    halves = [
        jax.vmap(_half_axis, (0, 0, 0, 0, None))(centre, spread, lower, upper, side)
        for side in (-1, 1)
    ]
    choices = np.indices((6,) * dim).reshape(dim, -1).T
    return jax.tree.map(lambda *a: jnp.concatenate(a, 1)[np.arange(dim)[None], choices], *halves)


def box_rule(
    log_f: Callable[[Array], Array],
    probe: Callable[[Array], Array],
    lower: ArrayLike,
    upper: ArrayLike,
) -> Rule:
    """A rule for the integral of f over a box; see `kmjax._integrate.quadrature` for the contract.

    Args:
        log_f: The logarithm of the integrand at one point of shape `(d,)`, d being 2 or 3.
        probe: A vector at one point, whose first and second moments under f must converge.
        lower: The d lower bounds, which may be `-inf`.
        upper: The d upper bounds, which may be `inf`.
    """
    lower, upper = jax.lax.stop_gradient((jnp.asarray(lower, float), jnp.asarray(upper, float)))
    # Boxes cannot follow the slanted edge of a simplex, so there the box is one of stick-breaking.
    on_simplex = _lives_on_simplex(log_f, lower, upper)

    def broken(u: Array) -> tuple[Array, Array]:
        kept = jnp.append(1, jnp.where(on_simplex, 1 - u[:-1], 1))
        # XLA takes seconds to fold the constants in the derivative of `cumprod`, and says so.
        left = jnp.stack(list(itertools.accumulate(kept, jnp.multiply)))
        # Points stay clear of the slanted edge however a log-density rounds their sum.
        inside = jnp.where(on_simplex, 1 - 8 * jnp.finfo(u.dtype).eps, 1)
        return inside * u * left, jnp.log(left).sum()

    rule = _rule_on_box(
        lambda u: log_f(broken(u)[0]) + broken(u)[1],
        lambda u: probe(broken(u)[0]),
        lower,
        jnp.where(on_simplex, 1, upper),
    )
    nodes, log_volumes = jax.vmap(broken)(rule.nodes)
    return rule._replace(nodes=nodes, log_weights=rule.log_weights + log_volumes)


def _lives_on_simplex(log_f: Callable[[Array], Array], lower: Array, upper: Array) -> Array:
    """Whether f has mass at scattered points whose sum is just under 1, and at none beyond."""
    shares = np.random.default_rng(0).dirichlet(np.ones(len(lower)), _SIMPLEX_PROBES)
    points = np.array([1 - 1e-6, 1 + 1e-6, 1.1, 1.5, 3])[:, None, None] * shares
    has_mass = jnp.isfinite(jax.vmap(jax.vmap(log_f))(points)) & (points < upper).all(axis=2)
    return (lower == 0).all() & (upper >= 1).all() & has_mass[0].all() & ~has_mass[1:].any()


def _rule_on_box(
    log_f: Callable[[Array], Array], probe: Callable[[Array], Array], lower: Array, upper: Array
) -> Rule:
    dim, dtype = len(lower), lower.dtype
    identity = jnp.eye(dim, dtype=dtype)

    def log_free(z: Array) -> Array:
        x, log_slope = _from_free(z, lower, upper)
        return jnp.where(((lower < x) & (x < upper)).all(), log_f(x) + log_slope.sum(), -jnp.inf)

    peaks = find_peaks(log_free, dim)
    frame = peaks.frame[0]
    anchor, log_slope = _from_free(peaks.centre[0], lower, upper)

    # Unbounded axes are sheared to follow the highest peak's correlations. Weak ones are
    # ignored, so that the kinks of independent coordinates stay on the faces of panels.
    slant = jnp.tril(frame / jnp.diag(frame)[None], -1)
    is_free = jnp.isinf(lower) & jnp.isinf(upper)
    slant = jnp.where(is_free[:, None] & (jnp.abs(frame) > jnp.diag(frame)[:, None] / 8), slant, 0)
    shear = jnp.where(slant == 0, 0, slant / jnp.exp(log_slope)[None])

    def sheared(point: Array) -> Array:
        return point + (shear * (point - anchor)[None]).sum(1)

    def unsheared(z: Array) -> Array:
        x, _ = _from_free(z, lower, upper)
        moved = jax.scipy.linalg.solve_triangular(identity + shear, x - anchor, lower=True)
        return jnp.where(is_free, anchor + moved, z)

    centres = jax.vmap(unsheared)(peaks.centre)
    spreads = jnp.linalg.norm(jnp.linalg.inv(identity + slant)[None] @ peaks.frame, axis=2)
    matters = peaks.log_mass > peaks.log_mass[0] - NEGLIGIBLE_DROP

    def dwarfs_peak(panel: Panel, _: Array) -> Array:
        a, b = (_to_free(panel.origin + end, lower, upper) for end in (panel.start, panel.stop))
        low, high = jnp.minimum(a, b)[None], jnp.maximum(a, b)[None]
        touches = ((low < centres + 5 * spreads) & (high > centres - 5 * spreads)).all(1)
        return ((touches & matters)[:, None] & (high - low > 12 * spreads)).any(0)

    order, size = _ORDER_AND_PANELS[dim]
    rule = refine(
        lambda point: (log_f(sheared(point)), probe(sheared(point))),
        Geometric(order, lookouts=False),
        _layout(peaks.centre[0], spreads[0], lower, upper),
        dwarfs_peak,
        size=size,
        target=_TARGET,
    )
    return rule._replace(nodes=jax.vmap(sheared)(rule.nodes))
