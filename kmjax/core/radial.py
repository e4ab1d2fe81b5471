"""Kernels of the difference of two points, and among them those of its Euclidean length."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from kmjax.core.batches import Wide
from kmjax.core.kernel import Kernel
from kmjax.core.parameters import POSITIVE, hyperparameter, per_coordinate, unwrap
from kmjax.core.points import coordinates
from kmjax.numerics.arithmetic import Scaled
from kmjax.numerics.distances import Coordinates, squared_distances


class Stationary(Kernel):
    """A function of `s - t` that is 1 at 0."""

    def embed(self, X: Any) -> Coordinates:
        A = coordinates(X)
        for field in dataclasses.fields(self):
            if field.name in ("lengthscale", "period", "frequency"):
                per_coordinate(getattr(self, field.name), A.high.shape[1], field.name)
        return A

    def diagonal(self, A: Coordinates) -> Array:
        return jnp.where(jnp.isfinite(A.high).all(axis=1), 1, jnp.nan).astype(A.high.dtype)

    def unit_diagonal(self) -> Kernel | None:
        return self


class PositiveStationary(Stationary):
    """A stationary kernel given by its logarithm. A subclass defines `logs`."""

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        """The log of the block, to a relative error also where it is near 0."""
        raise NotImplementedError

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return jnp.exp(self.logs(A, B))

    def log_block(self, A: Coordinates, B: Coordinates) -> Scaled:
        return Scaled.exp(self.logs(A, B))

    def gaps(self, A: Coordinates, B: Coordinates) -> Array:
        return -2 * jnp.expm1(self.logs(A, B))


class Radial(PositiveStationary):
    """`profile(r^2)` with `r = norm((s - t) / lengthscale)`. A subclass defines `log_profile`.

    The profile must be convex and decreasing in `r^2`: the guard on fast distances relies on it.
    """

    lengthscale: Array = hyperparameter(POSITIVE, default=1.0)

    def log_profile(self, r2: Array) -> Array:
        """The log of `profile`, to a relative error."""
        raise NotImplementedError

    def profile(self, r2: Array) -> Array:
        """The kernel at squared distance `r2`, in units of the lengthscale."""
        return jnp.exp(self.log_profile(r2))

    @property
    def isotropic(self) -> bool:
        return unwrap(self.lengthscale).ndim == 0

    def radial(self, squared_distance: Array) -> Array:
        return self.profile(squared_distance * self.lengthscale**-2)

    def squares(self, A: Coordinates, B: Coordinates, exact: bool = False) -> Array:
        """The matrix of `r^2`: good enough for `profile` or, if `exact`, to a relative error."""
        return squared_distances(A, B, 1 / self.lengthscale, None if exact else self.profile)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return self.profile(self.squares(A, B))

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        return self.log_profile(self.squares(A, B, exact=True))


class SharedDistance(Kernel):
    """A prepared expression of isotropic kernels, whose blocks all use one distance."""

    kernel: Kernel

    def __repr__(self) -> str:
        return f"({self.kernel!r})"

    def prepare(self) -> Kernel:
        return self

    def embed(self, X: Any) -> Coordinates:
        return coordinates(X)

    @property
    def isotropic(self) -> bool:
        return True

    def radial(self, squared_distance: Array) -> Array:
        return self.kernel.radial(squared_distance)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return self.radial(squared_distances(A, B, jnp.ones(()), self.radial))

    def diagonal(self, A: Coordinates) -> Array:
        return self.radial(jnp.zeros(1)) * jnp.where(jnp.isfinite(A.high).all(axis=1), 1, jnp.nan)

    def log_block(self, A: Coordinates, B: Coordinates) -> Scaled:
        return self.kernel.log_block(self._apart(A), self._apart(B))

    def log_diagonal(self, A: Coordinates) -> Scaled:
        return self.kernel.log_diagonal(self._apart(A))

    def gaps(self, A: Coordinates, B: Coordinates) -> Array:
        return self.kernel.gaps(self._apart(A), self._apart(B))

    def _apart(self, A: Coordinates) -> Any:
        return self.kernel.embed(Wide(*A))
