"""The scores of a batch as factors, read from the traced gradient of the log-density.

The gradient is run step by step, and each array comes with a way to find its terms. Under `jit`, a
leaf that is then used only through its factors is never computed.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn

from kmjax._runtime.precision import floats
from kmjax._tracing.programs import CALLS, bind, carried_operands, evaluate
from kmjax.data.points import Points
from kmjax.density.model import Model
from kmjax.fisher.scores.outers import Outer, settled
from kmjax.fisher.scores.records import Dense, Factored, Scores
from kmjax.fisher.scores.rules import Sum, Value, each, joined, terms_of

# A call with a derivative rule of its own stays whole, so that further derivatives follow the rule.
_PLAIN_CALLS = {name: body for name, body in CALLS.items() if not name.startswith("custom")}


def factored_scores(
    model: Model, X: Points, gain: Array | None = None, compact: bool = True
) -> tuple[Array, Scores]:
    """The log-densities of a plain batch and its scores, as factors wherever they have them.

    With `compact`, factors that are longer than their product are multiplied out. The backward
    pass is seeded with `gain`, which changes only how the scores are rounded.
    """
    log_probs, scores = jax.vmap(_of_one_point, (None, 0, None))(model, X, gain)
    is_long = lambda record: compact and Scores((record,)).entries >= record.size
    return log_probs, Scores(tuple(Dense(x.matrix()) if is_long(x) else x for x in scores.records))


@jax.jit
def _of_one_point(model: Model, x: Points, gain: Array | None) -> tuple[Array, Scores]:
    def gradient(x: Points, gain: Array) -> list[Array]:
        value, pull = jax.vjp(lambda parameters: model.log_prob(x, parameters), model.parameters)
        return [value, *jax.tree.leaves(pull(gain))]

    given = x, floats(1 if gain is None else gain)
    inputs = [Value(leaf, True) for leaf in jax.tree.leaves(given)]
    value, *leaves = _evaluate(jax.make_jaxpr(gradient)(*given), inputs)
    records = (_factors(x) or Dense(floats(x.array).ravel()) for x in leaves)
    return value.array, Scores(tuple(x if gain is None else x.scaled(1 / gain) for x in records))


def _factors(leaf: Value) -> Factored | None:
    terms = leaf.terms() if len(leaf.shape) > 1 else None
    return settled([x for x in terms if isinstance(x, Outer)]) if terms else None


def _constant(array: Any) -> Value:
    is_zero = not isinstance(array, Array) and np.ndim(array) == 0 and array == 0
    return Value(array, False, lambda: [] if is_zero else None)


def _evaluate(program: Any, arguments: Sequence[Value]) -> list[Value]:
    """Run a jaxpr, stepping into its calls and its loops."""
    return evaluate(program, arguments, _constant, _step)


def _step(step: JaxprEqn, operands: list[Value]) -> list[Value]:
    if (name := step.primitive.name) in _PLAIN_CALLS:
        return _evaluate(step.params[_PLAIN_CALLS[name]], operands)
    if name == "scan":
        return _scan(step, operands)
    run = _convolve if name == "conv_general_dilated" else bind
    varies = any(x.varies for x in operands)
    terms = functools.cache(functools.partial(terms_of, step, operands))
    return [Value(x, varies, terms) for x in run(step, [x.array for x in operands])]


def _scan(step: JaxprEqn, operands: list[Value]) -> list[Value]:
    """A loop that also gives the factors of its results.

    The gradient of stacked layers is a stack of results. That of a weight which every turn uses is
    added to what the loop carries.
    """
    carried, options = carried_operands(step), step.params
    starts, sequences = operands[carried], operands[carried.stop :]
    forms: list[Sum] = []

    def turn(carry: list[Array], items: list[Array]) -> tuple[list[Array], Any]:
        inputs = [Value(x, True, functools.partial(list, [i])) for i, x in enumerate(carry)]
        inputs += [Value(x, whole.varies) for x, whole in zip(items, sequences, strict=True)]
        constants = [Value(x.array, x.varies) for x in operands[: carried.start]]
        results = _evaluate(options["jaxpr"], constants + inputs)
        forms[:] = [x.terms() if len(x.shape) > 1 else None for x in results]
        sides = [[x[:2] for x in own or () if isinstance(x, Outer)] for own in forms]
        arrays = [jnp.asarray(x.array) for x in results]
        return arrays[: len(carry)], (arrays[len(carry) :], sides)

    carry, items = ([x.array for x in own] for own in (starts, sequences))
    carry, (stacks, sides) = jax.lax.scan(
        turn, carry, items, options["length"], options["reverse"], options["unroll"]
    )

    def terms(i: int) -> Sum:
        if (form := forms[i]) is None:
            return None
        inside = zip((x for x in form if isinstance(x, Outer)), sides[i], strict=True)
        outers = [x._replace(left=left, right=right) for x, (left, right) in inside]
        passed_on = [x for x in form if isinstance(x, int)]
        if i >= len(carry):
            return None if passed_on else each([*outers], Outer.stacked)
        return (
            joined(starts[i].terms(), [x.accumulated() for x in outers])
            if passed_on == [i]
            else None
        )

    return [Value(x, True, functools.partial(terms, i)) for i, x in enumerate([*carry, *stacks])]


def _convolve(step: JaxprEqn, operands: Sequence[Array]) -> list[Array]:
    """A convolution with its channels moved last: in a loop, XLA runs no other quickly on a CPU."""
    (n, c, *pixels), (o, i, *window), (m, d, *places) = step.params["dimension_numbers"]
    last = len(pixels) + 1
    layout = (0, last, *range(1, last))
    numbers = jax.lax.ConvDimensionNumbers(layout, (last, last - 1, *range(last - 1)), layout)
    moved = map(jnp.transpose, operands, [(n, *pixels, c), (*window, i, o)])
    (result,) = bind(step, list(moved), dimension_numbers=numbers)
    return [jnp.transpose(result, np.argsort([m, *places, d]).tolist())]
