"""The square root of a covariance matrix that may be singular."""

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.whitening import reciprocal
from kmjax._runtime.precision import epsilon
from kmjax._runtime.transforms import full_precision, safe_sqrt

# An eigenvalue errs by up to this many roundings of the largest, and of the matrix's own terms.
_EIGENVALUE_ERROR = 4


def _spectrum(C: Array, size: Array) -> tuple[Array, Array]:
    """The roots of the eigenvalues, with 0 for those that are round-off, and the eigenvectors."""
    values, vectors = jnp.linalg.eigh(C)
    rounding = _EIGENVALUE_ERROR * epsilon() * (values.max(initial=0) + size)
    # A negative eigenvalue shows how large the error of the matrix itself is.
    floor = jnp.maximum(rounding, -values.min(initial=0))
    return safe_sqrt(jnp.where(values <= floor, 0, values)), vectors


@jax.custom_jvp
def symmetric_root(C: Array, size: Array) -> Array:
    """The symmetric root of a matrix that is a difference of terms of this `size`.

    Unlike an eigenbasis, it has a derivative at repeated eigenvalues.
    """
    roots, V = _spectrum(C, size)
    return V * roots @ V.T


@symmetric_root.defjvp
@full_precision
def _root_derivative(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    roots, V = _spectrum(*primals)
    return V * roots @ V.T, V @ (V.T @ tangents[0] @ V * reciprocal(roots[:, None] + roots)) @ V.T
