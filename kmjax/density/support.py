"""Supports: the sets over which an information is an exact sum or an adaptive integral."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._integrate.cheap import Doubt, Sheet
from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import PyTree
from kmjax._runtime.host import to_host
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide
from kmjax._runtime.tiling import count, take
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.density.scorer import Scorer
from kmjax.density.source import Located, Measure, Portions, Source
from kmjax.params.printing import construction

# A location is often a parameter, so this many entries of theta are places to look for a spike.
MOST_HINTS = 32
# The most panels of a rule that stands alone.
PANELS = 256


class Integrand(eqx.Module):
    """A model's log-density as a function of the node of a rule.

    `covariate` holds the covariate of a conditional model, or nothing. `complete` turns a node into
    a whole outcome, and says whether another part of a union has counted that already.
    """

    model: Model
    covariate: tuple[Points, ...] = ()
    complete: Callable[[Array], tuple[Points, Array]] | None = None

    def log_prob(self, node: Points, parameters: PyTree = None) -> Array:
        y, is_counted = (node, None) if self.complete is None else self.complete(node)
        value = self.model.log_prob((*self.covariate, y) if self.covariate else y, parameters)
        return value if is_counted is None else jnp.where(is_counted, -jnp.inf, value)

    def log_probs(self, nodes: Points) -> Array:
        return jax.vmap(self.log_prob)(nodes)

    def with_score(self, node: Points) -> tuple[Array, Array]:
        value, gradient = jax.value_and_grad(self.log_prob, 1)(node, self.model.parameters)
        return value, ravel_pytree(gradient)[0]

    def score(self, node: Points) -> Array:
        return self.with_score(node)[1]


class HostIntegrand(NamedTuple):
    """A model on the host, as a function of nodes that have a row for each of the `covariates`.

    A model without covariates has None, and one row of nodes.
    """

    scorer: Scorer
    covariates: Points = None

    @property
    def rows(self) -> int:
        return 1 if self.covariates is None else count(self.covariates)

    def __call__(self, nodes: Points) -> tuple[np.ndarray, np.ndarray]:
        """The log-densities and the scores."""
        X = jax.tree.map(_in_one_run, nodes)
        if self.covariates is not None:
            repeat = lambda x: np.repeat(x, count(X) // self.rows, axis=0)
            X = jax.tree.map(repeat, self.covariates), X
        log_probs, scores = self.scorer.scores(X)
        return log_probs.reshape(self.rows, -1), scores.reshape(self.rows, -1, self.scorer.size)

    def measure(
        self, support: "Support", found: "Weighed", rule: Rule | None, scored: Any
    ) -> Measure:
        """The measure of nodes with a row for each covariate, where the model gives `scored`."""
        nodes, weights, scored = jax.tree.map(_in_one_run, (found.nodes, found.weights, scored))
        each = len(weights) // self.rows

        def tile(i: Array) -> tuple[Points, Array]:
            y = take(nodes, i)
            X = y if self.covariates is None else (take(self.covariates, i // each), y)
            return X, weights[i] / self.rows

        log_mass = found.log_mass[np.abs(found.log_mass).argmax()]
        rule = rule and rule._replace(log_mass=log_mass)
        return Measure(
            len(weights), tile, "exact", self.rows, log_mass, rule, support, scored=scored
        )

    def measure_of_listing(
        self, support: "Support", found: "Weighed", rule: Rule | None
    ) -> Measure:
        """The measure of what `listing` gave. Most slots of an adaptive rule need no score."""
        found = take(found, slice(self.rows))
        if rule is not None:
            is_unused = found.weights == 0
            most = (~is_unused).sum(axis=1).max()
            used = np.arange(self.rows)[:, None], is_unused.argsort(axis=1, stable=True)[:, :most]
            found = Weighed(*take(found[:2], used), found.log_mass)
        return self.measure(support, found, rule, self(found.nodes))

    def measure_of_sheet(self, support: "Support", sheet: Sheet) -> Measure:
        found: Any = sheet.nodes, sheet.shares, sheet.log_masses
        rule = None if support.num_points() else sheet.figures
        return self.measure(support, Weighed(*found), rule, (sheet.log_f, sheet.probe))


def _in_one_run(x: np.ndarray) -> np.ndarray:
    return x.reshape(x.shape[0] * x.shape[1], *x.shape[2:])


class Placement(eqx.Module):
    """The `length` nodes of a support. Only the support itself reads their `layout`.

    `figures` is a rule without nodes, with the mass and the errors of them all.
    """

    layout: Any
    figures: Rule
    length: int = eqx.field(static=True)


class Weighed(NamedTuple):
    """Nodes and their probabilities, and the log of the mass before it was normalised."""

    nodes: Points
    weights: Array
    log_mass: Array


class Support(Source):
    """A set of outcomes."""

    def __repr__(self) -> str:
        return construction(self)

    def example(self) -> Batch:
        raise NotImplementedError

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        """Nodes on which the mass, the mean score and the information have converged."""
        raise NotImplementedError

    def weigh(self, f: Integrand, layout: Any) -> Weighed:
        """The nodes that `place` laid out, with the derivatives of all that they depend on."""
        raise NotImplementedError

    def sheet(self, f: HostIntegrand, first: Sheet | None) -> Sheet:
        """A cheap rule for each row of `f`, given that of the `first` covariate. It may `Doubt`."""
        raise Doubt

    @property
    def tolerance(self) -> float:
        """The largest estimated error of a rule that is accepted."""
        return 5e-6

    @property
    def dimension(self) -> int:
        """The most real coordinates over which it integrates at once."""
        return 0

    def at(self, covariate: Points) -> "Support":
        """The support of the response at one covariate."""
        return self

    def locate(self, model: Model) -> Located:
        return _locate(self, model)

    def length(self, located: Located) -> int:
        assert located is not None
        return located.value.length

    def measure(self, model: Model, located: Located) -> Measure:
        assert located is not None
        layout, figures = located.value.layout, located.value.figures
        nodes, weights, _ = self.weigh(Integrand(model), layout)
        tile = lambda i: (take(nodes, i), weights[i])
        return Measure(len(weights), tile, "exact", 1, figures.log_mass, figures, self)

    def portions(self, model: Model, cheaply: bool) -> Portions:
        f = HostIntegrand(Scorer(model, self.num_points() or 0))
        if cheaply:
            measure = f.measure_of_sheet(self, self.sheet(f, None))
        else:
            found, rule = to_host(_listed(self, model, self.locate(model)))
            f = HostIntegrand(f.scorer.for_job(found.weights.size))
            measure = f.measure_of_listing(self, found, rule)
        return Portions(f.scorer, measure, [measure])


def listing(measure: Measure, outcomes: Callable[[Points], Points]) -> tuple[Weighed, Rule | None]:
    """The `outcomes` of the points of a measure with a row for each group, and its figures."""
    X, weights = measure.tile(jnp.arange(measure.length))
    in_rows = lambda x: x.reshape(measure.groups, -1, *x.shape[1:])
    nodes, weights = jax.tree.map(in_rows, (outcomes(X), weights * measure.groups))
    return Weighed(nodes, weights, jnp.array([measure.log_mass])), measure.rule


@float64_operation
def _listed(support: Support, model: Model, located: Located) -> tuple[Weighed, Rule | None]:
    return listing(support.measure(model, located), lambda X: X)


@float64_operation
def _locate(support: Support, model: Model) -> Located:
    entries = [leaf.ravel() for leaf in jax.tree.leaves(model.parameters)]
    return Wide(support.place(Integrand(model), PANELS, jnp.concatenate(entries)[:MOST_HINTS]))


def from_rule(rule: Rule) -> Placement:
    """The placement whose layout is the nodes and the log-weights of one rule."""
    empty = jnp.zeros(0)
    figures = rule._replace(nodes=empty, log_weights=empty, atom=jnp.asarray(rule.atom, float))
    return Placement((rule.nodes, rule.log_weights), figures, len(rule.log_weights))


def pooled(figures: Rule, log_shares: Array) -> Rule:
    """The figures of stacked rules together, where each has this share of the mass.

    The errors of a rule count by its share of each moment, and not at all if it has no mass.
    """
    shares = jax.nn.softmax(log_shares)[:, None]
    moments = jnp.pad(figures.scales, [(0, 0), (1, 0)], constant_values=1) ** 2
    moments = jnp.where(shares > 0, shares * moments, 0)
    parts = jnp.nan_to_num(moments / moments.sum(axis=0))
    total = lambda errors: jnp.where(parts > 0, parts * errors, 0).sum(axis=0)
    return Rule(
        nodes=jnp.zeros(0),
        log_weights=jnp.zeros(0),
        log_mass=jax.nn.logsumexp(figures.log_mass),
        scales=jnp.sqrt(moments.sum(axis=0)[1:]),
        errors=total(figures.errors),
        truncation=total(figures.truncation),
        undefined=jnp.where(shares[:, 0] > 0, shares[:, 0] * figures.undefined, 0).sum(),
        atom=jnp.nanmax(figures.atom),
    )
