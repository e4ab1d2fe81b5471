"""The types in which a user's function is traced.

Points keep the type that they came in, with three exceptions. Whole numbers become floats, or
longer, if the function does the same work on both. Points that the function refuses beside wider
parameters take the parameters' type. And code that needs float32 keeps it in float64 work.
"""

import contextlib
import itertools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from jax.extend.core import jaxprs_in_params

from kmjax._runtime.island import on_island
from kmjax._runtime.precision import float_type, in_float32
from kmjax._runtime.slots import Trace, occasion
from kmjax._runtime.transforms import nan_unless
from kmjax._tracing.keys import Reading
from kmjax._tracing.programs import CALLS, equations, file_within, is_operation
from kmjax._tracing.same_work import is_same_work
from kmjax._tracing.traces import Traced, shared_trace

Types = tuple[Any, ...]  # the type of each array of a call
_occasions = itertools.count(1)


class Tracing(NamedTuple):
    """A function of arrays that is to be traced. The last fields are those of its `Signature`."""

    fn: Callable[..., Any]
    avals: tuple[Any, ...]
    origins: tuple[Types, ...]
    is_sampler: bool

    def trace(self) -> Trace:
        """The trace, in which the jitted helpers and the loop bodies of a user are traced afresh.

        Most functions have none, and reuse the traces that JAX keeps of its own functions, which
        is several times quicker.
        """
        with occasion(0):
            given = self._attempt(self._own_types())
            if not isinstance(given, Exception) and _has_no_helpers(given[0].jaxpr):
                return self._trace(given)
        with occasion(next(_occasions)):
            return self._trace(self._attempt(self._own_types()))

    def _trace(self, given: Any) -> Trace:
        if not on_island.value:
            return shared_trace(self._traced(given))
        # An error that has nothing to do with float64 comes again below.
        with contextlib.suppress(TypeError):
            wide = self._traced(given)
            if not (_needs_float32(wide.reading, self.is_sampler) or self._differs(wide.program)):
                return shared_trace(wide)
        with in_float32():
            return shared_trace(self._traced(self._attempt(self._own_types())), in_float32=True)

    def _traced(self, given: Any) -> Traced:
        """The attempt on the points' own types or, if that is an error, on the parameters' type."""
        parameters = (x.dtype for x, y in zip(self.avals, self.origins, strict=True) if not y)
        halves = [x for x in parameters if _is_float(x) and x.itemsize == 2]
        real, own = halves[0] if halves else float_type(), self._own_types()
        found = self._with_safe_numbers(given, own, real)
        if isinstance(error := found, Exception):
            matching = self._with(own, _is_float, real)
            if matching != own:
                found = self._with_safe_numbers(self._attempt(matching), matching, real)
            if isinstance(found, Exception):
                raise _explained(error)
        program, structure = found
        self._require_same_meaning(program)

        def origin(own: Any, aval: Any, is_point: Types) -> Any:
            # A 16-bit network is not replayed, and runs as it is.
            if halves or not (is_point and _is_float(aval.dtype)):
                return None
            return own if _is_float(own) else real

        origins = tuple(map(origin, own, program.in_avals, self.origins))
        return Traced(program, structure, Reading(program), origins)

    def _own_types(self) -> Types:
        """The type that each array came in, or its present one if it cannot go back to that."""

        def own(aval: Any, origins: tuple[Any, ...]) -> Any:
            can_go_back = len(origins) == 1 and _is_float(origins[0]) and _is_float(aval.dtype)
            return _in_setting(origins[0] if can_go_back else aval.dtype)

        return tuple(map(own, self.avals, self.origins))

    def _with(self, types: Types, is_chosen: Callable[[Any], bool], dtype: Any) -> Types:
        """`types`, with `dtype` for those parts of the points whose type `is_chosen`."""
        pairs = zip(types, self.origins, strict=True)
        return tuple(dtype if origins and is_chosen(x) else x for x, origins in pairs)

    def _with_safe_numbers(self, given: Any, types: Types, real: Any) -> Any:
        """The `given` attempt, with whole numbers as floats or longer if the work is the same."""
        floated = self._with(types, lambda x: not _is_float(x), real)
        # `~` gives other values in a longer type, so only signed ones change without need.
        is_short = lambda x: x.kind in ("iub" if isinstance(given, Exception) else "i")
        lengthened = self._with(types, is_short, _in_setting(int))
        for safer in (x for x in (floated, lengthened) if x != types):
            with warnings.catch_warnings(action="ignore"):
                found = self._attempt(safer)
            if isinstance(found, Exception):
                continue
            if isinstance(given, Exception) or is_same_work(given[0], found[0]):
                return found
        return given

    def _differs(self, wide: Any) -> bool:
        """Whether the function takes other steps on float32, as plain JAX would give its points."""
        types = [x.dtype for x in wide.in_avals]
        points = (x for x, is_point in zip(types, self.origins, strict=True) if is_point)
        if np.float64 not in points or _calls_kmjax(wide):
            return False
        with in_float32(), warnings.catch_warnings(action="ignore"):
            found = self._attempt(tuple(map(_in_setting, types)))
        if isinstance(found, Exception) or _calls_kmjax(found[0]):
            return False
        return not is_same_work(found[0], wide)

    def _attempt(self, types: Types) -> Any:
        """The program and the structure of its result, or else the error that tracing raises."""
        avals = [x.update(dtype=dtype) for x, dtype in zip(self.avals, types, strict=True)]
        try:
            with np.errstate(over="ignore"):
                program, shapes = jax.make_jaxpr(self.fn, return_shape=True)(*avals)
            if any(step.primitive.name == "check" for step in equations(program.jaxpr)):
                program = jax.make_jaxpr(_nan_unless_checks_pass(self.fn))(*avals)
        except Exception as error:
            return error
        return program, jax.tree.structure(shapes)

    def _require_same_meaning(self, program: Any) -> None:
        """Fail if the function does other work in a type to which its points cannot go back."""
        types = [x.dtype for x in program.in_avals]
        for i, own in enumerate(self._own_types()):
            lost = (x for x in self.origins[i] if _in_setting(x) != own and x != np.float32)
            for dtype in lost:
                found = self._attempt((*types[:i], _in_setting(dtype), *types[i + 1 :]))
                if not isinstance(found, Exception) and not is_same_work(found[0], program):
                    raise TypeError(
                        f"The function depends on the type of its points, {dtype}. They cannot "
                        "keep it if they are differentiated in, joined with points of another "
                        "type, or too large for 32 bits. Convert them first to the floats that "
                        "the function expects."
                    )


def _has_no_helpers(jaxpr: Any) -> bool:
    """Whether each program inside this one is a call of a function that JAX or kmjax defines."""
    return all(
        step.primitive.name in CALLS
        and file_within(inner, "jax", "kmjax")
        and _has_no_helpers(inner)
        for step in jaxpr.eqns
        if not is_operation(step)
        for inner in jaxprs_in_params(step.params)
    )


def _calls_kmjax(program: Any) -> bool:
    """Whether a program holds work of kmjax's own, whose steps follow the precision."""
    return any(is_operation(x) or x.primitive.name == "float64" for x in equations(program.jaxpr))


def _is_float(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating)


def _in_setting(dtype: Any) -> Any:
    """`dtype`, or its form in 32 bits while x64 is off."""
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _explained(error: Exception) -> Exception:
    if isinstance(error, TypeError) and "string indexing" in str(error):
        return TypeError(
            f"{error} A function gets the row of a frame as a vector, in the order of the "
            "columns. To use names, pass {name: frame[name] for name in frame.columns}."
        )
    return error


def _nan_unless_checks_pass(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, with NaN for its results where a `checkify.check` in it fails."""

    def call(*arrays: Any) -> Any:
        error, result = checkify.checkify(fn)(*arrays)
        failed = jnp.array([x.any() for x in jax.tree.leaves(error) if x.dtype == bool]).any()
        spoiled = lambda x: x * nan_unless(~failed) if eqx.is_inexact_array(x) else x
        return jax.tree.map(spoiled, result)

    return call


def _needs_float32(reading: Reading, is_sampler: bool) -> bool:
    """Whether code that could be traced in float64 must still run in the float32 of its program."""

    def needs(step: Any) -> bool:
        name = step.primitive.name
        if name in ("pure_callback", "io_callback"):
            # JAX rounds the result of a callback to the precision of the whole program, and then
            # refuses it. The callback of `equinox.error_if` only raises.
            module = getattr(step.params["callback"].callback_func, "__module__", None)
            is_wide = any(x.aval.dtype.itemsize >= 8 for x in step.outvars)
            return is_wide and module != "equinox._errors"
        if name == "bitcast_convert_type" and step.invars[0].aval.dtype == np.float64:
            # Read as smaller integers, a float64 gives more of them than the code expects.
            return step.outvars[0].aval.dtype.itemsize < 8
        return name == "random_bits" and not is_sampler

    return reading.has_float32_rule or any(map(needs, reading.steps))
