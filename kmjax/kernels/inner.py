"""Kernels that are an inner product of finitely many features."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.special import matrix_root
from kmjax._runtime.holding import Held, hold_function
from kmjax._runtime.transforms import tangent_only
from kmjax.data.batches import Batch
from kmjax.data.points import vectors
from kmjax.kernel import Kernel
from kmjax.kernels.maps import map_points
from kmjax.params.domains import SEMIDEFINITE, hyperparameter, unwrap
from kmjax.plans.base import FEATURES, Plan, Traits
from kmjax.plans.features import Features


class FeatureMap(Kernel):
    """`<phi(s), phi(t)>`, where `phi` maps a point to a number, an array or a pytree of them."""

    phi: Held

    def __init__(self, phi: Callable[[Any], Any]):
        self.phi = hold_function(phi, "phi")

    def _plan(self) -> Plan:
        return _Dot(self.phi)


class _Dot(Features):
    """The inner product of the points, or of their images under `phi`."""

    phi: Held = None

    def embed(self, X: Batch) -> Array:
        return vectors(X if self.phi is None else map_points(self.phi, X))


class Linear(Kernel):
    """`s' M t`, for a symmetric positive semi-definite `matrix` M, by default the identity.

    M may be singular. It is a hyperparameter, which training keeps semi-definite.
    """

    matrix: Array | None = hyperparameter(SEMIDEFINITE, default=None)

    def __check_init__(self) -> None:
        shape = (0, 0) if self.matrix is None else unwrap(self.matrix).shape
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"Linear.matrix must be a square matrix, got shape {shape}.")

    def _plan(self) -> Plan:
        if self.matrix is None:
            return _Dot()
        matrix = (self.matrix + self.matrix.T) / 2
        return _Bilinear(matrix, matrix_root(matrix))


class _Bilinear(Plan):
    """`s' M t`, with its value from a root of M, to be symmetric, and its derivatives from M."""

    matrix: Array
    root: Array

    def embed(self, X: Batch) -> tuple[Array, Array]:
        X = vectors(X)
        if X.shape[1] != len(self.matrix):
            raise ValueError(
                f"Linear.matrix has shape {self.matrix.shape}, but the points have {X.shape[1]} "
                "coordinate(s). It needs a row and a column for each."
            )
        return X @ self.root, X

    def block(self, A: tuple[Array, Array], B: tuple[Array, Array]) -> Array:
        return jax.lax.stop_gradient(A[0] @ B[0].T) + tangent_only(A[1] @ self.matrix @ B[1].T)

    def diagonal(self, A: tuple[Array, Array]) -> Array:
        smooth = jnp.sum((A[1] @ self.matrix) * A[1], axis=1)
        return jax.lax.stop_gradient(jnp.sum(A[0] * A[0], axis=1)) + tangent_only(smooth)

    @property
    def traits(self) -> Traits:
        return FEATURES

    def features(self, A: tuple[Array, Array]) -> Array:
        return A[0]
