"""Kernels of the Euclidean distance."""

import jax.numpy as jnp
from jax import Array

from kmjax.core.radial import Radial


class RBF(Radial):
    """`exp(-r^2 / 2)` with `r = norm((s - t) / lengthscale)`.

    `lengthscale` is one number or one per coordinate.
    """

    def profile(self, r2: Array) -> Array:
        return jnp.exp(-0.5 * r2)
