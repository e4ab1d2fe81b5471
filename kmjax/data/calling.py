"""Calling a user's function on points, in types that keep its meaning."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from kmjax._runtime.island import on_island
from kmjax._runtime.precision import float_type, in_float32, in_working_precision
from kmjax.data.batches import Padded
from kmjax.data.points import Points

T = TypeVar("T")
Types = dict[np.dtype, np.dtype]  # the type in which to pass each type of integer or boolean

# What JAX raises while it traces a function on a type that the function cannot take.
_REFUSALS = TypeError, IndexError, ValueError
# On integers these wrap or truncate, and on booleans they saturate. `or` is the sum of booleans.
_ARITHMETIC = {
    *("add", "sub", "neg", "mul", "integer_pow", "square", "pow", "dot_general", "or"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod", "scatter", "scatter-add"),
}
_CASTS = {"convert_element_type", "jit"}


class _Trace(NamedTuple):
    """A call that has been traced. Its inputs are among the constants of `program`."""

    program: Any
    structure: Any

    @classmethod
    def of(cls, call: Callable[[], Any]) -> "_Trace":
        program, shapes = jax.make_jaxpr(call, return_shape=True)()
        return cls(program, jax.tree.structure(shapes))

    def run(self) -> Any:
        results = jax.core.eval_jaxpr(self.program.jaxpr, self.program.consts)
        return jax.tree.unflatten(self.structure, results)

    def steps(self) -> list[tuple[str, list[float]]]:
        """What the program does, whatever the types: each step, and the numbers written in it."""
        return [
            (step.primitive.name, [float(x.val) for x in step.invars if _is_number(x)])
            for step in equations(self.program.jaxpr)
            if step.primitive.name not in _CASTS
        ]

    def computes_in(self, dtype: np.dtype) -> bool:
        """Whether some result of this integer or boolean type may wrap, saturate or truncate."""
        steps = equations(self.program.jaxpr)
        return any(_is_unsafe(step) and step.outvars[0].aval.dtype == dtype for step in steps)  # type: ignore[attr-defined]


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every step of a traced program, those inside its calls and loops too."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def _is_number(atom: Any) -> TypeGuard[Literal]:
    return isinstance(atom, Literal) and np.ndim(atom.val) == 0 and np.isrealobj(atom.val)


def _is_unsafe(step: Any) -> bool:
    name = step.primitive.name
    if name == "convert_element_type":
        return jnp.issubdtype(step.invars[0].aval.dtype, jnp.floating)
    if name == "add" and step.outvars[0].aval.dtype.itemsize >= 4:
        # Every index has the length of its axis added to it, in case it is negative.
        return not any(_is_number(x) and abs(x.val) < 2**24 for x in step.invars)
    return name in _ARITHMETIC


def _cast(points: Points, types: Types) -> Points:
    """The points in these types, with their floats in the working precision."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Padded):
            return Padded(jax.tree.map(leaf, x.values), x.mask.astype(bool))
        return jnp.asarray(x).astype(types.get(x.dtype, float_type()))

    return jax.tree.map(leaf, points, is_leaf=lambda x: isinstance(x, Padded))


def _whole_types(points: Points) -> list[np.dtype]:
    values = jax.tree.map(
        lambda x: x.values if isinstance(x, Padded) else x,
        points,
        is_leaf=lambda x: isinstance(x, Padded),
    )
    dtypes = {x.dtype for x in jax.tree.leaves(values)}
    return sorted((t for t in dtypes if not jnp.issubdtype(t, jnp.floating)), key=str)


def _trace(fn: Callable[..., Any], given: tuple[Any, ...], points: Points) -> _Trace:
    """The call, with each type of integer or boolean passed in the type that suits `fn`.

    That is a float, which cannot wrap. It is the type as given if `fn` needs that, or does
    something else with it that involves no arithmetic in that type. If `fn` both needs whole
    numbers and computes with them, it gets the default integer.
    """
    integer = jax.dtypes.canonicalize_dtype(int)
    call = lambda types: _Trace.of(lambda: fn(*given, *_cast(points, types)))

    def attempt(types: Types) -> _Trace | None:
        try:
            return call(types)
        except _REFUSALS:
            return None

    types = {t: integer if t == np.int32 else t for t in _whole_types(points)}
    if not types:
        return call(types)
    if (best := attempt(types)) is None:
        # If every type is refused, the last call raises the function's own error.
        integers_as_floats = {t: t for t in types if t == np.bool}
        booleans_as_floats = {t: integer for t in types if t != np.bool}
        mixed = (attempt(x) for x in (integers_as_floats, booleans_as_floats) if x)
        return attempt({}) or next(filter(None, mixed), None) or call(dict.fromkeys(types, integer))
    for dtype, passed in list(types.items()):
        unsafe = best.computes_in(passed)
        as_float = attempt(changed := types | {dtype: float_type()})
        if as_float and (unsafe or as_float.steps() == best.steps()):
            best, types = as_float, changed
        elif unsafe and passed != np.bool and (wide := attempt(types | {dtype: integer})):
            best, types = wide, types | {dtype: integer}
    return best


def apply(
    fn: Callable[..., T], *points: Points, given: tuple[Any, ...] = (), sampler: bool = False
) -> T:
    """`fn(*given, *points)`, where `fn` and `given` are released.

    Inside float64 work in a float32 program, `fn` still runs in float32 if its code is tied to
    that type. So it does if it draws random numbers, which depend on their type, unless it is a
    `sampler`, for which any draws will do.
    """
    if not on_island.value:
        return _trace(fn, given, points).run()
    try:
        trace = _trace(fn, given, points)
        if sampler or all(name != "random_bits" for name, _ in trace.steps()):
            return trace.run()
    except TypeError:
        pass  # An error that is not about float64 comes again below.
    with in_float32():
        result = _trace(*in_working_precision((fn, given, points))).run()
    return in_working_precision(result)


def scalar(value: Any, what: str, remedy: str) -> Array:
    """The result of a user's function, checked to be one real number."""
    shapes = jax.tree.map(jnp.shape, value)
    if shapes != () or jnp.iscomplexobj(value):
        raise ValueError(
            f"{what} must return one real number, but returned shape {shapes}. {remedy}"
        )
    return jnp.asarray(value, float_type())
