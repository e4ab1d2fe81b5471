"""Running a trace with wider arithmetic than that of its points, and with the same branches.

In float32, data that was censored at 0.7 passes the test `y >= 0.7`, since both sides are rounded
alike. In float64 the same data is 0.69999999, and fails it. So the steps that lead from a narrow
point to a decision run twice: the numbers come from the wide run, and the decision from a run in
float32. A wide point needs no second run. It ties with a float32 limit to which it rounds.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import jaxprs_in_params

from kmjax._runtime.precision import float_type, is_single, rounded_to
from kmjax._tracing.programs import LAYERS, bind, carried_operands, evaluate, is_operation

_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"}
# These steps decide although they give floats.
_JUMPS = {"sign", "floor", "ceil", "round"}
# These steps give no numbers but those of their operands.
_VIEWS = {
    *("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "copy"),
    *("slice", "dynamic_slice", "gather", "transpose", "split", "unstack", "rev", "concatenate"),
    *("stack", "select_n", "sort"),
}
# Through these steps a point can still tie with a limit, once it has met a wider number. Others
# may underflow in float32, as a probability does, and what follows them is decided wide.
_KEEPING_TIES = _VIEWS | {"add", "sub", "mul", "div", "neg", "abs", "max", "min"}
# These steps have no form for another type, although they hold no program.
_TIED_TO_TYPES = {"bitcast_convert_type", "nextafter", "ffi_call", "custom_call"}
# These calls count as one step: the first as a comparison, the second for the check of labels.
_WHOLE_CALLS = {"searchsorted", "_one_hot"}
# A float32 number that is a multiple of this, as 1.25 and all large ones are, was meant as it is.
_PLAIN_FRACTION = 2.0**-8


class _Value(NamedTuple):
    """A value of the program.

    Attributes:
        wide: the number itself.
        narrow: what float32 arithmetic gives, where that is not simply `wide` rounded.
        origin: the widest type among the points that it comes from, or None if there are none.
        is_point: whether it holds the points' own entries.
    """

    wide: Any
    narrow: Array | None = None
    origin: np.dtype | None = None
    is_point: bool = False

    @property
    def is_rounded(self) -> bool:
        return self.origin is not None and self.origin.itemsize < float_type().itemsize

    def in_float32(self) -> Any:
        if self.narrow is not None or not _is_float(self.wide):
            return self.wide if self.narrow is None else self.narrow
        return _cast(_rounded(self.wide, np.float32), np.float32)


def replay(program: Any, inputs: Sequence[Array], origins: Sequence[Any]) -> list[Array]:
    """The results of a program. The origin of an input is its type if it is a real point."""
    values = [_Value(x, None, y, y is not None) for x, y in zip(inputs, origins, strict=True)]
    widened = frozenset(x.origin for x in values if x.is_rounded)
    return [x.wide for x in _Replay(widened).run(program, values)]


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.floating)


def _cast(x: Any, dtype: Any) -> Any:
    if not _is_float(x) or getattr(x, "dtype", None) == dtype:
        return x
    return jax.lax.convert_element_type(x, dtype)


def _rounded(x: Any, dtype: Any) -> Array:
    return rounded_to(jax.lax.stop_gradient(jnp.asarray(x)), dtype)


def _in_own_types(step: Any, arrays: Sequence[Any]) -> list[Array]:
    pairs = zip(arrays, step.invars, strict=True)
    return bind(step, [_cast(x, var.aval.dtype) if _is_float(x) else x for x, var in pairs])


def _retyped(step: Any, arrays: Sequence[Any], types: dict[Any, Any]) -> list[Array]:
    """The results of a step, with each of some float `types` replaced by another."""
    new = lambda var: types.get(var.aval.dtype, var.aval.dtype)
    options = {k: types.get(x, x) for k, x in step.params.items() if isinstance(x, np.dtype)}
    return bind(step, list(map(_cast, arrays, map(new, step.invars))), **options)


def _takes_any_float(step: Any) -> bool:
    """Whether a step can run in another float type than the one that it was traced in."""
    has_program = any(jaxprs_in_params(step.params)) or any(map(callable, step.params.values()))
    if has_program or step.effects or step.primitive.name in _TIED_TO_TYPES:
        return False
    variables = (*step.invars, *step.outvars)
    return not any(jnp.issubdtype(x.aval.dtype, jnp.complexfloating) for x in variables)


def _is_float32_limit(x: Any) -> Any:
    """Whether all of `x` are float32 numbers, and some of them look rounded."""
    if not isinstance(x, jax.core.Tracer):
        with np.errstate(over="ignore", invalid="ignore"):
            x = np.asarray(x)
            return np.all(x.astype(np.float32) == x) and np.any(x % _PLAIN_FRACTION > 0)
    x = jax.lax.stop_gradient(x)
    scaled = x / _PLAIN_FRACTION
    return jnp.all(rounded_to(x, np.float32) == x) & jnp.any(jnp.floor(scaled) < scaled)


def _tied(a: Any, b: Any) -> list[Any]:
    """The two sides of a comparison, both rounded if one of them has been rounded already."""
    is_plain = lambda x: not isinstance(x, jax.core.Tracer) and np.ndim(x) == 0 and x % 1 == 0
    with np.errstate(invalid="ignore"):
        if is_plain(a) or is_plain(b):
            return [a, b]
    is_rounded = _is_float32_limit(a) | _is_float32_limit(b)
    return [jnp.where(is_rounded, _rounded(x, np.float32), x) for x in (a, b)]


class _Replay(NamedTuple):
    """A replay, in which the types of the narrow points are `widened`."""

    widened: frozenset[Any]

    def run(self, program: Any, arguments: Sequence[_Value]) -> list[_Value]:
        return evaluate(program, arguments, _Value, self._step)

    def _step(self, step: Any, operands: list[_Value]) -> list[_Value]:
        name, reals = step.primitive.name, [x for x in operands if _is_float(x.wide)]
        origin = max(filter(None, (x.origin for x in reals)), key=_width, default=None)
        is_plain = _takes_any_float(step)
        may_enter = not is_plain and (self.widened or any(x.is_point for x in reals))
        if may_enter and (inner := self._entered(step, operands, origin)) is not None:
            return inner
        gives_floats = any(_is_float(x.aval) for x in step.outvars)
        is_decision = name in _JUMPS or not (gives_floats or step.effects or name == "is_finite")
        if is_decision and origin is not None and not is_operation(step):
            return [_Value(x, None, origin) for x in self._decided(step, operands, is_plain)]
        wide = self._wide(step, [x.wide for x in operands], is_plain)
        is_narrow = all(x.aval.dtype in self.widened for x in step.outvars if _is_float(x.aval))
        if origin is not None and (name in LAYERS or not (is_narrow or name in _KEEPING_TIES)):
            origin = float_type()
        is_point = name in _VIEWS and any(x.is_point for x in reals)
        results = [_Value(x, None, origin, is_point) for x in wide]
        may_tie = origin is None or results[0].is_rounded
        if not (self.widened and may_tie and gives_floats and is_plain and name not in LAYERS):
            return results
        narrow = _in_float32(step, operands)
        pairs = zip(results, narrow, strict=True)
        return [x._replace(narrow=y) if _is_float(y) else x for x, y in pairs]

    def _wide(self, step: Any, arrays: Sequence[Any], is_plain: bool) -> list[Array]:
        if not is_plain:
            return _in_own_types(step, arrays)
        return _retyped(step, arrays, dict.fromkeys(self.widened, float_type()))

    def _decided(self, step: Any, operands: list[_Value], is_plain: bool) -> list[Array]:
        """The results of a step that takes a decision on a point."""
        wide = [x.wide for x in operands]
        is_pair = len(wide) == 2 and all(map(_is_float, wide))
        if not (rounded := [x.origin for x in operands if x.is_rounded and _is_float(x.wide)]):
            if is_pair and any(x.is_point for x in operands):
                wide = _tied(*wide)
            return self._wide(step, wide, is_plain)
        digits = min(rounded, key=_width)
        narrow = [
            _rounded(x.in_float32(), digits) if _is_float(x.wide) else x.wide for x in operands
        ]
        if step.primitive.name not in _COMPARISONS:
            return self._wide(step, narrow, is_plain)
        # A limit may have been computed in either arithmetic before the data was rounded to it.
        a, b = narrow
        b = jnp.where(_rounded(wide[0], digits) == _rounded(wide[1], digits), a, b)
        decision, exact = (self._wide(step, x, True)[0] for x in (jnp.broadcast_arrays(a, b), wide))
        return [jnp.where(jnp.isfinite(a) & jnp.isfinite(b), decision, exact)]

    def _entered(self, step: Any, operands: list[_Value], origin: Any) -> list[_Value] | None:
        """The results of a call, a branch or a scan, or None for a step that stays as it is."""
        name, options = step.primitive.name, step.params
        if name == "jit" and not (options["name"] in _WHOLE_CALLS or is_operation(step)):
            return self.run(options["jaxpr"], operands)
        if name == "scan":
            return self._scan(step, operands, origin)
        # A checkpoint is one of JAX's higher primitives under the option `jax_remat3`.
        options = getattr(options.get("_prim"), "params", options)
        if "prevent_cse" in options and "jaxpr" in options:
            body = lambda numbers: self._body(options["jaxpr"], numbers, operands)
            found = jax.checkpoint(body, policy=options["policy"])(self._numbers(operands))
        elif name == "cond" and not options.get("branches_platforms"):
            branches = [
                functools.partial(self._body, x, like=operands[1:]) for x in options["branches"]
            ]
            found = jax.lax.switch(operands[0].wide, branches, self._numbers(operands[1:]))
        else:
            return None
        return [_Value(wide, narrow, origin) for wide, narrow in found]

    def _numbers(self, values: Sequence[_Value]) -> list[tuple[Any, Any]]:
        """The arrays of these values, in the same types wherever a branch or a loop gives them."""

        def numbers(x: _Value) -> tuple[Any, Any]:
            if not (self.widened and _is_float(x.wide)):
                return x.wide, None
            is_widened = jnp.result_type(x.wide) in self.widened
            return _cast(x.wide, float_type()) if is_widened else x.wide, x.in_float32()

        return list(map(numbers, values))

    def _body(self, program: Any, numbers: Sequence[Any], like: Sequence[_Value]) -> list[Any]:
        values = [x._replace(wide=a, narrow=b) for (a, b), x in zip(numbers, like, strict=True)]
        return self._numbers(self.run(program, values))

    def _scan(self, step: Any, operands: list[_Value], origin: Any) -> list[_Value]:
        carried, options, numbers = carried_operands(step), step.params, self._numbers(operands)
        like = list(operands)
        like[carried] = [_Value(None, None, origin) for _ in operands[carried]]

        def turn(carry: list[Any], items: list[Any]) -> tuple[list[Any], list[Any]]:
            inputs = [*numbers[: carried.start], *carry, *items]
            results = self._body(options["jaxpr"], inputs, like)
            return results[: len(carry)], results[len(carry) :]

        settings = (options[name] for name in ("length", "reverse", "unroll"))
        carry, stacked = jax.lax.scan(turn, numbers[carried], numbers[carried.stop :], *settings)
        return [_Value(wide, narrow, origin) for wide, narrow in (*carry, *stacked)]


def _width(dtype: Any) -> int:
    return dtype.itemsize


def _in_float32(step: Any, operands: Sequence[_Value]) -> list[Array]:
    if step.primitive.name == "div" and not is_single():
        # XLA divides by a constant through its inverse, which would round twice.
        quotient = jax.lax.div(*(_cast(x.in_float32(), float_type()) for x in operands))
        return [_Value(quotient).in_float32()]
    types = {x.aval.dtype for x in (*step.invars, *step.outvars) if _is_float(x.aval)}
    return _retyped(step, [x.in_float32() for x in operands], dict.fromkeys(types, np.dtype("f4")))
