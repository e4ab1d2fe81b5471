"""A user's loss, its data and its optimiser, compiled once as functions of one free vector."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.flatten_util import ravel_pytree

from kmjax._runtime.checks import collect
from kmjax._runtime.holding import Code
from kmjax._runtime.island import on_island
from kmjax._runtime.operations import operation, operation_in
from kmjax._runtime.precision import Wide, float_type, in_float64, in_working_precision, to_device
from kmjax._runtime.tiling import count, take
from kmjax._tracing.calling import apply, scalar
from kmjax._tracing.labels import has_integers, overflows
from kmjax._tracing.traces import runs_in_float32
from kmjax.data.batches import Batch
from kmjax.data.fields import Table, is_field, is_retyped, without_origins
from kmjax.data.points import Points, as_points
from kmjax.fit.free import to_natural, unravel
from kmjax.fit.objective import Objective, Space
from kmjax.fit.optimizers import Propose, adapted, needs_of
from kmjax.fit.search import Point
from kmjax.params.domains import unwrap


def _bare(batch: Batch, named: bool) -> Points:
    """A batch as arrays. If `named`, its data frames stay whole."""
    bare = lambda x: x if named and isinstance(x, Table) else as_points(x)
    # Reading has narrowed NumPy's integers, and float64 work has room for them again.
    widened = lambda x: x.astype(int) if on_island.value and x.dtype == np.int32 else x
    return jax.tree.map(widened, jax.tree.map(bare, batch, is_leaf=is_field))


def _read(batch: Batch, named: bool) -> Wide[Points]:
    return Wide(_bare(batch, named))


def _minibatches(data: Any, size: int, rng: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    data, n = jax.device_get(data), count(data)
    while True:
        for rows in np.resize(rng.permutation(n), (-(-n // size), size)):
            yield jax.tree.map(to_device, take(data, rows))


class Loss(Objective):
    """`loss(params)`, or `loss(params, batch)` for `data`, whole or `batch_size` rows at a time."""

    def __init__(
        self,
        loss: Callable[..., Array],
        space: Space,
        in_float64: bool,
        data: Batch | None,
        batch_size: int | None,
        rng: np.random.Generator,
    ):
        super().__init__(space, in_float64)
        self.loss = loss
        self.per_pass = 1 if batch_size is None else -(-count(data) // batch_size)

        arguments = () if data is None else (data,)
        self._passes: Callable[[], Iterator[tuple[Any, ...]]] = lambda: (
            itertools.repeat(jax.tree.map(to_device, arguments))
            if batch_size is None
            else _minibatches(arguments, batch_size, rng)
        )

        def prepare(named: bool) -> None:
            self._named = named
            # This also runs the checks of `_bare`, which cannot report from inside the loss.
            self._has_integers = data is not None and has_integers(self._arrays(data))
            self._batches = self._passes()
            self.next_batch()
            self._compile()
            if runs_in_float32(self._code.jaxpr.eqns):
                self.epsilon = float(np.finfo(np.float32).eps)
                # Reading in float32 refuses data that the loss would get too coarsely rounded.
                operation(_read)(arguments, named)

        # A frame arrives as an array, unless the loss picks its columns by name with `select`.
        try:
            prepare(named=False)
        except (ValueError, KeyError) as with_arrays:
            if not any(isinstance(x, Table) for x in jax.tree.leaves(data, is_leaf=is_field)):
                raise
            try:
                prepare(named=True)
            except (TypeError, AttributeError):
                raise with_arrays from None

    def _arrays(self, batch: Batch) -> Any:
        return without_origins(operation_in(self.in_float64, _read)(batch, self._named).value)

    def _compile(self) -> None:
        within: Callable[..., Any] = in_float64 if self.in_float64 else lambda fn: fn
        loss = Code(self.loss)

        def call(params: Any, others: Any, retyped: Any) -> Array:
            value = loss(params, *eqx.combine(retyped, others, is_leaf=is_field))
            result = scalar(value, "The loss", "Take its sum or its mean.")
            if float_type() == self.dtype and getattr(value, "dtype", None) == np.float32:
                self.epsilon = float(np.finfo(np.float32).eps)  # The loss casts by itself.
            return result

        def objective(x: Array, arrays: Any, batch: tuple[Any, ...]) -> Array:
            params = eqx.combine(to_natural(arrays, unravel(arrays, x)), self.space.rest)
            points = collect(lambda: _bare(in_working_precision(batch), self._named))[0]
            # Only floats are passed as points, so that integers reach the loss as they are.
            is_real = lambda x: is_retyped(x) or eqx.is_inexact_array(x)
            reals, others = eqx.partition(points, is_real, is_leaf=is_field)
            return apply(call, reals, given=(unwrap(params), others))

        def trace(*args: Any) -> None:
            # Data that the loss closes over becomes an argument, as large constants compile slowly.
            converted = eqx.filter_closure_convert(objective, *args)
            constants, self._code = eqx.partition(converted, eqx.is_array)
            self._constants = Wide(jax.tree.map(to_device, constants))

        def loss_and_gradient(*args: Any) -> Wide[tuple[Array, Array]]:
            return Wide(jax.value_and_grad(self._value)(*args))

        origin = self.on_device(np.zeros(self.space.size))
        jax.eval_shape(functools.partial(within(trace), origin, self.operands, self.batch))
        self._evaluate = jax.jit(within(loss_and_gradient))

    def next_batch(self) -> None:
        self.batch = next(self._batches)

    def _value(self, x: Array, constants: Wide[Any], *args: Any) -> Array:
        return eqx.combine(constants.value, self._code)(x, *args)

    def require_no_overflow(self, x: np.ndarray) -> None:
        """Fail if the loss at `x` depends on integers of the data that overflow in it."""
        if not self._has_integers:
            return

        def check(x: Array, constants: Wide[Any], arrays: Any, batch: Any) -> Array | None:
            return overflows(lambda batch: self._value(x, constants, arrays, batch), batch)

        compiled = jax.jit(in_float64(check) if self.in_float64 else check)
        arguments = self.on_device(x), self._constants, self.operands
        for _ in range(self.per_pass):
            if (is_wrong := compiled(*arguments, self.batch)) is None:
                return
            if is_wrong:
                raise ValueError(
                    "The loss computes with whole numbers of the data, and they overflow. Convert "
                    "those that are no index first, as in x.astype(float)."
                )
            self.next_batch()

    def evaluate(self, x: np.ndarray) -> Point:
        at = self.on_device(x)
        value, gradient = self._evaluate(at, self._constants, self.operands, self.batch).value
        return Point(np.asarray(at, float), float(np.asarray(value)), np.asarray(gradient, float))

    def complaint(self, x: np.ndarray) -> str:
        try:
            self.loss(unwrap(self.params(x)), *in_working_precision(self._arrays(self.batch)))
        except ValueError as error:
            return str(error)
        return ""

    def whole_loss(self, x: np.ndarray, last: float) -> float:
        if self.per_pass == 1:
            return last
        total, self._batches = 0.0, self._passes()
        for _ in range(self.per_pass):
            self.next_batch()
            total += self.evaluate(x).loss
        return total / self.per_pass

    def steps_of(self, optimizer: optax.GradientTransformation) -> Propose:
        """The function that gives the optimiser's step from a point, and its next state."""
        inner, tree = adapted(optimizer), lambda x: unravel(self.space.arrays, x)

        @jax.jit
        def update(x: Array, loss: Array, gradient: Array, state: Any, *args: Any) -> Any:
            value_fn = lambda free: self._value(ravel_pytree(free)[0], *args)
            extra = needs_of(state, loss, tree(gradient), value_fn)
            step, state = inner.update(tree(gradient), state, tree(x), **extra)
            return ravel_pytree(step)[0], _strong(state)

        init = jax.jit(lambda x: _strong(inner.init(tree(x))))

        def propose(point: Point, state: Any) -> tuple[np.ndarray, Any]:
            x, loss, gradient = map(self.on_device, map(np.asarray, point))
            args = self._constants, self.operands, self.batch
            step, state = update(x, loss, gradient, init(x) if state is None else state, *args)
            return np.asarray(step, float), state

        return propose


def _strong(state: Any) -> Any:
    """An optimiser's state without weak types, whose change would compile its step again."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
