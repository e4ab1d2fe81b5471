"""Small dense algebra in float64, which a direct call does in NumPy and so need not compile."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from kmjax._runtime.holding import decode
from kmjax._runtime.host import float64_on_host, is_direct_call
from kmjax._runtime.operations import float64_operation
from kmjax._runtime.precision import is_wide

P = ParamSpec("P")
T = TypeVar("T")


def small_operation(fn: Callable[P, T]) -> Callable[P, T]:
    """`float64_operation` for a function that takes its array functions from `namespace`.

    Called directly, it gets NumPy arrays. Those in a `Wide` result stay so, and others go to JAX.
    """
    compiled = float64_operation(fn)

    def on_host(x: Any) -> Any:
        if not isinstance(x, jax.Array | np.ndarray):
            return x
        return np.asarray(x, np.float64 if x.dtype.kind == "f" else None)

    def for_caller(x: Any) -> Any:
        return x if is_wide(x) else jax.device_put(np.asarray(x))

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if not is_direct_call(args, kwargs):
            return compiled(*args, **kwargs)
        with float64_on_host():
            args, kwargs = jax.tree.map(on_host, decode((args, kwargs)))
            result = fn(*args, **kwargs)
        return jax.tree.map(for_caller, result, is_leaf=is_wide)

    return call
