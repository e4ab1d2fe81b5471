"""The squared distance of near points under a kernel that is known only by its values.

`k(s, s) + k(t, t) - 2 k(s, t)` cancels for near points. But there it follows a power of their
separation, so it is measured further out along the same line, and scaled back.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.precision import epsilon
from kmjax._runtime.transforms import tangent_only

# Each step stretches the line by this factor, up to a total of 4e40.
_STRETCH = 8.0
_MOST_STEPS = 45
# A measured power this close to 1 or 2 is that of a kink or of a smooth kernel.
_POWER_SLACK = 0.01
# The direct value is taken to be right to this many roundings of the kernel's size.
_ROUNDINGS = 64


def uncancelled(squares: Callable[[Array], Array], size: Array, distinct: Array) -> Array:
    """`squares(1)` to a relative error, where its own error is a rounding of `size`.

    `squares(stretch)` is the squared distance from s to `s + stretch * (t - s)`. A scaled value
    that contradicts the direct one, as at a jump of the kernel, is not used.
    """
    direct = squares(jnp.ones(()))
    start, size = jax.lax.stop_gradient((direct, jnp.abs(size)))
    resolved = size * epsilon() ** (2 / 3)

    def is_pending(state: tuple[Array, Array, Array]) -> Array:
        steps, inner, _ = state
        return distinct & (start < resolved) & ~(inner >= resolved) & (steps < _MOST_STEPS)

    def stretched(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps, _, outer = state
        return steps + 1, outer, jax.lax.stop_gradient(squares(_STRETCH ** (steps + 1)))

    steps, inner, outer = jax.lax.while_loop(is_pending, stretched, (jnp.zeros(()), start, start))
    power = jnp.log(outer / inner) / jnp.log(_STRETCH)
    whole = jnp.round(power)
    power = jnp.where(jnp.abs(power - whole) < _POWER_SLACK, whole, power)
    scaled = inner * _STRETCH ** (-power * (steps - 1))
    agrees = (inner >= resolved) & (jnp.abs(scaled - start) <= _ROUNDINGS * epsilon() * size)
    return jnp.where(agrees & (steps > 0), scaled, start) + tangent_only(direct)
