"""The diagonal of the information."""

import equinox as eqx
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.whitening import column_norms
from kmjax._runtime.transforms import safe_rsqrt, tangent_only
from kmjax.fisher.metrics.base import REDUNDANT, Builder, Metric, Summary
from kmjax.fisher.model import Model
from kmjax.fisher.rows import Rows, Tile


class Diagonal(Metric):
    """One number for each parameter, or one for all. A parameter whose number is 0 is ignored."""

    values: Array

    @property
    def scale(self) -> Array:
        return safe_rsqrt(self.values)

    def whiten(self, S: Array) -> Array:
        return S * self.scale

    def matrix(self, model: Model) -> Array:
        return self.values * jnp.eye(model.size)


class SumOfSquares(Builder):
    """Adds up the squared scores, from their factors if `factored`."""

    factored: bool = eqx.field(static=True)

    def rows(self, rows: Rows) -> Rows:
        return rows._replace(factored=self.factored)

    def init(self, rows: Rows, damping: Array) -> Array:
        return jnp.zeros(rows.model.size)

    def update(self, state: Array, tile: Tile, rows: Rows) -> Array:
        return state + tile.scores.moment(tile.weights, 2)

    def finish(
        self, state: Array, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        noise = column_norms(rows.probe().noise)
        has_signal = lambda values: noise < REDUNDANT * jnp.sqrt(values)
        metric = Diagonal(jnp.where(has_signal(state + damping), state + damping, 0))
        variances = jnp.where(has_signal(state), state, 0)
        return metric, Summary(
            variances=variances,
            mean_squares=jnp.sum(metric.whiten(means) ** 2, axis=1),
            rank=jnp.sum(metric.values > 0),
            degrees=jnp.sum(variances * metric.scale**2),
            roundoff=jnp.max(noise * metric.scale),
            is_white=jnp.array(False),
            checks=(),
            doubtful=jnp.array(False),
        )

    def moving(self, metric: Diagonal, rows: Rows, damping: Array) -> Metric:
        values = rows.sum(lambda tile: tile.scores.moment(tile.weights, 2), metric.values) + damping
        return Diagonal(metric.values + jnp.where(metric.values > 0, tangent_only(values), 0))
