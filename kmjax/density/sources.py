"""Where the Fisher information comes from: a weighted set of points, or a given value."""

import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import as_batch
from kmjax.core.holding import hold, hold_function, release
from kmjax.core.parameters import parameters, reference
from kmjax.density.model import Model
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile, sum_tiles, take
from kmjax.numerics.transforms import tangent_only


class Measure(NamedTuple):
    """`length` points with weights that sum to 1. `tile(indices)` gives some of both."""

    length: int
    tile: Callable[[Array], tuple[Any, Array]]
    kind: Literal["exact", "sampled", "data"]


class Source(eqx.Module):
    """The base of every choice of `information`."""

    def measure(self, model: Model) -> Measure:
        """The points over which the information is a mean, differentiable in theta."""
        raise NotImplementedError

    def example(self) -> Any:
        """A batch of the source's own points, whose layout other points must match, or None."""
        return None


def exact_measure(model: Model, nodes: Any, log_weights: Array | float = 0.0) -> Measure:
    """The model's own distribution on `nodes`, given their log base weights."""
    logits = lambda nodes: map_tiles(model.log_probs, nodes, rows_per_tile(1)) + log_weights
    # An impossible node has no score, and even at zero weight would put NaN in the gradient.
    fixed = jax.lax.stop_gradient(logits(nodes))
    possible = fixed != -jnp.inf
    nodes = take(nodes, jnp.where(possible, jnp.arange(len(fixed)), jnp.argmax(fixed)))
    weights = jax.nn.softmax(jnp.where(possible, fixed + tangent_only(logits(nodes)), -jnp.inf))
    return Measure(len(weights), lambda i: (take(nodes, i), weights[i]), "exact")


def _reference_points(X: Any, name: str) -> Any:
    if not count(batch := as_batch(X)):
        raise ValueError(f"{name} needs at least one point.")
    return hold(batch)


class Finite(Source):
    """The exact sum under the model over `values`, a batch of all the points that can occur."""

    values: Any = reference()

    def __init__(self, values: Any):
        self.values = _reference_points(list(values) if type(values) is range else values, "Finite")

    def example(self) -> Any:
        return release(self.values)

    def measure(self, model: Model) -> Measure:
        return exact_measure(model, model.points(self.example()))


class Empirical(Source):
    """The mean over the points `X`: the empirical Fisher, which is not the model's information."""

    points: Any = reference()

    def __init__(self, X: Any):
        self.points = _reference_points(X, "Empirical")

    def example(self) -> Any:
        return release(self.points)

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
        if not isinstance(key, jax.Array):
            raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r}.")
        self.key = hold(key)
        if isinstance(num_samples, float) and num_samples.is_integer():
            num_samples = int(num_samples)
        self.num_samples = operator.index(num_samples)
        if self.num_samples < 1:
            raise ValueError(f"num_samples must be at least 1, got {num_samples}.")

    def measure(self, model: Model) -> Measure:
        sampler, key, number = release(self.sampler), release(self.key), self.num_samples
        theta = release(jax.lax.stop_gradient(model.theta))

        def draws(indices: Array) -> tuple[Any, Array]:
            draw = lambda i: sampler(jax.random.fold_in(key, i), theta)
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
