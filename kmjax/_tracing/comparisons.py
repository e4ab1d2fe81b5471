"""The comparisons in the trace of a user's function, and the values that lead to them."""

import dataclasses
import functools
import graphlib
import itertools
import os
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from kmjax._runtime.precision import rounded_to
from kmjax._runtime.transforms import detached
from kmjax._tracing.programs import (
    CALLS,
    JAX_FOLDER,
    KMJAX_FOLDER,
    LAYERS,
    bind,
    body_of,
    carried_operands,
    equations,
    file_of,
    opened,
)

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to", "sign"}
# These steps give no numbers but those of their first operand. The copies give all of them.
_COPIES = {"convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stop_gradient"}
_VIEWS = _COPIES | {"slice", "dynamic_slice", "gather", "transpose", "split", "unstack", "rev"}
# In float32 these steps give other numbers than their rounded float64 results.
_APPROXIMATE = {"exp", "exp2", "expm1", "log", "log1p", "pow", "lgamma", "erf", "erf_inv", "tanh"}
_APPROXIMATE |= {"logistic", "sin", "cos", "tan", "rsqrt", "integer_pow", "reduce_sum", "cumsum"}
# Special functions compare their arguments to choose between formulas that agree where they meet.
_SPECIAL = tuple(
    os.path.join(JAX_FOLDER, "_src", x) for x in ("scipy/special", "ops/special", "third_party")
)


@dataclasses.dataclass(eq=False)
class Value:
    """A value of a traced program.

    Attributes:
        source: a constant, the position of an input, or the step that computes it from `operands`.
        parts: the inputs on which it depends.
        is_known: whether it can be computed apart from the program.
        result: which of the step's results it is.
        inside: the results of the step's loop or branches.
        caller: the step whose place in the code stands for that of its own.
    """

    aval: Any
    source: Any
    operands: Sequence["Value"] = ()
    parts: frozenset[int] = frozenset()
    is_known: bool = True
    result: int = 0
    inside: Sequence["Value"] = ()
    caller: JaxprEqn | None = None

    @classmethod
    def of(
        cls, aval: Any, step: JaxprEqn | None, operands: Sequence["Value"], **more: Any
    ) -> "Value":
        parts = frozenset[int]().union(*(x.parts for x in operands))
        is_known = step is not None and all(x.is_known for x in operands)
        return cls(aval, step, tuple(operands), parts, is_known, **more)

    @property
    def is_computed(self) -> bool:
        return isinstance(self.source, JaxprEqn)

    @functools.cached_property
    def is_users(self) -> bool:
        """Whether it is made outside kmjax and JAX's special functions."""
        return self.caller is None or is_users_step(self.caller)

    @property
    def is_real(self) -> bool:
        return jnp.issubdtype(self.aval.dtype, jnp.floating)

    @property
    def is_view(self) -> bool:
        """Whether it holds nothing but entries of its first operand, with all their digits."""
        width = lambda value: value.aval.dtype.itemsize
        return self.is_made_by(_VIEWS) and width(self) >= width(self.operands[0])

    @property
    def is_copy(self) -> bool:
        return self.is_view and self.is_made_by(_COPIES)

    @property
    def base(self) -> "Value":
        """The value of which it is a view, or else itself."""
        return self.operands[0].base if self.is_view else self

    @property
    def position(self) -> int | None:
        """Which input it is, if any."""
        return self.source if self.parts and isinstance(self.source, int) else None

    def is_made_by(self, names: set[str]) -> bool:
        return self.is_computed and self.source.primitive.name in names


def behind(values: Iterable[Value]) -> list[Value]:
    """These values, and all from which they may come."""
    found = list(seen := dict.fromkeys(values))
    for value in found:
        new = dict.fromkeys(x for x in (*value.operands, *value.inside) if x not in seen)
        seen |= new
        found += new
    return found


def is_users_step(step: JaxprEqn) -> bool:
    """Whether a step is asked for by other code than kmjax and JAX's special functions."""
    traceback = step.source_info.traceback
    frames: list[Any] = traceback.raw_frames()[0] if traceback else []
    called = [file_of(step)] if step.primitive.name == "jit" else []
    for file in itertools.chain(called, (code.co_filename for code in frames)):
        if file.startswith((KMJAX_FOLDER, *_SPECIAL)):
            return False
        if not file.startswith(JAX_FOLDER):
            break
    return True


def _compares(step: JaxprEqn) -> bool:
    """Whether a step compares numbers, other than to test that they are finite."""
    if step.primitive.name == "jit":
        # A search counts as one comparison, of the entries with the edges.
        return step.params["name"] == "searchsorted"
    if step.primitive.name == "convert_element_type":
        return step.params["new_dtype"] == np.bool_
    if step.primitive.name not in _COMPARISONS:
        return False
    is_infinite = lambda x: isinstance(x, Literal) and np.isinf(x.val).all()
    is_same = len(step.invars) == 2 and step.invars[0] is step.invars[1]
    return not (is_same or any(map(is_infinite, step.invars)))


def _is_safe_to_repeat(step: JaxprEqn) -> bool:
    """Whether a step is sure to end without an error, outside its branch or on rounded numbers."""
    inner = (x for body in jaxprs_in_params(step.params) for x in equations(body))
    is_risky = lambda x: x.effects or x.primitive.name in ("while", "pure_callback")
    return not any(map(is_risky, (step, *inner)))


def _arguments(step: JaxprEqn, body: Any, operands: Sequence[Value]) -> Sequence[Value]:
    """The inputs of a branch or of the body of a loop. One that changes may be any operand."""
    if step.primitive.name == "cond":
        return operands[1:]
    constant = carried_operands(step).start if step.primitive.name == "scan" else 0
    changing = [Value.of(x.aval, None, operands) for x in body.invars[constant:]]
    return [*operands[:constant], *changing]


def _read(
    program: Any, arguments: Sequence[Value], found: list[Value], caller: JaxprEqn | None
) -> list[Value]:
    """The results of a program. The user's comparisons are added to `found`.

    A cached trace of JAX's names whichever place called it first, so its `caller` stands for it.
    """
    jaxpr, constants = opened(program)
    values = {var: Value(var.aval, x) for var, x in zip(jaxpr.constvars, constants, strict=True)}
    values.update(zip(jaxpr.invars, arguments, strict=True))
    read = lambda x: Value(x.aval, x.val) if isinstance(x, Literal) else values[x]
    for step in jaxpr.eqns:
        name, operands = step.primitive.name, list(map(read, step.invars))
        if (body := body_of(step)) is not None:
            is_jaxs = name not in CALLS or (name == "jit" and file_of(step).startswith(JAX_FOLDER))
            results = _read(body, operands, found, caller or (step if is_jaxs else None))
        elif name in LAYERS:
            results = [Value.of(step.outvars[0].aval, None, ())]
        else:
            inside = [
                result
                for body in jaxprs_in_params(step.params)
                for result in _read(body, _arguments(step, body, operands), found, caller)
            ]
            source = step if _is_safe_to_repeat(step) else None
            results = [
                Value.of(x.aval, source, operands, result=i, inside=inside, caller=caller or step)
                for i, x in enumerate(step.outvars)
            ]
        if _compares(step) and is_users_step(caller or step):
            found.append(Value.of(step.outvars[0].aval, step, operands))
        values.update(zip(step.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def comparisons(program: Any, known: int) -> list[Value]:
    """The user's comparisons in a closed program, of whose inputs the first few are `known`."""
    arguments = [
        Value(aval, i, parts=frozenset([i]), is_known=i < known)
        for i, aval in enumerate(program.in_avals)
    ]
    found: list[Value] = []
    _read(program, arguments, found, None)
    return found


def _in_float32(step: JaxprEqn, operands: list[Array]) -> list[Array]:
    """The results of a step as float32 arithmetic gives them, in the types of the trace."""
    is_real = lambda x: jnp.issubdtype(x.aval.dtype, jnp.floating)
    if step.primitive.name not in _APPROXIMATE or not all(map(is_real, step.invars)):
        return bind(step, operands)
    # The barrier keeps XLA from computing with constants early, which it does in another way.
    narrow = jax.lax.optimization_barrier([x.astype(jnp.float32) for x in operands])
    return [bind(step, narrow)[0].astype(operands[0].dtype)]


def evaluate(wanted: Sequence[Value], inputs: Sequence[Array], in_float32: bool) -> list[Array]:
    """What these values are for these inputs, or what they would be `in_float32`."""
    known: dict[Value, Array] = {}
    results = functools.cache(lambda run, step, operands: run(step, [known[x] for x in operands]))
    needs: dict[Value, Sequence[Value]] = {}
    pending = list(wanted)
    while pending:
        if (value := pending.pop()) not in needs:
            needs[value] = value.operands
            pending += value.operands
    for value in graphlib.TopologicalSorter(needs).static_order():
        # To round each step of a special function would take long to compile.
        is_rounded = in_float32 and value.is_real and value.is_users
        if value.is_computed:
            run = _in_float32 if is_rounded else bind
            x = results(run, value.source, value.operands)[value.result]
        else:
            x = detached(inputs[value.source] if value.parts else value.source)
        known[value] = rounded_to(jnp.asarray(x, value.aval.dtype), np.float32) if is_rounded else x
    return [jnp.asarray(known[value], value.aval.dtype) for value in wanted]
