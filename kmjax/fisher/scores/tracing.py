"""Finding the results of a traced function that are outer products of two vectors.

The gradient of a weight that is used once, in a matmul with one vector, is such a result (Novak,
Sohl-Dickstein and Schoenholz, "Fast Finite Width Neural Tangent Kernel", 2022). Reading the traced
gradient itself needs no proof that a weight is used once: a second use ends in a sum.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from kmjax._runtime.precision import float_type
from kmjax.fisher.scores.records import Outer

T = TypeVar("T")
_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_ORDER_KEEPING = {"broadcast_in_dim", "convert_element_type", "copy", "reduce_sum", "squeeze"}


class _Value(NamedTuple):
    array: Any
    outer: Outer | None = None


def find_outer_products(fn: Callable[[], T]) -> tuple[T, list[Outer | None]]:
    """`fn()`, and for each of its leaves the outer product that it is, or None.

    Under `jit`, a leaf that is then used only through its factors is never computed.
    """
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)()
    arrays, outers = zip(*_evaluate(traced, ()), strict=True)
    return jax.tree.unflatten(jax.tree.structure(shapes), arrays), list(outers)


def _evaluate(traced: Any, arguments: Sequence[_Value]) -> list[_Value]:
    """Run a jaxpr, open or closed, stepping into the calls that it makes."""
    jaxpr, constants = getattr(traced, "jaxpr", traced), getattr(traced, "consts", ())
    inputs = [*map(_Value, constants), *arguments]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    read = lambda atom: _Value(atom.val) if isinstance(atom, Literal) else values[atom]
    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        if body := equation.params.get(_CALLS.get(primitive.name)):
            results = _evaluate(body, operands)
        elif primitive.name == "conv_general_dilated":
            results = [_Value(_convolve(equation, *(operand.array for operand in operands)))]
        else:
            with equation.ctx.manager:
                options = primitive.get_bind_params(equation.params)
                result = primitive.bind(*(operand.array for operand in operands), **options)
            if primitive.multiple_results:
                results = list(map(_Value, result))
            else:
                results = [_Value(result, _outer(equation, operands))]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _convolve(equation: JaxprEqn, image: Array, weights: Array) -> Array:
    """A convolution with its channels moved last: in a loop, XLA runs no other quickly on a CPU."""
    (n, c, *pixels), (o, i, *window), (m, d, *places) = equation.params["dimension_numbers"]
    last = len(pixels) + 1
    layout = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    operands = jnp.transpose(image, (n, *pixels, c)), jnp.transpose(weights, (*window, i, o))
    result = equation.primitive.bind(*operands, **{**equation.params, "dimension_numbers": numbers})
    return jnp.transpose(result, np.argsort([m, *places, d]).tolist())


def _outer(equation: JaxprEqn, operands: list[_Value]) -> Outer | None:
    """The outer product that an equation starts or carries on, if any."""
    name, options = equation.primitive.name, equation.params
    result: Any = equation.outvars[0].aval
    if not hasattr(result, "dtype") or not jnp.issubdtype(result.dtype, jnp.floating):
        return None
    size, shapes = math.prod(result.shape), [jnp.shape(operand.array) for operand in operands]
    if name == "dot_general":
        left, right = (jnp.ravel(operand.array).astype(float_type()) for operand in operands)
        worthwhile = left.size + right.size < size == left.size * right.size
        return Outer(left, right, ()) if worthwhile else None
    if name == "mul" and operands[0].outer is None:
        operands, shapes = operands[::-1], shapes[::-1]
    outer = operands[0].outer if operands else None
    if outer is None or math.prod(shapes[0]) != size:
        return None
    if name == "transpose":
        step = shapes[0], tuple(options["permutation"])
        return dataclasses.replace(outer, transposes=(*outer.transposes, step))
    if name in ("mul", "div") and math.prod(shapes[1]) == 1:
        scale = jnp.multiply if name == "mul" else jnp.divide
        return dataclasses.replace(outer, left=scale(outer.left, jnp.ravel(operands[1].array)))
    if name == "neg":
        return dataclasses.replace(outer, left=-outer.left)
    plain_reshape = name == "reshape" and options["dimensions"] is None
    return outer if plain_reshape or name in _ORDER_KEEPING else None
