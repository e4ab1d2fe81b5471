"""A leaf of theta as a stack of matrices, and loops over strips of those."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.policy import policy

T = TypeVar("T")
Role = Literal["stack", "left", "right"]
ROLES: tuple[Role, ...] = ("stack", "left", "right")

# A matmul with fewer rows than this is slow for its size.
_LEAST_STRIP_ROWS = 32


class Layout(NamedTuple):
    """The axes of a leaf, in their own order, each with its role and its length.

    The axes of one role together index the stack, the rows or the columns. A convolution's filter,
    for one, has its window and its inputs on one side, and its outputs on the other.
    """

    axes: tuple[tuple[Role, int], ...]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The number of matrices, and of the rows and the columns of each."""
        stack, left, right = (math.prod(n for own, n in self.axes if own == x) for x in ROLES)
        return stack, left, right

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.axes)), key=lambda i: ROLES.index(self.axes[i][0]))

    def view(self, rows: Array) -> Array:
        """Rows of the leaf's entries as (n, stack, left, right)."""
        rows = rows.reshape(len(rows), *(n for _, n in self.axes))
        return rows.transpose(0, *(i + 1 for i in self._order)).reshape(len(rows), *self.shape)

    def flat(self, matrices: Array) -> Array:
        """The inverse of `view`."""
        rows = matrices.reshape(len(matrices), *(self.axes[i][1] for i in self._order))
        rows = rows.transpose(0, *(np.argsort(self._order) + 1).tolist())
        return rows.reshape(len(rows), math.prod(self.shape))


class Strip(NamedTuple):
    """`height` rows from `row` on, of `depth` matrices from `matrix` on.

    The last strip of a matrix overlaps the one before, and `is_new` is false for those rows.
    """

    matrix: Array | int
    depth: int
    row: Array | int
    height: int
    is_new: Array

    def of_stack(self, x: Array) -> Array:
        """Its matrices, of an array whose axis 1 is the stack."""
        return jax.lax.dynamic_slice_in_dim(x, self.matrix, self.depth, 1)

    def of_rows(self, x: Array, axis: int = 2) -> Array:
        """Its matrices and its rows, of an array that has the rows along `axis`."""
        return jax.lax.dynamic_slice_in_dim(self.of_stack(x), self.row, self.height, axis)

    def added(self, matrices: Array, values: Array) -> Array:
        """`matrices` with `values` added in the place of this strip."""
        total = self.of_rows(matrices) + values * self.is_new[:, None]
        corner = (jnp.asarray(i, jnp.int32) for i in (0, self.matrix, self.row, 0))
        return jax.lax.dynamic_update_slice(matrices, total, tuple(corner))


def fold_strips(step: Callable[[T, Strip], T], state: T, layout: Layout, points: int) -> T:
    """Fold `step` over strips that are small enough to multiply out for so many `points`."""
    stack, left, right = layout.shape
    most = max(policy().strip_entries // max(points * right, 1), _LEAST_STRIP_ROWS)
    per_matrix = math.ceil(left / most)
    height = math.ceil(left / per_matrix)
    depth = max(n for n in range(1, max(min(most // left, stack), 1) + 1) if stack % n == 0)
    if (total := stack // depth * per_matrix) == 1:
        return step(state, Strip(0, depth, 0, height, jnp.ones(height, bool)))

    def turn(state: T, i: Array) -> tuple[T, None]:
        start = i % per_matrix * height
        row = jnp.minimum(start, left - height)
        is_new = row + jnp.arange(height) >= start
        return step(state, Strip(i // per_matrix * depth, depth, row, height, is_new)), None

    return jax.lax.scan(jax.checkpoint(turn, prevent_cse=False), state, jnp.arange(total))[0]
