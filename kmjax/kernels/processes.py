"""Kernels that are not stationary: Brownian motion, wide networks and change points."""

import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._linalg.arithmetic import Scaled, Separation
from kmjax._linalg.distances import Coordinates, difference, reduce_coordinates, row_distances
from kmjax._linalg.special import magnitude, polar
from kmjax._runtime.checks import require
from kmjax._runtime.holding import release
from kmjax._runtime.precision import USE_X64, epsilon, is_single
from kmjax._runtime.tiling import pairwise, take
from kmjax._runtime.transforms import computed_once, nan_unless, safe_sqrt, tangent_only
from kmjax.data.batches import Batch
from kmjax.data.points import coordinates, vectors
from kmjax.kernel import Kernel, as_kernel
from kmjax.kernels.digits import WithDigits, digits_of, has_digits, high_and_low
from kmjax.kernels.radial import require_order, require_single
from kmjax.params.domains import POSITIVE, REAL, hyperparameter
from kmjax.params.printing import call
from kmjax.plans.base import Embedding, Plan, Traits
from kmjax.plans.combined import Sum
from kmjax.plans.weighted import Weighted

# A change point without its digits is refused where floats are this share of its width apart.
_COARSEST_SPACING = 0.1


class Brownian(Kernel):
    """`min(s, t)`: Brownian motion from 0, multiplied over the coordinates.

    Negative times follow a second, independent motion, so the kernel is 0 across the origin.
    """

    def _plan(self) -> Plan:
        return _Brownian()


class _Brownian(Plan):
    @property
    def traits(self) -> Traits:
        return Traits(smooth=False)

    def embed(self, X: Batch) -> Coordinates:
        return computed_once(coordinates(X))

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        def entry(s: Array, t: Array) -> Array:
            same_side = jnp.sign(s) * jnp.sign(t) >= 0
            return jnp.prod(same_side * jnp.minimum(magnitude(s), magnitude(t)))

        return pairwise(entry, A.high, B.high)

    def squared_distances(self, A: Coordinates, B: Coordinates) -> Array:
        def along(i: int) -> Separation:
            a, b = take(A, (slice(None), i, None)), take(B, (None, slice(None), i))
            return Separation(magnitude(a.high), magnitude(b.high), magnitude(difference(a, b)))

        sheet = functools.reduce(operator.mul, map(along, range(A.high.shape[1])))
        return sheet.unless_far(self.block(A, B))


class ArcCosine(Kernel):
    """`2 E[f(w's) f(w't)]` for standard Normal weights w: an infinitely wide hidden layer.

    The activation f is the step for `order` 0, the rectifier for 1, and its square for 2. The
    kernel is 0 at the origin. For a bias, append a constant coordinate with `warp`.
    """

    order: int = eqx.field(
        default=1, static=True, converter=lambda order: require_order(order, 2, "ArcCosine.order")
    )

    def _plan(self) -> Plan:
        return _Homogeneous(_Angular(self.order), self.order)


class _Homogeneous(Weighted):
    order: int = eqx.field(static=True)

    def weights(self, X: Batch, A: Embedding) -> Scaled:
        norm = polar(vectors(X))[0]
        return Scaled(jnp.sign(norm) * norm**self.order, jnp.zeros_like(norm))


class _Angular(Plan):
    """The arc-cosine kernel of the points' directions."""

    order: int = eqx.field(static=True)

    def embed(self, X: Batch) -> Array:
        norm, unit = polar(vectors(X))
        return computed_once(jnp.where(norm[:, None] == 0, jnp.eye(1, unit.shape[1]), unit))

    def _chords(self, A: Array, B: Array) -> tuple[Array, Array]:
        """The squared distances to each direction and to its opposite."""
        near = row_distances(A, B)
        if self.order:  # these are flat at opposite points, where the subtraction cancels
            return near, 4 - near
        return near, reduce_coordinates(jnp.square, Coordinates(A), Coordinates(-B))

    def block(self, A: Array, B: Array) -> Array:
        return _arc_cosine(self.order, *self._chords(A, B))

    def diagonal(self, A: Array) -> Array:
        return jnp.full(len(A), (1.0, 1.0, 3.0)[self.order]) * nan_unless(
            jnp.isfinite(A).all(axis=1)
        )

    def squared_distances(self, A: Array, B: Array) -> Array:
        chords = self._chords(A, B)
        value = jax.lax.stop_gradient(_arc_drop(self.order, *chords))
        return 2 * (value - tangent_only(_arc_cosine(self.order, *chords)))

    @property
    def traits(self) -> Traits:
        return Traits(smooth=self.order > 0)


def _arc_drop(order: int, near: Array, far: Array) -> Array:
    """How far the angular kernel lies below its peak, given the two squared chords."""
    a, b = safe_sqrt(near), safe_sqrt(far)
    angle, sin, cos = 2 * jnp.arctan2(a, b), a * b / 2, (far - near) / 4
    if order == 0:
        return angle / math.pi
    if order == 1:
        return near / 2 - (sin - angle * cos) / math.pi
    return 2 * sin**2 - (3 * sin * cos - angle * (1 + 2 * cos**2)) / math.pi


def _arc_cosine(order: int, near: Array, far: Array) -> Array:
    value = lambda near, far: (1, 1, 3)[order] - _arc_drop(order, near, far)
    if not order:
        return value(near, far)

    # The slope in the cosine is the kernel of the order below, which no square root spoils.
    def jvp(chords: tuple[Array, Array], moves: tuple[Array, Array]) -> tuple[Array, Array]:
        slope = order**2 * _arc_cosine(order - 1, *chords)
        return smooth(*chords), slope * (moves[1] - moves[0]) / 4

    smooth = jax.custom_jvp(value)
    smooth.defjvp(jvp)
    return smooth(near, far)


class ChangePoint(WithDigits):
    before: Kernel
    after: Kernel
    column: int | None = eqx.field(static=True)
    location: Array = hyperparameter(REAL)
    width: Array = hyperparameter(POSITIVE)

    def __check_init__(self) -> None:
        require_single(self, "location")
        require_single(self, "width")
        # The location is often far larger than the width, so its digits pass through `jit` too.
        object.__setattr__(self, "digits", digits_of(self.location) if is_single() else None)

    def __repr__(self) -> str:
        column = {} if self.column is None else {"column": self.column}
        return call("change_point", self.before, self.after, self.location, self.width, **column)

    def _fine_value(self) -> Any:
        return self.location

    def exact_location(self) -> Any:
        """`location` with its mark, and with the digits that a float32 copy has lost."""
        if self.digits is None:
            return self.location
        high, low = np.asarray(release(self.digits.value), np.float64)
        is_copy = lambda x: x.dtype == np.float32 and x == high
        return jax.tree.map(lambda x: np.asarray(high + low) if is_copy(x) else x, self.location)

    def _plan(self) -> Plan:
        is_fine = jnp.abs(self.location) * epsilon() <= _COARSEST_SPACING * self.width
        require(
            is_fine | has_digits(self.location, self.digits),
            "change_point's location {:.10g} is rounded too coarsely for its width of {:.3g}. "
            f"Subtract an offset from it and from the data. {USE_X64 if is_single() else ''}",
            self.location,
            self.width,
        )
        location = high_and_low(self.location, self.digits)
        gate = lambda k, slope: _Gate(k._plan(), location, slope / self.width, self.column)
        return Sum((gate(self.before, -1), gate(self.after, 1)))


class _Gate(Weighted):
    location: Coordinates
    slope: Array
    column: int | None = eqx.field(static=True)

    def weights(self, X: Batch, A: Embedding) -> Scaled:
        u = difference(coordinates(X), self.location)
        dim = u.shape[1]
        if dim != 1 if self.column is None else not -dim <= self.column < dim:
            raise ValueError(
                f"change_point has column={self.column}, and the points have {dim} coordinates. "
                "Give the one along which the change happens."
            )
        return Scaled.exp(jax.nn.log_sigmoid(u[:, self.column or 0] * self.slope))


def change_point(
    before: Kernel, after: Kernel, location: Any, width: Any = 1.0, *, column: int | None = None
) -> Kernel:
    """`weight(before, 1 - g) + weight(after, g)` with `g(x) = sigmoid((x - location) / width)`.

    Points with several coordinates need the `column` that is x.
    """
    return ChangePoint(as_kernel(before), as_kernel(after), column, location, width)
