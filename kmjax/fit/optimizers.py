"""Descent with an optax optimiser, and what some of those need of their caller."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from kmjax.fit.descent import Descent, Newton
from kmjax.fit.objective import Objective, Point
from kmjax.fit.search import TRIALS
from kmjax.fit.verdict import Stop, Verdict, blocked

# Gives the step from a point and the optimiser's next state. A state of None is a fresh start.
Propose = Callable[[Point, Any], tuple[np.ndarray, Any]]


class _WithSlowWeights(NamedTuple):
    """The state of `optax.lookahead`, which expects its caller to keep the slow weights."""

    inner: optax.OptState
    slow: optax.Params


def _holds(state: optax.OptState, kind: type) -> bool:
    """Whether some part of an optimiser's state is of this kind."""
    is_one = lambda x: isinstance(x, kind)
    return any(map(is_one, jax.tree.leaves(state, is_leaf=is_one)))


def needs_of(
    state: optax.OptState, value: Array, grad: Any, value_fn: Callable[[Any], Array]
) -> dict[str, Any]:
    """The keywords that the `update` of an optimiser with this state takes."""
    if _holds(state, optax.contrib.SAMState):
        return {"grad_fn": lambda params, _: jax.grad(value_fn)(params)}
    if _holds(state, optax.contrib.SophiaState):
        return {"obj_fn": value_fn}
    return {"value": value, "grad": grad, "value_fn": value_fn}


def adapted(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer` for any plain tree: `lookahead` gets slow weights, and `sm3` gets no scalars."""
    inner = optax.with_extra_args_support(optimizer)

    def shaped(tree: Any, state: optax.OptState) -> Any:
        return jax.tree.map(jnp.atleast_1d, tree) if _holds(state, optax.ScaleBySM3State) else tree

    def init(params: Any) -> optax.OptState:
        state = inner.init(params)
        if _holds(state, optax.ScaleBySM3State):
            state = inner.init(shaped(params, state))
        return _WithSlowWeights(state, params) if _holds(state, optax.LookaheadState) else state

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        like = lambda steps: jax.tree.map(lambda step, x: step.reshape(x.shape), steps, params)
        if not isinstance(state, _WithSlowWeights):
            steps, state = inner.update(shaped(grads, state), state, shaped(params, state), **extra)
            return like(steps), state
        both = shaped(optax.LookaheadParams(params, state.slow), state)
        pair: Any
        pair, moved = inner.update(shaped(grads, state), state.inner, both, **extra)
        slow = optax.apply_updates(state.slow, like(pair.slow))
        return like(pair.fast), _WithSlowWeights(moved, slow)

    return optax.GradientTransformationExtraArgs(init, update)


def _trial_descent(objective: Objective, point: Point, tolerance: float) -> tuple[float, Stop]:
    """The loss that a short run of the default method reaches from `point`, and its verdict."""
    method = Newton(objective, point, tolerance)
    descent = method.run()
    try:
        for _ in range(100):
            next(descent)
    except StopIteration as end:
        return method.point.loss, end.value
    stop = Stop(Verdict.STALLED, "The steps have stalled where the loss still falls.")
    return method.point.loss, stop


def with_given_steps(
    objective: Objective, propose: Propose, point: Point, tolerance: float
) -> Descent:
    """An optimiser's own steps, halved where the loss is not finite, until the loss levels out.

    Steps that have stalled level out too, so the default method checks what is left to gain.
    """
    floor, state, steepest = tolerance * abs(point.loss), None, 0.0
    recent, checked = deque([point.loss], maxlen=10), None
    while True:
        steepest = max(steepest, np.abs(point.gradient).max())
        step, state = propose(point, state)
        trials = (objective.evaluate(point.x + step / 2**halvings) for halvings in range(TRIALS))
        found = next((trial for trial in trials if trial.finite), None)
        if found is None:
            return blocked(point.x + step)
        point = found
        yield point
        recent.append(point.loss)
        margin = 10 * tolerance * max(abs(point.loss), floor)
        level = len(recent) == 10 and max(recent) - min(recent) <= margin
        if level and np.abs(point.gradient).max() <= 1e-3 * steepest:
            lowest, stop = checked = checked or _trial_descent(objective, point, tolerance)
            if point.loss - lowest <= 100 * margin:
                return stop
            if max(recent) == min(recent):
                reason = f"The optimiser has stalled, but the loss can fall to {lowest:.8g}."
                return Stop(Verdict.STALLED, f"{reason} Try the default optimiser.")
