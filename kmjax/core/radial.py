"""Kernels that are a profile of the Euclidean distance."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from kmjax.core.kernel import Kernel
from kmjax.core.parameters import POSITIVE, hyperparameter, per_coordinate, unwrap
from kmjax.core.points import coordinates
from kmjax.numerics.distances import Coordinates, squared_distances


class Radial(Kernel):
    """`profile(r^2)` with `r = norm((s - t) / lengthscale)`. A subclass defines `profile`."""

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)

    def profile(self, r2: Array) -> Array:
        """The kernel at squared distance `r2`, in units of the lengthscale."""
        raise NotImplementedError

    @property
    def isotropic(self) -> bool:
        return unwrap(self.lengthscale).ndim == 0

    def radial(self, squared_distance: Array) -> Array:
        return self.profile(squared_distance * self.lengthscale**-2)

    def embed(self, X: Any) -> Coordinates:
        A = coordinates(X)
        per_coordinate(self.lengthscale, A.high.shape[1], "lengthscale")
        return A

    def squares(self, A: Coordinates, B: Coordinates, exact: bool = False) -> Array:
        """The matrix of `r^2`: good enough for `profile` or, if `exact`, to a relative error."""
        return squared_distances(A, B, 1 / self.lengthscale, None if exact else self.profile)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return self.profile(self.squares(A, B))

    def diagonal(self, A: Coordinates) -> Array:
        return self.profile(jnp.where(jnp.isfinite(A.high).all(axis=1), 0.0, jnp.nan))


class SharedDistance(Radial):
    """An expression of isotropic kernels, prepared so that all its parts use one distance."""

    kernel: Kernel = None  # type: ignore[assignment]

    def prepare(self) -> Kernel:
        return self

    def profile(self, r2: Array) -> Array:
        return self.kernel.radial(r2)
