"""Supports, over which the information is an exact sum or an adaptive integral."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.cubature import box_rule
from kmjax._integrate.kinks import kink_flow
from kmjax._integrate.quadrature import count_rule, interval_rule
from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import Held, Static, release
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, floats
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import fixed, tangent_only
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.fisher.model import Model
from kmjax.fisher.sources.base import Located, Measure, Source, reference_points
from kmjax.params.domains import reference

Function = Callable[[Array], Array]
_MOST_HINTS = 32
_SHAPES = (
    "Continuous takes scalar points, or points of 2 or 3 coordinates with a bound for each, as in "
    "Continuous(lower=[-inf, 0]). For any other points use km.Sampled(sampler, key)."
)


def exact_measure(model: Model, nodes: Points) -> Measure:
    """The model's own distribution on `nodes`."""
    logits = lambda nodes: map_tiles(model.log_probs, nodes, rows_per_tile(1))
    # An impossible node has no score, and even at zero weight would put NaN in the gradient.
    values = fixed(logits(nodes))
    possible = values != -jnp.inf
    nodes = take(nodes, jnp.where(possible, jnp.arange(len(values)), jnp.argmax(values)))
    weights = jax.nn.softmax(jnp.where(possible, values + tangent_only(logits(nodes)), -jnp.inf))
    tile = lambda i: (take(nodes, i), weights[i])
    return Measure(len(weights), tile, "exact", log_mass=jax.nn.logsumexp(values))


class Finite(Source):
    """The exact sum under the model over `values`, a batch of all the points that can occur."""

    values: Held = reference()

    def __init__(self, values: Any):
        self.values = reference_points(list(values) if type(values) is range else values, "Finite")

    def example(self) -> Batch:
        return release(self.values)

    def num_points(self) -> int:
        return count(self.example())

    def measure(self, model: Model, located: Located) -> Measure:
        return exact_measure(model, model.points(self.example()))

    def excludes(self, X: Points) -> Array:
        values = self.example()
        if not (eqx.is_array(values) and jnp.issubdtype(values.dtype, jnp.integer)):
            return super().excludes(X)
        rows, values = X.reshape(len(X), values[0].size), values.reshape(len(values), -1)
        return ((rows < values.min(0)) | (rows > values.max(0))).any(1)


class Adaptive(Source):
    """A support on which nodes are placed anew for each theta."""

    def rule(
        self, log_f: Function, probe: Function, *, hints: Array | None = None, panels: int = 256
    ) -> Rule:
        """Nodes for the integral of f over the support; see `kmjax._integrate.quadrature`."""
        raise NotImplementedError

    def rule_for(self, model: Model, **options: Any) -> Rule:
        """The rule on which the model's mass, mean score and information have converged."""
        return self.rule(model.log_prob, lambda x: model.scores(x[None])[1][0], **options)

    def weigh(self, model: Model, nodes: Array, log_weights: Array) -> tuple[Array, Array]:
        """The nodes, and the model's probability of each, both with their derivatives."""
        return nodes, jax.nn.softmax(log_weights + model.log_probs(nodes))

    def locate(self, model: Model) -> Located:
        return _locate(self, model)

    def measure(self, model: Model, located: Located) -> Measure:
        assert located is not None
        rule = located.value
        nodes, weights = self.weigh(model, rule.nodes, rule.log_weights)
        tile = lambda i: (nodes[i], weights[i])
        return Measure(len(weights), tile, "exact", log_mass=rule.log_mass, rule=rule)


@float64_operation
def _locate(support: Adaptive, model: Model) -> Located:
    # A location is often a parameter, and a spike or a kink there shows nowhere else.
    entries = [leaf.ravel() for leaf in jax.tree.leaves(model.parameters)]
    return Wide(support.rule_for(model, hints=jnp.concatenate(entries)[:_MOST_HINTS]))


class Counts(Adaptive):
    """The sum under the model over 0, 1, 2, ..., wherever its mass lies."""

    def rule(
        self, log_f: Function, probe: Function, *, hints: Array | None = None, panels: int = 256
    ) -> Rule:
        return count_rule(log_f, probe, panels=panels)

    def example(self) -> Array:
        return jnp.zeros(1, int)

    def excludes(self, X: Array) -> Array:
        return ((X < 0) | (X % 1 > 0)).ravel()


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


class Continuous(Adaptive):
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
    def tolerance(self) -> float:
        return super().tolerance if self.scalar else max(super().tolerance, 2e-4)

    def rule(
        self, log_f: Function, probe: Function, *, hints: Array | None = None, panels: int = 256
    ) -> Rule:
        lower, upper = self.bounds
        if self.scalar:
            shaped = lambda fn: lambda x: fn(x.reshape(self.shape))
            ends = lower.reshape(()), upper.reshape(())
            rule = interval_rule(shaped(log_f), shaped(probe), *ends, hints=hints, panels=panels)
            return rule._replace(nodes=rule.nodes.reshape(-1, *self.shape))
        return box_rule(log_f, probe, lower, upper)

    def rule_for(self, model: Model, **options: Any) -> Rule:
        try:
            return super().rule_for(model, **options)
        except (TypeError, IndexError, ValueError) as error:
            error.add_note(f"The log-density was given a point of shape {self.shape}. {_SHAPES}")
            raise

    def weigh(self, model: Model, nodes: Array, log_weights: Array) -> tuple[Array, Array]:
        if jax.tree.leaves(self):
            nodes, log_weights = _moving_with_bounds(nodes, log_weights, *self.bounds)
        if not self.scalar:
            return super().weigh(model, nodes, log_weights)
        log_probs = model.log_probs(nodes)
        log_probs -= jax.lax.stop_gradient(log_probs.max())
        log_probs -= jax.nn.logsumexp(log_weights + log_probs)
        log_f = lambda model, x: model.log_prob(x.reshape(self.shape))
        flow = kink_flow(log_f, model, nodes.ravel(), log_probs)
        return nodes, jnp.exp(log_weights + log_probs) + flow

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

    def excludes(self, X: Array) -> Array:
        lower, upper = (bound.reshape(1, -1) for bound in self.bounds)
        rows = X.reshape(len(X), lower.size)
        return ((rows < lower) | (rows > upper)).any(1)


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
