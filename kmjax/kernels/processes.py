"""Kernels that are not stationary: Brownian motion, wide networks and change points."""

import functools
import math
import operator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax.core.kernel import Kernel, as_kernel
from kmjax.core.parameters import POSITIVE, REAL, hyperparameter
from kmjax.core.points import coordinates, vectors
from kmjax.core.printing import call
from kmjax.kernels.radial import require_order, require_single
from kmjax.kernels.weighting import Weighted
from kmjax.numerics.arithmetic import Gaps, Scaled
from kmjax.numerics.distances import Coordinates, difference, reduce_coordinates, squared_distances
from kmjax.numerics.special import magnitude, polar
from kmjax.numerics.tiling import pairwise, take
from kmjax.numerics.transforms import safe_sqrt, tangent_only


class Brownian(Kernel):
    """`min(s, t)`: Brownian motion from 0, multiplied over the coordinates.

    Negative times follow a second, independent motion, so the kernel is 0 across the origin.
    """

    def embed(self, X: Any) -> Coordinates:
        return coordinates(X)

    def block(self, A: Coordinates, B: Coordinates) -> Array:
        def entry(s: Array, t: Array) -> Array:
            same_side = jnp.sign(s) * jnp.sign(t) >= 0
            return jnp.prod(same_side * jnp.minimum(magnitude(s), magnitude(t)))

        return pairwise(entry, A.high, B.high)

    def gaps(self, A: Coordinates, B: Coordinates) -> Array:
        def along(i: int) -> Gaps:
            a, b = take(A, (slice(None), i, None)), take(B, (None, slice(None), i))
            return Gaps(magnitude(a.high), magnitude(b.high), magnitude(difference(a, b)))

        sheet = functools.reduce(operator.mul, map(along, range(A.high.shape[1])))
        return sheet.unless_far(self.block(A, B))

    @property
    def has_cusp(self) -> bool:
        return True


class ArcCosine(Kernel):
    """`2 E[f(w's) f(w't)]` for standard Normal weights w: an infinitely wide hidden layer.

    The activation f is the step for `order` 0, the rectifier for 1, and its square for 2. The
    kernel is 0 at the origin. For a bias, append a constant coordinate with `warp`.
    """

    order: int = eqx.field(
        default=1, static=True, converter=lambda order: require_order(order, 2, "ArcCosine.order")
    )

    def prepare(self) -> Kernel:
        return _Homogeneous(_Angular(self.order), self.order)


class _Homogeneous(Weighted):
    order: int = eqx.field(static=True)

    def weights(self, X: Any, A: Any) -> Scaled:
        norm = polar(vectors(X))[0]
        return Scaled(jnp.sign(norm) * norm**self.order, jnp.zeros_like(norm))


class _Angular(Kernel):
    """The arc-cosine kernel of the points' directions."""

    order: int = eqx.field(static=True)

    def embed(self, X: Any) -> Array:
        norm, unit = polar(vectors(X))
        return jnp.where(norm[:, None] == 0, jnp.eye(1, unit.shape[1]), unit)

    def _chords(self, A: Array, B: Array) -> tuple[Array, Array]:
        """The squared distances to each direction and to its opposite."""
        near = squared_distances(Coordinates(A), Coordinates(B), jnp.ones(()))
        if self.order:  # these are flat at opposite points, where the subtraction cancels
            return near, 4 - near
        return near, reduce_coordinates(jnp.square, Coordinates(A), Coordinates(-B))

    def block(self, A: Array, B: Array) -> Array:
        return _arc_cosine(self.order, *self._chords(A, B))

    def diagonal(self, A: Array) -> Array:
        return (1, 1, 3)[self.order] + 0 * A.sum(axis=1)

    def gaps(self, A: Array, B: Array) -> Array:
        chords = self._chords(A, B)
        value = jax.lax.stop_gradient(_arc_drop(self.order, *chords))
        return 2 * (value - tangent_only(_arc_cosine(self.order, *chords)))

    @property
    def has_cusp(self) -> bool:
        return self.order == 0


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


class ChangePoint(Kernel):
    before: Kernel
    after: Kernel
    column: int | None = eqx.field(static=True)
    location: Array = hyperparameter(REAL)
    width: Array = hyperparameter(POSITIVE)

    def __check_init__(self) -> None:
        require_single(self, "location")
        require_single(self, "width")

    def __repr__(self) -> str:
        column = {} if self.column is None else {"column": self.column}
        return call("change_point", self.before, self.after, self.location, self.width, **column)

    def prepare(self) -> Kernel:
        gate = lambda k, slope: _Gate(k, self.location, slope / self.width, self.column)
        return (gate(self.before, -1) + gate(self.after, 1)).prepare()


class _Gate(Weighted):
    location: Array
    slope: Array
    column: int | None = eqx.field(static=True)

    def weights(self, X: Any, A: Any) -> Scaled:
        u = difference(coordinates(X), Coordinates(self.location))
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
