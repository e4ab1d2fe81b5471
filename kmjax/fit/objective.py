"""Parameters as one free vector, and what descent needs of any loss of them."""

import abc
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np
from jax import Array

from kmjax._runtime.host import float64_on_host
from kmjax._runtime.operations import operation_in, repeated
from kmjax._runtime.precision import Wide, as_leaf, float_type, to_device, with_all_digits
from kmjax.fit.free import (
    MARGIN,
    free_shape,
    free_vector,
    split,
    to_kept,
    unravel,
    without_pinned,
)
from kmjax.kernel import Kernel
from kmjax.params.charts import chart
from kmjax.params.domains import Leaf, leaves


class Point(NamedTuple):
    """A position, with the loss and its gradient there."""

    x: np.ndarray
    loss: float
    gradient: np.ndarray

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and bool(np.isfinite((self.x, self.gradient)).all())

    def slope(self, direction: np.ndarray) -> float:
        return float(self.gradient @ direction)

    def misfit(self, other: "Point") -> float:
        """The change in loss that the two gradients do not explain. It is 0 on a parabola."""
        explained = (self.gradient + other.gradient) @ (other.x - self.x) / 2
        return abs(other.loss - self.loss - float(explained))


class Axes(NamedTuple):
    """What the coordinates of a position stand for, with one entry for each.

    Attributes:
        logarithmic: whether it is a log or a logit.
        limit: the size beyond which its value would overflow or underflow.
        open_below: whether it is an escape, and no value or bound, if it runs to minus infinity.
        open_above: the same for plus infinity.
    """

    logarithmic: np.ndarray
    limit: np.ndarray
    open_below: np.ndarray
    open_above: np.ndarray

    def room(self, direction: np.ndarray, longest: float) -> float:
        """The multiple of `direction` that moves some log or logit by `longest`."""
        move = np.abs(direction[self.logarithmic]).max(initial=0)
        return longest / move if move else math.inf

    def units(self, x: np.ndarray) -> np.ndarray:
        """A long move from `x` in each coordinate: its own size, or 1 for a log."""
        return np.where(self.logarithmic | (x == 0), 1, np.abs(x))

    def escape(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Which coordinates `direction` takes from `x` towards an open end."""
        is_outward = self.logarithmic | (x * direction > 0)
        return is_outward & np.where(direction > 0, self.open_above, self.open_below)


class Space:
    """The `given` parameters as `arrays` and the `rest`, and the meaning of their coordinates."""

    def __init__(self, given: Any, label: str = "params"):
        self.given, self.label = given, label
        self.arrays, self.rest = split(given)
        self.leaves = list(leaves(self.arrays))
        self.sizes = [math.prod(free_shape(leaf)) for leaf in self.leaves]
        self.size = sum(self.sizes)
        if not self.size:
            raise ValueError(f"{label} holds nothing to train: all is Fixed, frozen or no number.")

    def axes(self) -> Axes:
        is_kernel = lambda node: isinstance(node, Kernel)
        nodes = jax.tree.leaves(self.arrays, is_leaf=is_kernel)
        in_kernel = [is_kernel(node) for node in nodes for _ in jax.tree.leaves(node)]
        parts = [_axes(*row) for row in zip(self.leaves, in_kernel, strict=True) if row[0].trained]
        return Axes(*(np.concatenate(column, axis=None) for column in zip(*parts, strict=True)))

    def name(self, chosen: np.ndarray) -> str:
        """The first few of the `chosen` coordinates, as the user would write them."""
        ends, names = np.cumsum(self.sizes), []
        for i in np.flatnonzero(chosen)[:4]:
            leaf = self.leaves[number := np.searchsorted(ends, i, "right")]
            index = np.unravel_index(i - ends[number] + self.sizes[number], free_shape(leaf))
            entry = str(list(map(int, index))) if index and not leaf.domain.is_joint else ""
            names.append(f"{self.label}{leaf.path}{entry}")
        return ", ".join(dict.fromkeys(names)) + (" and more" if chosen.sum() > 4 else "")


def _axes(leaf: Leaf, in_kernel: bool) -> list[np.ndarray]:
    below, above = chart(leaf).ends
    logarithmic = below | above
    # An infinite lengthscale makes a sound kernel, which ignores that coordinate.
    escapes = ~(logarithmic & in_kernel)
    axes = Axes(logarithmic, chart(leaf).reach, ~below & escapes, ~above & escapes)
    return [np.broadcast_to(part, free_shape(leaf)) for part in axes]


def _position(arrays: Any) -> Wide[Array]:
    return Wide(free_vector(arrays, MARGIN))


def _values(arrays: Any, x: Array) -> Wide[list[Array]]:
    return Wide(jax.tree.leaves(to_kept(arrays, unravel(arrays, x))))


class Objective(abc.ABC):
    """A loss on a space, computed `in_float64` or else in the working precision.

    `epsilon` is that of the type in which the loss comes out. `arrays` gives the values that are
    not trained. `start_from` replaces them without compiling.
    """

    def __init__(self, space: Space, in_float64: bool):
        self.space, self.in_float64 = space, in_float64
        self.axes, self.name = space.axes(), space.name
        self.dtype = np.dtype(np.float64) if in_float64 else float_type()
        self.epsilon = float(np.finfo(self.dtype).eps)
        self.arrays: Any = None
        self.start_from(space.arrays)

    def start_from(self, arrays: Any) -> None:
        self.arrays = arrays
        self.operands = jax.tree.map(with_all_digits, arrays) if self.in_float64 else arrays

    def position(self, arrays: Any) -> np.ndarray:
        """The free vector of `arrays`, a little inside any bound that they lie on."""
        return np.asarray(
            operation_in(self.in_float64, _position)(without_pinned(arrays)).value, float
        )

    def params(self, x: np.ndarray) -> Any:
        """The parameters at `x`, with their marks, in the caller's type."""
        values = operation_in(self.in_float64, _values)(
            without_pinned(self.arrays), self.on_device(x)
        ).value
        kept = [
            as_leaf(np.asarray(value)) if leaf.trained else leaf.value
            for leaf, value in zip(leaves(self.arrays), values, strict=True)
        ]
        arrays = jax.tree.unflatten(jax.tree.structure(self.arrays), kept)
        return eqx.combine(arrays, self.space.rest)

    def program(self, fn: Callable[..., Any], *shared: Any) -> Callable[..., Any]:
        """The operation of `fn` for many calls, whose other arguments have the type of the work."""
        call = repeated(operation_in(self.in_float64, fn), *shared)
        return float64_on_host()(call) if self.in_float64 else call

    def on_device(self, x: np.ndarray | float) -> Array:
        with np.errstate(over="ignore"):
            return to_device(np.asarray(x, self.dtype))

    @abc.abstractmethod
    def evaluate(self, x: np.ndarray) -> Point:
        """The loss and its gradient at `x`, once that is rounded to the type of the work."""

    @property
    def has_cheap_hessian(self) -> bool:
        """Whether `hessian` costs less than the BFGS steps that it saves."""
        return False

    def hessian(self, x: np.ndarray) -> np.ndarray | None:
        """The exact Hessian at `x`, or None if it must come from differences."""
        return None

    def require_sound_start(self, point: Point) -> None:
        """Fail, with the cause, unless the loss and its gradient are finite at the start."""
        if point.finite:
            return
        if complaint := self.complaint(point.x):
            raise ValueError(f"The loss is not finite at the start. {complaint}")
        if not np.isfinite(point.loss):
            raise ValueError(
                f"The loss is {point.loss} at the start, and must be finite. Look for NaN in the "
                "data or the parameters, an overflow, or a log or a root of a negative number."
            )
        raise ValueError(
            f"The gradient in {self.name(~np.isfinite(point.gradient))} is not finite at the "
            "start. A root or a norm at 0 does that, and so do an underflow and a jnp.where that "
            "hides a NaN. Start elsewhere."
        )

    @abc.abstractmethod
    def complaint(self, x: np.ndarray) -> str:
        """The message of the check that fails at `x`, if any."""

    def next_batch(self) -> None:  # noqa: B027
        """Move on to the next minibatch, if there are any."""

    def whole_loss(self, x: np.ndarray, last: float) -> float:
        """The loss at `x` over all the data, given the `last` one that was seen there."""
        return last
