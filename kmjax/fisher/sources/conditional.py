"""The information of a model of y given x."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import Held, PyTree, release
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count, map_tiles, take
from kmjax.data.batches import Batch, match
from kmjax.data.points import Points, plain
from kmjax.fisher.model import Model
from kmjax.fisher.sources.base import Located, Measure, Source, reference_points
from kmjax.fisher.sources.sampled import MOST_DRAWS, Sampled, sampled_measure
from kmjax.fisher.sources.supports import Adaptive, Finite, exact_measure
from kmjax.params.domains import reference

# The most panels of the rule for one covariate.
_PANELS = 80


class _AtCovariate(Model):
    """The model of the response at one covariate."""

    covariate: Points

    def log_prob(self, x: Points, parameters: PyTree = None) -> Array:
        return super().log_prob((self.covariate, x), parameters)


def _at(model: Model, covariate: Points) -> Model:
    return _AtCovariate(model.log_density, model.theta, covariate)


class Conditional(Source):
    """For `p(y | x)` with points `(x, y)`: the mean over `covariates` of the expectation in y.

    Args:
        covariates: a batch of x.
        response: `Continuous`, `Counts`, `Finite` or `Sampled`. The sampler is
            `sampler(key, theta, x) -> y`, and is drawn from `num_samples` times per covariate.
    """

    response: Adaptive | Finite | Sampled
    covariates: Held = reference()

    def __init__(self, covariates: Any, response: Adaptive | Finite | Sampled):
        if not isinstance(response, Adaptive | Finite | Sampled):
            raise TypeError(
                "Conditional(covariates, response): the response must be km.Continuous(...), "
                "km.Counts(), km.Finite(values) or km.Sampled(sampler, key), got "
                f"{response!r:.60}. For the mean over observed pairs, use km.Empirical((X, y))."
            )
        self.covariates = reference_points(covariates, "Conditional")
        self.response = response

    def accept(self, X: Batch) -> Batch:
        if not (isinstance(X, tuple) and len(X) == 2):
            raise ValueError(
                "The points of a Conditional model are pairs: pass the tuple (X, y), got "
                f"{jax.tree.map(jnp.shape, X)}."
            )
        return match(X[0], release(self.covariates)), self.response.accept(X[1])

    def excludes(self, X: Points) -> Array:
        return self.response.excludes(X[1])

    def num_points(self) -> int | None:
        each = self.response.num_points()
        return each and each * count(release(self.covariates))

    @property
    def is_random(self) -> bool:
        return self.response.is_random

    @property
    def support(self) -> Source:
        return self.response

    def _points(self, model: Model) -> Points:
        """The covariates as the log-density will see them, checked beside one response."""
        X = plain(release(self.covariates))
        if isinstance(self.response, Sampled):
            y = self.response.draw(model, jnp.zeros((), int), take(X, 0))
        else:
            y = take(plain(self.response.example()), 0)
        repeated = jax.tree.map(lambda a: jnp.broadcast_to(a, (count(X), *jnp.shape(a))), y)
        return model.points((X, repeated))[0]

    def locate(self, model: Model) -> Located:
        return _locate(self, model) if isinstance(self.response, Adaptive) else None

    def locate_at(self, model: Model, X: Points) -> Located:
        """The rules of the plain covariates `X`, stacked."""
        if not isinstance(response := self.response, Adaptive):
            return None
        return Wide(jax.lax.map(lambda x: response.rule_for(_at(model, x), panels=_PANELS), X))

    def measure(self, model: Model, located: Located) -> Measure:
        return self.measure_at(model, self._points(model), located)

    def measure_at(
        self, model: Model, X: Points, located: Located, same_keys: bool = False
    ) -> Measure:
        """The measure for the plain covariates `X`.

        With `same_keys`, what is drawn for a covariate does not depend on its row.
        """
        response, groups = self.response, count(X)
        if isinstance(response, Sampled):
            each = response.num_samples
            if groups * each > MOST_DRAWS:
                raise ValueError(
                    f"{each} draws for each of {groups} covariates are too many. Lower num_samples."
                )

            def draw(i: Array) -> Points:
                x = take(X, i // each)
                return x, response.draw(model, i % each if same_keys else i, x)

            return sampled_measure(model, draw, groups * each)._replace(groups=groups)

        Y, weights, log_masses, rule = _responses(model, X, response, located)
        each = weights.shape[1]

        def tile(i: Array) -> tuple[Points, Array]:
            at = i // each, i % each
            return (take(X, at[0]), take(Y, at)), weights[at] / groups

        log_mass = log_masses[jnp.argmax(jnp.abs(log_masses))]
        return Measure(groups * each, tile, "exact", groups, log_mass, rule)


@float64_operation
def _locate(source: Conditional, model: Model) -> Located:
    return source.locate_at(model, source._points(model))


def _responses(
    model: Model, X: Points, response: Adaptive | Finite, located: Located
) -> tuple[Points, Array, Array, Rule | None]:
    """For each covariate its nodes in y, their weights and the log of the mass; and the figures."""
    if isinstance(response, Finite):
        values = plain(response.example())

        def summed(x: Points) -> tuple[Points, Array, Any]:
            measure = exact_measure(_at(model, x), values)
            return *measure.tile(jnp.arange(measure.length)), measure.log_mass

        limit = rows_per_tile(model.size * count(values))
        return *map_tiles(jax.vmap(summed), X, limit), None

    assert located is not None
    rules = located.value
    weigh = jax.checkpoint(
        lambda row: response.weigh(_at(model, row[0]), *row[1:]), prevent_cse=False
    )
    nodes, weights = jax.lax.map(weigh, (X, rules.nodes, rules.log_weights))
    return nodes, weights, rules.log_mass, _pooled(rules)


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
