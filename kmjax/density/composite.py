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
from kmjax.data.points import Points, holds_nan
from kmjax.density.continuous import Continuous
from kmjax.density.discrete import Counts, Finite
from kmjax.density.support import Integrand, Placement, Support, Weighed, from_rule, pooled
from kmjax.params.printing import show

# Beside another part that needs a rule, counts are listed up to here. Mass beyond is an error.
_LISTED_COUNTS = 256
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

    parts: tuple[Support, ...]
    shape: Any = eqx.field(static=True)

    def __check_init__(self) -> None:
        if (dimension := self.dimension) > 3:
            raise ValueError(
                f"The support has {dimension} real coordinates, and exact integration covers up "
                "to 3. Use km.Sampled(sampler, key)."
            )

    def _ruled(self) -> list[int]:
        """The parts that share the rule: all that are real, or else the last that is counts."""
        real = [i for i, part in enumerate(self.parts) if isinstance(part, Continuous)]
        return real or [i for i, part in enumerate(self.parts) if isinstance(part, Counts)][-1:]

    @property
    def inner(self) -> Support:
        """The support of the rule."""
        parts: list[Any] = [self.parts[i] for i in self._ruled()]
        if len(parts) < 2:
            return parts[0] if parts else _Point()
        ends = zip(*(part.coordinate_bounds() for part in parts), strict=True)
        return Continuous(*([x for bounds in end for x in bounds] for end in ends))

    def values(self) -> tuple[dict[int, Points], np.ndarray]:
        """Every combination of the listed parts, by part, and which hold a last listed count."""
        lists = {
            i: part.points() if isinstance(part, Finite) else jnp.arange(_LISTED_COUNTS)
            for i, part in enumerate(self.parts)
            if i not in self._ruled()
        }
        sizes = [count(values) for values in lists.values()]
        rows = dict(
            zip(lists, np.indices(sizes).reshape(len(sizes), math.prod(sizes)), strict=True)
        )
        is_last = np.zeros(math.prod(sizes), bool)
        for i, index in rows.items():
            is_last |= isinstance(self.parts[i], Counts) & (index == _LISTED_COUNTS - 1)
        return {i: take(lists[i], index) for i, index in rows.items()}, is_last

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
        return self.dimension, -sum(isinstance(part, Counts) for part in self.parts)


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


class _Composite(Support):
    def cells(self) -> list[_Cell]:
        raise NotImplementedError

    @property
    def dimension(self) -> int:
        return max(cell.dimension for cell in self.cells())

    @property
    def tolerance(self) -> float:
        return max(cell.inner.tolerance for cell in self.cells())

    def excludes(self, X: Points) -> Array:
        return jnp.stack([cell.excludes(X) for cell in self.cells()]).all(axis=0) & ~holds_nan(X)

    def onto_atoms(self, X: Points) -> Points:
        for cell in self.cells():
            own = zip(cell.parts, cell.shape.flatten_up_to(X), strict=True)
            X = jax.tree.unflatten(cell.shape, [part.onto_atoms(x) for part, x in own])
        return X

    def outcomes(self) -> list[Points]:
        return [_cast(_first_outcome(c.cell), c.like) for c in self._completions()]

    def _completions(self) -> list[_Completion]:
        """For each cell, in their order of precedence, its completions stacked in `values`."""
        cells = sorted(self.cells(), key=lambda cell: cell.precedence)
        like = jax.tree.map(_common, *(_first_outcome(cell) for cell in cells))
        return [_Completion(c, c.values()[0], tuple(cells[:i]), like) for i, c in enumerate(cells)]

    def place(self, f: Integrand, panels: int, hints: Array | None) -> Placement:
        layouts, figures, heaviest = [], [], []
        for all_values in self.for_integrand(f)._completions():
            inner, is_last = all_values.cell.inner, all_values.cell.values()[1]

            def one(i: Array, inner: Support = inner, all_values: _Completion = all_values) -> Any:
                complete = eqx.tree_at(lambda c: c.values, all_values, take(all_values.values, i))
                own = Integrand(f.model, f.covariate, complete)
                placed = inner.place(own, min(panels, _CELL_PANELS), hints)
                nodes, log_weights = placed.layout
                return placed.layout, placed.figures, complete(nodes[log_weights.argmax()])[0]

            layout, rule, outcome = _each(one, len(is_last), inner)
            # All the mass at the last listed count is taken to be what the list has cut off.
            cut_off = is_last[:, None] * jnp.ones_like(rule.errors)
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
        parts, completions = [], self.for_integrand(f)._completions()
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
    first = [part.points() if isinstance(part, Finite) else part.example() for part in cell.parts]
    return jax.tree.unflatten(cell.shape, detached(take(first, 0)))


def _cast(y: Points, like: Points) -> Points:
    return jax.tree.map(lambda x, other: x.astype(other.dtype).reshape(other.shape), y, like)


def _common(*leaves: Array) -> Array:
    """Zeros of the shape and the type in which all cells give this part of an outcome."""
    return jnp.zeros(leaves[0].shape, jnp.result_type(*leaves))


def _cells(support: Support) -> list[_Cell]:
    if isinstance(support, _Composite):
        return support.cells()
    return [_Cell((support,), jax.tree.structure(0))]


class Union(_Composite):
    """`a + b + ...`. At a listed value or a count, the log-density is a log-probability."""

    parts: tuple[Support, ...]

    @staticmethod
    def of(*operands: Any) -> "Union":
        parts: list[Support] = []
        for operand in operands:
            if (support := as_support(operand)) is None:
                raise TypeError(
                    "A union joins supports, such as km.Continuous(0) + km.Finite([0]), got "
                    f"{operand!r:.60}."
                )
            parts += support.parts if isinstance(support, Union) else [support]
        return Union(tuple(parts))

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.parts))

    def cells(self) -> list[_Cell]:
        return [cell for part in self.parts for cell in _cells(part)]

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

    def _flat(self) -> tuple[list[Support], Any]:
        return jax.tree.flatten(self.parts, is_leaf=_is_support)

    def cells(self) -> list[_Cell]:
        supports, outer = self._flat()
        found = []
        for choice in itertools.product(*map(_cells, supports)):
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
    return Union((support,)) if isinstance(support, Finite) else support


def is_atom(support: Any, y: Points) -> Array:
    """Whether the one outcome `y` has a probability of its own, and not a density."""
    flags = [~cell.excludes(take(y, None))[0] for cell in _cells(support) if not cell.dimension]
    return jnp.array(flags, bool).any()
