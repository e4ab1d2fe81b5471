"""The information as a mean over data."""

from typing import Any

import jax.numpy as jnp

from kmjax._runtime.holding import Held, release
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch
from kmjax.density.model import Model
from kmjax.density.source import FromData, Located, Measure, read_data
from kmjax.params.domains import reference


class Empirical(FromData):
    """The mean over the points `X`: the empirical Fisher, which is not the model's information.

    `X` may be a `Stream`. `weights` says how many times each point of a batch occurs.
    """

    points: Held = reference()

    def __init__(self, X: Any, weights: Any = None):
        self.points, self.weights, self.streamed = read_data(X, weights, "Empirical")

    @property
    def batch(self) -> Batch:
        return release(self.points)

    def on(self, batch: Batch, weights: Any = None) -> "Empirical":
        return Empirical(batch, weights)

    def example(self) -> Batch:
        return self.batch

    def num_points(self) -> int:
        return self.total

    @property
    def is_random(self) -> bool:
        return True

    def measure(self, model: Model, located: Located) -> Measure:
        X = model.points(self.batch)
        weights = jnp.ones(count(X)) if self.weights is None else release(self.weights)
        total = weights.sum()
        tile = lambda i: (take(X, i), weights[i] / total)
        return Measure(count(X), tile, "data", draws=None if self.weights is None else total)
