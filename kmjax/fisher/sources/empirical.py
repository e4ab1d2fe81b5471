"""The information as a mean over data."""

from typing import Any

import jax.numpy as jnp

from kmjax._runtime.holding import Held, release
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch
from kmjax.fisher.model import Model
from kmjax.fisher.sources.base import Located, Measure, Source, reference_points
from kmjax.params.domains import reference


class Empirical(Source):
    """The mean over the points `X`: the empirical Fisher, which is not the model's information."""

    points: Held = reference()

    def __init__(self, X: Any):
        self.points = reference_points(X, "Empirical")

    def example(self) -> Batch:
        return release(self.points)

    def num_points(self) -> int:
        return count(self.example())

    @property
    def is_random(self) -> bool:
        return True

    def measure(self, model: Model, located: Located) -> Measure:
        X = model.points(self.example())
        return Measure(count(X), lambda i: (take(X, i), jnp.full(len(i), 1 / count(X))), "data")
