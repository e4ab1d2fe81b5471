"""Which steps of a traced gradient start a sum of outer products, and which carry one on.

The gradient of a weight starts in a matmul, a convolution or a scatter of the layer's input with
the gradient at its output (Novak, Sohl-Dickstein and Schoenholz, "Fast Finite Width Neural Tangent
Kernel", 2022). Each use of the weight adds a term. A step with no rule gives None, and the leaf is
then multiplied out, which is right too.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from kmjax._runtime.precision import floats
from kmjax.fisher.scores.outers import Outer
from kmjax.fisher.scores.records import OneHot

# The terms of an array, of which zero has none, or None if it has no such form. An integer stands
# for that entry of what a loop carries.
Sum = list[Outer | int] | None


class Value(NamedTuple):
    """An array, whether it depends on the point, and how to find its terms if they are wanted."""

    array: Any
    varies: bool
    terms: Callable[[], Sum] = lambda: None

    @property
    def shape(self) -> tuple[int, ...]:
        return jnp.shape(self.array)


def terms_of(step: JaxprEqn, operands: Sequence[Value]) -> Sum:
    """The terms of the result of one step."""
    if (rule := _RULES.get(step.primitive.name)) is None:
        return None
    result: Any = step.outvars[0].aval
    return rule(step, *operands) if jnp.issubdtype(result.dtype, jnp.floating) else None


def _shape(step: JaxprEqn) -> tuple[int, ...]:
    result: Any = step.outvars[0].aval
    return result.shape


def joined(*sums: Sum) -> Sum:
    return None if None in sums else [term for own in sums for term in own or ()]


def each(terms: Sum, change: Callable[[Outer], Outer | None]) -> Sum:
    """The sum with a `change` to each term, which must fill the whole array."""
    if terms is None or any(isinstance(x, int) or x.slot for x in terms):
        return None
    changed = [change(x) for x in terms if isinstance(x, Outer)]
    return None if any(x is None for x in changed) else [x for x in changed if x]


def _grouped(x: Array, *groups: Sequence[int]) -> Array:
    """`x` in the working precision, with one axis for each group of its axes."""
    sizes = [math.prod(jnp.shape(x)[axis] for axis in group) for group in groups]
    return floats(x).transpose([axis for group in groups for axis in group]).reshape(sizes)


def _matmul(step: JaxprEqn, *operands: Value) -> Sum:
    # A large operand that is the same for all points is a weight, and the result an activation.
    if any(not x.varies and math.prod(x.shape) > math.prod(_shape(step)) for x in operands):
        return None
    sides = []
    for x, summed, stacked in zip(operands, *step.params["dimension_numbers"], strict=True):
        free = [axis for axis in range(len(x.shape)) if axis not in (*summed, *stacked)]
        sides.append(_grouped(x.array, stacked, summed, free))
    return [Outer.of(*sides)]


def _convolution(step: JaxprEqn, image: Value, weights: Value) -> Sum:
    """The gradient of a filter is a convolution whose weights are the gradient at the output."""
    options, shape = step.params, _shape(step)
    if not weights.varies or options["feature_group_count"] != 1:
        return None
    image_axes, weight_axes, result_axes = options["dimension_numbers"]
    x, w = floats(image.array).transpose(image_axes), floats(weights.array).transpose(weight_axes)
    edges = zip(options["padding"], options["lhs_dilation"], strict=True)
    padding = [(0, 0, 0)] * 2 + [(*ends, dilation - 1) for ends, dilation in edges]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), padding)
    places, groups = [shape[axis] for axis in result_axes[2:]], options["batch_group_count"]
    for i in reversed(range(len(places))):
        starts = options["window_strides"][i] * np.arange(places[i])
        offsets = options["rhs_dilation"][i] * np.arange(w.shape[2 + i])
        x = x[(slice(None),) * (2 + i) + (starts[:, None] + offsets,)]
    # The axes are now the group, the input, the sample, and then a place and a pixel by turns.
    x, w = (a.reshape(groups, len(a) // groups, *a.shape[1:]) for a in (x, w))
    left = _grouped(x, [0], [2, *range(4, x.ndim, 2)], [*range(3, x.ndim, 2), 1])
    outer = Outer.of(left, _grouped(w, [0], range(2, w.ndim), [1]))
    held, last = (groups, *places, x.shape[1], w.shape[1]), len(places) + 1
    own_axes = [[last], [0, last + 1], *([i] for i in range(1, last))]
    order = [axis for i in np.argsort(result_axes) for axis in own_axes[i]]
    return each([outer], lambda x: x.transposed(held, order))


def _rows(shape: Sequence[int], axis: int, indices: Array, rows: Array) -> Sum:
    """An array that is zero but for these `rows`, at `indices` along `axis`."""
    others = [*shape[:axis], *shape[axis + 1 :]]
    if math.prod(others) == 1:
        return None
    is_inside = (indices >= 0) & (indices < shape[axis])
    left = OneHot(jnp.where(is_inside, indices, 0).astype(jnp.int32)[None], shape[axis])
    outer = Outer.of(left, jnp.where(is_inside[:, None], rows, 0)[None])
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
    return each([outer], lambda x: x.transposed([shape[axis], *others], order))


def _scatter(step: JaxprEqn, start: Value, indices: Value, updates: Value) -> Sum:
    """The gradient of an embedding adds whole rows at some places along one axis."""
    numbers, shape = step.params["dimension_numbers"], start.shape
    indexed, window = numbers.scatter_dims_to_operand_dims, numbers.update_window_dims
    spanned = [i for i in range(len(shape)) if i not in numbers.inserted_window_dims]
    lengths = dict(zip(spanned, (updates.shape[i] for i in window), strict=False))
    short = [i for i, length in enumerate(shape) if lengths.get(i, 1) != length]
    if numbers.operand_batching_dims or len(short) != 1:
        return None
    if (axis := short[0]) not in indexed or lengths.get(axis, 1) != 1:
        return None
    corners = jnp.reshape(indices.array, (-1, len(indexed)))
    places = corners[:, indexed.index(axis)]
    if step.params["mode"] == jax.lax.GatherScatterMode.CLIP:
        places = jnp.clip(places, 0, shape[axis] - 1)
    else:
        # A row that starts anywhere but at 0 along another axis sticks out, and is dropped.
        is_aligned = ((corners == 0) | (np.array(indexed) == axis)).all(axis=1)
        places = jnp.where(is_aligned, places, shape[axis])
    others = [i for i in range(len(updates.shape)) if i not in window]
    return joined(
        start.terms(), _rows(shape, axis, places, _grouped(updates.array, others, window))
    )


def _block_of_rows(shape: Sequence[int], block: Value, starts: Sequence[Any]) -> Sum:
    """An array that is zero but for one `block`, if that spans all axes except one."""
    short = [axis for axis, length in enumerate(shape) if block.shape[axis] != length]
    if len(short) != 1:
        return None if short else block.terms()
    axis, length = short[0], block.shape[short[0]]
    is_one_layer = axis == 0 and length == 1 and isinstance(starts[0], int)
    in_slot = lambda outer: outer._replace(slot=(starts[0], shape[0]))
    if is_one_layer and (terms := each(block.terms(), in_slot)):
        return terms
    rows = _grouped(block.array, [axis], [i for i in range(len(shape)) if i != axis])
    first = jnp.clip(starts[axis], 0, shape[axis] - length)
    return _rows(shape, axis, first + jnp.arange(length), rows)


def _update(step: JaxprEqn, start: Value, block: Value, *starts: Value) -> Sum:
    if start.terms() != []:
        return None
    return _block_of_rows(start.shape, block, [jnp.asarray(x.array) for x in starts])


def _pad(step: JaxprEqn, block: Value, fill: Value) -> Sum:
    padding = step.params["padding_config"]
    if fill.terms() != [] or any(min(low, high) < 0 or inner for low, high, inner in padding):
        return None
    return _block_of_rows(_shape(step), block, [int(low) for low, _, _ in padding])


def _stack(step: JaxprEqn, *slices: Value) -> Sum:
    are_slices = _shape(step)[0] == len(slices) and len({x.shape for x in slices}) == 1
    if step.params.get("dimension", step.params.get("axis")) or not are_slices:
        return None
    place = lambda i: lambda x: x._replace(slot=(i, len(slices)))
    return joined(*(each(x.terms(), place(i)) for i, x in enumerate(slices)))


def _unchanged(step: JaxprEqn, x: Value) -> Sum:
    terms, axes = x.terms(), step.params.get("broadcast_dimensions", ())
    if list(axes) != sorted(axes):
        return None
    if terms == [] or x.shape == _shape(step):
        return terms
    return each(terms, lambda x: x) if math.prod(x.shape) == math.prod(_shape(step)) else None


def _transposed(x: Value, order: Sequence[int] | None) -> Sum:
    return each(x.terms(), lambda outer: outer.transposed(x.shape, order or range(len(x.shape))))


def _times(step: JaxprEqn, a: Value, b: Value) -> Sum:
    number, x = (a, b) if math.prod(a.shape) == 1 else (b, a)
    if math.prod(number.shape) != 1:
        return None
    return each(x.terms(), lambda outer: outer.scaled(floats(number.array).reshape(())))


def _over(step: JaxprEqn, x: Value, number: Value) -> Sum:
    if math.prod(number.shape) != 1:
        return None
    return _times(step, x, Value(1 / floats(number.array), number.varies))


def _plus(step: JaxprEqn, *operands: Value) -> Sum:
    is_broadcast = any(x.shape != _shape(step) for x in operands)
    return None if is_broadcast else joined(*(x.terms() for x in operands))


_RULES: dict[str, Callable[..., Sum]] = {
    "dot_general": _matmul,
    "conv_general_dilated": _convolution,
    "scatter-add": _scatter,
    "dynamic_update_slice": _update,
    "pad": _pad,
    "concatenate": _stack,
    "stack": _stack,
    "add": _plus,
    "add_any": _plus,
    "mul": _times,
    "div": _over,
    "neg": lambda _, x: each(x.terms(), lambda outer: outer.scaled(-jnp.ones(()))),
    "transpose": lambda step, x: _transposed(x, step.params["permutation"]),
    "reshape": lambda step, x, *_: (
        _transposed(x, order) if (order := step.params["dimensions"]) else _unchanged(step, x)
    ),
    "reduce_sum": lambda step, x: each(x.terms(), lambda o: o.summed(x.shape, step.params["axes"])),
    **dict.fromkeys(
        ["broadcast_in_dim", "convert_element_type", "copy", "sharding_constraint", "squeeze"],
        _unchanged,
    ),
}
