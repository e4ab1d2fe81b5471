"""The checks that Stein's identity holds for a density, and that a test can rely on it.

Lines run from a few points of the sample along each axis. On each, the density must be continuous
and fall to 0 at both ends. Where it meets an edge, it counts times the length of the base kernel's
features, since a base kernel that is 0 there makes the edge harmless.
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
from kmjax._runtime.tiling import take
from kmjax._runtime.transforms import detached
from kmjax.plans.base import Embedding, Plan

_STARTS = 4
# The distances at which a line is probed, in units of the sample's spread along it.
_LADDER = np.append(0, 2.0 ** np.arange(-6, 30))
_BISECTIONS = 56
# A log-density this far below that of the start is out of sight.
_DEPTH = 30.0
# A share p of the peak density at an edge adds about p^2 to a statistic whose noise is 1 / n. So p
# may be this over the root of n.
_HARMLESS_SHARE = 0.1
# The kernel has a variance only if the density falls faster than the first power of the distance
# to an edge. Up to this power, the bootstrap still rejects a tenth of true models at the 5% level.
_LEAST_POWER = 1.3
# That power is measured at these shares of the way from the edge back to the start.
_NEAR_EDGE = 2.0 ** np.array([-12, -16])
# A jump is sought in the cells of a grid where the gradient explains least of the change.
_GRID, _SUSPECTS = np.linspace(0, 1, 64), 6
# Among so many far places, some are in phase with the start under a periodic base kernel. Several
# are compared with it, since the density at any one may be level with the start's by chance.
_FAR_PLACES, _IN_PHASE = 64 * np.sqrt(np.arange(2, 4098)), 4
_REMEDY = (
    "Model a transform of x that has no edge, such as its log or logit, or use a base kernel that "
    "is 0 there, as km.weight gives."
)


class Setting(NamedTuple):
    """The log-density of one vector, the base kernel, and its embedding of a matrix of vectors."""

    log_density: Callable[[Array], Array]
    base: Plan
    embed: Callable[[Array], Embedding]


class _Line(NamedTuple):
    """The places `start + t * step`, where `step` is the sample's spread along one axis."""

    setting: Setting
    start: Array
    step: Array

    def at(self, t: Array) -> Array:
        return self.start + t[:, None] * self.step

    def heights(self, t: Array) -> Array:
        """The log-densities, which are `-inf` outside the support."""
        heights = jax.vmap(self.setting.log_density)(self.at(t))
        return jnp.where(jnp.isnan(heights), -jnp.inf, heights)

    def lengths(self, t: Array) -> Array:
        return jnp.sqrt(self.setting.base.diagonal(self.setting.embed(self.at(t))))


class _Flaw(NamedTuple):
    """Places on a line, and the density that is amiss at each, times the features' length."""

    places: Array
    sizes: Array


def _bisect(is_beyond: Callable[..., Array], near: Array, far: Array) -> tuple[Array, Array]:
    """Narrow each span to the half in which `is_beyond(near, middle, far)` puts its target."""

    def halve(_: int, span: tuple[Array, Array]) -> tuple[Array, Array]:
        near, far = span
        beyond = is_beyond(near, middle := (near + far) / 2, far)
        return jnp.where(beyond, middle, near), jnp.where(beyond, far, middle)

    return jax.lax.fori_loop(0, _BISECTIONS, halve, (near, far))


def _edges(line: _Line, ladder: Array, heights: Array) -> tuple[Array, Array, Array]:
    """Each way, the last place in sight and whether one follows; and the greatest log-density."""
    floor = heights[0, 0] - _DEPTH
    in_sight = jnp.cumprod(heights > floor, axis=1) > 0
    last, ends = in_sight.sum(axis=1) - 1, ~in_sight[:, -1]
    spans = ladder[jnp.arange(2), last], ladder[jnp.arange(2), last + ends]
    places, _ = _bisect(lambda _near, middle, _far: line.heights(middle) > floor, *spans)
    return places, ends, jnp.where(in_sight, heights, -jnp.inf).max()


def _jumps(line: _Line, sample: Array, top: Array) -> _Flaw:
    """The jumps of the density among the `sample` of places, and up to one spread beyond them."""

    even = sample.min() - 1 + (jnp.ptp(sample) + 2) * _GRID
    grid = jnp.sort(jnp.concatenate([even, jnp.quantile(sample, _GRID)]))
    # The ladder may have stepped over a narrow peak.
    top = jnp.maximum(top, jnp.nan_to_num(line.heights(grid), posinf=-jnp.inf).max())

    def unexplained(t: Array) -> Array:
        """Between neighbours along axis 0, the change in density that its slope does not give."""
        density = lambda t: jnp.exp(line.heights(t.ravel()) - top).reshape(t.shape)
        p, slopes = jax.jvp(density, (t,), (jnp.ones_like(t),))
        slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
        explained = jnp.diff(t, axis=0) * (slopes[1:] + slopes[:-1]) / 2
        return jnp.nan_to_num(jnp.abs(jnp.diff(p, axis=0) - explained), posinf=0)

    cells = jnp.argsort(-unexplained(grid))[:_SUSPECTS]
    is_beyond = lambda *t: jnp.argmax(unexplained(jnp.stack(t)), axis=0) == 1
    near, far = _bisect(is_beyond, grid[cells], grid[cells + 1])
    sides = line.heights(jnp.concatenate([near, far])).reshape(2, -1)
    sides = jnp.exp(sides - jnp.maximum(top, sides.max(axis=0)))
    return _Flaw(near, jnp.abs(sides[0] - sides[1]) * line.lengths(near))


def _slow_falls(line: _Line, edges: Array, ends: Array, top: Array) -> _Flaw:
    """The edges where the density goes as a power of the distance, and as too low a one."""
    t = jnp.outer(1 - _NEAR_EDGE, edges).ravel()
    heights, lengths = line.heights(t).reshape(2, 2), line.lengths(t).reshape(2, 2)
    power_of = lambda logs: (logs[0] - logs[1]) / math.log(_NEAR_EDGE[0] / _NEAR_EDGE[1])
    own, of_lengths = power_of(heights), power_of(jnp.log(lengths))
    is_slow = ends & (jnp.abs(own) > 0.02) & (own + 2 * of_lengths < _LEAST_POWER)
    factors = jnp.exp(heights[0] - top) * lengths[0] / _NEAR_EDGE[0] ** (own + of_lengths)
    return _Flaw(edges, jnp.where(is_slow, factors, 0))


def _is_improper(line: _Line, heights: Array) -> Array:
    """Whether the density never falls to 0, unless it repeats with the base kernel's period."""

    def repeats() -> Array:
        base, t = line.setting.base, jnp.append(0, _FAR_PLACES)
        A = line.setting.embed(line.at(t))
        own, across = base.diagonal(A), base.block(take(A, slice(1)), A)[0]
        squares = (own[0] + own - 2 * across)[1:]
        found = line.heights(t[1:][jax.lax.top_k(-squares, _IN_PHASE)[1]])
        is_level = jnp.abs(found - heights[0, 0]).max() <= 0.1 * jnp.ptp(heights) + 1e-6
        return (squares.min() <= 0.1 * own[0]) & is_level

    far = heights[:, _LADDER > 1e7]
    stays = ((far > -jnp.inf).all(axis=1) & (far.max(axis=1) > heights[0, 0] - _DEPTH / 3)).any()
    return jax.lax.cond(stays, lambda: ~repeats(), lambda: False)


def _examine(line: _Line, sample: Array, is_tested: bool) -> tuple[list[_Flaw], Array]:
    """The flaws on a line in the order of `_MESSAGES`, and whether its density is improper."""
    ladder = jnp.array([-_LADDER, _LADDER])
    heights = line.heights(ladder.ravel()).reshape(ladder.shape)
    edges, ends, top = _edges(line, ladder, heights)
    at_edges = jnp.where(ends, jnp.exp(line.heights(edges) - top) * line.lengths(edges), 0)
    flaws = [_Flaw(edges, at_edges), _jumps(line, sample, top)]
    if not is_tested:
        return flaws, jnp.asarray(False)
    return [*flaws, _slow_falls(line, edges, ends, top)], _is_improper(line, heights)


_MESSAGES = (
    "The density does not fall to 0 at the edge of its support, where coordinate {} is {:.6g}, so "
    "the Stein kernel does not have mean 0 under the model. " + _REMEDY,
    "The density jumps where coordinate {} is {:.6g}, so the Stein kernel does not have mean 0 "
    "under the model. Smooth the jump, or use a base kernel that is 0 there, as km.weight gives.",
    "The density falls to 0 so slowly where coordinate {} is {:.6g} that its gradient has too "
    "heavy a tail, and the test would reject true models. " + _REMEDY,
)


def require_identity(setting: Setting, X: Array, is_tested: bool) -> None:
    """Fail unless the Stein kernel has mean 0 under the model.

    Args:
        setting: the model and the base kernel.
        X: the sample, as (n, d) vectors.
        is_tested: whether the density must also be proper, and the kernel have a variance. A fit
            needs neither, and may pass through such models.
    """
    X = detached(X)
    (n, dim), spreads = X.shape, X.std(axis=0)
    spreads = jnp.where(spreads > epsilon() * jnp.abs(X[0]), spreads, jnp.maximum(jnp.abs(X[0]), 1))
    starts = X[np.unique(np.linspace(0, n - 1, _STARTS).astype(int))]
    typical = jnp.sqrt(setting.base.diagonal(setting.embed(starts)).max())

    def worst_on_line(index: Array) -> tuple[list[_Flaw], Array]:
        axis, start = index // len(starts), starts[index % len(starts)]
        line = _Line(setting, start, jnp.zeros(dim).at[axis].set(spreads[axis]))
        sample = (X[:, axis] - start[axis]) / spreads[axis]
        flaws, is_improper = _examine(line, sample, is_tested)
        cleaned = ((line.at(t)[:, axis], jnp.nan_to_num(sizes / typical)) for t, sizes in flaws)
        return [_Flaw(x[sizes.argmax()], sizes.max()) for x, sizes in cleaned], is_improper

    flaws, is_improper = detached(jax.lax.map(worst_on_line, jnp.arange(dim * len(starts))))
    require(
        ~is_improper,
        "The density grows without end, or never falls to 0, along coordinate {}. If its support "
        "has an edge there, make the log-density -inf beyond it. For an angle, use km.Periodic "
        "with its period as the base kernel.",
        is_improper.argmax() // len(starts),
    )
    for (places, sizes), message in zip(flaws, _MESSAGES, strict=False):
        worst = sizes.argmax()
        place = jnp.where(jnp.abs(places[worst]) < 1e-12, 0, places[worst])
        require(sizes <= _HARMLESS_SHARE / math.sqrt(n), message, worst // len(starts), place)
