"""Supports over which the information is an adaptive integral or sum."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax.core.holding import Static, floats, release
from kmjax.core.parameters import reference
from kmjax.density.model import Model
from kmjax.density.sources import Measure, Source
from kmjax.numerics.cubature import box_rule
from kmjax.numerics.kinks import kink_flow
from kmjax.numerics.quadrature import count_rule, interval_rule
from kmjax.numerics.refinement import Rule
from kmjax.numerics.transforms import epsilon, tangent_only

Function = Callable[[Array], Array]
_MOST_HINTS = 32
_SHAPES = (
    "Continuous takes scalar points, or points of 2 or 3 coordinates with a bound for each, as in "
    "Continuous(lower=[-inf, 0]). For any other points use km.Sampled(sampler, key)."
)


class Adaptive(Source):
    """A support on which nodes are placed anew for each theta."""

    def rule(
        self, log_f: Function, probe: Function, *, hints: Array | None = None, panels: int = 256
    ) -> Rule:
        """Nodes for the integral of f over the support; see `kmjax.numerics.quadrature`."""
        raise NotImplementedError

    @property
    def tolerance(self) -> float:
        """The largest estimated error of a rule that is accepted."""
        return 5e-6 if epsilon() < 1e-10 else 1e-3

    def locate(self, model: Model, **options: Any) -> Rule:
        """The rule on which the model's mass, mean score and information have converged."""
        fixed = jax.lax.stop_gradient(model)
        return self.rule(fixed.log_prob, lambda x: fixed.scores(x[None])[1][0], **options)

    def weigh(self, model: Model, nodes: Array, log_weights: Array) -> Array:
        """The model's probability of each node, differentiable in theta."""
        return jax.nn.softmax(log_weights + model.log_probs(nodes))

    def measure(self, model: Model) -> Measure:
        # A location is often a parameter, and a spike or a kink there shows nowhere else.
        entries = [leaf.ravel() for leaf in jax.tree.leaves(model.parameters)]
        rule = self.locate(model, hints=jnp.concatenate(entries)[:_MOST_HINTS])
        weights = self.weigh(model, rule.nodes, rule.log_weights)
        tile = lambda i: (rule.nodes[i], weights[i])
        return Measure(len(weights), tile, "exact", log_mass=rule.log_mass, rule=rule)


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
            rule = rule._replace(nodes=rule.nodes.reshape(-1, *self.shape))
        else:
            rule = box_rule(log_f, probe, lower, upper)
        return _moving_with_bounds(rule, lower, upper) if jax.tree.leaves(self) else rule

    def locate(self, model: Model, **options: Any) -> Rule:
        try:
            return super().locate(model, **options)
        except (TypeError, IndexError, ValueError) as error:
            error.add_note(f"The log-density was given a point of shape {self.shape}. {_SHAPES}")
            raise

    def weigh(self, model: Model, nodes: Array, log_weights: Array) -> Array:
        if not self.scalar:
            return super().weigh(model, nodes, log_weights)
        log_probs = model.log_probs(nodes)
        log_probs -= jax.lax.stop_gradient(log_probs.max())
        log_probs -= jax.nn.logsumexp(log_weights + log_probs)
        log_f = lambda model, x: model.log_prob(x.reshape(self.shape))
        return jnp.exp(log_weights + log_probs) + kink_flow(log_f, model, nodes.ravel(), log_probs)

    def example(self) -> Array:
        lower, upper = jax.lax.stop_gradient(self.bounds)
        step = jnp.minimum((upper - lower) / 2, 1)
        return jnp.clip(0, lower + step, upper - step)[None]

    def accept(self, X: Any) -> Any:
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


def _moving_with_bounds(rule: Rule, lower: Array, upper: Array) -> Rule:
    """The rule, with the derivatives of nodes that keep their place between the bounds."""
    below, above = jnp.isfinite(lower), jnp.isfinite(upper)
    low, high = jnp.where(below, lower, 0), jnp.where(above, upper, 0)
    width = jnp.where(below & above, high - low, 1)
    place = jax.lax.stop_gradient(jnp.where(below & above, (rule.nodes - low) / width, above))
    return rule._replace(
        nodes=rule.nodes + tangent_only(low + place * (high - low)),
        log_weights=rule.log_weights + tangent_only(jnp.log(width).sum()),
    )
