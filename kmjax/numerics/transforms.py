"""Small helpers that steer JAX's transformations."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def float_type() -> np.dtype:
    """The float type of JAX's current precision setting. All of kmjax computes in it."""
    return jax.dtypes.canonicalize_dtype(float)


def epsilon() -> float:
    """The spacing of floats at 1, in the current precision."""
    return float(jnp.finfo(float_type()).eps)


def concrete(x: Any) -> np.ndarray | None:
    """The value of `x`, also under `jax.grad`; None under `jit` or `vmap`, where it has none."""
    if isinstance(x, jax.core.Tracer):
        x = jax.lax.stop_gradient(x)
    return None if isinstance(x, jax.core.Tracer) else np.asarray(x)


@jax.custom_jvp
def tangent_only(x: Array) -> Array:
    """Zero, with the derivatives of `x` to every order.

    `fast + tangent_only(smooth)` takes its value from one computation and its derivatives from
    another. Unless it is differentiated, the compiler drops the second.
    """
    return jnp.where(False, x, 0)  # not zeros_like: under vmap it must be mapped if x is


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), tangents[0]))


@jax.custom_batching.custom_vmap
def any_mapped(flags: Array) -> Array:
    """`flags`, joined by "or" over every enclosing `vmap`, so that a branch on it stays one."""
    return flags


any_mapped.def_vmap(lambda _size, _batched, flags: (any_mapped(flags.any(axis=0)), False))


def safe_sqrt(x: Array) -> Array:
    """The square root, with value and slope 0 at and below 0."""
    zero = x <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def safe_rsqrt(x: Array) -> Array:
    """The inverse square root, with value and slope 0 at and below 0."""
    zero = x <= 0
    return jnp.where(zero, 0, jax.lax.rsqrt(jnp.where(zero, 1, x)))
