"""Constraints for a training loop of the user's own."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import Array

from kmjax._runtime.transforms import usual_promotion
from kmjax.fit.free import (
    MARGIN,
    map_trained,
    natural_leaf,
    nothing,
    to_free,
    to_natural,
    within_reach,
)
from kmjax.fit.optimizers import adapted
from kmjax.params.charts import chart
from kmjax.params.domains import Leaf


class ConstrainedState(NamedTuple):
    """The free coordinates, the trained values that they stand for, and the optimiser's state."""

    free: Any
    natural: Any
    inner: optax.OptState


def constrained(
    optimizer: optax.GradientTransformation,
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, made to keep every constraint and to leave untrained values as they are.

    Use it as any other, with gradients in natural units and with `params` passed to `update`.
    `optimizer` itself works on the coordinates of `unconstrain`, so its learning rate and its
    weight decay apply to the log of a positive value. A step that is not finite is skipped.
    """
    inner = adapted(optimizer)

    @usual_promotion()
    def init(params: Any) -> ConstrainedState:
        arrays = _arrays(params)
        free = eqx.filter_jit(to_free)(arrays)
        return ConstrainedState(free, _trained(arrays), _forget(inner.init(free), arrays))

    @usual_promotion()
    def update(
        grads: Any, state: ConstrainedState, params: Any = None, **extra: Any
    ) -> tuple[Any, ConstrainedState]:
        if params is None:
            raise ValueError("constrained needs the parameters: update(grads, state, params).")
        arrays = _arrays(params)
        free = _resume(arrays, state.free, state.natural)
        if "grad" in extra:
            extra["grad"] = _pull_back(arrays, free, extra["grad"])
        for name in extra.keys() & {"value_fn", "obj_fn"}:
            extra[name] = _of_free(extra[name], arrays, params)
        if (grad_fn := extra.get("grad_fn")) is not None:
            natural = lambda u: eqx.combine(to_natural(arrays, u), params)
            extra["grad_fn"] = lambda u, step: _pull_back(arrays, u, grad_fn(natural(u), step))
        gradient = _pull_back(arrays, free, grads)
        steps, moved = inner.update(gradient, _forget(state.inner, free), free, **extra)
        return _advance(arrays, free, steps, state.inner, _forget(moved, arrays))

    return optax.GradientTransformationExtraArgs(init, update)


def _arrays(params: Any) -> Any:
    as_array = lambda x: jnp.asarray(x, jnp.result_type(x)) if isinstance(x, float) else x
    return eqx.filter(jax.tree.map(as_array, params), eqx.is_array)


def _trained(arrays: Any) -> Any:
    return map_trained(
        lambda leaf: jnp.array(leaf.value, jnp.result_type(leaf.value)), nothing, arrays
    )


def _forget(state: optax.OptState, like: Any) -> optax.OptState:
    """`state` without a line search's cached gradient, which is not in natural units.

    `optax.value_and_grad_from_state` then computes its own, which must be shaped `like` the cache.
    """
    searches = optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState
    is_search = lambda x: isinstance(x, searches)

    def forget(x: Any) -> Any:
        if not is_search(x) or x.grad is None:
            return x
        return x._replace(value=jnp.full_like(x.value, jnp.inf), grad=optax.tree.zeros_like(like))

    return jax.tree.map(forget, state, is_leaf=is_search)


def _of_free(value_fn: Any, arrays: Any, params: Any) -> Any:
    # optax picks the keywords to pass on by the signature, which `wraps` keeps.
    @functools.wraps(value_fn)
    def value(free: Any, **keywords: Any) -> Array:
        return value_fn(eqx.combine(to_natural(arrays, free), params), **keywords)

    return value


@jax.jit
def _resume(arrays: Any, free: Any, natural: Any) -> Any:
    """`free`, found anew where the user has changed a value since the last step."""

    def resume(leaf: Leaf, u: Array, expected: Array) -> Array:
        same = leaf.value == expected
        return jnp.where(same.all() if leaf.domain.is_joint else same, u, chart(leaf).free(MARGIN))

    return map_trained(resume, nothing, arrays, free, natural)


@jax.jit
def _pull_back(arrays: Any, free: Any, grads: Any) -> Any:
    def pull(leaf: Leaf, u: Array, grad: Array) -> Array:
        return jax.vjp(lambda u: natural_leaf(leaf, u), u)[1](grad.astype(u.dtype))[0]

    return map_trained(pull, nothing, arrays, free, grads)


def _difference(leaf: Leaf, u: Array) -> Array:
    """The update that takes a leaf to `u`, and that leaves it in its domain once it is rounded."""
    old, new = leaf.value, natural_leaf(leaf, u)
    slack = 4 * jnp.finfo(old.dtype).eps
    if leaf.domain.semidefinite:
        size = old.shape[-1]
        return new - old + size * slack * jnp.eye(size, dtype=old.dtype) * jnp.maximum(old, new)
    if not leaf.domain.bounded:
        return jnp.where(jnp.isinf(old), 0, new - old)
    lower, upper = chart(leaf).bounds
    return jnp.clip(new - old, (lower - old) * (1 - slack), (upper - old) * (1 - slack))


def _no_change(value: Array, *_: Any) -> Array:
    """Minus zero, as adding zero would turn -0.0 into 0.0."""
    return jnp.full_like(value, -0.0)


@jax.jit
def _advance(
    arrays: Any, free: Any, steps: Any, before: optax.OptState, after: optax.OptState
) -> tuple[Any, ConstrainedState]:
    moved = map_trained(within_reach, nothing, arrays, optax.apply_updates(free, steps))
    updates = map_trained(_difference, _no_change, arrays, moved)
    sums = map_trained(lambda leaf, d: jnp.isfinite(d).all(), lambda *_: True, arrays, updates)
    finite = jnp.array(jax.tree.leaves(sums)).all()
    pick = lambda new, old: jax.tree.map(lambda a, b: jnp.where(finite, a, b), new, old)
    updates = jax.tree.map(lambda d: jnp.where(finite, d, _no_change(d)), updates)
    natural = map_trained(lambda leaf, d: leaf.value + d, nothing, arrays, updates)
    return updates, ConstrainedState(pick(moved, free), natural, pick(after, before))
