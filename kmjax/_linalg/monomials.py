"""The features of products and powers of kernels."""

import math

import jax.numpy as jnp
from jax import Array

from kmjax._runtime.limits import TooLarge, require_memory, require_size

# Features are indexed by 32-bit integers.
MOST_FEATURES = 2**31 - 1
# Each degree of a list of features is traced by itself, and this many take seconds to compile.
MOST_DEGREE = 64
_REMEDY = "That is too many to list. Use km.gram, or approximate the kernel with km.nystrom."


class TooManyFeatures(TooLarge, TypeError):
    """The features are finite in number, but too many for an array."""


def _listable(rows: int, width: int) -> int:
    require_size(width, MOST_FEATURES, "The number of features", _REMEDY, TooManyFeatures)
    require_memory((rows, width), "The matrix of features", _REMEDY)
    return width


def outer(F: Array, G: Array) -> Array:
    """The features of the product of two kernels with features `F` and `G`."""
    width = _listable(len(F), F.shape[1] * G.shape[1])
    return (F[:, :, None] * G[:, None, :]).reshape(len(F), width)


def monomials(F: Array, degree: int) -> list[Array]:
    """The features of the powers 0 to `degree` of `F @ F.T`, with each monomial listed once."""
    dim = F.shape[1]
    require_size(degree, MOST_DEGREE, "The degree of the features", _REMEDY, TooManyFeatures)
    _listable(len(F), math.comb(dim + degree - 1, degree) if dim else 0)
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
