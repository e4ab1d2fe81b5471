"""Kernels that are an inner product of finitely many features."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.holding import hold_function
from kmjax.core.kernel import FeatureKernel, Kernel
from kmjax.core.parameters import SEMIDEFINITE, hyperparameter, unwrap
from kmjax.core.points import vectors
from kmjax.kernels.maps import map_points
from kmjax.numerics.special import matrix_root
from kmjax.numerics.transforms import tangent_only


class FeatureMap(FeatureKernel):
    """`<phi(s), phi(t)>`, where `phi` maps a point to a number, an array or a pytree of them."""

    phi: Any

    def __init__(self, phi: Callable[[Any], Any]):
        self.phi = hold_function(phi, "phi")

    def embed(self, X: Any) -> Array:
        return vectors(map_points(self.phi, X))


class Linear(FeatureKernel):
    """`s' M t`, for a symmetric positive semi-definite `matrix` M, by default the identity.

    M may be singular. It is a hyperparameter, which training keeps semi-definite.
    """

    matrix: Array | None = hyperparameter(SEMIDEFINITE, default=None)

    def __check_init__(self) -> None:
        shape = (0, 0) if self.matrix is None else unwrap(self.matrix).shape
        if len(shape) != 2 or shape[0] != shape[1]:
            raise ValueError(f"Linear.matrix must be a square matrix, got shape {shape}.")

    def prepare(self) -> Kernel:
        if self.matrix is None:
            return self
        matrix = (self.matrix + self.matrix.T) / 2
        return _Factored(matrix, matrix_root(matrix))

    def embed(self, X: Any) -> Array:
        return vectors(X)


class _Factored(Kernel):
    """`s' M t`, with its value from a root of M, to be symmetric, and its derivatives from M."""

    matrix: Array
    root: Array

    def embed(self, X: Any) -> tuple[Array, Array]:
        X = vectors(X)
        if X.shape[1] != len(self.matrix):
            raise ValueError(
                f"Linear.matrix has shape {self.matrix.shape}, but the points have {X.shape[1]} "
                "coordinate(s). It needs a row and a column for each."
            )
        return X @ self.root, X

    def block(self, A: Any, B: Any) -> Array:
        return jax.lax.stop_gradient(A[0] @ B[0].T) + tangent_only(A[1] @ self.matrix @ B[1].T)

    def diagonal(self, A: Any) -> Array:
        smooth = jnp.sum((A[1] @ self.matrix) * A[1], axis=1)
        return jax.lax.stop_gradient(jnp.sum(A[0] * A[0], axis=1)) + tangent_only(smooth)

    @property
    def finite(self) -> bool:
        return True

    def features(self, A: Any) -> Array:
        return A[0]
