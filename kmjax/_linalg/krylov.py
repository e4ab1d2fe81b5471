"""Solves and log-determinants of a positive definite matrix that is known by its products."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from matfree.decomp import tridiag_sym

from kmjax._linalg.special import polar
from kmjax._runtime.precision import epsilon, is_single

Product = Callable[[Array], Array]


class Preconditioner(NamedTuple):
    """R with `(R R')^-1 = L' L + diag(noise)`, as `R = diag(scale) (I + U diag(shrink - 1) U')`."""

    scale: Array
    basis: Array
    shrink: Array

    @staticmethod
    def build(factor: Array, noise: Array) -> "Preconditioner":
        scale = jax.lax.rsqrt(noise)
        basis, values, _ = jnp.linalg.svd(jnp.nan_to_num(factor * scale).T, full_matrices=False)
        return Preconditioner(scale, basis, jax.lax.rsqrt(1 + values**2))

    def _squeeze(self, V: Array, shrink: Array) -> Array:
        return V + self.basis @ ((shrink - 1)[:, None] * (self.basis.T @ V))

    def root(self, V: Array) -> Array:
        """`R V`"""
        return self.scale[:, None] * self._squeeze(V, self.shrink)

    def root_transposed(self, V: Array) -> Array:
        """`R' V`"""
        return self._squeeze(self.scale[:, None] * V, self.shrink)

    def colour(self, V: Array) -> Array:
        """`R'^-1 V`, which gives white noise the covariance `L' L + diag(noise)`."""
        return self._squeeze(V, 1 / self.shrink) / self.scale[:, None]

    def log_determinant(self) -> Array:
        """That of `L' L + diag(noise)`."""
        return -2 * (jnp.log(self.scale).sum() + jnp.log(self.shrink).sum())


def conjugate_gradients(
    multiply: Product, B: Array, R: Preconditioner, tolerance: float | None, max_steps: int
) -> tuple[Array, Array]:
    """The solution for each column of `B`, and the largest relative residual.

    The residual is measured afresh, as the one that the iteration carries drifts below the truth.
    If it misses `tolerance` the solution is NaN, in the solves behind a derivative too.
    """
    aim, limit = (1e-6, 1e-3) if is_single() else (1e-11, 1e-7)
    if tolerance is not None:
        aim, limit = tolerance / 2, tolerance

    def solve(multiply: Product, B: Array) -> tuple[Array, Array]:
        sizes, directions = polar(B.T)
        unit = directions.T
        precondition = lambda V: R.root(R.root_transposed(V))
        X, _ = jax.scipy.sparse.linalg.cg(
            multiply, unit, tol=0, atol=aim, maxiter=max_steps, M=precondition
        )
        residual = jnp.linalg.norm(unit - multiply(X), axis=0).max(initial=0)
        return X * sizes * jnp.where(residual <= limit, 1, jnp.nan), residual

    return jax.lax.custom_linear_solve(multiply, B, solve, symmetric=True, has_aux=True)


def lanczos_log_determinant(
    multiply: Product, R: Preconditioner, probes: Array, steps: int
) -> tuple[Array, Array]:
    """The stochastic Lanczos estimate from (n, p) sign `probes`, and whether `steps` sufficed.

    The preconditioner's part is exact, so only what it misses has sampling error.
    """
    n = len(probes)
    steps = min(steps, n)
    decompose = tridiag_sym(steps, reortho="none", custom_vjp=False)
    whitened = lambda v: R.root_transposed(multiply(R.root(v[:, None])))[:, 0]

    def quadrature(T: Array) -> Array:
        values, vectors = jnp.linalg.eigh(T)
        return n * vectors[0] ** 2 @ jnp.log(values)

    def estimate(probe: Array) -> Array:
        T = decompose(whitened, probe).J_small
        # A vanishing link means that the Krylov space is complete: what follows is round-off.
        live = jnp.cumprod(jnp.r_[True, jnp.diag(T, 1) > epsilon() ** 0.75]).astype(bool)
        T = jnp.where(live & live[:, None], T, jnp.eye(steps))
        early = steps if steps == n else steps - steps // 4
        return jnp.stack([quadrature(T), quadrature(T[:early, :early])])

    last, early = jax.vmap(estimate, 1, 1)(probes)
    sampling = last.std() / len(last) ** 0.5
    settled = jnp.abs(last.mean() - early.mean()) <= 0.5 * sampling + 100 * n * epsilon()
    return R.log_determinant() + last.mean(), settled


def with_trace_derivative(
    value: Array, multiply: Product, R: Preconditioner, probes: Array, *limits: Any
) -> Array:
    """The log-determinant `value`, given the derivative `tr(A^-1 dA)`, estimated without bias.

    `limits` are those of `conjugate_gradients`.
    """

    arrays, rest = eqx.partition(
        eqx.filter_closure_convert(lambda V: multiply(V), probes), eqx.is_array
    )
    product = lambda arrays, V: eqx.combine(arrays, rest)(V)

    @jax.custom_jvp
    def attach(arrays: Any, value: Array, R: Preconditioner, probes: Array) -> Array:
        return value

    @attach.defjvp
    def derivative(primals: Any, tangents: Any) -> tuple[Array, Array]:
        arrays, _, R, probes = primals
        with jax.default_matmul_precision("highest"):
            U, _ = conjugate_gradients(lambda V: product(arrays, V), R.colour(probes), R, *limits)
            V = R.root(probes)
            _, change = jax.jvp(lambda arrays: product(arrays, V), (arrays,), tangents[:1])
        return attach(*primals), jnp.sum(U * change) / V.shape[1]

    return attach(arrays, value, R, probes)
