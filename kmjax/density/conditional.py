"""The information of a model of y given x."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import match
from kmjax.core.holding import release
from kmjax.core.parameters import reference
from kmjax.core.points import plain
from kmjax.density.model import Model
from kmjax.density.sources import (
    Finite,
    Measure,
    Sampled,
    Source,
    exact_measure,
    reference_points,
    sampled_measure,
)
from kmjax.density.supports import Adaptive
from kmjax.numerics.refinement import Rule
from kmjax.numerics.tiling import count, map_tiles, rows_per_tile, take

_PANELS = 80


class _Given(Model):
    """The model of the response at one covariate."""

    x: Any

    def log_prob(self, x: Any, parameters: Any = None) -> Array:
        return super().log_prob((self.x, x), parameters)


class Conditional(Source):
    """For `p(y | x)` with points `(x, y)`: the mean over `covariates` of the expectation in y.

    Args:
        covariates: a batch of x.
        response: `Continuous`, `Counts`, `Finite` or `Sampled`. The sampler is
            `sampler(key, theta, x) -> y`, and is drawn from `num_samples` times per covariate.
    """

    response: Adaptive | Finite | Sampled
    covariates: Any = reference()

    def __init__(self, covariates: Any, response: Adaptive | Finite | Sampled):
        if not isinstance(response, Adaptive | Finite | Sampled):
            raise TypeError(
                "Conditional(covariates, response): the response must be km.Continuous(...), "
                "km.Counts(), km.Finite(values) or km.Sampled(sampler, key), got "
                f"{response!r:.60}. For the mean over observed pairs, use km.Empirical((X, y))."
            )
        self.covariates = reference_points(covariates, "Conditional")
        self.response = response

    def accept(self, X: Any) -> Any:
        if not (isinstance(X, tuple) and len(X) == 2):
            raise ValueError(
                "The points of a Conditional model are pairs: pass the tuple (X, y), got "
                f"{jax.tree.map(jnp.shape, X)}."
            )
        return match(X[0], release(self.covariates)), self.response.accept(X[1])

    def excludes(self, X: Any) -> Array:
        return self.response.excludes(X[1])

    def outline(self) -> Source:
        return Conditional(take(release(self.covariates), slice(1)), self.response)

    def num_points(self) -> int | None:
        each = self.response.num_points()
        return each and each * count(release(self.covariates))

    def measure(self, model: Model) -> Measure:
        X = plain(release(self.covariates))
        if isinstance(self.response, Sampled):
            y = self.response.draw(model, jnp.zeros((), int), take(X, 0))
        else:
            y = take(plain(self.response.example()), 0)
        repeated = jax.tree.map(lambda a: jnp.broadcast_to(a, (count(X), *jnp.shape(a))), y)
        return self.measure_at(model, model.points((X, repeated))[0])

    def measure_at(self, model: Model, X: Any, *, same_keys: bool = False) -> Measure:
        """The measure for the plain covariates `X`.

        With `same_keys`, what is drawn for a covariate does not depend on its row.
        """
        response, groups = self.response, count(X)
        if isinstance(response, Sampled):
            each = response.num_samples
            if groups * each > jnp.iinfo(jnp.result_type(int)).max:
                raise ValueError(
                    f"{each} draws for each of {groups} covariates are too many. Lower num_samples."
                )

            def draw(i: Array) -> Any:
                x = take(X, i // each)
                return x, response.draw(model, i % each if same_keys else i, x)

            return sampled_measure(model, draw, groups * each)._replace(groups=groups)

        Y, weights, log_masses, rule = _responses(model, X, response)
        each = weights.shape[1]

        def tile(i: Array) -> tuple[Any, Array]:
            at = i // each, i % each
            return (take(X, at[0]), take(Y, at)), weights[at] / groups

        log_mass = log_masses[jnp.argmax(jnp.abs(log_masses))]
        return Measure(groups * each, tile, "exact", groups, log_mass, rule)


def _responses(
    model: Model, X: Any, response: Adaptive | Finite
) -> tuple[Any, Array, Array, Rule | None]:
    """For each covariate its nodes in y, their weights and the log of the mass; and the figures."""
    given = lambda x: _Given(model.log_density, model.theta, x)
    if isinstance(response, Finite):
        values = plain(response.example())

        def summed(x: Any) -> tuple[Any, Array, Any]:
            measure = exact_measure(given(x), values)
            return *measure.tile(jnp.arange(measure.length)), measure.log_mass

        limit = rows_per_tile(model.size * count(values))
        return *map_tiles(jax.vmap(summed), X, limit), None

    rules = jax.lax.map(lambda x: response.locate(given(x), panels=_PANELS), X)
    weigh = jax.checkpoint(lambda row: response.weigh(given(row[0]), *row[1:]), prevent_cse=False)
    weights = jax.lax.map(weigh, (X, rules.nodes, rules.log_weights))
    return rules.nodes, weights, rules.log_mass, _pooled(rules)


def _pooled(rules: Rule) -> Rule:
    """The figures of all rules together: each counts by its share of a component's moment."""
    moments = jnp.pad(rules.scales, [(0, 0), (1, 0)], constant_values=1) ** 2
    shares = jnp.nan_to_num(moments / moments.sum(0, keepdims=True))
    return rules._replace(
        log_mass=rules.log_mass.min(),
        scales=jnp.sqrt(moments.mean(0)[1:]),
        errors=(shares * rules.errors).sum(0),
        truncation=(shares * rules.truncation).sum(0),
        undefined=rules.undefined.mean(),
    )
