"""Whether a user's own code does other work on wider floats than on the points' own type.

A function such as `x if x.dtype == jnp.float32 else x / 255` changes its meaning if its points are
widened. Libraries choose their algorithms by width as well, but keep the meaning, so of a trace
only the arithmetic that the user's own files ask for is compared.
"""

import itertools
import os
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from kmjax._runtime.fingerprints import is_library_file
from kmjax._tracing.meaning import constants_of, is_cast, small_constants
from kmjax._tracing.programs import JAX_FOLDER, KMJAX_FOLDER, equations, file_of

_ARITHMETIC_FOLDERS = tuple(os.path.join(JAX_FOLDER, "_src", name, "") for name in ("numpy", "lax"))
# A constant below the first size or above the second guards against rounding or overflow, and so
# may follow the width. Others agree if they differ by the first, as `1 - eps` does.
_GUARDS = 1e-3, 1e12


class _Step(NamedTuple):
    """The place of a call in the user's code, and its constants if it is plain arithmetic."""

    place: tuple[Any, int]
    constants: list[np.ndarray]


def _call_site(equation: JaxprEqn) -> tuple[tuple[Any, int], bool] | None:
    """Where the user's code asked for a step, and whether that was by plain arithmetic."""
    if (traceback := equation.source_info.traceback) is None:
        return None
    callee = ""
    for code, offset in zip(*traceback.raw_frames(), strict=True):
        if not is_library_file(code.co_filename):
            return (code, offset), callee.startswith(_ARITHMETIC_FOLDERS)
        callee = code.co_filename
    return None


def _steps(jaxpr: Jaxpr, known: dict[Any, Any]) -> Iterator[_Step]:
    for equation in jaxpr.eqns:
        constants = constants_of(equation, known)
        if constants is not None and (site := _call_site(equation)):
            yield _Step(site[0], constants if site[1] else [])
            yield from _inner_steps(equation)


def _inner_steps(equation: JaxprEqn) -> Iterator[_Step]:
    if equation.primitive.name != "jit":
        for inner in jaxprs_in_params(equation.params):
            yield from _steps(inner, {})
        return
    # A cached trace names whichever place called it first. Those of JAX and of kmjax are passed
    # over, but another library's may wrap the user's code, as `equinox.filter_jit` does.
    if not file_of(equation).startswith((JAX_FOLDER, KMJAX_FOLDER)):
        program = equation.params["jaxpr"]
        yield from _steps(program.jaxpr, small_constants(program))


def _own_work(program: ClosedJaxpr) -> list[_Step]:
    steps = _steps(program.jaxpr, small_constants(program))
    return [
        _Step(place, [constant for step in run for constant in step.constants])
        for place, run in itertools.groupby(steps, lambda step: step.place)
    ]


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
    if is_cast(first, second):
        return True
    least, most = _GUARDS
    first, second = (np.clip(x.astype(float), -most, most) for x in (first, second))
    return first.shape != second.shape or np.allclose(first, second, least, least, equal_nan=True)


def depends_on_width(narrow: ClosedJaxpr, wide: ClosedJaxpr) -> bool:
    """Whether the user's code took another path, or chose other constants, in these two traces."""
    first, second = _own_work(narrow), _own_work(wide)
    return [step.place for step in first] != [step.place for step in second] or not all(
        len(a.constants) != len(b.constants) or all(map(_agree, a.constants, b.constants))
        for a, b in zip(first, second, strict=True)
    )


def hands_on(program: ClosedJaxpr, types: Collection[np.dtype]) -> bool:
    """Whether a program passes one of these types to an operation of kmjax, as a loss may.

    `depends_on_width` does not see the functions that such an operation calls.
    """
    return any(
        step.primitive.name == "jit"
        and file_of(step).startswith(KMJAX_FOLDER)
        and any(x.aval.dtype in types for x in step.invars)  # type: ignore[attr-defined]
        for step in equations(program.jaxpr)
    )
