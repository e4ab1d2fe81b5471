"""The support of real outcomes: an interval or a box."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.cheap import SAME_LOG_MASS, Doubt, Evaluate, Sheet, interval_sheet
from kmjax._integrate.cubature import box_rule
from kmjax._integrate.kink_flow import kink_flow
from kmjax._integrate.quadrature import interval_rule
from kmjax._integrate.refinement import Rule
from kmjax._integrate.spikes import MOST_SPIKES, find_spikes, sharp_bends
from kmjax._runtime.holding import Static, release
from kmjax._runtime.host import namespace
from kmjax._runtime.precision import floats
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import any_mapped, detached, tangent_only
from kmjax.data.batches import Batch
from kmjax.data.fields import without_origins
from kmjax.data.points import Points, coarsest_type
from kmjax.density.composite import Joinable
from kmjax.density.support import (
    MOST_HINTS,
    PANELS,
    HostIntegrand,
    Integrand,
    Placement,
    Support,
    Weighed,
    from_rule,
)
from kmjax.params.domains import reference

Function = Callable[[Array], Array]
# A log-density that differs by this much between a point and just beside it has a jump there.
_LEAST_JUMP = 1e-3
# An atom is looked for at the ends, and at these points between them.
_ROUND_NUMBERS = np.array([0, 0.5, *range(1, 11), -1, 100, -99, 99, -999, 999])
_SHAPES = (
    "Continuous takes scalar points, or points of 2 or 3 coordinates with a bound for each, as in "
    "Continuous(lower=[-inf, 0]). For any other points use km.Sampled(sampler, key)."
)


def _held_bound(bound: Any, name: str) -> tuple[tuple[int, ...], Any]:
    """A bound's shape, and the bound. A concrete one is static, as an optimiser spoils `inf`."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(bound)):
        return floats(bound).shape, floats(bound)
    values = np.asarray(bound)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or np.isnan(values).any():
        raise ValueError(
            f"{name} must be a number or one per coordinate, got {bound!r}. Leave it out, or use "
            "inf, where there is no bound."
        )
    values = values.astype(float)
    return values.shape, Static(tuple(values.tolist()) if values.ndim else values.item())


class Continuous(Joinable):
    """The integral under the model over the points between `lower` and `upper`.

    The mass is found wherever it lies and at whatever scale. Give the true ends of the support
    where the density is singular or is not defined beyond them.

    Args:
        lower: a number for scalar points, or one for each of 2 or 3 coordinates.
        upper: likewise. A single number serves all coordinates if the other bound is a vector.
    """

    lower: Any = reference()
    upper: Any = reference()
    shape: tuple[int, ...] = eqx.field(static=True, default=())

    def __init__(self, lower: Any = -math.inf, upper: Any = math.inf):
        low, self.lower = _held_bound(lower, "lower")
        high, self.upper = _held_bound(upper, "upper")
        if low and high and low != high:
            raise ValueError(f"lower has {low[0]} coordinates and upper has {high[0]}.")
        self.shape = low or high
        if self.shape not in ((), (1,), (2,), (3,)):
            raise ValueError(f"The bounds have shape {self.shape}. {_SHAPES}")
        if not jax.tree.leaves((self.lower, self.upper)) and not np.less(lower, upper).all():
            raise ValueError(f"Continuous needs lower < upper, got {lower} and {upper}.")

    @property
    def bounds(self) -> tuple[Array, Array]:
        """The lower and upper bounds, each shaped like a point."""
        lower, upper = (floats(release(bound)) for bound in (self.lower, self.upper))
        return jnp.broadcast_to(lower, self.shape), jnp.broadcast_to(upper, self.shape)

    @property
    def scalar(self) -> bool:
        """Whether a point has one coordinate."""
        return math.prod(self.shape) == 1

    @property
    def dimension(self) -> int:
        return math.prod(self.shape)

    @property
    def tolerance(self) -> float:
        return super().tolerance if self.scalar else 2e-4

    def coordinate_bounds(self) -> tuple[list[Any], ...]:
        """The lower and the upper bound of each coordinate, as numbers unless they are traced."""
        ends = (release(bound) for bound in (self.lower, self.upper))
        return tuple(list(x) if np.ndim(x) else [x] * self.dimension for x in ends)

    def box(self, *others: "Continuous") -> Support:
        ends = zip(*(part.coordinate_bounds() for part in (self, *others)), strict=True)
        return Continuous(*([x for bounds in end for x in bounds] for end in ends))

    def rule(
        self, log_f: Function, probe: Function, panels: int = PANELS, hints: Array | None = None
    ) -> Rule:
        """Nodes for the integral of f over the support; see `kmjax._integrate.quadrature`."""
        lower, upper = self.bounds
        if not self.scalar:
            return box_rule(log_f, probe, lower, upper)
        scalar_log_f, scalar_probe = (
            lambda x, fn=fn: fn(x.reshape(self.shape)) for fn in (log_f, probe)
        )
        given, no_spikes = jnp.zeros(0) if hints is None else hints, jnp.full(MOST_SPIKES, jnp.nan)

        @jax.jit
        def attempt(spikes: Array) -> Rule:
            ends, places = (lower.reshape(()), upper.reshape(())), jnp.concatenate([given, spikes])
            return interval_rule(scalar_log_f, scalar_probe, *ends, hints=places, panels=panels)

        def improve(state: tuple[Rule, Array, Array]) -> tuple[Rule, Array, Array]:
            rule, turn = attempt(state[1]), state[2]
            may_miss = (turn == 0) & (jnp.abs(rule.log_mass) > SAME_LOG_MASS)
            search = lambda: detached(find_spikes(scalar_log_f, rule))
            spikes = jax.lax.cond(any_mapped(may_miss), search, lambda: no_spikes)
            return rule, jnp.where(may_miss, spikes, jnp.nan), turn + 1

        # A mass other than 1 may be a dropped constant or a missed spike. A second turn of the loop
        # takes in the spikes that a scan finds, without compiling the rule again.
        blank = jax.tree.map(jnp.zeros_like, attempt.eval_shape(no_spikes))
        has_work = lambda state: (state[2] == 0) | jnp.isfinite(state[1]).any()
        rule = jax.lax.while_loop(has_work, improve, (blank, no_spikes, jnp.zeros((), int)))[0]
        return rule._replace(nodes=rule.nodes.reshape(-1, *self.shape))

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        try:
            rule = self.rule(f.log_prob, f.score, panels, hints)
        except (TypeError, IndexError, ValueError) as error:
            error.add_note(f"The log-density was given a point of shape {self.shape}. {_SHAPES}")
            raise
        if self.scalar and f.complete is None:
            evaluate = jax.vmap(lambda x: f.with_score(x.reshape(self.shape)))
            rule = rule._replace(atom=self._atom(lambda x: detached(evaluate(x)), rule.log_mass))
        return from_rule(rule)

    def sheet(self, f: HostIntegrand, first: Sheet | None) -> Sheet:
        if not self.scalar:
            raise Doubt
        lower, upper = (float(bound[0]) for bound in self.coordinate_bounds())
        evaluate = lambda x: f(x.reshape(*x.shape, *self.shape))
        hints = np.append(0, f.scorer.theta[:MOST_HINTS])
        sheet = interval_sheet(evaluate, (lower, upper), f.rows, first, hints)
        if first is None and abs(sheet.figures.log_mass) > SAME_LOG_MASS:
            # A mass other than 1 may be a dropped constant, or else a missed spike or atom.
            in_one_row = lambda x: take(evaluate(x[None]), 0)
            nodes, shares = (x[sheet.shares > 0] for x in (sheet.nodes, sheet.shares))
            has_spike = sharp_bends(lambda x: in_one_row(x)[0], nodes, shares)[1].max() > 0
            if has_spike or not np.isnan(self._atom(in_one_row, sheet.figures.log_mass)):
                raise Doubt
        return sheet._replace(nodes=sheet.nodes.reshape(*sheet.nodes.shape, *self.shape))

    def _atom(self, evaluate: Evaluate, log_mass: Array) -> Array:
        """A point at which the log-density jumps to a log-probability of the model, or NaN.

        At an end, that probability either makes up the missing mass, or depends on theta. Between
        the ends, the log-density is the same just to each side of the point.
        """
        xp = namespace(log_mass)
        lower, upper = detached([xp.asarray(bound[0], float) for bound in self.coordinate_bounds()])
        places = xp.concatenate([xp.stack([lower, upper]), _ROUND_NUMBERS])
        step = xp.maximum(abs(places) * xp.finfo(places.dtype).eps, 1e-100)
        sides = [
            xp.where(places == end, places - x, places + x)
            for end, x in [(lower, -step), (upper, step)]
        ]
        log_probs, scores = evaluate(xp.concatenate([places, *sides]))
        own, before, after = log_probs.reshape(3, -1)
        jumps = xp.isfinite(own) & (own <= 0) & ~(abs(own - before) < _LEAST_JUMP)
        is_end, is_between = np.arange(len(places)) < 2, (lower < places) & (places < upper)
        total = xp.logaddexp(xp.log(xp.sum(xp.where(jumps & is_end, xp.exp(own), 0))), log_mass)
        moves = xp.any(abs(xp.nan_to_num(scores[: len(places)])) > 0, axis=1)
        stands_alone = (
            is_between & (abs(before - after) < _LEAST_JUMP) & (xp.exp(own) > self.tolerance)
        )
        is_atom = xp.where(is_end, moves | (abs(total) < self.tolerance), stands_alone)
        is_atom &= jumps & xp.isfinite(places) & (abs(log_mass) > SAME_LOG_MASS)
        return xp.where(is_atom.any(), places[is_atom.argmax()], xp.nan)

    def weigh(self, f: Integrand, layout: tuple[Array, Array]) -> Weighed:
        nodes, log_weights = layout
        if jax.tree.leaves(self):
            nodes, log_weights = _moving_with_bounds(nodes, log_weights, *self.bounds)
        log_probs = f.log_probs(nodes)
        peak = detached(log_probs.max())
        log_mass = jax.nn.logsumexp(log_weights + (log_probs - peak))
        log_probs = log_probs - peak - log_mass
        weights = jnp.exp(log_weights + log_probs)
        if self.scalar:
            shape = self.shape
            weights += kink_flow(
                lambda f, x: f.log_prob(x.reshape(shape)), f, nodes.ravel(), log_probs
            )
        return Weighed(nodes, weights, peak + log_mass)

    def example(self) -> Array:
        lower, upper = jax.lax.stop_gradient(self.bounds)
        step = jnp.minimum((upper - lower) / 2, 1)
        return jnp.clip(0, lower + step, upper - step)[None]

    def accept(self, X: Batch) -> Batch:
        try:
            return super().accept(X)
        except ValueError as error:
            shape = jax.tree.map(lambda leaf: leaf.shape[1:], X)
            raise ValueError(
                f"The points have shape {shape} and the bounds {self.shape}. {_SHAPES}"
            ) from error

    def excludes(self, X: Points) -> Array:
        # A point on a bound may have been rounded, and the bound not.
        dtype = coarsest_type(X)
        lower, upper = (bound.reshape(1, -1).astype(dtype) for bound in self.bounds)
        rows = without_origins(X).reshape(count(X), lower.size).astype(dtype)
        return ~((lower <= rows) & (rows <= upper)).all(1)


def _moving_with_bounds(
    nodes: Array, log_weights: Array, lower: Array, upper: Array
) -> tuple[Array, Array]:
    """A rule, with the derivatives of nodes that keep their place between the bounds."""
    below, above = jnp.isfinite(lower), jnp.isfinite(upper)
    low, high = jnp.where(below, lower, 0), jnp.where(above, upper, 0)
    width = jnp.where(below & above, high - low, 1)
    place = jax.lax.stop_gradient(jnp.where(below & above, (nodes - low) / width, above))
    moved = nodes + tangent_only(low + place * (high - low))
    return moved, log_weights + tangent_only(jnp.log(width).sum())
