"""Inducing points: a few points through whose values a Gaussian process sees all its data."""

import numbers
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from kmjax._runtime.checks import require_finite
from kmjax._runtime.holding import Held, hold, release
from kmjax._runtime.limits import positive_integer, require_memory
from kmjax._runtime.precision import floats
from kmjax._runtime.tiling import count, take
from kmjax._runtime.transforms import concrete
from kmjax.data.batches import Batch, as_batch, match
from kmjax.data.fields import holds_one_array
from kmjax.gp.predictors import Predictor
from kmjax.gp.systems import System
from kmjax.ops.approximations import OnLandmarks
from kmjax.params.domains import Mark, require_domains, unwrap
from kmjax.plans.base import Plan

# Each inducing value has this share of its variance, times their number, as a noise of its own. The
# bound stays a bound, and stays smooth where points meet.
_JITTER = 1e-12
# To choose m points, the best of so many candidates is taken m times, on a sample of so many rows.
_CANDIDATES, _SAMPLED_PER_POINT, _LEAST_SAMPLED = 8, 16, 2048


class Inducing(eqx.Module):
    """The `method` of Titsias: a lower bound on the evidence and its posterior, in O(n m^2) time.

    `Z` is a batch of m points, whose floats are hyperparameters: put this object among the
    parameters of `fit` to train them. Or it is the number m, and that many of the data's points are
    taken. They are spread out by k-means++ whatever the kernel is, so the bound stays smooth in it.

    Examples:
        >>> X = np.linspace(0, 5, 200)
        >>> posterior = km.regress(km.RBF(), X, np.sin(X), 0.01, method=km.Inducing(10))
        >>> round(float(posterior.mean([1.5])[0]), 2)
        1.0
    """

    points: Held
    number: int | None = eqx.field(static=True)

    def __init__(self, Z: Any):
        if isinstance(Z, numbers.Integral):
            self.points, self.number = None, positive_integer(int(Z), "The number of points")
            return
        if not count(batch := as_batch(release(unwrap(Z)))):
            raise ValueError("Inducing needs at least one point.")
        self.points, self.number = Z if isinstance(Z, Mark) else hold(_as_arrays(batch)), None


def _as_arrays(batch: Batch) -> Batch:
    """A batch with bare arrays as its fields, which an optimiser can move."""

    def bare(field: Any) -> Any:
        (array,) = jax.tree.leaves(field)
        return array if isinstance(array, jax.core.Tracer) else concrete(array)

    return jax.tree.map(bare, batch, is_leaf=holds_one_array)


class Summary(NamedTuple):
    """The inducing points, and the inverse root of their Gram matrix."""

    points: Batch
    whitener: Array

    def of(self, plan: Plan) -> Plan:
        """The part of a kernel that the values at these points explain."""
        return OnLandmarks(plan, self.points, self.whitener)


class Sparse(System):
    """The `system` of the part of a kernel that a `summary` explains.

    Titsias's bound pays for the variance that this leaves `unexplained` at each point.
    """

    def __init__(self, system: System, summary: Summary, unexplained: Array):
        self.system, self.summary, self.unexplained = system, summary, unexplained

    def log_evidence(self) -> Array:
        return self.system.log_evidence() - jnp.vdot(self.system.precisions(), self.unexplained) / 2

    def predictor(self) -> Predictor:
        return self.system.predictor()


def summarise(plan: Plan, X: Batch, method: Inducing) -> Summary:
    """The inducing points for the data `X`, inside an operation."""
    require_domains(method)
    if method.number is None:
        Z = match(as_batch(release(unwrap(method.points))), X)
    else:
        Z = X if method.number >= count(X) else take(X, _spread_rows(X, method.number))
    m = count(Z)
    require_memory((m, m), "The Gram matrix of the inducing points", "Use fewer.", copies=6)
    A = plan.embed(Z)
    require_finite(variances := plan.diagonal(A), "The kernel at the inducing points")
    jitter = jnp.where(variances > 0, m * _JITTER * variances, 1)
    factor = jnp.linalg.cholesky(plan.block(A, A) + jnp.diag(jitter))
    return Summary(Z, solve_triangular(factor, jnp.eye(m), lower=True).T)


def _spread_rows(X: Batch, number: int) -> Array:
    """The rows that greedy k-means++ picks, by the standardised numbers that the points hold."""
    rng, size = np.random.default_rng(0), max(_SAMPLED_PER_POINT * number, _LEAST_SAMPLED)
    rows = rng.choice(count(X), min(size, count(X)), replace=False)
    parts = [floats(x).reshape(len(rows), -1) for x in jax.tree.leaves(take(X, rows))]
    V = jax.lax.stop_gradient(jnp.nan_to_num(jnp.hstack(parts)))
    V = jnp.nan_to_num(jax.nn.standardize(V - V[:1], axis=0, epsilon=1e-300))
    norms = jnp.sum(V**2, axis=1)

    def pick(gaps: Array, draws: Array) -> tuple[Array, Array]:
        totals = jnp.cumsum(gaps)
        candidates = jnp.searchsorted(totals, draws * totals[-1], method="compare_all")
        squares = norms[candidates, None] + norms[None] - 2 * V[candidates] @ V.T
        after = jnp.clip(squares, 0, gaps[None])
        best = jnp.argmin(after.sum(axis=1))
        return after[best], candidates[best]

    farthest = jnp.full(len(rows), 4 * norms.max() + 1)
    draws = jnp.asarray(rng.random((number, _CANDIDATES)))
    return jnp.asarray(rows)[jax.lax.scan(pick, farthest, draws)[1]]
