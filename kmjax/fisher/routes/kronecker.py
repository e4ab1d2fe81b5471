"""Eigenvalue-corrected Kronecker factors, or EK-FAC (George et al. 2018; Grosse et al. 2023).

The score of a weight matrix is a sum of outer products `a g'`. A first pass sums `a a'` and `g g'`
over all points and positions, and their eigenvectors give a basis for the matrix. A second pass
finds the diagonal of the information in that basis. Every other leaf keeps its own diagonal.
"""

import itertools
import math
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.eigen import eigenvectors, moving_eigenvectors
from kmjax._runtime.checks import Check
from kmjax._runtime.transforms import tangent_only
from kmjax._storage.forms import Form, Quantities
from kmjax.data.batches import is_padded
from kmjax.density.model import Model
from kmjax.fisher.problem import Problem
from kmjax.fisher.routes.base import Builder, Metric, Summary
from kmjax.fisher.routes.dense import UNRESOLVED
from kmjax.fisher.routes.diagonal import diagonal_summary, has_signal
from kmjax.fisher.routes.large import Leafwise
from kmjax.fisher.rows import Rows, ScoreForm, Tile
from kmjax.fisher.scores.blocks import Block, Rotation
from kmjax.fisher.scores.layouts import ROLES, Layout
from kmjax.fisher.scores.records import (
    Dense,
    Factored,
    OneHot,
    Record,
    Scores,
    squared_norms,
    total,
    width,
    written_out,
)
from kmjax.fisher.scores.scorer import LargeScorer
from kmjax.plans.base import Plan

# A wider side, such as a vocabulary, keeps its own basis: its factor would outweigh the model.
MOST_ROTATED = 8192
# A factor is summed in up to this many strips of its upper triangle, each at least this wide.
_MOST_STRIPS, _LEAST_STRIP = 4, 256
# Without damping, an eigenvector is resolved if its eigenvalue is above this share of the largest.
_STRONG = 1e-10
# It is redundant if the vectors along it cancel to this share of their terms.
_CANCELLED = 1e-10


class Kronecker(Metric):
    """One block for each leaf of theta."""

    blocks: tuple[Block, ...]

    def split(self, S: Array) -> list[Dense]:
        ends = np.cumsum([block.values.size for block in self.blocks])
        return list(map(Dense, jnp.split(S, ends[:-1], axis=1)))

    def whiten(self, S: Array) -> Array:
        return jnp.hstack(list(map(Block.whiten, self.blocks, self.split(S))))

    def matrix(self, model: Model) -> Array:
        parts = zip(self.blocks, self.split(jnp.eye(model.size)), strict=True)
        return jnp.hstack([block.times(x, block.values) for block, x in parts])

    def large_plan(self, problem: Problem, centre: Array | None) -> Plan:
        return Leafwise(problem, LargeScorer(problem.model, self.blocks, centre))


def _quantities(metric: Kronecker) -> Quantities:
    quantities: Quantities = {}
    for i, block in enumerate(metric.blocks):
        quantities[f"{i}_eigenvalues"] = block.values
        if (rotation := block.rotation) is not None:
            axes = [(ROLES.index(role), length) for role, length in rotation.layout.axes]
            quantities |= {f"{i}_left": rotation.left, f"{i}_right": rotation.right}
            quantities[f"{i}_axes"] = np.array(axes, int).reshape(-1, 2)
    return quantities


def _restore(q: Quantities, model: Model) -> Kronecker:
    def block(i: int) -> Block:
        if f"{i}_axes" not in q:
            return Block(q[f"{i}_eigenvalues"])
        layout = Layout(tuple((ROLES[role], n) for role, n in np.asarray(q[f"{i}_axes"]).tolist()))
        return Block(
            q[f"{i}_eigenvalues"], Rotation(q.get(f"{i}_left"), q.get(f"{i}_right"), layout)
        )

    return Kronecker(tuple(map(block, range(len(jax.tree.leaves(model.parameters))))))


KRONECKER = Form(Kronecker, _quantities, _restore)


class _Factors(eqx.Module):
    """The upper triangles of the two factors of each matrix of a stack, in strips of rows."""

    sides: tuple[list[Array], list[Array]]
    layout: Layout = eqx.field(static=True)

    @staticmethod
    def of(record: Factored, weights: Array, has_padding: bool) -> "_Factors":
        """Those of one tile. In padded sequences, a position that has no score is left out."""
        roots = []
        for left, right in record.terms:
            is_used = squared_norms(left) * squared_norms(right) > 0 if has_padding else True
            roots.append((weights[:, None, None] * is_used)[..., None])

        def strips(i: int) -> list[Array]:
            sides = [term[i] for term in record.terms]
            size = width(sides[0])
            if not 1 < size <= MOST_ROTATED or all(isinstance(x, OneHot) for x in sides):
                return []
            number = min(math.ceil(size / _LEAST_STRIP), _MOST_STRIPS)
            return [
                total(
                    jnp.einsum("nstp,nstq->spq", x[..., start:stop] * w, x[..., start:])
                    for x, w in zip(map(written_out, sides), roots, strict=True)
                )
                for start, stop in itertools.pairwise(size * i // number for i in range(number + 1))
            ]

        return _Factors((strips(0), strips(1)), record.layout)

    def matrices(self) -> list[Array | None]:
        def whole(strips: list[Array]) -> Array:
            size = strips[0].shape[2]
            rows = [jnp.pad(x, [(0, 0), (0, 0), (size - x.shape[2], 0)]) for x in strips]
            upper = jnp.concatenate(rows, axis=1)
            return jnp.triu(upper) + jnp.triu(upper, 1).mT

        return [whole(strips) if strips else None for strips in self.sides]


def _factors(tile: Tile) -> list[_Factors | None]:
    has_padding = any(map(is_padded, jax.tree.leaves(tile.points, is_leaf=is_padded)))
    return [
        _Factors.of(x, tile.weights, has_padding) if isinstance(x, Factored) else None
        for x in tile.uncentred.records
    ]


def _zeros(shapes: list[_Factors | None]) -> list[_Factors | None]:
    return jax.tree.map(jnp.zeros_like, shapes)


class _KeepsAllFactors(Builder):
    @property
    def form(self) -> ScoreForm:
        return "factors"


class _SumOfFactors(_KeepsAllFactors):
    """The first pass."""

    def init(self, rows: Rows, earlier: None) -> list[_Factors | None]:
        return _zeros(jax.eval_shape(lambda: _factors(rows.tile(jnp.arange(1)))))

    def update(self, state: list[_Factors | None], tile: Tile, rows: Rows) -> list[_Factors | None]:
        return jax.tree.map(jnp.add, state, _factors(tile))


class _Direction(NamedTuple):
    """What shows whether each eigenvector of one factor is redundant, as (stack, width) arrays."""

    eigenvalue: Array
    uncancelled: Array  # The mean square of the vectors along it, if no terms cancelled.
    square: Array  # That mean square as it is.


class _Sums(NamedTuple):
    rotations: list[Rotation | None]
    diagonals: list[Array]
    directions: list[list[_Direction | None]]


def _rotated(rotations: list[Rotation | None], scores: Scores) -> list[Record]:
    pairs = zip(rotations, scores.records, strict=True)
    return [x if rotation is None else rotation(x) for rotation, x in pairs]


def _direction(factor: Array, values: Array, vectors: Array) -> _Direction:
    diagonal = jnp.diagonal(factor, axis1=1, axis2=2)
    diagonal = jnp.where(diagonal > 0, diagonal, diagonal.max(axis=1, keepdims=True))
    return _Direction(
        values, jnp.einsum("sp,spq->sq", diagonal, vectors**2), jnp.zeros_like(values)
    )


class ByKronecker(_KeepsAllFactors):
    """The second pass. Without damping it also finds which eigenvectors are redundant."""

    damped: bool = eqx.field(static=True)

    @property
    def earlier(self) -> Builder:
        return _SumOfFactors()

    def init(self, rows: Rows, earlier: list[_Factors | None]) -> _Sums:
        sizes = [leaf.size for leaf in jax.tree.leaves(rows.model.parameters)]
        sums = _Sums([], list(map(jnp.zeros, sizes)), [])
        for factors in earlier:
            matrices = factors.matrices() if factors else [None, None]
            found = [None if x is None else (x, *eigenvectors(x)) for x in matrices]
            left, right = (x and x[2] for x in found)
            sums.rotations.append(Rotation(left, right, factors.layout) if factors else None)
            sums.directions.append(
                [None if self.damped or not x else _direction(*x) for x in found]
            )
        return sums

    def update(self, state: _Sums, tile: Tile, rows: Rows) -> _Sums:
        def measured(i: int, direction: _Direction | None, record: Record) -> _Direction | None:
            if direction is None or not isinstance(record, Factored):
                return direction
            squares = (written_out(term[i]) ** 2 for term in record.terms)
            square = total(jnp.einsum("n,nstp->sp", tile.weights, x) for x in squares)
            return direction._replace(square=direction.square + square)

        parts = zip(state.diagonals, _rotated(state.rotations, tile.scores), strict=True)
        records = zip(state.directions, _rotated(state.rotations, tile.uncentred), strict=True)
        return state._replace(
            diagonals=[sums + x.second_moment(tile.weights) for sums, x in parts],
            directions=[[measured(*x, record) for x in enumerate(own)] for own, record in records],
        )

    def trace(self, state: _Sums) -> Array:
        return total(x.sum() for x in state.diagonals)

    def finish(
        self, state: _Sums, rows: Rows, damping: Array, means: Array
    ) -> tuple[Metric, Summary]:
        values, checks = [x + damping for x in state.diagonals], []
        if not self.damped:
            noises = rows.roundoff(lambda scores: _rotated(state.rotations, scores))
            for i, rotation in enumerate(state.rotations):
                is_kept = has_signal(values[i], noises[i])
                if rotation is not None:
                    is_live, check = _live_entries(rotation.layout, state.directions[i])
                    is_kept &= is_live
                    checks += check
                values[i] = jnp.where(is_kept, values[i], 0)
        metric = Kronecker(tuple(map(Block, values, state.rotations)))
        # The checks weigh each parameter by its variance. The mean over a rotated leaf serves.
        variances = [
            jnp.where(x > 0, sums, 0) if rotation is None else jnp.full_like(x, sums.mean())
            for x, sums, rotation in zip(values, state.diagonals, state.rotations, strict=True)
        ]
        summary = diagonal_summary(metric.blocks, state.diagonals, metric.split(means))
        if rows.measure.kind == "data":
            # No check reads it, and it would take two more copies of the weights.
            summary = summary._replace(mean_squares=None)
        if self.damped:
            summary = summary._replace(rank=jnp.where(damping > 0, rows.model.size, 0))
        return metric, summary._replace(variances=jnp.concatenate(variances), checks=tuple(checks))

    def moving(self, metric: Any, rows: Rows, damping: Array) -> Metric:
        like = jax.eval_shape(lambda: _factors(rows.tile(jnp.arange(1))))
        rotations: list[Rotation | None] = []
        for block, factors in zip(metric.blocks, rows.sum(_factors, like), strict=True):
            if (still := block.rotation) is not None and factors is not None:
                pairs = zip(factors.matrices(), (still.left, still.right), strict=True)
                left, right = (None if x is None else moving_eigenvectors(x, U) for x, U in pairs)
                still = Rotation(left, right, still.layout)
            rotations.append(still)
        term = lambda tile: [
            x.second_moment(tile.weights) for x in _rotated(rotations, tile.scores)
        ]
        values = [block.values for block in metric.blocks]
        moved = (
            x + jnp.where(x > 0, tangent_only(sums + damping), 0)
            for x, sums in zip(values, rows.sum(term, values), strict=True)
        )
        return Kronecker(tuple(map(Block, moved, rotations)))


def _live_entries(layout: Layout, directions: list[_Direction | None]) -> tuple[Array, list[Check]]:
    """The entries whose two eigenvectors are not redundant, and checks that those are resolved."""
    is_live, checks = jnp.ones(layout.shape, bool), []
    for other_axis, direction in zip((2, 1), directions, strict=True):
        if direction is not None:
            is_needed = direction.square > _CANCELLED**2 * direction.uncancelled
            shares = direction.square / direction.eigenvalue.max(axis=1, keepdims=True)
            least = jnp.where(is_needed, shares, 1).min()
            checks.append(Check(~(least < _STRONG), UNRESOLVED, (jnp.sqrt(least),)))
            is_live &= jnp.expand_dims(is_needed, other_axis)
    return layout.flat(is_live[None])[0], checks
