"""Linear systems in a Gram matrix that is never held."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh

from kmjax._linalg import krylov
from kmjax._runtime.checks import require, require_finite
from kmjax._runtime.devices import gathered
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import USE_X64, epsilon, is_single
from kmjax._runtime.tiling import count
from kmjax._runtime.transforms import detached
from kmjax.data.batches import Batch, as_batch
from kmjax.data.labels import require_same_index
from kmjax.data.points import vectors
from kmjax.kernel import Kernel, as_kernel, on_plans
from kmjax.ops.pivoting import factor_greedily
from kmjax.ops.products import as_columns, multiply, shaped_like
from kmjax.params.domains import number, require_domains, unwrap
from kmjax.plans.base import Embedding, Plan


@dataclasses.dataclass(frozen=True)
class Iterative:
    """Settings of the matrix-free method: conjugate gradients, and Lanczos for log-determinants.

    Attributes:
        tolerance: the relative residual that a solve must reach. By default it aims for 1e-11 and
            accepts 1e-7 in float64, and aims for 1e-6 and accepts 1e-3 in float32.
        max_steps: the most conjugate-gradient steps in one solve.
        rank: that of the pivoted Cholesky preconditioner, which takes `n * rank` floats.
        probes: the number of random vectors behind a log-determinant and its gradient.
        lanczos_steps: the number of products with each of them.
        seed: the seed of those vectors.
    """

    tolerance: float | None = None
    max_steps: int = 1000
    rank: int = 256
    probes: int = 16
    lanczos_steps: int = 40
    seed: int = 0

    def __post_init__(self) -> None:
        for name, least in ("max_steps", 1), ("rank", 1), ("probes", 2), ("lanczos_steps", 4):
            if not isinstance(value := getattr(self, name), int) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
        if self.tolerance is not None and not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must lie between 0 and 1, got {self.tolerance}.")


def masked(noise: Array) -> tuple[Array, Array]:
    """0 for a point that an infinite noise masks and else 1, and the noise with 1 at those."""
    kept = jnp.isfinite(noise)
    return kept.astype(noise.dtype), jnp.where(kept, noise, 1)


class MatrixFree(eqx.Module):
    """`gram + diag(noise)` for a plan on an embedded batch, with its preconditioner.

    A masked point has the row and the column of the identity, and 0 in every solution.
    """

    plan: Plan
    points: Embedding
    noise: Array
    preconditioner: krylov.Preconditioner
    settings: Iterative = eqx.field(static=True)

    @staticmethod
    def build(plan: Plan, points: Embedding, noise: Array, settings: Iterative) -> "MatrixFree":
        factor, _, left = factor_greedily(plan, points, settings.rank)
        floor = left.mean() + epsilon() * jnp.sum(factor**2, axis=0).max()
        noise = jnp.broadcast_to(noise, len(left))
        kept, finite = masked(jax.lax.stop_gradient(noise))
        preconditioner = krylov.Preconditioner.build(factor * kept[None], finite + kept * floor)
        return MatrixFree(plan, points, noise, preconditioner, settings)

    def multiply(self, V: Array, mapped: bool = False) -> Array:
        kept, noise = masked(self.noise[:, None])
        return kept * multiply(self.plan, self.points, self.points, kept * V, mapped) + noise * V

    def attempt(self, B: Array) -> tuple[Array, Array]:
        """The solution for the columns of `B`, or NaN, and the residual. Safe inside a loop."""
        limits = self.settings.tolerance, self.settings.max_steps
        kept, _ = masked(self.noise[:, None])
        X, residual = krylov.conjugate_gradients(
            self.multiply, kept * B, self.preconditioner, *limits
        )
        return kept * X, residual

    def solve(self, B: Array) -> Array:
        """The solution for the columns of `B`."""
        solution, residual = self.attempt(B)
        message = "Conjugate gradients stopped at a relative residual of {:.2g}. "
        require(jnp.isfinite(solution), message + unconverged(), residual)
        return solution

    def log_determinant(self) -> Array:
        """A stochastic estimate, whose derivatives are estimated from the same probes."""
        R, settings = self.preconditioner, self.settings
        shape = (count(self.points), settings.probes)
        basis = (*shape, min(settings.lanczos_steps, shape[0]))
        require_memory(basis, "The Lanczos basis", "Lower probes or lanczos_steps in km.Iterative.")
        signs = jax.random.rademacher(jax.random.key(settings.seed), shape, self.noise.dtype)
        still = detached(self)
        value, settled = krylov.lanczos_log_determinant(
            lambda v: still.multiply(v, mapped=True), R, signs, settings.lanczos_steps
        )
        require(
            settled,
            f"The log-determinant has not settled after {settings.lanczos_steps} Lanczos steps. "
            "Raise the noise, or lanczos_steps or rank in km.Iterative.",
        )
        limits = settings.tolerance, settings.max_steps
        return krylov.with_trace_derivative(value, self.multiply, R, signs, *limits)


def unconverged() -> str:
    """What to say of a solve that missed its tolerance."""
    message = (
        "The solve did not converge, as the system is too ill-conditioned. Raise the noise, or "
        "max_steps or rank in km.Iterative."
    )
    return f"{message} {USE_X64}: float32 may be unable to get closer." if is_single() else message


def checked_noise(noise: Any, n: int) -> Array:
    """A noise argument, checked to be one variance or n of them."""
    require_domains(noise)
    noise = unwrap(noise)
    if noise.shape not in ((), (n,)):
        raise ValueError(f"noise must be one variance or {n}, one per point, got {noise.shape}.")
    if not noise.ndim:
        require(noise != jnp.inf, "noise is infinite. To mask points, give one noise per point.")
    require(noise >= 0, "noise is a variance and must be non-negative, got {}.", noise.min())
    return noise


def solve(
    k: Kernel,
    X: Any,
    b: Any,
    noise: Any,
    *,
    method: Iterative | None = None,
    mesh: Mesh | None = None,
) -> Array:
    """`(gram(k, X) + noise * I)^-1 b` by preconditioned conjugate gradients, in linear memory.

    `b` has shape (n,) or (n, c), and `noise` is one variance or one per point. Derivatives come
    from a second solve, not from the iterations. It is an error if the solve does not converge.
    """
    require_same_index(X=X, b=b, noise=noise)
    X = as_batch(X)
    b = as_columns(b, X, "b")
    solution = _solve(as_kernel(k), X, b, number(noise), method or Iterative(), mesh=mesh)
    return gathered(solution, mesh)


@on_plans
def _solve(plan: Plan, X: Batch, b: Batch, noise: Any, method: Iterative) -> Array:
    B = vectors(b)
    if not len(B):
        return shaped_like(B, b)
    A = plan.embed(X)
    require_finite(B, "b")
    require_finite(plan.diagonal(A), "The kernel")
    system = MatrixFree.build(plan, A, checked_noise(noise, len(B)), method)
    return shaped_like(system.solve(B), b)
