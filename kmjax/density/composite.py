"""Unions and products of supports.

Both come down to a list of cells. A cell is a product of lists of values and at most one part that
needs an adaptive rule, which is placed once for each combination of the values.
"""

import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._integrate.refinement import Rule
from kmjax._runtime.holding import release
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import detached
from kmjax.data.batches import Batch, match
from kmjax.data.points import Points
from kmjax.density.support import Integrand, Placement, Support, Weighed, from_rule, pooled
from kmjax.params.printing import show

# Beside another part that needs a rule, so many counts are listed, and a few more look beyond them.
# Mass there is an error.
_LISTED_COUNTS = 256
_COUNTS = np.append(np.arange(_LISTED_COUNTS), np.geomspace(320, 1e6, 20).astype(int))
# The most panels of the rule for one combination of values.
_CELL_PANELS = 128


def _is_support(x: object) -> bool:
    return isinstance(x, Support)


def as_support(x: Any) -> Support | None:
    """`x` if it is a support, the product if it is a tuple or a dict of supports, or else None."""
    if isinstance(x, Support):
        return x
    parts = jax.tree.leaves(x, is_leaf=lambda x: isinstance(x, eqx.Module | list))
    is_product = isinstance(x, tuple | dict) and parts and all(map(_is_support, parts))
    return Product(x) if is_product else None


class Joinable(Support):
    """A support of which `a + b` makes a union, and a tuple or a dict a product."""

    def __add__(self, other: Any) -> Support:
        return Union.of(self, other)

    def __radd__(self, other: Any) -> Support:
        return Union.of(other, self)

    def cells(self) -> list["_Cell"]:
        return [_Cell((self,), jax.tree.structure(0))]

    def points(self) -> Points:
        """The values as bare arrays, if it is a list, and otherwise None."""
        return None

    def box(self, *others: Any) -> Support:
        """For a real support, the one of its own coordinates and those of `others`."""
        raise NotImplementedError


def _is_counts(part: Support) -> bool:
    return not (part.dimension or part.num_points())


class _Point(Support):
    """The one node of a cell that needs no rule."""

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        node = jnp.zeros(1)
        log_prob, score = f.log_prob(node[0]), f.score(node[0])
        no_errors, undefined = jnp.zeros(1 + len(score)), 1.0 - jnp.isfinite(score).all()
        return from_rule(
            Rule(node, node, log_prob, jnp.abs(score), no_errors, no_errors, undefined)
        )

    def weigh(self, f: Integrand, layout: tuple[Array, Array]) -> Weighed:
        return Weighed(layout[0], jnp.ones(1), f.log_prob(layout[0][0]))


class _Cell(eqx.Module):
    """The product of `parts`, which are the leaves of `shape` and no unions or products."""

    parts: tuple[Joinable, ...]
    shape: Any = eqx.field(static=True)

    def __check_init__(self) -> None:
        if (dimension := self.dimension) > 3:
            raise ValueError(
                f"The support has {dimension} real coordinates, and exact integration covers up "
                "to 3. Use km.Sampled(sampler, key)."
            )

    def _ruled(self) -> list[int]:
        """The parts that share the rule: all that are real, or else the last that is counts."""
        real = [i for i, part in enumerate(self.parts) if part.dimension]
        return real or [i for i, part in enumerate(self.parts) if _is_counts(part)][-1:]

    @property
    def inner(self) -> Support:
        """The support of the rule."""
        parts = [self.parts[i] for i in self._ruled()]
        if len(parts) < 2:
            return parts[0] if parts else _Point()
        return parts[0].box(*parts[1:])

    def _lists(self) -> dict[int, Points]:
        parts = ((i, part) for i, part in enumerate(self.parts) if i not in self._ruled())
        return {i: jnp.asarray(_COUNTS) if _is_counts(x) else x.points() for i, x in parts}

    def sizes(self) -> list[int]:
        """The number of values of each listed part."""
        return [count(values) for values in self._lists().values()]

    def values(self) -> dict[int, Points]:
        """Every combination of the listed parts, by part."""
        lists, sizes = self._lists(), self.sizes()
        rows = np.indices(sizes).reshape(len(sizes), math.prod(sizes))
        return {i: take(lists[i], index) for i, index in zip(lists, rows, strict=True)}

    def cut_off(self, log_masses: Array) -> Array:
        """For each combination, whether its mass stands for what the list of counts leaves out.

        That from the last listed count on does. All of it does if it rises again out there.
        """
        log_masses, flags = log_masses.reshape(self.sizes()), jnp.zeros(self.sizes(), bool)
        for axis, i in enumerate(self._lists()):
            if _is_counts(self.parts[i]):
                far = (*[slice(None)] * axis, slice(_LISTED_COUNTS - 1, None))
                flags = flags.at[far].set(True) | jnp.any(jnp.diff(log_masses[far], axis=axis) > 0)
        return flags.ravel()

    def outcome(self, values: dict[int, Points], node: Array) -> Points:
        """The outcome with these listed values, and with the rule's part at `node`."""
        found, ruled, start = dict(values), self._ruled(), 0
        for i in ruled:
            shape = getattr(self.parts[i], "shape", ())
            found[i] = node.ravel()[start : (start := start + math.prod(shape))].reshape(shape)
        return jax.tree.unflatten(self.shape, [found[i] for i in range(len(self.parts))])

    def excludes(self, X: Points) -> Array:
        own = zip(self.parts, self.shape.flatten_up_to(X), strict=True)
        return jnp.stack([part.excludes(x) for part, x in own]).any(axis=0)

    @property
    def dimension(self) -> int:
        return sum(part.dimension for part in self.parts)

    @property
    def precedence(self) -> tuple[int, int]:
        """Where cells overlap, the least of these counts the point: an atom before a density."""
        return self.dimension, -sum(map(_is_counts, self.parts))


class _Completion(eqx.Module):
    """Turns a node of a cell's rule into an outcome, for one combination of the listed values.

    Where that combination has no mass, `stand_in` is the outcome, so that all stays finite.
    """

    cell: _Cell
    values: dict[int, Points]
    earlier: tuple[_Cell, ...]
    like: Points
    stand_in: tuple[Array, Points] | None = None

    def __call__(self, node: Array) -> tuple[Points, Array]:
        y = _cast(self.cell.outcome(self.values, node), self.like)
        # A time limit of infinity is no atom.
        is_counted = jnp.stack([jnp.isinf(x).any() for x in jax.tree.leaves(y)]).any()
        for cell in self.earlier:
            is_counted |= ~cell.excludes(take(y, None))[0]
        if self.stand_in is None:
            return y, is_counted
        has_mass, other = self.stand_in
        return jax.tree.map(lambda a, b: jnp.where(has_mass, a, b), y, other), is_counted & has_mass


class _Composite(Joinable):
    def cells(self) -> list[_Cell]:
        raise NotImplementedError

    @property
    def dimension(self) -> int:
        return max(cell.dimension for cell in self.cells())

    @property
    def tolerance(self) -> float:
        return max(cell.inner.tolerance for cell in self.cells())

    def excludes(self, X: Points) -> Array:
        return jnp.stack([cell.excludes(X) for cell in self.cells()]).all(axis=0)

    def snap(self, X: Points) -> Points:
        for cell in self.cells():
            own = zip(cell.parts, cell.shape.flatten_up_to(X), strict=True)
            X = jax.tree.unflatten(cell.shape, [part.snap(x) for part, x in own])
        return X

    def _completions(self) -> list[_Completion]:
        """For each cell, in their order of precedence, its completions stacked in `values`."""
        cells = sorted(self.cells(), key=lambda cell: cell.precedence)
        like = jax.tree.map(_common, *(_first_outcome(cell) for cell in cells))
        return [_Completion(c, c.values(), tuple(cells[:i]), like) for i, c in enumerate(cells)]

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        layouts, figures, heaviest = [], [], []
        for all_values in self._completions():
            cell, inner = all_values.cell, all_values.cell.inner

            def one(i: Array, inner: Support = inner, all_values: _Completion = all_values) -> Any:
                complete = eqx.tree_at(lambda c: c.values, all_values, take(all_values.values, i))
                own = Integrand(f.model, f.covariate, complete)
                placed = inner.place(own, min(panels, _CELL_PANELS), hints)
                nodes, log_weights = placed.layout
                return placed.layout, placed.figures, complete(nodes[log_weights.argmax()])[0]

            layout, rule, outcome = _each(one, math.prod(cell.sizes()), inner)
            cut_off = cell.cut_off(rule.log_mass)[:, None] * jnp.ones_like(rule.errors)
            figures.append(
                rule._replace(truncation=rule.truncation + cut_off, errors=rule.errors + cut_off)
            )
            layouts.append((*layout, rule.log_mass > -jnp.inf))
            heaviest.append(outcome)
        stacked, outcomes = (_concatenate(parts) for parts in (figures, heaviest))
        stand_in = take(outcomes, jnp.argmax(stacked.log_mass))
        total = pooled(stacked, stacked.log_mass)._replace(atom=jnp.array(jnp.nan))
        return Placement(
            (tuple(layouts), stand_in), total, sum(layout[1].size for layout in layouts)
        )

    def weigh(self, f: Integrand, layout: Any) -> Weighed:
        layouts, stand_in = layout
        parts, completions = [], self._completions()
        for all_values, own_layout in zip(completions, layouts, strict=True):

            def one(i: Array, c: _Completion = all_values, own_layout: Any = own_layout) -> Weighed:
                nodes, log_weights, has_mass = take(own_layout, i)
                complete = _Completion(
                    c.cell, take(c.values, i), c.earlier, c.like, (has_mass, stand_in)
                )
                log_weights = jnp.where(has_mass, log_weights, 0)
                found = c.cell.inner.weigh(
                    Integrand(f.model, f.covariate, complete), (nodes, log_weights)
                )
                outcomes = jax.vmap(complete)(found.nodes)[0]
                return Weighed(
                    outcomes, found.weights, jnp.where(has_mass, found.log_mass, -jnp.inf)
                )

            parts.append(_each(one, len(own_layout[2]), all_values.cell.inner))
        log_mass = jax.nn.logsumexp(jnp.concatenate([part.log_mass for part in parts]))
        shares = [jnp.exp(part.log_mass - log_mass)[:, None] * part.weights for part in parts]
        flat = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), ([x.nodes for x in parts], shares))
        return Weighed(_concatenate(flat[0]), jnp.concatenate(flat[1]), log_mass)


def _each(fn: Any, number: int, inner: Support) -> Any:
    """`fn` at each combination of values, stacked. Adaptive rules run one after another."""
    indices = jnp.arange(number)
    return jax.vmap(fn)(indices) if isinstance(inner, _Point) else jax.lax.map(fn, indices)


def _concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *trees)


def _first_outcome(cell: _Cell) -> Points:
    first = [part.points() if part.num_points() else part.example() for part in cell.parts]
    return jax.tree.unflatten(cell.shape, detached(take(first, 0)))


def _cast(y: Points, like: Points) -> Points:
    return jax.tree.map(lambda x, other: x.astype(other.dtype).reshape(other.shape), y, like)


def _common(*leaves: Array) -> Array:
    """Zeros of the shape and the type in which all cells give this part of an outcome."""
    return jnp.zeros(leaves[0].shape, jnp.result_type(*leaves))


class Union(_Composite):
    """`a + b + ...`. At a listed value or a count, the log-density is a log-probability."""

    parts: tuple[Joinable, ...]

    @staticmethod
    def of(*operands: Any) -> "Union":
        parts: list[Joinable] = []
        for operand in operands:
            if not isinstance(support := as_support(operand), Joinable):
                raise TypeError(
                    "A union joins supports, such as km.Continuous(0) + km.Finite([0]), got "
                    f"{operand!r:.60}."
                )
            parts += support.parts if isinstance(support, Union) else [support]
        return Union(tuple(parts))

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))

    def cells(self) -> list[_Cell]:
        return [cell for part in self.parts for cell in part.cells()]

    def example(self) -> Batch:
        first, *others = (part.example() for part in self.parts)
        for other in others:
            match(other, first)
        return first


class Product(_Composite):
    """A tuple or a dict of supports, for outcomes with those parts."""

    parts: Any

    def __repr__(self) -> str:
        return show(self.parts)

    def _flat(self) -> tuple[list[Joinable], Any]:
        return jax.tree.flatten(self.parts, is_leaf=_is_support)

    def cells(self) -> list[_Cell]:
        supports, outer = self._flat()
        found = []
        for choice in itertools.product(*(part.cells() for part in supports)):
            tree = outer.unflatten(jax.tree.unflatten(c.shape, c.parts) for c in choice)
            parts, shape = jax.tree.flatten(tree, is_leaf=_is_support)
            found.append(_Cell(tuple(parts), shape))
        return found

    def example(self) -> Batch:
        return jax.tree.map(
            lambda part: take(part.example(), slice(1)), self.parts, is_leaf=_is_support
        )

    def accept(self, X: Batch) -> Batch:
        supports, outer = self._flat()
        try:
            parts = outer.flatten_up_to(X)
        except ValueError as error:
            raise ValueError(
                f"The support is a product, so the points must have its parts, {outer}. Got "
                f"{jax.tree.map(jnp.shape, release(X))}."
            ) from error
        return outer.unflatten(
            support.accept(x) for support, x in zip(supports, parts, strict=True)
        )


def alone(support: Support) -> Support:
    """`support` in a form that places its own nodes, which a bare list of values does not."""
    return Union.of(support) if support.num_points() else support


def is_atom(support: Any, y: Points) -> Array:
    """Whether the one outcome `y` has a probability of its own, and not a density."""
    flags = [~cell.excludes(take(y, None))[0] for cell in support.cells() if not cell.dimension]
    return jnp.array(flags, bool).any()
