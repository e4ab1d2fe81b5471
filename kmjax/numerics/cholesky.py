"""What a Cholesky factor gives, with derivatives that never pass through the factorisation.

Each function takes a positive definite matrix `A` and its lower factor `L`. It computes with `L`
and differentiates in `A`, to any order and in either mode, and the compiler drops the rest.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular


def solve(A: Array, L: Array, b: Array) -> Array:
    """`A^-1 b`."""
    by_factor = lambda _, b: cho_solve((L, True), b)
    return jax.lax.custom_linear_solve(lambda x: A @ x, b, by_factor, symmetric=True)


@jax.custom_jvp
def inverse(A: Array, L: Array) -> Array:
    """`A^-1`."""
    W = solve_triangular(L, jnp.eye(len(L)), lower=True)
    return W.T @ W


@inverse.defjvp
def _inverse_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    P = inverse(*primals)
    return P, -P @ tangents[0] @ P


@jax.custom_jvp
def log_determinant(A: Array, L: Array) -> Array:
    """`log det A`."""
    return 2 * jnp.log(jnp.diagonal(L)).sum()


@log_determinant.defjvp
def _trace_formula(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return log_determinant(*primals), jnp.sum(inverse(*primals) * tangents[0])
