"""Rules for integrals over an interval and for sums over the counts, wherever the mass lies.

Each takes a log-integrand `log_f`, which need not be normalised and may be `-inf` or NaN
where there is no mass, and a vector function `probe`. It returns a `Rule` of fixed size on
which f and the first two moments of the probe have converged. No derivative flows through a
rule: differentiate the weighted sum at its nodes. Stopping the gradient of whatever the two
functions close over saves tracing time. The rules need float64 as the working precision.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from kmjax._integrate.panels import TAIL_SPAN, Dyadic, Geometric, Panel
from kmjax._integrate.refinement import Rule, negligible, refine

# The greatest distance at which nodes are placed. Its square is far from overflow.
FARTHEST = 1e100
# The relative error at which a rule stops.
_TARGET = 1e-10
_LOG_BREAKS = np.array([-40, -20, -12, -7, -4, -2, 0, 1.5, 3, 4.5, 6, 8, 10, 13, 17, 24, 40])
_LAGUERRE_NODES, _LAGUERRE_WEIGHTS = np.polynomial.laguerre.laggauss(2)


def nearest_offset(origin: Array, direction: Array) -> Array:
    """The least distance from `origin` at which nodes are placed."""
    spacing = jnp.abs(jnp.nextafter(origin, direction * jnp.inf) - origin)
    return jnp.maximum(spacing, 1 / FARTHEST)


def _hides_peak(_: Panel, log_f: Array) -> Array:
    """Whether some node tops both neighbours, one of them steeply."""
    left, right = log_f[1:-1] - log_f[:-2], log_f[1:-1] - log_f[2:]
    steep = jnp.maximum(left, right) > 1 + 1e3 * jnp.finfo(log_f.dtype).eps * jnp.abs(log_f[1:-1])
    return ((left > 0) & (right >= 0) & steep).any(keepdims=True)


class _End(NamedTuple):
    """A rule for the stretch between an origin and the offset `reach`, where panels begin."""

    nodes: Array
    log_weights: Array
    log_mass: Array
    reach: Array
    tail: Array


def _end_rule(
    log_f: Callable[[Array], Array], origin: Array, direction: Array, length: Array
) -> _End:
    """Integrate next to an end point, nearer than floating point can place nodes.

    There f is a power of the offset and a score is linear in its logarithm, which makes a
    two-point Gauss-Laguerre rule exact for the information and for its derivative.
    """
    nearest = nearest_offset(origin, direction)
    info = jnp.finfo(origin.dtype)
    floor = jnp.where(origin == 0, info.tiny / info.eps, nearest)
    depth = float(_LAGUERRE_NODES[-1])

    def fit(_: int, state: Array) -> Array:
        """From trial offsets: better ones, and the reach, height and slopes that they showed."""
        offsets = state[:3]
        points = origin + direction * offsets
        log_offsets = jnp.log(jnp.abs(points - origin))
        heights = jax.lax.stop_gradient(jax.vmap(log_f)(points)).astype(origin.dtype) + log_offsets
        slopes = (heights[1:] - heights[0]) / (log_offsets[1:] - log_offsets[0])
        deepest = jnp.clip(jnp.sqrt(nearest) * jnp.exp(-depth / slopes[0]), floor, nearest)
        deepest = jnp.where(slopes[0] > 0, deepest, nearest)
        reach = deepest * jnp.maximum(jnp.exp(depth / slopes[0]), 2)
        return jnp.stack([deepest, 8 * deepest, reach, offsets[2], heights[2], *slopes])

    trial = nearest * jnp.array([1, 8, 64, 0, 0, 0, 0], origin.dtype)
    reach, height, power, chord = jax.lax.fori_loop(0, 2, fit, trial)[3:]
    misfit = 5 * depth * jnp.abs(chord / power - 1) / power
    usable = (power > 0) & (misfit < TAIL_SPAN) & (reach < length / 2)
    steps = jnp.asarray(_LAGUERRE_NODES, origin.dtype)
    weights = jnp.asarray(_LAGUERRE_WEIGHTS * np.exp(_LAGUERRE_NODES), origin.dtype)
    nodes = origin + direction * reach * jnp.exp(-steps / power)
    return _End(
        nodes=nodes,
        log_weights=jnp.log(weights * jnp.abs(nodes - origin) / power),
        log_mass=jnp.where(usable, height - jnp.log(power), -jnp.inf),
        reach=jnp.where(usable, reach, nearest),
        tail=jnp.where(usable, misfit, TAIL_SPAN),
    )


def interval_rule(
    log_f: Callable[[Array], Array],
    probe: Callable[[Array], Array],
    lower: ArrayLike,
    upper: ArrayLike,
    *,
    hints: ArrayLike | None = None,
    panels: int = 256,
) -> Rule:
    """A rule for the integral of f over scalars between `lower` and `upper`.

    Args:
        log_f: The logarithm of the integrand at one point.
        probe: A vector at one point, whose first and second moments under f must converge.
        lower: The lower bound, which may be `-inf`.
        upper: The upper bound, which may be `inf`.
        hints: Points to look at in any case. A spike on a broad background shows nowhere else.
        panels: The most panels to hold, of 18 slots each.
    """
    lower, upper = jax.lax.stop_gradient((jnp.asarray(lower, float), jnp.asarray(upper, float)))
    dtype = lower.dtype
    hints = jnp.zeros(0, dtype) if hints is None else jnp.asarray(hints, dtype).ravel()

    # Floating point is finest near the bounds' own offsets and near zero, so four stretches
    # run out from those: up from the lower bound, both ways from zero, down from the upper.
    zero = jnp.clip(0, lower, upper)
    origins = jnp.stack([lower, zero, zero, upper])
    directions = jnp.array([1, -1, 1, -1], dtype)
    lengths = jnp.repeat(jnp.stack([zero - lower, upper - zero]), 2) / 2
    lengths = jnp.where(jnp.isfinite(origins), lengths, 0)
    origins = jnp.where(jnp.isfinite(origins), origins, zero)
    is_cut = lengths > FARTHEST
    lengths = jnp.minimum(lengths, FARTHEST)
    ends = jax.vmap(lambda *stretch: _end_rule(log_f, *stretch))(origins, directions, lengths)

    first, last = jnp.minimum(ends.reach, lengths)[:, None], lengths[:, None]
    fixed = jnp.broadcast_to(jnp.asarray(np.exp(_LOG_BREAKS), dtype), (4, len(_LOG_BREAKS)))
    hinted = jnp.nan_to_num((hints[None] - origins[:, None]) * directions[:, None])
    breaks = jnp.clip(jnp.concatenate([first, fixed, hinted, last], axis=1), first, last)
    breaks = jnp.sort(breaks, axis=1)
    start, stop = breaks[:, :-1], breaks[:, 1:]
    layout = Panel(
        origin=jnp.broadcast_to(origins[:, None], start.shape),
        start=directions[:, None] * start,
        stop=directions[:, None] * stop,
        start_tail=jnp.where(start == first, ends.tail[:, None], 0),
        stop_tail=jnp.where((stop == last) & is_cut[:, None], TAIL_SPAN, 0).astype(dtype),
    )
    # A hint cuts only one stretch, and leaves an empty panel in each of the others.
    kept = jnp.argsort((start == stop).ravel())[: start.size - 3 * len(hints)]
    rule = refine(
        lambda x: (log_f(x[0]), probe(x[0])),
        Geometric(order=16, lookouts=True),
        jax.tree.map(lambda field: field.reshape(-1, 1)[kept], layout),
        _hides_peak,
        size=panels,
        target=_TARGET,
    )

    used = jnp.repeat(ends.log_mass > rule.log_mass + np.log(negligible(dtype)).item(), 2)
    filler = rule.nodes[0, 0]
    return rule._replace(
        nodes=jnp.append(rule.nodes, jnp.where(used, ends.nodes.ravel(), filler)),
        log_weights=jnp.append(
            rule.log_weights, jnp.where(used, ends.log_weights.ravel(), -jnp.inf)
        ),
        log_mass=jax.nn.logsumexp(jnp.append(ends.log_mass, rule.log_mass)),
    )


def count_rule(
    log_f: Callable[[Array], Array], probe: Callable[[Array], Array], *, panels: int = 256
) -> Rule:
    """A rule for the sum of f over 0, 1, 2, ...; the functions are given integers.

    The first 256 terms are always summed one by one. Further out, runs over which the terms
    are smooth to the target accuracy are summed by interpolation, so the cost does not grow
    with the location or the spread of the mass.

    Args:
        log_f: The logarithm of the term at one count.
        probe: A vector at one count, whose first and second moments under f must converge.
        panels: The most runs to hold, of 18 slots each.
    """
    dtype = jnp.result_type(float)
    octaves = 2.0 ** np.arange(8, 31)
    breaks = jnp.asarray(np.concatenate([np.arange(0, 256, 16), octaves]), dtype)[:, None]
    zeros = jnp.zeros_like(breaks[1:])
    rule = refine(
        lambda x: (log_f(x[0].astype(int)), probe(x[0].astype(int))),
        Dyadic(),
        Panel(zeros, breaks[:-1], breaks[1:], zeros, zeros.at[-1].set(TAIL_SPAN)),
        _hides_peak,
        size=panels,
        target=_TARGET / 100,
    )
    return rule._replace(nodes=rule.nodes[:, 0].astype(int))
