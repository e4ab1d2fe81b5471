"""The features of products and powers of kernels."""

import math

import jax.numpy as jnp
from jax import Array

_MOST = 2**31 - 1


class TooManyFeatures(TypeError):
    """The features are finite in number, but too many for an array."""


def _listable(width: int) -> int:
    if width > _MOST:
        raise TooManyFeatures(
            f"This kernel has more than {_MOST} features, too many to list. Use km.gram, or "
            "approximate it with km.nystrom."
        )
    return width


def outer(F: Array, G: Array) -> Array:
    """The features of the product of two kernels with features `F` and `G`."""
    width = _listable(F.shape[1] * G.shape[1])
    return (F[:, :, None] * G[:, None, :]).reshape(len(F), width)


def monomials(F: Array, degree: int) -> list[Array]:
    """The features of the powers 0 to `degree` of `F @ F.T`, with each monomial listed once."""
    dim = F.shape[1]
    _listable(math.comb(dim + degree - 1, degree) if dim else 0)
    powers = [jnp.ones((len(F), 1)), F]
    # A monomial is extended by its last factor or a later one. `run` counts that last factor.
    last, run = jnp.arange(dim), jnp.ones(dim)
    for n in range(2, degree + 1):
        width, children = math.comb(dim + n - 1, n), dim - last
        parent = jnp.repeat(jnp.arange(len(last)), children, total_repeat_length=width)
        rank = jnp.arange(width) - (jnp.cumsum(children) - children)[parent]
        last, run = last[parent] + rank, jnp.where(rank == 0, run[parent] + 1, 1)
        powers.append(powers[-1][:, parent] * F[:, last] * jnp.sqrt(n / run))
    return powers[: degree + 1]
