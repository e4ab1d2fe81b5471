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

    `X` may be a `Stream`.
    """

    points: Held = reference()

    def __init__(self, X: Any):
        self.points, self.streamed = read_data(X, "Empirical")

    @property
    def batch(self) -> Batch:
        return release(self.points)

    def on(self, batch: Batch) -> "Empirical":
        return Empirical(batch)

    def example(self) -> Batch:
        return self.batch

    def num_points(self) -> int:
        return self.total

    @property
    def is_random(self) -> bool:
        return True

    def measure(self, model: Model, located: Located) -> Measure:
        X = model.points(self.batch)
        return Measure(count(X), lambda i: (take(X, i), jnp.full(len(i), 1 / count(X))), "data")
