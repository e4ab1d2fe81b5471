"""Supports of separate points: a list of them, and the counts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate import cheap
from kmjax._integrate.quadrature import count_rule
from kmjax._integrate.refinement import Rule
from kmjax._runtime.checks import collect
from kmjax._runtime.holding import Held, release
from kmjax._runtime.limits import require_memory
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import callers_type, rounded_to
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax._runtime.transforms import detached, tangent_only
from kmjax.data.batches import Batch
from kmjax.data.fields import without_origins
from kmjax.data.points import Points, as_points, coarsest_type, vectors
from kmjax.density.composite import Joinable
from kmjax.density.model import Model
from kmjax.density.source import Located, Measure, reference_points
from kmjax.density.support import (
    PANELS,
    HostIntegrand,
    Integrand,
    Placement,
    Weighed,
    from_rule,
)
from kmjax.params.domains import reference

# Listing the values, their log-densities and their weights takes this many floats for each.
_FLOATS_PER_VALUE = 8


def summed(f: Integrand, nodes: Points) -> Weighed:
    """The model's own distribution on `nodes`."""
    logits = lambda nodes: map_tiles(f.log_probs, nodes, rows_per_tile(1))
    # An impossible node has no score, and even at zero weight would put NaN in the gradient.
    values = detached(logits(nodes))
    possible = values != -jnp.inf
    nodes = take(nodes, jnp.where(possible, jnp.arange(len(values)), jnp.argmax(values)))
    values = jnp.where(possible, values + tangent_only(logits(nodes)), -jnp.inf)
    return Weighed(nodes, jax.nn.softmax(values), jax.nn.logsumexp(values))


_as_points = float64_operation(as_points)


class Finite(Joinable):
    """The exact sum under the model over `values`, a batch of all the points that can occur."""

    values: Held = reference()

    def __init__(self, values: Any):
        if isinstance(values, range):
            remedy = "For a sum over 0, 1, 2, ... use km.Counts(), or else km.Sampled."
            require_memory((len(values),), "The list of values", remedy, _FLOATS_PER_VALUE, float)
            values = np.arange(values.start, values.stop, values.step)
        self.values = reference_points(values, "Finite")

    def example(self) -> Batch:
        return release(self.values)

    def num_points(self) -> int:
        return count(self.example())

    @property
    def holds_reals(self) -> Array:
        """Whether some value is no whole number."""
        return jnp.any(vectors(self.example()) % 1 != 0)

    def locate(self, model: Model) -> Located:
        return None

    def length(self, located: Located) -> int:
        return self.num_points()

    def measure(self, model: Model, located: Located) -> Measure:
        nodes, weights, log_mass = summed(Integrand(model), model.points(self.example()))
        tile = lambda i: (take(nodes, i), weights[i])
        return Measure(len(weights), tile, "exact", log_mass=detached(log_mass), support=self)

    def sheet(self, f: HostIntegrand, first: cheap.Sheet | None) -> cheap.Sheet:
        if first is not None:
            values = first.placement
        elif f.covariates is None:
            values = f.scorer.points(self.example())
        else:
            values = f.scorer.by_tiles(_as_points, self.example())
        nodes = jax.tree.map(lambda x: np.broadcast_to(x, (f.rows, *x.shape)), values)
        log_probs, scores = f(nodes)
        no_error = np.zeros((1, count(values)))
        sheet = cheap.summed(nodes, 0, log_probs, scores, no_error)
        if not np.isfinite(sheet.figures.errors[0]):
            raise cheap.Doubt
        return sheet._replace(placement=values)

    def _nearest(self, X: Points) -> tuple[Array, Array]:
        """For each point, the first value that it equals when both are rounded, and whether any."""
        coarsest = coarsest_type(X, self.example())

        def rounded(batch: Batch) -> Array:
            x = detached(vectors(batch))
            is_whole = (x % 1 == 0) & (x.dtype != coarsest)
            return jnp.where(is_whole, x, rounded_to(x, coarsest))

        values = rounded(self.example())

        def tile(rows: Array) -> tuple[Array, Array]:
            equal = (rows[:, None] == values).all(axis=2)
            return equal.argmax(axis=1), equal.any(axis=1)

        return map_tiles(tile, rounded(X), rows_per_tile(values.size))

    def excludes(self, X: Points) -> Array:
        return ~self._nearest(X)[1]

    def snap(self, X: Points) -> Points:
        values = jax.tree.leaves(self.example())
        if not any(jnp.issubdtype(leaf.dtype, jnp.floating) for leaf in values):
            return X
        index, found = self._nearest(X)

        def snapped(x: Array, value: Array) -> Array:
            if not jnp.issubdtype(x.dtype, jnp.floating):
                return x
            move = detached(value[index].reshape(x.shape) - x)
            return x + jnp.where(found.reshape(-1, *[1] * (x.ndim - 1)) & jnp.isfinite(x), move, 0)

        leaves, structure = jax.tree.flatten(X)
        return (
            jax.tree.unflatten(structure, map(snapped, leaves, values))
            if len(leaves) == len(values)
            else X
        )

    def points(self) -> Points:
        """The values as bare arrays. This runs no check, so it may be called in a loop."""
        return without_origins(collect(lambda: as_points(self.example()))[0])


class Counts(Joinable):
    """The sum under the model over 0, 1, 2, ..., wherever its mass lies."""

    def example(self) -> Array:
        return jnp.zeros(1, int)

    def excludes(self, X: Points) -> Array:
        counts = without_origins(X)
        return ~((counts >= 0) & (counts % 1 == 0)).ravel()

    def rule(
        self, log_f: Callable[[Array], Array], probe: Callable[[Array], Array], panels: int = PANELS
    ) -> Rule:
        """Nodes for the sum of f over the counts; see `kmjax._integrate.quadrature`."""
        return count_rule(log_f, probe, panels=panels)

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        return from_rule(self.rule(f.log_prob, f.score, panels))

    def sheet(self, f: HostIntegrand, first: cheap.Sheet | None) -> cheap.Sheet:
        # The counts take the type that the user's own will have, so that both share one program.
        return cheap.count_sheet(f.__call__, f"i{callers_type().itemsize}", f.rows, first)

    def weigh(self, f: Integrand, layout: tuple[Array, Array]) -> Weighed:
        logs = layout[1] + f.log_probs(layout[0])
        return Weighed(layout[0], jax.nn.softmax(logs), jax.nn.logsumexp(logs))
