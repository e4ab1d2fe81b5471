"""The part of a metric that belongs to one leaf of theta, where no leaves are coupled."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.transforms import safe_rsqrt
from kmjax.fisher.scores.layouts import Layout
from kmjax.fisher.scores.records import Dense, Factored, Record, Side, Term, times_matrices


class Rotation(eqx.Module):
    """Orthogonal matrices for the rows and the columns of a stack. None leaves a side as it is."""

    left: Array | None
    right: Array | None
    layout: Layout = eqx.field(static=True)

    def inverse(self) -> "Rotation":
        return jax.tree.map(jnp.matrix_transpose, self)

    def __call__(self, record: Record) -> Record:
        """The scores in the coordinates of the matrices' columns."""
        if isinstance(record, Factored) and record.layout == self.layout:
            terms = (Term(_turned(a, self.left), _turned(b, self.right)) for a, b in record.terms)
            return Factored(tuple(terms), self.layout)
        matrices = self.layout.view(record.matrix())
        if self.left is not None:
            matrices = times_matrices(matrices.mT, self.left).mT
        if self.right is not None:
            matrices = times_matrices(matrices, self.right)
        return Dense(self.layout.flat(matrices))


def _turned(side: Side, basis: Array | None) -> Side:
    return side if basis is None else times_matrices(side, basis)


class Block(eqx.Module):
    """A matrix that is diagonal after a rotation. `values` is that diagonal, or one for all of it.

    A direction whose value is 0 is left out of the inverse.
    """

    values: Array
    rotation: Rotation | None = None

    @property
    def scale(self) -> Array:
        return safe_rsqrt(self.values)

    def rotated(self, record: Record) -> Record:
        return record if self.rotation is None else self.rotation(record)

    def times(self, record: Record, diagonal: Array) -> Array:
        """The (n, size) scores times the matrix that has this rotation and another `diagonal`."""
        rows = Dense(self.rotated(record).matrix() * diagonal)
        return (rows if self.rotation is None else self.rotation.inverse()(rows)).matrix()

    def whiten(self, record: Record) -> Array:
        return self.times(record, self.scale)

    def solve(self, record: Record) -> Array:
        return self.times(record, self.scale**2)
