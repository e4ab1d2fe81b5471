"""Whether a user's own code does other work on float64 than on float32.

A function such as `x if x.dtype == jnp.float32 else x / 255` would change its meaning in float64
work. Libraries choose their algorithms by width as well, but keep the meaning, so of a trace only
the arithmetic that the user's own files ask for is compared.
"""

import itertools
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from kmjax._runtime.fingerprints import is_library_file
from kmjax.data.meaning import JAX_FOLDER, constants_of, small_constants

_KMJAX = os.path.dirname(os.path.dirname(__file__)) + os.sep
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
    program = equation.params["jaxpr"]
    if not (program.jaxpr.debug_info.func_filename or JAX_FOLDER).startswith((JAX_FOLDER, _KMJAX)):
        yield from _steps(program.jaxpr, small_constants(program))


def _own_work(program: ClosedJaxpr) -> list[_Step]:
    steps = _steps(program.jaxpr, small_constants(program))
    return [
        _Step(place, [constant for step in run for constant in step.constants])
        for place, run in itertools.groupby(steps, lambda step: step.place)
    ]


def _agree(first: np.ndarray, second: np.ndarray) -> bool:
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
