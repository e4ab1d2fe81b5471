"""Plans of kernels of the difference of two points, and among them of its Euclidean length."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from kmjax._linalg.arithmetic import Scaled
from kmjax._linalg.distances import Coordinates, reduce_coordinates, squared_distances
from kmjax._runtime.checks import require
from kmjax._runtime.limits import require_memory
from kmjax._runtime.precision import USE_X64, epsilon
from kmjax._runtime.transforms import computed_once, nan_unless
from kmjax.data.batches import Batch
from kmjax.data.points import coordinates
from kmjax.params.domains import per_coordinate
from kmjax.plans.base import Plan, Traits, Waves

# Rounding may move the angle of a typical random wave by this many radians.
_PHASE_ERROR = 1e-2


class Stationary(Plan):
    """A function of `s - t` that is 1 at 0."""

    @property
    def traits(self) -> Traits:
        return Traits(stationary=True)

    def embed(self, X: Batch) -> Coordinates:
        A = coordinates(X)
        for field in dataclasses.fields(self):
            if field.name in ("lengthscale", "period", "frequency"):
                per_coordinate(getattr(self, field.name), A.high.shape[1], field.name)
        return computed_once(A)

    def diagonal(self, A: Coordinates) -> Array:
        return ones_where_finite(A)

    def normalized(self) -> Plan:
        return self

    def frequencies(self, key: Array, shape: tuple[int, int]) -> Array:
        """Rows drawn from the spectral measure, if the traits name `waves` as the spectrum.

        The draws are made in float32, so that a key gives the same waves in either precision.
        """
        raise NotImplementedError

    def waves(self, key: Array, number: int, X: Batch) -> Waves:
        points = self.embed(X).high
        shape = number, points.shape[1]
        require_memory(shape, "The matrix of frequencies", "Lower num_features.", copies=2)
        frequencies = self.frequencies(key, shape)
        typical = jnp.nan_to_num(jnp.abs(points)) @ jnp.median(jnp.abs(frequencies), axis=0)
        require(
            typical * epsilon() < _PHASE_ERROR,
            "The points lie {:.2g} lengthscales from the origin, where rounding scrambles the "
            f"phases of random features. {USE_X64}, or subtract an offset from the data.",
            typical.max(initial=0),
        )
        return Waves(jnp.ones((1, number)), points @ frequencies.T)


def ones_where_finite(A: Coordinates) -> Array:
    """1 for each point, or NaN if it is not finite."""
    return nan_unless(jnp.isfinite(A.high).all(axis=1)).astype(A.high.dtype)


class PositiveStationary(Stationary):
    """A stationary kernel given by its logarithm. A subclass defines `logs`."""

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        """The log of the block, to a relative error also where it is near 0."""
        raise NotImplementedError

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return jnp.exp(self.logs(A, B))

    def log_block(self, A: Coordinates, B: Coordinates) -> Scaled:
        return Scaled.exp(self.logs(A, B))

    def squared_distances(self, A: Coordinates, B: Coordinates) -> Array:
        return -2 * jnp.expm1(self.logs(A, B))


class Radial(PositiveStationary):
    """`profile(r^2)` with `r = norm((s - t) / lengthscale)`. A subclass defines `log_profile`.

    The profile must be convex and decreasing in `r^2`: the guard on fast distances relies on it.
    """

    lengthscale: Array

    @property
    def traits(self) -> Traits:
        profile = self.unscaled_profile if self.lengthscale.ndim == 0 else None
        return Traits(stationary=True, profile=profile, spectrum=self.waves)

    def log_profile(self, r2: Array) -> Array:
        """The log of `profile`, to a relative error."""
        raise NotImplementedError

    def profile(self, r2: Array) -> Array:
        """The kernel at squared distance `r2`, in units of the lengthscale."""
        return jnp.exp(self.log_profile(r2))

    def unscaled_profile(self, squares: Array) -> Array:
        """`profile` at a squared distance in the points' own units, for a single lengthscale."""
        return self.profile(squares * self.lengthscale**-2)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return self.profile(squared_distances(A, B, 1 / self.lengthscale, self.profile))

    def logs(self, A: Coordinates, B: Coordinates) -> Array:
        return self.log_profile(squared_distances(A, B, 1 / self.lengthscale))


class Separable(Stationary):
    """A product over the coordinates. A subclass defines `operands` and `drop`."""

    def operands(self, A: Coordinates, B: Coordinates) -> tuple[Any, ...]:
        """The two batches whose differences `drop` takes, then its per-coordinate parameters."""
        raise NotImplementedError

    def drop(self, u: Array, *params: Array) -> Array:
        """One less the factor of a coordinate, to a relative error also where it is near 0."""
        raise NotImplementedError

    def factor(self, u: Array, *params: Array) -> Array:
        return 1 - self.drop(u, *params)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        return reduce_coordinates(self.factor, *self.operands(A, B), product=True)

    def squared_distances(self, A: Coordinates, B: Coordinates) -> Array:
        term: Callable[..., Array] = lambda *args: jnp.log1p(-jnp.minimum(self.drop(*args), 0.5))
        log = reduce_coordinates(term, *self.operands(A, B))
        return 2 * jnp.where(log > -0.5, -jnp.expm1(log), 1 - self.block(A, B))
