"""The information as a mean over data."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from kmjax._runtime.holding import Held, release
from kmjax._runtime.host import to_host
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch
from kmjax.density.model import Model
from kmjax.density.scorer import Scorer
from kmjax.density.source import FromData, Located, Measure, Portions, read_data, rows_per_portion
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

    def portions(self, model: Model, cheaply: bool) -> Portions:
        scorer = Scorer(model, self.total)
        points = scorer.points(self.batch)

        def measure_of(rows: np.ndarray) -> Measure:
            X, weights = take(points, rows), np.full(len(rows), 1 / len(rows))
            tile = lambda i: (take(X, i), weights[i])
            return Measure(len(rows), tile, "data", len(rows), scored=scorer.scores(X))

        sample, parts = self.in_portions(measure_of, rows_per_portion(model))
        draws = None if self.weights is None else to_host(release(self.weights)).sum()
        return Portions(scorer, sample._replace(draws=draws), parts)
