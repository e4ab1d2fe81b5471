"""Whether a function does the same work on points of two types, so that it may get the wider."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params
from jax.scipy import linalg, special

from kmjax._tracing.programs import is_operation, opened

# JAX adds or omits these steps by type, as `floor` does nothing to an integer.
_INCIDENTAL = {
    *("convert_element_type", "broadcast_in_dim", "copy", "abs", "floor", "ceil", "round"),
    *("is_finite", "ne", "not", "stop_gradient"),
}
# These are JAX's steps for one operator on booleans, and on floats.
_ALIASES = {"or": "add", "and": "mul"}
# These choose their algorithm by the type, as `remainder` and `expm` do, and keep their meaning.
_JAX_FUNCTIONS = {*vars(jnp), *vars(jnp.linalg), *vars(linalg), *vars(special)}
# A constant beyond these sizes guards against rounding or overflow, and so may follow the type.
_LEAST, _MOST = 1e-3, 1e12
# Constants agree if they differ by a few roundings of float32, in which JAX divides integers.
_ROUNDING = 1e-6


class _Step(NamedTuple):
    name: str
    constants: list[np.ndarray]


def _work(program: Any) -> Iterator[_Step]:
    """The steps of a program. A function of JAX's, or with a derivative rule, counts as one."""
    jaxpr, constants = opened(program)
    is_known = lambda x: not isinstance(x, jax.core.Tracer) and jnp.issubdtype(x.dtype, jnp.number)
    known = {var: x for var, x in zip(jaxpr.constvars, constants, strict=False) if is_known(x)}
    for step in jaxpr.eqns:
        name = step.primitive.name
        values = (x.val if isinstance(x, Literal) else known.get(x) for x in step.invars)
        operands = [np.asarray(value) for value in values if value is not None]
        if name in _INCIDENTAL:
            if len(operands) == len(step.invars) == 1:
                known[step.outvars[0]] = operands[0]
        elif name == "jit" and (
            step.params["name"].lstrip("_") in _JAX_FUNCTIONS or is_operation(step)
        ):
            yield _Step(step.params["name"], operands)
        elif name.startswith("custom_"):
            yield _Step(name, operands)
        else:
            yield _Step(_ALIASES.get(name, name), operands)
            bodies = [step.params["jaxpr"]] if name == "jit" else jaxprs_in_params(step.params)
            yield from (inner for body in bodies for inner in _work(body))


def _is_cast(narrow: np.ndarray, wide: np.ndarray) -> bool:
    """Whether the constant `narrow` is `wide`, rounded or wrapped into its type."""
    if narrow.shape != wide.shape:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        if jnp.issubdtype(narrow.dtype, jnp.complexfloating):
            return np.allclose(narrow, wide, _ROUNDING, _LEAST, equal_nan=True)
        if jnp.issubdtype(narrow.dtype, jnp.floating):
            rounded = wide.astype(narrow.dtype)
            a, b = (np.clip(x.astype(float), -_MOST, _MOST) for x in (narrow, rounded))
            return np.allclose(a, b, _ROUNDING, _LEAST, equal_nan=True)
        cast = (wide if narrow.dtype == bool else wide.astype(np.int64)).astype(narrow.dtype)
    # An infinity stands where integers have the end of their range, as at the start of a maximum.
    return bool(np.all((narrow == cast) | (narrow.astype(wide.dtype) == wide) | np.isinf(wide)))


def is_same_work(narrow: Any, wide: Any) -> bool:
    """Whether two traces of a function, on points of two types, differ only in their types."""
    first, second = list(_work(narrow)), list(_work(wide))
    outline = lambda steps: [(step.name, len(step.constants)) for step in steps]
    return outline(first) == outline(second) and all(
        all(map(_is_cast, a.constants, b.constants)) for a, b in zip(first, second, strict=True)
    )
