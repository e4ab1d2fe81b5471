"""Kernels with a hyperparameter that float32 is too coarse for: a period, or a place in time.

Setting such a kernel up puts the digits that rounding loses beside the value, as one more leaf.
The structure is then the same for all values, so a new one does not recompile.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from kmjax._linalg.distances import Coordinates
from kmjax._runtime.holding import Pinned, nodes, pin
from kmjax._runtime.precision import in_float64, is_single, to_device, unrounded
from kmjax._runtime.transforms import detached
from kmjax.data.fields import Unusable
from kmjax.kernel import WithSetUp, replace_all
from kmjax.params.domains import REFERENCE, Mark

T = TypeVar("T")

_REASON = "These are the last digits of a hyperparameter."
# Digits are at most this share of their value: the roundings of a short computation in float32.
_MOST_LOST = 2.0**-18


class Digits(Unusable):
    """Two `rows`: a value as it was rounded to float32, and what that lost.

    The value is stored with all its digits, so files pass over this, as over all that is unusable.
    """


def _only_array(value: Any) -> Any:
    """The array of a hyperparameter, which may be marked or pinned."""
    while isinstance(value, Mark):
        value = value.value
    return value.array if isinstance(value, Pinned) else value


def _rows(value: Any) -> np.ndarray:
    if isinstance(value, Tracer):
        return np.zeros((2, *value.shape), np.float32)
    given = np.asarray(unrounded(value), np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        high = given.astype(np.float32)
        return np.array([high, given - high], np.float32)


def _digits(rows: np.ndarray) -> Digits:
    return Digits(to_device(rows), _REASON)


def digits_of(value: Any) -> Digits | None:
    """The digits of a hyperparameter, if the working precision needs them."""
    return _digits(_rows(_only_array(value))) if is_single() else None


def has_digits(value: Array, digits: Digits | None) -> Array:
    """For each entry, whether the digits belong to it. After an update they no longer do."""
    if digits is None or digits.rows.shape[1:] != value.shape:
        return jnp.zeros(value.shape, bool)
    high, low = digits.rows
    return (value == high) & (jnp.abs(low) <= _MOST_LOST * jnp.abs(high))


def high_and_low(value: Array, digits: Digits | None) -> Coordinates:
    """A hyperparameter inside an operation, and what its rounding lost."""
    if digits is None or digits.rows.shape[1:] != value.shape:
        return Coordinates(value)
    low = jnp.where(has_digits(value, digits), digits.rows[1], 0)
    return Coordinates(value, jax.lax.stop_gradient(low))


class WithDigits(WithSetUp):
    """A kernel whose field `digits` follows the hyperparameter that `_fine_value` gives."""

    digits: Digits | None = dataclasses.field(
        init=False, default=None, repr=False, metadata={"domain": REFERENCE}
    )

    def _fine_value(self) -> Any:
        raise NotImplementedError

    def _set_up(self) -> Self:
        return self._renewed()

    def _renewed(self) -> Self:
        """The kernel with the digits of its present value, which `fit` or `load` may have set."""
        value = _only_array(self._fine_value())
        old = None if self.digits is None else _only_array(self.digits.rows)
        if (
            isinstance(value, Tracer)
            or isinstance(old, Tracer)
            or (old is None and not is_single())
        ):
            return self
        # A copy of a float32 value has forgotten its digits, but the old ones still hold for it.
        rows, is_copy = _rows(value), np.asarray(unrounded(value)).dtype == np.float32
        compared = slice(1 if is_copy else 2)
        if old is not None and np.array_equal(rows[compared], np.asarray(old)[compared]):
            return self
        is_pinned = not jax.tree.leaves(self._fine_value())
        renewed = self._with_parts(lambda parts: parts)
        object.__setattr__(renewed, "digits", pin(_digits(rows)) if is_pinned else _digits(rows))
        return renewed

    def _with_parts(self, change: Callable[[Any], Any]) -> Self:
        """A copy of the kernel, with `change` applied to the list of its fields."""
        parts, structure = jax.tree.flatten(self, is_leaf=lambda x: x is not self)
        return jax.tree.unflatten(structure, change(parts))


def renew_digits(tree: T) -> T:
    """`tree` with the digits that its kernels hold brought up to date."""

    def renew(kernel: WithDigits) -> WithDigits:
        kernel = kernel._with_parts(renew_digits)
        return kernel if kernel.digits is None else kernel._renewed()

    return replace_all(tree, WithDigits, renew)


def fine_values(tree: Any) -> list[Array]:
    """The hyperparameters in `tree` that have digits, outer kernels first."""
    found = (node for node in nodes(tree) if isinstance(node, WithDigits))
    return [_only_array(kernel._fine_value()) for kernel in found]


def with_digits_from(tree: T, wide: Callable[[], list[Array]]) -> T:
    """`tree` with the digits of `wide()`, which gives its `fine_values` in float64 work."""
    if not (highs := fine_values(tree)):
        return tree

    def split(highs: list[Array]) -> list[Array]:
        return [jnp.stack([high, value - high]) for high, value in zip(highs, wide(), strict=True)]

    rows = iter(in_float64(split)(detached(highs)))

    def give(kernel: WithDigits) -> WithDigits:
        digits = Digits(next(rows), _REASON)
        kernel = kernel._with_parts(lambda parts: replace_all(parts, WithDigits, give))
        object.__setattr__(kernel, "digits", digits)
        return kernel

    return replace_all(tree, WithDigits, give)
