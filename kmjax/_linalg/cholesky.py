"""What a Cholesky factor gives, with derivatives that never pass through the factorisation.

Each function takes a positive definite matrix `A` and its lower factor `L`. It computes with `L`
and differentiates in `A`, to any order and in either mode, and the compiler drops the rest.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import cho_solve, solve_triangular

from kmjax._runtime.policy import policy
from kmjax._runtime.transforms import full_precision

_BLOCKS = 8
_SMALLEST_BLOCK = 256
# With fewer columns than this, a solve only waits for the factor to be read.
_MANY_COLUMNS = 32


def factor(A: Array) -> Array:
    """`L`, which holds NaN if `A` is not positive definite."""
    # The transpose is the same matrix in LAPACK's layout, which saves a copy.
    return jax.lax.linalg.cholesky(A.T, symmetrize_input=False)


def solve(A: Array, L: Array, b: Array) -> Array:
    """`A^-1 b`."""
    by_factor = lambda _, b: cho_solve((L, True), b)
    return jax.lax.custom_linear_solve(lambda x: A @ x, b, by_factor, symmetric=True)


def forward(L: Array, B: Array) -> Array:
    """`L^-1 B`, also for stacks. On a CPU, matmuls do most of the work, as they use every core."""
    n = L.shape[-1]
    size = max(-(-n // _BLOCKS), _SMALLEST_BLOCK) if policy().steers_compiler else n
    if B.shape[-1] < _MANY_COLUMNS or n < 4 * size:
        return solve_triangular(L, B, lower=True)
    done = B[..., :0, :]
    for start in range(0, n, size):
        new = slice(start, start + size)
        rest = B[..., new, :] - L[..., new, :start] @ done
        done = jnp.concatenate([done, solve_triangular(L[..., new, new], rest, lower=True)], -2)
    return done


@jax.custom_jvp
def inverse(A: Array, L: Array) -> Array:
    """`A^-1`, grown from its last corner by matmuls, in a third of the work of `solve(A, L, I)`."""
    size = max(-(-len(L) // _BLOCKS), _SMALLEST_BLOCK)
    P = jnp.zeros_like(L)
    for start in reversed(range(0, len(L), size)):
        new, done = slice(start, start + size), slice(start + size, None)
        corner = L[new, new]
        W = solve_triangular(corner, jnp.eye(len(corner), dtype=L.dtype), lower=True)
        coupling = -W.T @ L.T[new, done]
        side = coupling @ P[done, done]
        rows = jnp.hstack([W.T @ W + side @ coupling.T, side])
        P = jax.lax.dynamic_update_slice(P, rows, (start, start))
        P = jax.lax.dynamic_update_slice(P, side.T, (start + len(corner), start))
    return P


@inverse.defjvp
@full_precision
def _inverse_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    P = inverse(*primals)
    return P, -P @ tangents[0] @ P


@jax.custom_jvp
def log_determinant(A: Array, L: Array) -> Array:
    """`log det A`."""
    return 2 * jnp.log(jnp.diagonal(L)).sum()


@log_determinant.defjvp
@full_precision
def _trace_formula(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    return log_determinant(*primals), jnp.sum(inverse(*primals) * tangents[0])


@jax.custom_jvp
def quadratic(A: Array, b: Array, solution: Array) -> Array:
    """`b' A^-1 b` summed over columns, given `solve`'s result. Its gradient needs no solve."""
    return jnp.sum(b * solution)


@quadratic.defjvp
@full_precision
def _quadratic_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    x, (dA, db, _) = primals[2], tangents
    outer = x * x.T if x.shape[1] == 1 else x @ x.T
    return quadratic(*primals), 2 * jnp.sum(x * db) - jnp.sum(outer * dA)
