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
from kmjax._runtime.holding import Function, pin_function
from kmjax._runtime.island import on_island
from kmjax._runtime.operations import operation, operation_in
from kmjax._runtime.precision import Wide, float_type, in_working_precision, to_device
from kmjax._runtime.tiling import count, take
from kmjax._tracing.calling import apply, scalar
from kmjax._tracing.labels import has_integers, overflows
from kmjax._tracing.traces import runs_in_float32
from kmjax.data.batches import Batch
from kmjax.data.fields import Table, is_field, is_retyped, without_origins
from kmjax.data.points import Points, as_points
from kmjax.fit.free import to_natural, unravel
from kmjax.fit.objective import Objective, Point, Space
from kmjax.fit.optimizers import Propose, adapted, needs_of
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


def _of_free_vector(loss: Callable[..., Array], space: Space) -> Function:
    """`loss` as a function of arrays alone, so that an operation is keyed on just its trace."""

    def function(x: Array, leaves: list[Array], others: Any, reals: Any) -> tuple[Array, bool]:
        arrays = jax.tree.unflatten(jax.tree.structure(space.arrays), leaves)
        params = eqx.combine(to_natural(arrays, unravel(arrays, x)), space.rest)
        value = loss(unwrap(params), *eqx.combine(reals, others, is_leaf=is_field))
        is_single = getattr(value, "dtype", float_type()) == np.float32
        return scalar(value, "The loss", "Take its sum or its mean."), is_single

    return pin_function(function, "loss")


class _Call(eqx.Module):
    """What `_of_free_vector` made, the parameters' `arrays`, and whether frames stay whole."""

    function: Function
    arrays: list[Array]
    named: bool

    def __call__(self, x: Array, batch: tuple[Any, ...]) -> tuple[Array, Array]:
        """The loss, and whether it was computed in float32."""
        points = collect(lambda: _bare(in_working_precision(batch), self.named))[0]
        # Only floats are passed as points, so that integers reach the loss as they are.
        is_real = lambda x: is_retyped(x) or eqx.is_inexact_array(x)
        reals, others = eqx.partition(points, is_real, is_leaf=is_field)
        return apply(self.function, reals, given=(x, self.arrays, others))


def _loss_and_gradient(call: _Call, batch: tuple[Any, ...], x: Array) -> Wide[Array]:
    return Wide(jnp.hstack(jax.value_and_grad(lambda x: call(x, batch)[0])(x)))


def _float32_use(call: _Call, batch: tuple[Any, ...], x: Array) -> tuple[Array, bool]:
    """Whether the loss comes out in float32, and whether all of it must run in that type."""
    return call(x, batch)[1], runs_in_float32(jax.make_jaxpr(lambda: call(x, batch))().eqns)


def _overflows(call: _Call, batch: tuple[Any, ...], x: Array) -> Array | None:
    return overflows(lambda batch: call(x, batch)[0], batch)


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
        self.loss, self.function = loss, _of_free_vector(loss, space)
        self.per_pass = 1 if batch_size is None else -(-count(data) // batch_size)
        self.data = () if data is None else (data,)
        self._passes: Callable[[], Iterator[tuple[Any, ...]]]
        if batch_size is None:
            self._passes = functools.partial(itertools.repeat, jax.tree.map(to_device, self.data))
        else:
            self._passes = functools.partial(_minibatches, self.data, batch_size, rng)
        self._batches = self._passes()
        self.batch = next(self._batches)
        # A frame arrives as an array, unless the loss picks its columns by name with `select`.
        try:
            self._prepare(named=False)
        except (ValueError, KeyError) as with_arrays:
            if not any(isinstance(x, Table) for x in jax.tree.leaves(data, is_leaf=is_field)):
                raise
            try:
                self._prepare(named=True)
            except (TypeError, AttributeError):
                raise with_arrays from None

    def _prepare(self, named: bool) -> None:
        self._named = named
        # This also runs the checks of `_bare`, which cannot report from inside the loss.
        self._has_integers = bool(self.data) and has_integers(self._arrays(self.data))
        is_single, is_all_single = self._run(_float32_use, self.position(self.arrays))
        if is_single:
            self.epsilon = float(np.finfo(np.float32).eps)
        if is_all_single:
            # Reading in float32 refuses data that the loss would get too coarsely rounded.
            operation(_read)(self.data, named)

    def _arrays(self, batch: Batch) -> Any:
        return without_origins(operation_in(self.in_float64, _read)(batch, self._named).value)

    @property
    def _call(self) -> _Call:
        return _Call(self.function, jax.tree.leaves(self.operands), self._named)

    def _run(self, fn: Callable[..., Any], x: np.ndarray) -> Any:
        return operation_in(self.in_float64, fn)(self._call, self.batch, self.on_device(x))

    def start_from(self, arrays: Any) -> None:
        super().start_from(arrays)
        self._evaluate: Callable[..., Wide[Array]] | None = None

    def next_batch(self) -> None:
        if (batch := next(self._batches)) is not self.batch:
            self.batch, self._evaluate = batch, None

    def require_no_overflow(self, x: np.ndarray) -> None:
        """Fail if the loss at `x` depends on integers of the data that overflow in it."""
        for _ in range(self.per_pass * self._has_integers):
            if (is_wrong := self._run(_overflows, x)) is None:
                return
            if is_wrong:
                raise ValueError(
                    "The loss computes with whole numbers of the data, and they overflow. Convert "
                    "those that are no index first, as in x.astype(float)."
                )
            self.next_batch()

    def evaluate(self, x: np.ndarray) -> Point:
        if self._evaluate is None:
            self._evaluate = self.program(_loss_and_gradient, self._call, self.batch)
        x = x.astype(self.dtype)
        found = np.asarray(self._evaluate(x).value, float)
        return Point(x.astype(float), float(found[0]), found[1:])

    def complaint(self, x: np.ndarray) -> str:
        batch = in_working_precision(self._arrays(self.batch))
        try:
            self.loss(unwrap(self.params(x)), *batch)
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
            arrays, batch = args
            call = _Call(self.function, arrays, self._named)
            value_fn = lambda free: call(ravel_pytree(free)[0], batch)[0]
            extra = needs_of(state, loss, tree(gradient), value_fn)
            step, state = inner.update(tree(gradient), state, tree(x), **extra)
            return ravel_pytree(step)[0], _strong(state)

        init = jax.jit(lambda x: _strong(inner.init(tree(x))))

        def propose(point: Point, state: Any) -> tuple[np.ndarray, Any]:
            x, loss, gradient = map(self.on_device, map(np.asarray, point))
            args = jax.tree.leaves(self.operands), self.batch
            step, state = update(x, loss, gradient, init(x) if state is None else state, *args)
            return np.asarray(step, float), state

        return propose


def _strong(state: Any) -> Any:
    """An optimiser's state without weak types, whose change would compile its step again."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), state)
