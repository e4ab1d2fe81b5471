"""Kernels with a hyperparameter that float32 is too coarse for: a period, or a place in time.

An operation rounds its leaves. So setting such a kernel up puts the digits that this loses beside
the value, as one more leaf.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from kmjax._linalg.distances import Coordinates
from kmjax._runtime.holding import Derived, Pinned
from kmjax._runtime.precision import is_single
from kmjax.kernel import WithSetUp, set_up
from kmjax.params.domains import Mark

# Digits are at most this share of their value: the roundings of a short computation in float32.
_MOST_LOST = 2.0**-18


def _only_array(value: Any) -> Any:
    """The array of a hyperparameter, which may be marked or pinned."""
    while isinstance(value, Mark):
        value = value.value
    return value.array if isinstance(value, Pinned) else value


def digits_of(value: Any) -> Derived:
    """Two rows: a hyperparameter rounded to float32, and what that loses."""
    if isinstance(value := _only_array(value), Tracer):
        return Derived(np.zeros((2, *value.shape), np.float32))
    given = np.asarray(value, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        high = given.astype(np.float32)
        return Derived(np.array([high, given - high], np.float32))


def has_digits(value: Array, digits: Derived | None) -> Array:
    """For each entry, whether the digits belong to it. After an update they no longer do."""
    if digits is None or digits.value.shape[1:] != value.shape:
        return jnp.zeros(value.shape, bool)
    return value == digits.value[0]


def high_and_low(value: Array, digits: Derived | None) -> Coordinates:
    """A hyperparameter inside an operation, and what its rounding lost."""
    if digits is None or digits.value.shape[1:] != value.shape:
        return Coordinates(value)
    low = jnp.where(has_digits(value, digits), digits.value[1], 0)
    return Coordinates(value, jax.lax.stop_gradient(low))


class WithDigits(WithSetUp):
    """A kernel whose field `digits` follows the hyperparameter that `_fine_value` gives."""

    digits: Derived | None = dataclasses.field(init=False, default=None, repr=False)

    def _fine_value(self) -> Any:
        raise NotImplementedError

    def _set_up(self) -> Self:
        parts, structure = jax.tree.flatten(self, is_leaf=lambda x: x is not self)
        kernel = jax.tree.unflatten(structure, set_up(parts))
        value = _only_array(self._fine_value())
        # A float32 copy has lost its digits, but those of the original still hold for it.
        is_fresh = self.digits is None or getattr(value, "dtype", np.float64) == np.float64
        if is_single() and is_fresh and not isinstance(value, Tracer):
            object.__setattr__(kernel, "digits", digits_of(value))
        return kernel


def fine_values(tree: Any) -> Iterator[Any]:
    """The leaves of `tree` that need their digits, outer kernels first."""
    is_one = lambda x: isinstance(x, WithDigits) and x is not tree
    for kernel in filter(is_one, jax.tree.leaves(tree, is_leaf=is_one)):
        yield from jax.tree.leaves(kernel._fine_value())
        yield from fine_values(kernel)


def with_digits_from(tree: Any, wide: Any) -> Any:
    """`tree` with the digits of `wide`, which was built in the same way in float64."""

    def finer(value: Any, exact: Any) -> Any:
        if isinstance(value, Tracer) or isinstance(exact, Tracer):
            return value
        exact = np.asarray(exact)
        return np.where(np.isclose(value, exact, _MOST_LOST, 0), exact, value)

    values = list(map(finer, fine_values(tree), fine_values(wide)))
    return eqx.tree_at(lambda x: list(fine_values(x)), tree, values)
