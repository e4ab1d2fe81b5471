"""Keeping apart what JAX makes of one NumPy array in float32 and in float64.

JAX remembers its conversion of each array, whatever the precision that it was made in. An array
that a user's function closes over would then reach float64 work rounded, or break the user's own
float32 code once float64 work has seen it. So that memory is replaced by one for each precision.
"""

import functools
import weakref
from collections.abc import Callable

import jax
import numpy as np
from jax.interpreters import xla

Convert = Callable[[np.ndarray], np.ndarray]

# For the identity of an array and a type, that array and its conversion, while both are in use.
_converted: dict[tuple[int, np.dtype], tuple[weakref.ref[np.ndarray], ...]] = {}


def _convert(typed: Convert, array: np.ndarray) -> np.ndarray:
    """`array` in the working precision. Equal calls share a result, so a trace holds it once."""
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    key = id(array), dtype
    if (known := _converted.get(key)) and (result := known[1]()) is not None:
        return result
    result = typed(np.asarray(array, dtype))
    forget = lambda _, pop=_converted.pop: pop(key, None)
    _converted[key] = weakref.ref(array, forget), weakref.ref(result, forget)
    return result


def separate_precisions() -> None:
    """Replace JAX's conversion of NumPy arrays, if it mixes up the two precisions."""
    if (handlers := getattr(xla, "canonicalize_dtype_handlers", None)) is None:
        return
    probe, results = np.zeros(1), []
    for is_wide in (False, True):
        with jax.enable_x64(is_wide):
            results.append(handlers[np.ndarray](probe))
    if results[0].dtype == results[1].dtype:
        handlers[np.ndarray] = functools.partial(_convert, type(results[0]))
