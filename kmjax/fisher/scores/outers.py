"""An array of a traced gradient as a sum of outer products, and the steps that keep it one.

Everything here concerns one point. An array's entries are indexed by the digits of three numbers:
which matrix of a stack, which row and which column. Reshaping and transposing only split and
reorder those digits, so the factors themselves stay as they are until `settled`.
"""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax.fisher.scores.layouts import Layout, Role
from kmjax.fisher.scores.records import Factored, OneHot, Side, Term, width


class Digit(NamedTuple):
    """`index // stride % size`, for the index that has this role."""

    role: Role
    size: int
    stride: int


class Outer(NamedTuple):
    """A term whose sides are (stack, positions, width), and the digits of the array's index.

    `slot` is set if the term fills only one slice along axis 0 of an array that is otherwise zero.
    It holds the number of that slice, and of all slices.
    """

    left: Side
    right: Side
    digits: tuple[Digit, ...]
    slot: tuple[int, int] | None = None

    @staticmethod
    def of(left: Side, right: Side) -> "Outer":
        """The array of shape (stack, left, right) that two sides give."""
        sizes = len(jax.tree.leaves(left)[0]), width(left), width(right)
        digits = (
            Digit("stack", sizes[0], 1),
            Digit("left", sizes[1], 1),
            Digit("right", sizes[2], 1),
        )
        return Outer(left, right, tuple(digit for digit in digits if digit.size > 1))

    def scaled(self, factor: Array) -> "Outer":
        left, right = Term(self.left, self.right).scaled(factor)
        return self._replace(left=left, right=right)

    def by_axis(self, shape: Sequence[int]) -> list[list[Digit]] | None:
        """The digits of each axis of `shape`, or None if an axis cuts one unevenly."""
        waiting, axes = collections.deque(_joined(self.digits)), []
        for length in shape:
            axes.append(own := list[Digit]())
            while length > 1:
                digit = waiting.popleft()
                size = min(digit.size, length)
                if digit.size % size or length % size:
                    return None
                if rest := digit.size // size - 1:
                    waiting.appendleft(digit._replace(size=rest + 1))
                own.append(Digit(digit.role, size, digit.stride * (rest + 1)))
                length //= size
        return axes

    def transposed(self, shape: Sequence[int], order: Sequence[int]) -> "Outer | None":
        if (axes := self.by_axis(shape)) is None:
            return None
        return self._replace(digits=tuple(digit for axis in order for digit in axes[axis]))

    def summed(self, shape: Sequence[int], over: Sequence[int]) -> "Outer | None":
        """The sum over some axes. They must index the stack, whose matrices become positions."""
        if (axes := self.by_axis(shape)) is None:
            return None
        gone = [digit for axis in over for digit in axes[axis]]
        if any(digit.role != "stack" for digit in gone):
            return None
        kept = [digit for axis, own in enumerate(axes) if axis not in over for digit in own]
        stack = [digit for digit in kept if digit.role == "stack"]
        number = math.prod(digit.size for digit in stack)
        merge = lambda x: _reordered(x, 0, stack + gone).reshape(number, -1, *x.shape[2:])
        renumbered = iter(_in_order(stack))
        digits = tuple(next(renumbered) if x.role == "stack" else x for x in kept)
        left, right = jax.tree.map(merge, (self.left, self.right))
        return Outer(left, right, digits)

    def stacked(self) -> "Outer":
        """The stack of a loop's results, from sides that have one more axis in front."""
        length, matrices = jax.tree.leaves(self.left)[0].shape[:2]
        left, right = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), (self.left, self.right))
        return Outer(left, right, (Digit("stack", length, matrices),) * (length > 1) + self.digits)

    def accumulated(self) -> "Outer":
        """The sum of a loop's results, from sides that have one more axis in front."""
        merge = lambda x: jax.lax.collapse(jnp.moveaxis(x, 0, 1), 1, 3)
        left, right = jax.tree.map(merge, (self.left, self.right))
        return self._replace(left=left, right=right)


def _joined(digits: Sequence[Digit]) -> list[Digit]:
    """The digits, with neighbours that count on from each other as one."""
    joined: list[Digit] = []
    for digit in digits:
        if joined and (joined[-1].role, joined[-1].stride) == (
            digit.role,
            digit.size * digit.stride,
        ):
            digit = digit._replace(size=digit.size * joined.pop().size)
        joined.append(digit)
    return joined


def _in_order(digits: Sequence[Digit]) -> list[Digit]:
    """The digits of one role, with the strides that they have once they stand in this order."""
    sizes = [digit.size for digit in digits]
    return [x._replace(stride=math.prod(sizes[i + 1 :])) for i, x in enumerate(digits)]


def _reordered(x: Array, axis: int, digits: Sequence[Digit]) -> Array:
    """`x` with the digits of the index along `axis` put in this order."""
    held = sorted(digits, key=lambda digit: -digit.stride)
    if held == list(digits):
        return x
    parts = x.reshape(*x.shape[:axis], *(digit.size for digit in held), *x.shape[axis + 1 :])
    sources = [axis + held.index(digit) for digit in digits]
    return jnp.moveaxis(parts, sources, range(axis, axis + len(held))).reshape(x.shape)


def _side_in_order(side: Side, digits: Sequence[Digit]) -> Side:
    if not isinstance(side, OneHot):
        return _reordered(side, 2, digits)
    moves = zip(digits, _in_order(digits), strict=True)
    parts = (side.indices // old.stride % old.size * new.stride for old, new in moves)
    return OneHot(sum(parts, jnp.zeros_like(side.indices)), side.size)


def _in_leaf_order(outer: Outer) -> tuple[Term, Layout]:
    """The term with its indices counting as the leaf's do, and with the first of its sides left."""
    of_role = lambda role: [digit for digit in outer.digits if digit.role == role]
    sides = (
        _side_in_order(outer.left, of_role("left")),
        _side_in_order(outer.right, of_role("right")),
    )
    term = Term(*jax.tree.map(lambda x: _reordered(x, 0, of_role("stack")), sides))
    roles = [digit.role for digit in outer.digits]
    if next((role for role in roles if role != "stack"), "left") == "right":
        swapped: dict[Role, Role] = {"left": "right", "right": "left", "stack": "stack"}
        term, roles = Term(term.right, term.left), [swapped[role] for role in roles]
    return term, _layout(list(zip(roles, (digit.size for digit in outer.digits), strict=True)))


def _layout(axes: Sequence[tuple[Role, int]]) -> Layout:
    runs = itertools.groupby(axes, key=lambda axis: axis[0])
    return Layout(tuple((role, math.prod(size for _, size in run)) for role, run in runs))


def _merged(terms: Sequence[Term]) -> tuple[Term, ...]:
    """The terms, with those of one kind as the positions of one."""
    kinds = collections.defaultdict(list)
    for term in terms:
        kinds[tuple(isinstance(side, OneHot) for side in term)].append(term)
    join = lambda *parts: jnp.concatenate(parts, axis=1)
    return tuple(jax.tree.map(join, *kinds[kind]) for kind in sorted(kinds))


def settled(outers: Sequence[Outer]) -> Factored | None:
    """The record of a sum, without the axis of points, if its terms share one layout."""
    ordered = [_in_leaf_order(outer) for outer in outers]
    totals = {outer.slot and outer.slot[1] for outer in outers}
    if len({layout for _, layout in ordered}) != 1 or len(totals) != 1:
        return None
    terms, layout, slices = [term for term, _ in ordered], ordered[0][1], totals.pop()
    if slices is None:
        return Factored(_merged(terms), layout)
    slots = np.array([outer.slot[0] for outer in outers if outer.slot])
    each = [_merged([terms[i] for i in np.flatnonzero(slots == slot)]) for slot in range(slices)]
    if len({str(jax.tree.map(jnp.shape, own)) for own in each}) != 1:
        return None
    stacked = jax.tree.map(lambda *parts: jnp.concatenate(parts), *each)
    return Factored(stacked, _layout([("stack", slices), *layout.axes]))
