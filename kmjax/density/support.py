"""Supports: the sets over which an information is an exact sum or an adaptive integral."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import PyTree, decode
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import Wide, in_working_precision
from kmjax._runtime.tiling import take
from kmjax._tracing.thresholds import on_thresholds
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.density.source import Located, Measure, Source
from kmjax.params.printing import construction

# A location is often a parameter, so this many entries of theta are places to look for a spike.
_MOST_HINTS = 32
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

    def score(self, node: Points) -> Array:
        return ravel_pytree(jax.grad(self.log_prob, 1)(node, self.model.parameters))[0]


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
    """A set of outcomes. `a + b` is the union of two, and a tuple or a dict is their product."""

    def __repr__(self) -> str:
        return construction(self)

    def __add__(self, other: Any) -> "Support":
        return _union(self, other)

    def __radd__(self, other: Any) -> "Support":
        return _union(other, self)

    def example(self) -> Batch:
        raise NotImplementedError

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        """Nodes on which the mass, the mean score and the information have converged."""
        raise NotImplementedError

    def weigh(self, f: Integrand, layout: Any) -> Weighed:
        """The nodes that `place` laid out, with the derivatives of all that they depend on."""
        raise NotImplementedError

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

    def outcomes(self) -> list[Points]:
        """Outcomes that between them hold a value of each list of atoms."""
        return []

    def for_integrand(self, f: Integrand) -> Self:
        """The support with its atoms on the thresholds of `f`, as points are put on them."""
        is_listed = lambda x: isinstance(x, Atoms)
        atoms, rest = eqx.partition(self, is_listed, is_leaf=is_listed)
        with_atoms = lambda atoms: eqx.combine(atoms, rest, is_leaf=is_listed)
        log_probs = lambda atoms: list(map(f.log_prob, with_atoms(atoms).outcomes()))
        return with_atoms(on_thresholds(log_probs, in_working_precision(decode(atoms))))

    def onto_atoms(self, X: Points) -> Points:
        """The points, with each that equals an atom up to rounding moved onto it."""
        return X

    def snap(self, model: Model, X: Points, covariate: tuple[Points, ...] = ()) -> Points:
        return self.for_integrand(Integrand(model, covariate)).onto_atoms(X)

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


class Atoms(Support):
    """A support whose arrays list its outcomes."""


@float64_operation
def _locate(support: Support, model: Model) -> Located:
    entries = [leaf.ravel() for leaf in jax.tree.leaves(model.parameters)]
    return Wide(support.place(Integrand(model), PANELS, jnp.concatenate(entries)[:_MOST_HINTS]))


def _union(first: Any, second: Any) -> Support:
    from kmjax.density.composite import Union  # Its class derives from Support.

    return Union.of(first, second)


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
