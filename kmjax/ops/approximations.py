"""Finite-feature approximations of kernels: random Fourier features, and Nystrom's."""

import dataclasses
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.monomials import MOST_FEATURES
from kmjax._linalg.whitening import whiten_matrix
from kmjax._runtime.checks import checked, require, require_finite
from kmjax._runtime.holding import Held, pin, release, require_key
from kmjax._runtime.limits import positive_integer, require_memory, require_size
from kmjax._runtime.policy import rows_per_tile
from kmjax._runtime.precision import Wide, callers_type, epsilon, in_working_precision
from kmjax._runtime.tiling import count, take, write_tiles
from kmjax.data.batches import Batch, as_batch, match
from kmjax.data.points import vectors
from kmjax.kernel import Kernel, WithSetUp, as_kernel, on_float64_plans, on_plans, set_up
from kmjax.kernels.bags import OverBags
from kmjax.kernels.seals import Seal, seal_field, sealed
from kmjax.ops.dense import features
from kmjax.ops.pivoting import factor_greedily
from kmjax.ops.solving import checked_noise
from kmjax.params.domains import number as as_number
from kmjax.params.domains import reference, unwrap
from kmjax.params.printing import call
from kmjax.plans.base import Plan, Traits
from kmjax.plans.combined import Combined
from kmjax.plans.features import Features
from kmjax.plans.mapped import Mapped
from kmjax.plans.weighted import Normalized, Weighted


def feature_number(num_features: int) -> int:
    """The argument `num_features`, checked."""
    number = positive_integer(num_features, "num_features")
    require_size(number, MOST_FEATURES, "num_features", "A few thousand usually serve.")
    return number


def require_room_for_features(points: int, number: int) -> None:
    """Refuse `number` random features of that many points, unless they fit in memory."""
    remedy = "Lower num_features, or use fewer points."
    require_memory((points, number), "The matrix of features", remedy, copies=2)


class RandomFeatures(Kernel):
    kernel: Kernel
    num_features: int = eqx.field(static=True)
    dim: int | None = eqx.field(static=True)
    key: Held = reference()
    seal: Seal | None = seal_field()

    def __repr__(self) -> str:
        return call("random_features", self.kernel, self.key, self.num_features)

    def _plan(self) -> Plan:
        return _Waves(self.kernel._plan(), self.num_features, self.dim, release(self.key))


class _Waves(Features):
    inner: Plan
    number: int = eqx.field(static=True)
    dim: int | None = eqx.field(static=True)
    key: Array

    def embed(self, X: Batch) -> Array:
        if (spectrum := self.inner.traits.spectrum) is None:
            raise TypeError(
                "random_features takes the built-in stationary kernels that have a known spectrum, "
                "and their sums, products, maps and weightings. km.nystrom approximates any kernel."
            )
        if self.dim is not None and self.dim != (found := vectors(X).shape[1]):
            raise ValueError(f"The features are for dim={self.dim}, but points have {found}.")
        require_room_for_features(count(X), self.number)
        pairs, odd = divmod(self.number, 2)
        draw, shift = jax.random.split(self.key)
        amplitudes, angles = spectrum(draw, pairs + odd, X)
        # An odd feature out has no partner, and a random phase in its place.
        phase = 2 * math.pi * jax.random.uniform(shift, dtype=jnp.float32)
        last = math.sqrt(2) * jnp.cos(angles[:, pairs:] + phase)
        waves = jnp.hstack([jnp.cos(angles[:, :pairs]), last, jnp.sin(angles[:, :pairs])])
        return waves * jnp.hstack([amplitudes, amplitudes[:, :pairs]]) / math.sqrt(pairs + odd)


def random_features(k: Kernel, key: Array, num_features: int, dim: int | None = None) -> Kernel:
    """An unbiased estimate of a stationary kernel by `num_features` random Fourier features.

    `k` may be built by any rule but `exp` and `polynomial`, and its hyperparameters stay trainable.
    `dim`, if given, is the number of coordinates that points must have.
    """
    number = feature_number(num_features)
    approximation = sealed(RandomFeatures(as_kernel(k), number, dim, pin(require_key(key))))
    if dim is not None:
        point = jnp.zeros((1, positive_integer(dim, "dim")))
        jax.eval_shape(lambda: features(approximation, point))
    return approximation


class Nystrom(WithSetUp):
    """`whitener` is the inverse root of the landmarks' Gram matrix, once it has been worked out."""

    kernel: Kernel
    landmarks: Held = reference()
    whitener: Wide[Array] | None = reference(default=None)
    seal: Seal | None = seal_field()

    def __repr__(self) -> str:
        return call("nystrom", self.kernel, rank=count(release(self.landmarks)))

    def _set_up(self) -> "Nystrom":
        if self.whitener is not None:
            return self
        kernel = set_up(self.kernel)
        return Nystrom(kernel, self.landmarks, _whitener(kernel, self.landmarks), self.seal)

    def _plan(self) -> Plan:
        done = self._set_up()
        assert done.whitener is not None
        whitener = in_working_precision(done.whitener.value)
        return OnLandmarks(done.kernel._plan(), release(done.landmarks), whitener)


@on_float64_plans
def _whitener(plan: Plan, landmarks: Batch) -> Wide[Array]:
    # The features have the caller's type, whose round-off would swamp a weaker direction.
    least = math.sqrt(max(count(landmarks), 10) * jnp.finfo(callers_type()).eps)
    Z = plan.embed(landmarks)
    return Wide(whiten_matrix(plan.block(Z, Z), lambda _: least)[0])


class OnLandmarks(Features):
    """The features `inner(x, landmarks) @ whitener`, whose kernel is never above `inner`."""

    inner: Plan
    landmarks: Batch
    whitener: Array

    @property
    def traits(self) -> Traits:
        return super().traits._replace(smooth=self.inner.traits.smooth)

    def embed(self, X: Batch) -> Array:
        shape = count(X), len(self.whitener)
        require_memory(shape, "The matrix of features", "Lower the rank, or use fewer points.")
        A, Z = self.inner.embed(match(X, self.landmarks)), self.inner.embed(self.landmarks)
        tile = lambda A: self.inner.block(A, Z) @ self.whitener
        return write_tiles(tile, A, rows_per_tile(len(self.whitener)))


def exact_plan(plan: Plan) -> Plan:
    """`plan` with the kernel that each `OnLandmarks` approximates in its place.

    It follows only the rules that keep order, so the result less `plan` is itself a kernel. If
    nothing is approximated, the result is `plan` itself.
    """
    if isinstance(plan, OnLandmarks):
        return exact_plan(plan.inner)
    if isinstance(plan, Combined):
        parts = tuple(map(exact_plan, plan.parts))
        is_same = all(map(operator.is_, parts, plan.parts))
        return plan if is_same else dataclasses.replace(plan, parts=parts)
    if isinstance(plan, Mapped | Weighted | OverBags) and not isinstance(plan, Normalized):
        inner = exact_plan(plan.inner)
        return plan if inner is plan.inner else dataclasses.replace(plan, inner=inner)
    return plan


@checked
def nystrom(k: Kernel, X: Any, rank: int) -> Kernel:
    """`k(s, Z) k(Z, Z)^+ k(Z, t)`, with up to `rank` points Z of `X` chosen by pivoted Cholesky.

    The points are chosen once, here. The hyperparameters of `k` stay trainable. A posterior adds
    what the approximation leaves out to its variances.
    """
    if not count(X := as_batch(X)):
        raise ValueError("nystrom needs at least one point.")
    rank = min(positive_integer(rank, "rank"), count(X))
    # The matrix, its eigenvectors, their workspace and the inverse root are held together.
    what = "The Gram matrix of the landmarks"
    require_memory((rank, rank), what, "Lower the rank.", copies=6, dtype=np.float64)
    return sealed(Nystrom(k, pin(_landmarks(as_kernel(k), X, rank))))


@on_plans
def _landmarks(plan: Plan, X: Batch, rank: int) -> Batch:
    A = plan.embed(X)
    require_finite(plan.diagonal(A), "The kernel")
    return take(X, factor_greedily(plan, A, rank)[1])


def choose(k: Kernel, X: Any, number: int, noise: Any = 0.0) -> Array:
    """The indices of `number` points of `X` that greedily maximise `det(gram + noise)`, in order.

    They are prototypes of the data, or with a Fisher kernel a D-optimal design. Each is the point
    of greatest posterior variance given those before it. To go beyond the rank of the Gram matrix,
    give a positive `noise`. It takes O(n number^2) time.

    Examples:
        >>> km.choose(km.RBF(), [0.0, 0.1, 1.0, 3.0], 3).tolist()
        [0, 3, 2]
    """
    if positive_integer(number, "number") > count(X := as_batch(X)):
        raise ValueError(f"choose cannot take {number} of {count(X)} points.")
    if np.ndim(unwrap(noise := as_number(noise))):
        raise ValueError("The noise of choose must be one variance, which all points share.")
    return _chosen(as_kernel(k), X, int(number), noise)


@on_float64_plans
def _chosen(plan: Plan, X: Batch, number: int, noise: Any) -> Array:
    A, noise = plan.embed(X), checked_noise(noise, count(X))
    require_finite(diagonal := plan.diagonal(A), "The kernel")
    factor, pivots, _ = factor_greedily(plan, A, number, noise)
    # What the earlier points leave of each pivot is resolved, unless it is near their round-off.
    explained = jnp.sum(jnp.triu(factor[:, pivots], 1) ** 2, axis=0)
    resolved = diagonal[pivots] + noise - explained > 16 * number * epsilon() * diagonal[pivots]
    require(
        resolved,
        "The Gram matrix plus noise has rank {} on these points, up to round-off, so nothing "
        "decides the choice of further ones. Raise the noise, or choose fewer.",
        jnp.argmin(resolved),
    )
    return pivots
