"""Small helpers that steer JAX's transformations."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from kmjax._runtime.devices import current_mesh, spread_over

T = TypeVar("T")


def concrete(x: Any) -> np.ndarray | None:
    """The value of `x`, also under `jax.grad`; None under `jit` or `vmap`, where it has none."""
    if isinstance(x, jax.core.Tracer):
        x = jax.lax.stop_gradient(x)
    if isinstance(x, jax.core.Tracer):
        return None
    # If the program behind `x` ran out of memory, waiting raises, whereas reading blocks for ever.
    return np.asarray(x.block_until_ready() if isinstance(x, Array) else x)


def is_traced(tree: Any) -> bool:
    """Whether a transformation such as `jit` or `grad` is at work on some leaf of `tree`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def detached(tree: T) -> T:
    """`tree` without derivatives. Leaves that are not traced stay the objects that they are."""
    stop = lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x
    return jax.tree.map(stop, tree)


def nan_unless(ok: Array) -> Array:
    """1 where `ok`, and NaN elsewhere.

    As a factor it spoils a gradient too, where `jnp.where` would leave plausible zeros.
    """
    return jnp.where(ok, 1.0, jnp.nan)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """JAX's default rules of broadcasting and of mixing types, whatever a user's program asks.

    `checked` enters it. As `@usual_promotion()`, it serves public functions that have no checks.
    """
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def full_precision(rule: Callable[..., T]) -> Callable[..., T]:
    """A derivative rule with the settings of its operation, outside which JAX traces it."""

    @functools.wraps(rule)
    def call(*args: Any) -> T:
        with jax.default_matmul_precision("highest"), usual_promotion():
            return rule(*args)

    return call


@jax.custom_jvp
def tangent_only(x: Array) -> Array:
    """Zero, with the derivatives of `x` to every order.

    `fast + tangent_only(smooth)` takes its value from one computation and its derivatives from
    another. Unless it is differentiated, the compiler drops the second.
    """
    return jnp.where(False, x, 0)  # not zeros_like: under vmap it must be mapped if x is


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), tangents[0]))


def with_derivatives_of(smooth: Callable[..., Array], value: Array, *args: Any) -> Array:
    """`value + tangent_only(smooth(*args))`, but `smooth` is traced only to differentiate it.

    It must close over no traced array.
    """
    x64, mesh = jax.enable_x64.value, current_mesh()

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        is_still = lambda x: isinstance(x, SymbolicZero)
        slopes = jax.tree.map(lambda x: None if is_still(x) else x, tangents[1:])
        moving, still = eqx.partition(
            primals[1:], jax.tree.map(lambda x: not is_still(x), tangents[1:])
        )
        # JAX traces a rule after the settings of the call have ended.
        with jax.enable_x64(x64), spread_over(mesh):
            _, slope = jax.jvp(lambda x: smooth(*eqx.combine(x, still)), (moving,), (slopes,))
        return attach(*primals), slope

    attach = jax.custom_jvp(lambda value, *_: value)
    attach.defjvp(full_precision(rule), symbolic_zeros=True)
    return attach(value, *args)


@jax.custom_batching.custom_vmap
def any_mapped(flags: Array) -> Array:
    """`flags`, joined by "or" over every enclosing `vmap`, so that a branch on it stays one."""
    return flags


any_mapped.def_vmap(lambda _size, _batched, flags: (any_mapped(flags.any(axis=0)), False))


def branch(flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """`lax.cond`, but where `flag` is concrete the other branch is not even compiled."""
    if (known := concrete(flag)) is not None:
        return if_true() if known else if_false()
    return jax.lax.cond(any_mapped(flag), if_true, if_false)


def computed_once(tree: T) -> T:
    """`tree`, with floats that are the same to the last bit wherever they are used.

    XLA repeats cheap steps in each loop that reads them, and fuses a product with a subtraction in
    only some. Then `a - a` is 0 in one loop and not in the next, and a guard against 0 takes both
    of its branches. XLA never repeats a division, whereas JAX 0.10 fuses across a barrier.
    """
    divided = lambda x: x / jnp.where(jnp.isnan(x), 2, jnp.ones_like(x))
    return jax.tree.map(lambda x: divided(x) if eqx.is_inexact_array(x) else x, tree)


# These two test x only once. See `computed_once` for how two tests of it can disagree.
@jax.custom_jvp
def safe_sqrt(x: Array) -> Array:
    """The square root, with value and slope 0 at and below 0."""
    return jnp.sqrt(jnp.maximum(x, 0))


@jax.custom_jvp
def safe_rsqrt(x: Array) -> Array:
    """The inverse square root, with value and slope 0 at and below 0."""
    root = jax.lax.rsqrt(jnp.maximum(x, 0.0))
    return jnp.where(jnp.isinf(root), 0, root)


safe_sqrt.defjvp(lambda x, dx: (safe_sqrt(*x), safe_rsqrt(*x) / 2 * dx[0]))
safe_rsqrt.defjvp(lambda x, dx: (root := safe_rsqrt(*x), root**3 / -2 * dx[0]))
