"""A user's loss and optimiser, compiled once as functions of one free vector."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._runtime.precision import float_type
from kmjax.data.calling import scalar
from kmjax.learn.descent import Point
from kmjax.learn.free import map_trained, nothing, to_free, to_natural
from kmjax.params.domains import unwrap


class Problem:
    """The loss of parameters made of `arrays` and the `rest`, and of the arguments in `batch`.

    `arrays` gives the values that are not trained. It and `batch` may be replaced by others of the
    same shapes, without compiling again.
    """

    def __init__(
        self,
        loss: Callable[..., Array],
        optimizer: optax.GradientTransformation,
        arrays: Any,
        rest: Any,
        batch: tuple[Any, ...],
    ):
        self.loss, self.arrays, self.rest, self.batch = loss, arrays, rest, batch
        shapes = jax.eval_shape(to_free, arrays)
        is_log = lambda leaf, u: np.full(u.shape, leaf.domain.bounded, float_type())
        flags, self.unravel = ravel_pytree(map_trained(is_log, nothing, arrays, shapes))
        if not flags.size:
            raise ValueError("params holds nothing to train: all is Fixed, frozen or no number.")
        self.logarithmic = np.asarray(flags) > 0
        self._natural = jax.jit(lambda x, arrays: to_natural(arrays, self.unravel(x)))

        def objective(x: Array, arrays: Any, batch: tuple[Any, ...]) -> Array:
            value = loss(unwrap(eqx.combine(self._natural(x, arrays), rest)), *batch)
            return scalar(value, "The loss", "Take its sum or its mean.")

        # The data that the loss closes over becomes an argument, as large constants compile slowly.
        converted = eqx.filter_closure_convert(objective, flags, arrays, batch)
        constants, code = eqx.partition(converted, eqx.is_array)
        self._constants = jax.device_put(constants)
        value = lambda x, constants, *args: eqx.combine(constants, code)(x, *args)
        optimizer = optax.with_extra_args_support(optimizer)

        def loss_and_gradient(*args: Any) -> tuple[Array, Array]:
            return jax.value_and_grad(value)(*args)

        def update(x: Array, loss: Array, gradient: Array, state: Any, *args: Any) -> Any:
            free, grad = self.unravel(x), self.unravel(gradient)
            value_fn = lambda free: value(ravel_pytree(free)[0], *args)
            step, state = optimizer.update(
                grad, state, free, value=loss, grad=grad, value_fn=value_fn
            )
            return ravel_pytree(step)[0], _strong(state)

        self._init = jax.jit(lambda x: _strong(optimizer.init(self.unravel(x))))
        self._evaluate, self._update = jax.jit(loss_and_gradient), jax.jit(update)

    def params(self, x: np.ndarray) -> Any:
        """The parameters at `x`, with their marks."""
        return eqx.combine(self._natural(_narrow(x), self.arrays), self.rest)

    def evaluate(self, x: np.ndarray) -> Point:
        """The loss and its gradient at `x`."""
        x = _narrow(x)
        value, gradient = self._evaluate(x, self._constants, self.arrays, self.batch)
        return Point(x.astype(float), float(value), np.asarray(gradient, float))

    def propose(self, point: Point, state: Any) -> tuple[np.ndarray, Any]:
        """The optimiser's step from `point`, and its next state."""
        state = self._init(_narrow(point.x)) if state is None else state
        args = self._constants, self.arrays, self.batch
        step, state = self._update(*map(_narrow, point), state, *args)
        return np.asarray(step, float), state

    def complaint(self, x: np.ndarray) -> str:
        """The message of the check that fails at `x`, if any, from a call that is not compiled."""
        try:
            self.loss(unwrap(self.params(x)), *self.batch)
        except ValueError as error:
            return str(error)
        return ""


def _narrow(x: Any) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(x, float_type())


def _strong(state: Any) -> Any:
    """An optimiser's state without weak types, whose change would compile its step again."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
