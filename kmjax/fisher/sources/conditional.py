"""The information of a model of y given x."""

from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.cheap import Doubt
from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import Held, pin_function, release
from kmjax._runtime.host import to_host
from kmjax._runtime.limits import require_size
from kmjax._runtime.operations import float64_operation, operation_in, repeated
from kmjax._runtime.policy import policy, rows_per_tile
from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count, map_each, map_tiles, take
from kmjax._runtime.transforms import concrete, detached
from kmjax._tracing.calling import apply
from kmjax.data.batches import Batch, match
from kmjax.data.points import Points, as_points
from kmjax.density.composite import alone, as_support
from kmjax.density.discrete import Counts, Finite, summed
from kmjax.density.model import Model
from kmjax.density.scorer import Scorer
from kmjax.density.source import (
    FromData,
    Located,
    Measure,
    Portions,
    Source,
    read_data,
    rows_per_portion,
)
from kmjax.density.support import (
    HostIntegrand,
    Integrand,
    Placement,
    Support,
    Weighed,
    listing,
    pooled,
)
from kmjax.fisher.sources.sampled import MOST_DRAWS, Sampled, sampled_measure
from kmjax.params.domains import reference
from kmjax.params.printing import show

# The most panels of the rule for one covariate.
_PANELS = 80
# For more covariates than this, a compiled sum over a short list of counts repays its wait.
_MOST_COUNTED_ON_HOST = 2**14
# A cheap rule has about this many nodes for each covariate.
_CHEAP_NODES = 64
# The host gives the adaptive rule this many covariates at a time, for each that runs side by side.
_ADAPTIVE_COVARIATES = 16
# With this many covariates, it pays to look for a short list of counts that serves them all.
_MANY = 1024
# The lengths of list to try, and the most mass that one may leave out at any covariate.
_LIST_LENGTHS, _MOST_LEFT_OUT = (24, 32, 48, 64, 128, 256, 512), 1e-9


class ByRow(Source):
    """A support for each covariate, from a function of it."""

    function: Held = reference()

    def __repr__(self) -> str:
        return show(self.function)

    def at(self, covariate: Points) -> Support:
        return _response_support(apply(self.function, covariate))


def _response_support(found: Any) -> Support:
    if (support := as_support(found)) is None:
        raise TypeError(
            "The response of Conditional must give the support at one covariate, as in "
            f"lambda x: km.Continuous(0, x[0]) + km.Finite([x[0]]), but gave {found!r:.60}."
        )
    return alone(support)


class Conditional(FromData):
    """For `p(y | x)` with points `(x, y)`: the mean over `covariates` of the expectation in y.

    Args:
        covariates: a batch of x, or a `Stream` of them.
        response: the support of y, a function of one covariate that gives it, or `Sampled`. The
            sampler is `sampler(key, theta, x) -> y`, and makes `num_samples` draws per covariate.
        weights: how many times each covariate of a batch occurs.
    """

    response: Support | ByRow | Sampled
    covariates: Held = reference()

    def __init__(self, covariates: Any, response: Any, weights: Any = None):
        if isinstance(response, Sampled | ByRow):
            self.response = response
        elif (support := as_support(response)) is not None:
            self.response = support
        elif callable(response) and not isinstance(response, type):
            self.response = ByRow(pin_function(response, "response"))
        else:
            raise TypeError(
                "Conditional(covariates, response): the response must be a support such as "
                "km.Continuous(), km.Counts() or km.Finite(values), a function of one covariate "
                f"that gives one, or km.Sampled(sampler, key), got {response!r:.60}. For the mean "
                "over observed pairs, use km.Empirical((X, y))."
            )
        self.covariates, self.weights, self.streamed = read_data(covariates, weights, "Conditional")

    @property
    def batch(self) -> Batch:
        return release(self.covariates)

    def on(self, batch: Batch, weights: Any = None) -> "Conditional":
        return Conditional(batch, self.response, weights)

    def num_points(self) -> int | None:
        each = self.response.num_points()
        return each and each * self.total

    @property
    def is_random(self) -> bool:
        return self.response.is_random

    @property
    def support(self) -> Source:
        return self.response

    @property
    def is_conditional(self) -> bool:
        return True

    def accept_covariates(self, X: Batch) -> Batch:
        """The covariates of a batch of pairs, checked to have the layout of the source's own."""
        if not (isinstance(X, tuple) and len(X) == 2):
            raise ValueError(
                "The points of a Conditional model are pairs: pass the tuple (X, y), got "
                f"{jax.tree.map(jnp.shape, X)}."
            )
        return match(X[0], self.batch)

    def accept(self, X: Batch) -> Batch:
        covariates, first = self.accept_covariates(X), take(self.batch, slice(1))
        return covariates, self._response_at(take(as_points(first), 0)).accept(X[1])

    def _response_at(self, covariate: Points) -> Source:
        return self.response if isinstance(self.response, Sampled) else self.response.at(covariate)

    def excludes(self, X: Points) -> Array:
        if not isinstance(response := self.response, ByRow):
            return response.excludes(X[1])
        return jax.vmap(lambda x, y: response.at(x).excludes(take(y, None))[0])(*X)

    def snap(self, X: Points) -> Points:
        if isinstance(response := self.response, Sampled):
            return X
        snapped = lambda x, y: take(response.at(x).snap(take(y, None)), 0)
        return X[0], jax.vmap(snapped)(*X)

    def support_of(self, point: Points) -> Source:
        return self._response_at(point[0])

    def _points(self, model: Model) -> Points:
        return _covariates(self.response, model, self.batch)

    def locate(self, model: Model) -> Located:
        if isinstance(self.response, Finite | Sampled):
            return None
        if isinstance(self.response, Counts) and count(self.batch) >= _MANY:
            length = concrete(_list_length(self, model))
            if length and concrete(_is_complete(self, model, int(length))):
                return Wide(Finite(range(int(length))))
        return _locate(self, model)

    def locate_at(self, model: Model, X: Points) -> Located:
        """The nodes for each of the plain covariates `X`, stacked."""
        if isinstance(response := self.response, Finite | Sampled):
            return None
        place = lambda x: response.at(x).place(Integrand(model, (x,)), _PANELS, None)
        nodes = map_each(place, X, _together(response, X))
        figures = nodes.figures
        # Every covariate counts the same, and must have some mass.
        total = pooled(figures, jnp.zeros(count(X)))
        farthest = figures.log_mass[jnp.argmax(jnp.abs(figures.log_mass))]
        return Wide(Placement(nodes.layout, total._replace(log_mass=farthest), nodes.length))

    def portions(self, model: Model, cheaply: bool) -> Portions | None:
        if isinstance(response := self.response, Sampled):
            return None
        if not cheaply:
            return self._adaptive_portions(model, response)
        if isinstance(response, ByRow):
            raise Doubt
        is_long = isinstance(response, Counts) and self.total > _MOST_COUNTED_ON_HOST
        if is_long and concrete(_list_length(cast(Conditional, self.rounded_up()), model)):
            return None
        nodes = response.num_points() or _CHEAP_NODES
        scorer = Scorer(model, self.total * nodes)
        X = scorer.by_tiles(repeated(operation_in(True, _covariates), response, model), self.batch)
        first = response.sheet(HostIntegrand(scorer, take(X, slice(1))), None)

        def measure_of(rows: np.ndarray) -> Measure:
            f = HostIntegrand(scorer, take(X, rows))
            return f.measure_of_sheet(response, response.sheet(f, first))

        each = max(rows_per_portion(model) // nodes, 1)
        return Portions(scorer, *self.in_portions(measure_of, each))

    def _adaptive_portions(self, model: Model, response: Support | ByRow) -> Portions:
        """A few covariates at a time, and always as many, so that one compiled rule serves."""
        batch, scorer = to_host(self.batch), Scorer(model, self.total * _PANELS)
        X = scorer.by_tiles(repeated(operation_in(True, _covariates), response, model), batch)
        support = response.at(take(X, 0))
        each = _ADAPTIVE_COVARIATES * policy().side_by_side if support.dimension <= 1 else 1

        def measure_of(rows: np.ndarray) -> Measure:
            found, rule = to_host(_listed(self.on(take(batch, np.resize(rows, each))), model))
            return HostIntegrand(scorer, take(X, rows)).measure_of_listing(support, found, rule)

        return Portions(scorer, *self.in_portions(measure_of, each))

    def length(self, located: Located) -> int:
        if located is None:
            return self.num_points() or 0
        found = located.value
        each = found.num_points() if isinstance(found, Finite) else found.length
        return each * self.total

    def measure(self, model: Model, located: Located) -> Measure:
        measure = self.measure_at(model, self._points(model), located)
        if (weights := release(self.weights)) is None:
            return measure
        # A covariate that counts many times is still drawn for only once.
        draws = measure.group_size * weights.sum() ** 2 / jnp.sum(weights**2)
        return measure._replace(frequencies=weights / weights.mean(), draws=draws)

    def measure_after(self, model: Model, located: Located, before: Array | int) -> Measure:
        return self.measure_at(model, self._points(model), located, before=before)

    def measure_at(
        self,
        model: Model,
        X: Points,
        located: Located,
        same_keys: bool = False,
        before: Array | int = 0,
    ) -> Measure:
        """The measure for the plain covariates `X`.

        With `same_keys`, what is drawn for a covariate does not depend on its row.
        """
        response, groups = self.response, count(X)
        if isinstance(response, Sampled):
            draws = response.num_samples * max(groups, self.total)
            require_size(draws, MOST_DRAWS, "The number of draws", "Lower num_samples.")
            return _drawn(response, model, X, same_keys, before)
        nodes: Any = response if located is None else located.value
        if isinstance(nodes, Finite):

            def summed_at(x: Points) -> Weighed:
                f = Integrand(model, (x,))
                return summed(f, nodes.points())

            limit, figures = rows_per_tile(model.size * nodes.num_points()), None
            found = map_tiles(jax.vmap(summed_at), X, limit)
            log_mass = detached(found.log_mass[jnp.argmax(jnp.abs(found.log_mass))])
        else:

            def weigh(row: tuple[Points, Any]) -> Weighed:
                return response.at(row[0]).weigh(Integrand(model, (row[0],)), row[1])

            found = map_each(weigh, (X, nodes.layout), _together(response, X))
            figures, log_mass = nodes.figures, nodes.figures.log_mass
        each = found.weights.shape[1]

        def tile(i: Array) -> tuple[Points, Array]:
            at = i // each, i % each
            return (take(X, at[0]), take(found.nodes, at)), found.weights[at] / groups

        support = response.at(take(X, 0))
        return Measure(groups * each, tile, "exact", groups, log_mass, figures, support)


def _covariates(response: Support | ByRow | Sampled, model: Model, batch: Batch) -> Points:
    """The covariates as the log-density will see them, checked beside one response."""
    X = as_points(batch)
    if isinstance(response, Sampled):
        y = response.draw(model, jnp.zeros((), int), take(X, 0))
    else:
        y = take(as_points(response.at(take(X, 0)).example()), 0)
    beside = jax.tree.map(lambda a: jnp.broadcast_to(a, (count(X), *jnp.shape(a))), y)
    return model.points((batch, beside))[0]


@float64_operation
def _listed(source: Conditional, model: Model) -> tuple[Weighed, Rule | None]:
    X = source._points(model)
    return listing(source.measure_at(model, X, source.locate_at(model, X)), lambda X: X[1])


def _together(response: Support | ByRow, X: Points) -> int:
    """How many covariates to integrate at a time. A rule in several coordinates fills a device."""
    return policy().side_by_side if response.at(take(X, 0)).dimension <= 1 else 1


def _drawn(
    response: Sampled, model: Model, X: Points, same_keys: bool, before: Array | int
) -> Measure:
    groups, each = count(X), response.num_samples

    def draw(i: Array) -> Points:
        x = take(X, i // each)
        return x, response.draw(model, i % each if same_keys else before * each + i, x)

    return sampled_measure(model, draw, groups * each)._replace(groups=groups)


@float64_operation
def _locate(source: Conditional, model: Model) -> Located:
    return source.locate_at(model, source._points(model))


def _log_probs(source: Conditional, model: Model, counts: Array) -> Array:
    """The log-probability of each count, with a row for each covariate."""
    row = jax.vmap(lambda x: Integrand(model, (x,)).log_probs(counts))
    return map_tiles(row, source._points(model), rows_per_tile(model.size * len(counts)))


@float64_operation
def _list_length(source: Conditional, model: Model) -> Array:
    """The shortest list after whose end the next count is negligible at every covariate, or 0."""
    lengths = jnp.array(_LIST_LENGTHS)
    is_enough = _log_probs(source, model, lengths).max(axis=0) < jnp.log(_MOST_LEFT_OUT / 10)
    return jnp.where(is_enough.any(), lengths[is_enough.argmax()], 0)


@float64_operation
def _is_complete(source: Conditional, model: Model, length: int) -> Array:
    """Whether the first counts hold a mass of 1 at every covariate, so that nothing lies beyond."""
    log_masses = jax.nn.logsumexp(_log_probs(source, model, jnp.arange(length)), axis=1)
    return jnp.abs(log_masses).max() < _MOST_LEFT_OUT
