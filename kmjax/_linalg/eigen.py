"""Eigenvectors of stacks of semi-definite matrices, whose derivatives stay finite."""

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._runtime.precision import in_float64
from kmjax._runtime.transforms import full_precision

# Eigenvalues within this many roundings of the largest are taken as equal.
_SAME_EIGENVALUE = 16


@in_float64
def eigenvectors(C: Array) -> tuple[Array, Array]:
    """The eigenvalues, and the eigenvectors as columns. There are no derivatives.

    In float32, the vectors of close eigenvalues would be wrong by a percent.
    """
    return jnp.linalg.eigh(jax.lax.stop_gradient(jnp.nan_to_num(C)), symmetrize_input=False)


@jax.custom_jvp
def moving_eigenvectors(C: Array, vectors: Array) -> Array:
    """`vectors`, which are those of `C`, with their derivatives in `C`.

    Vectors that share an eigenvalue, as those of a null space do, do not turn into each other.
    """
    return vectors


@moving_eigenvectors.defjvp
@full_precision
def _turning(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    C, V = primals[0], moving_eigenvectors(*primals)
    values = jnp.sum(V * (C @ V), axis=-2)
    gaps = values[..., None, :] - values[..., None]
    rounding = float(jnp.finfo(C.dtype).eps) * values.max(axis=-1)[..., None, None]
    is_apart = jnp.abs(gaps) > _SAME_EIGENVALUE * rounding
    return V, V @ (
        V.mT @ tangents[0] @ V * is_apart / jnp.where(is_apart, gaps, jnp.ones_like(gaps))
    )
