"""The diagonal of the information."""

from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.transforms import safe_rsqrt, tangent_only
from kmjax._storage.forms import Form
from kmjax.density.model import Model
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import REDUNDANT, Builder, Metric, Summary
from kmjax.fisher.routes.large import Leafwise
from kmjax.fisher.rows import Rows, ScoreForm, Tile
from kmjax.fisher.scores.blocks import Block
from kmjax.fisher.scores.records import Dense, total
from kmjax.fisher.scores.scorer import LargeScorer
from kmjax.plans.base import Plan


class Diagonal(Metric):
    """One number for each parameter, or one for all. A parameter whose number is 0 is ignored."""

    values: Array

    def whiten(self, S: Array) -> Array:
        return S * safe_rsqrt(self.values)

    def matrix(self, model: Model) -> Array:
        return self.values * jnp.eye(model.size)

    def large_plan(self, problem: Problem, centre: Array | None) -> Plan:
        model = problem.model
        ends = np.cumsum([leaf.size for leaf in jax.tree.leaves(model.parameters)])
        parts = jnp.split(self.values, ends[:-1]) if self.values.ndim else [self.values] * len(ends)
        return Leafwise(problem, LargeScorer(model, tuple(map(Block, parts)), centre))


DIAGONAL = Form(
    Diagonal,
    lambda metric: {"diagonal": metric.values},
    lambda stored, _: Diagonal(stored["diagonal"]),
)


def has_signal(variances: Array, roundoff: Array) -> Array:
    """Whether scores with these `variances` are more than their `roundoff`."""
    return roundoff < REDUNDANT * jnp.sqrt(variances)


def diagonal_summary(
    blocks: Sequence[Block], variances: Sequence[Array], means: Sequence[Dense]
) -> Summary:
    """The summary of a metric whose `blocks` have these undamped `variances` on their diagonals."""
    parts = list(zip(blocks, variances, means, strict=True))
    return Summary(
        variances=jnp.concatenate(variances),
        mean_squares=total(block.rotated(x).squares(block.scale) for block, _, x in parts),
        rank=total(jnp.sum(block.values > 0) for block in blocks),
        degrees=total(jnp.sum(x * block.scale**2) for block, x, _ in parts),
        roundoff=jnp.zeros(()),
        is_white=jnp.array(False),
        checks=(),
        doubtful=jnp.array(False),
    )


class SumOfSquares(Builder):
    """Adds up the squared scores, from their factors if `factored`."""

    factored: bool = eqx.field(static=True)

    @property
    def form(self) -> ScoreForm:
        return "short factors" if self.factored else "plain"

    def init(self, rows: Rows, earlier: None) -> Array:
        return jnp.zeros(rows.model.size)

    def update(self, state: Array, tile: Tile, rows: Rows) -> Array:
        return state + tile.scores.second_moment(tile.weights)

    def trace(self, state: Array) -> Array:
        return state.sum()

    def finish(
        self, state: Array, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        noise = jnp.concatenate(rows.roundoff())
        block = Block(jnp.where(has_signal(state + damping, noise), state + damping, 0))
        summary = diagonal_summary([block], [state * has_signal(state, noise)], [Dense(means)])
        return Diagonal(block.values), summary._replace(roundoff=jnp.max(noise * block.scale))

    def moving(self, metric: Diagonal, rows: Rows, damping: Array) -> Metric:
        values = rows.sum(lambda x: x.scores.second_moment(x.weights), metric.values) + damping
        return Diagonal(metric.values + jnp.where(metric.values > 0, tangent_only(values), 0))
