"""The optax optimisers that want their parameters in a form of their own."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax


class _WithSlowWeights(NamedTuple):
    """The state of `optax.lookahead`, which expects its caller to keep the slow weights."""

    inner: optax.OptState
    slow: optax.Params


def holds(state: optax.OptState, kind: type) -> bool:
    """Whether some part of an optimiser's state is of this kind."""
    is_one = lambda x: isinstance(x, kind)
    return any(map(is_one, jax.tree.leaves(state, is_leaf=is_one)))


def adapted(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optimizer` for any plain tree: `lookahead` gets slow weights, and `sm3` gets no scalars."""
    inner = optax.with_extra_args_support(optimizer)

    def shaped(tree: Any, state: optax.OptState) -> Any:
        return jax.tree.map(jnp.atleast_1d, tree) if holds(state, optax.ScaleBySM3State) else tree

    def init(params: Any) -> optax.OptState:
        state = inner.init(params)
        if holds(state, optax.ScaleBySM3State):
            state = inner.init(shaped(params, state))
        return _WithSlowWeights(state, params) if holds(state, optax.LookaheadState) else state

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
