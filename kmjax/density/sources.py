"""Where the Fisher information comes from: a weighted set of points, or a given value."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import as_batch, match
from kmjax.core.holding import hold, hold_function, hold_key, release
from kmjax.core.parameters import parameters, reference
from kmjax.density.model import Model
from kmjax.numerics.refinement import Rule
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile, sum_tiles, take
from kmjax.numerics.transforms import tangent_only
from kmjax.numerics.whitening import tile_rows


class Measure(NamedTuple):
    """`length` points with weights that sum to 1. `tile(indices)` gives some of both."""

    length: int
    tile: Callable[[Array], tuple[Any, Array]]
    kind: Literal["exact", "sampled", "data"]
    groups: int = 1  # the points come in this many runs of equal length, one for each covariate
    log_mass: Array | None = None  # of an exact measure, before it was normalised
    rule: Rule | None = None  # the figures of the adaptive rule that placed the points

    def group_of(self, indices: Array) -> Array:
        """The group of each of these points."""
        return indices // (self.length // self.groups)


class Source(eqx.Module):
    """The base of every choice of `information`."""

    def measure(self, model: Model) -> Measure:
        """The points over which the information is a mean, differentiable in theta."""
        raise NotImplementedError

    def example(self) -> Any:
        """A batch of the source's own points, whose layout other points must match, or None."""
        return None

    def accept(self, X: Any) -> Any:
        """A batch of a user's points, checked to have the layout of the source's own."""
        example = self.example()
        return X if example is None else match(X, example)

    def excludes(self, X: Any) -> Array:
        """For each point of a plain batch, whether the source declares that it cannot occur."""
        return jnp.zeros(count(X), bool)

    def outline(self) -> "Source":
        """This source less the bulk of its data: enough for `accept` and `excludes`."""
        return self

    def num_points(self) -> int | None:
        """The number of random points behind the information; None if it is exact."""
        return None


def exact_measure(model: Model, nodes: Any) -> Measure:
    """The model's own distribution on `nodes`."""
    logits = lambda nodes: map_tiles(model.log_probs, nodes, rows_per_tile(1))
    # An impossible node has no score, and even at zero weight would put NaN in the gradient.
    fixed = jax.lax.stop_gradient(logits(nodes))
    possible = fixed != -jnp.inf
    nodes = take(nodes, jnp.where(possible, jnp.arange(len(fixed)), jnp.argmax(fixed)))
    weights = jax.nn.softmax(jnp.where(possible, logits(nodes), -jnp.inf))
    tile = lambda i: (take(nodes, i), weights[i])
    return Measure(len(weights), tile, "exact", log_mass=jax.nn.logsumexp(fixed))


def group_means(model: Model, measure: Measure, groups: Array) -> tuple[Array, Array]:
    """The total weight and the mean score of each of these groups of a measure's points."""
    each = measure.length // measure.groups

    def one(group: Array) -> tuple[Array, Array]:
        def mean(centre: Array) -> tuple[Array, Array]:
            def term(indices: Array, real: Array) -> tuple[Array, Array]:
                X, weights = measure.tile(group * each + indices)
                weights = jnp.where(real, weights, 0)
                return weights.sum(), weights @ (model.scores(X)[1] - centre)

            like = jnp.zeros(()), centre
            total, moment = sum_tiles(term, like, each, tile_rows(model.size))
            return centre + moment / total, total

        # The second pass makes a constant score cancel exactly, so that it is no feature.
        centre, totals = jax.lax.scan(lambda c, _: mean(c), jnp.zeros(model.size), length=2)
        return totals[-1], centre

    return jax.lax.map(jax.checkpoint(one, prevent_cse=False), groups)


def reference_points(X: Any, name: str) -> Any:
    """A non-empty batch, held."""
    if not count(batch := as_batch(X)):
        raise ValueError(f"{name} needs at least one point.")
    return hold(batch)


class Finite(Source):
    """The exact sum under the model over `values`, a batch of all the points that can occur."""

    values: Any = reference()

    def __init__(self, values: Any):
        self.values = reference_points(list(values) if type(values) is range else values, "Finite")

    def example(self) -> Any:
        return release(self.values)

    def measure(self, model: Model) -> Measure:
        return exact_measure(model, model.points(self.example()))

    def excludes(self, X: Any) -> Array:
        # An index out of range is clamped in silence, so the log-density cannot be relied on.
        values = self.example()
        if not (eqx.is_array(values) and jnp.issubdtype(values.dtype, jnp.integer)):
            return super().excludes(X)
        rows, values = X.reshape(len(X), values[0].size), values.reshape(len(values), -1)
        return ((rows < values.min(0)) | (rows > values.max(0))).any(1)


class Empirical(Source):
    """The mean over the points `X`: the empirical Fisher, which is not the model's information."""

    points: Any = reference()

    def __init__(self, X: Any):
        self.points = reference_points(X, "Empirical")

    def example(self) -> Any:
        return release(self.points)

    def outline(self) -> Source:
        return Empirical(take(self.example(), slice(1)))

    def num_points(self) -> int:
        return count(self.example())

    def measure(self, model: Model) -> Measure:
        X = model.points(self.example())
        return Measure(count(X), lambda i: (take(X, i), jnp.full(len(i), 1 / count(X))), "data")


class Sampled(Source):
    """The mean over `num_samples` draws `sampler(key, theta)`, made tile by tile and not kept.

    The gradient in theta weights the draws by their likelihood ratio, so the sampler need not be
    differentiable.
    """

    num_samples: int = eqx.field(static=True)
    sampler: Any = reference()
    key: Any = reference()

    def __init__(self, sampler: Callable[[Array, Any], Any], key: Array, num_samples: int = 10_000):
        self.sampler = hold_function(sampler, "sampler")
        self.key = hold_key(key)
        if num_samples == int(num_samples):
            num_samples = int(num_samples)
        self.num_samples = operator.index(num_samples)
        if self.num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, got {num_samples}.")

    def num_points(self) -> int:
        return self.num_samples

    def draw(self, model: Model, index: Array, *given: Any) -> Any:
        """Draw number `index`. A conditional sampler is `given` its covariate."""
        key = jax.random.fold_in(release(self.key), index)
        return release(self.sampler)(key, release(jax.lax.stop_gradient(model.theta)), *given)

    def measure(self, model: Model) -> Measure:
        return sampled_measure(model, lambda i: self.draw(model, i), self.num_samples)


def sampled_measure(model: Model, draw: Callable[[Array], Any], number: int) -> Measure:
    """Equal weights on `draw(0)`, ..., `draw(number - 1)`, moving as likelihood ratios do."""

    def draws(indices: Array) -> tuple[Any, Array]:
        X = jax.lax.stop_gradient(jax.vmap(draw)(indices))
        return X, jnp.exp(tangent_only(model.log_probs(X)))

    ratios = lambda indices, real: jnp.sum(draws(indices)[1] * real)
    limit = rows_per_tile(model.size)
    total = number + tangent_only(sum_tiles(ratios, jnp.zeros(()), number, limit))

    def tile(indices: Array) -> tuple[Any, Array]:
        X, ratio = draws(indices)
        return X, ratio / total

    return Measure(number, tile, "sampled")


class Known(Source):
    """A given information: a matrix, a theta-shaped diagonal, or a function of theta for either.

    A matrix is in `ravel_pytree` order.
    """

    value: Any = reference()

    def __init__(self, value: Any):
        self.value = hold(value) if callable(value) else parameters(value)

    def resolve(self, model: Model) -> Array:
        """The (P, P) matrix or the (P,) diagonal."""
        value = release(self.value)
        shapes = lambda tree: jax.tree.map(jnp.shape, eqx.filter(tree, eqx.is_inexact_array))
        if callable(value) and shapes(value) != shapes(model.parameters):
            is_list = lambda x: isinstance(x, list) and not isinstance(model.parameters, list)
            value = jax.tree.map(jnp.asarray, value(release(model.theta)), is_leaf=is_list)
            value = release(parameters(value))
        if shapes(value) == shapes(model.parameters):
            arrays = filter(eqx.is_inexact_array, jax.tree.leaves(value))
            return jnp.concatenate([leaf.ravel() for leaf in arrays])
        if shapes(value) not in ((model.size,), (model.size, model.size)):
            raise ValueError(
                f"Known needs a {model.size} x {model.size} matrix or a diagonal shaped like "
                f"theta, {shapes(model.parameters)}, but got {shapes(value)}."
            )
        return value


class Identity(Source):
    """The identity in place of the information: the kernel is the product of the raw scores."""
