"""The plan of a kernel that is known only by its value at two points."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.near import uncancelled
from kmjax._runtime.precision import float_type, in_float64, rounded_to
from kmjax._runtime.tiling import count, pairwise, take
from kmjax._runtime.transforms import computed_once, nan_unless
from kmjax._tracing.calling import apply, points_for, scalar
from kmjax._tracing.labels import has_integers, overflows, require_in_range
from kmjax.data.batches import Batch
from kmjax.data.points import Points, needs_float64
from kmjax.plans.base import Plan


class _Exact(NamedTuple):
    """Float64 points as a sum of three float32 `terms`, which tiles can move and which is exact."""

    terms: tuple[Points, ...]

    @staticmethod
    def of(points: Points) -> "_Exact":
        first = jax.tree.map(_rounded, points)
        rest = jax.tree.map(_lost, points, first)
        second = jax.tree.map(_rounded, rest)
        return _Exact((first, second, jax.tree.map(_lost, rest, second)))


def _rounded(x: Array) -> Array:
    return rounded_to(x, jnp.float32) if eqx.is_inexact_array(x) else x


def _lost(x: Array, rounded: Array) -> Array:
    if not eqx.is_inexact_array(x):
        return x
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(rounded), x - rounded, 0))


def _points(A: Points | _Exact) -> Points:
    add = lambda x, *rest: x + sum(rest) if eqx.is_inexact_array(x) else x
    return jax.tree.map(add, *A.terms) if isinstance(A, _Exact) else A


def _with_all_digits(fn: Callable[[Points, Points], Array], A: Any, B: Any) -> Array:
    if not (isinstance(A, _Exact) or isinstance(B, _Exact)):
        return fn(A, B)
    return in_float64(lambda A, B: fn(_points(A), _points(B)))(A, B)


class Pairwise(Plan):
    """`kernel.evaluate(s, t)` on every pair of points, in float64 if they have its digits."""

    kernel: Any

    def embed(self, X: Batch) -> Points | _Exact:
        if needs_float64(X):
            return computed_once(in_float64(lambda X: _Exact.of(self._checked(X)))(X))
        return computed_once(self._checked(X))

    def _checked(self, X: Batch) -> Points:
        if has_integers(points := points_for(lambda x: self._value(x, x), X)):
            # Each point meets itself and the first. Any other pair that overflows gives NaN.
            first = take(points, 0) if count(points) else points
            pairs = lambda x: (self._value(x, x), self._value(x, first))
            require_in_range(pairs, points, "the kernel's domain")
        return points

    def block(self, A: Any, B: Any) -> Array:
        # Each entry is rounded as it is written, so that no float64 matrix is held.
        dtype = float_type()
        entry = lambda s, t: self._entry(s, t).astype(dtype)
        return _with_all_digits(functools.partial(pairwise, entry), A, B)

    def squared_distances(self, A: Any, B: Any) -> Array:
        return _with_all_digits(self._squared_distances, A, B)

    def _squared_distances(self, A: Points, B: Points) -> Array:
        def entry(s: Points, t: Points) -> Array:
            def squares(stretch: Array) -> Array:
                is_real = lambda x: jnp.issubdtype(x.dtype, jnp.floating)
                move = lambda a, b: b + (stretch - 1) * (b - a) if is_real(a) and is_real(b) else b
                end = jax.tree.map(move, s, t)
                return (own + self._entry(end, end)) - 2 * self._entry(s, end)

            own = self._entry(s, s)
            differs = jax.tree.leaves(jax.tree.map(lambda a, b: jnp.any(a != b), s, t))
            return uncancelled(squares, own, jnp.stack(differs).any())

        same_form = jax.tree.map(lambda x: x.shape[1:], A) == jax.tree.map(lambda x: x.shape[1:], B)
        return pairwise(entry, A, B) if same_form else super().squared_distances(A, B)

    def _entry(self, s: Points, t: Points) -> Array:
        value = self._value(s, t)
        if not has_integers((s, t)):
            return value
        is_wrong = overflows(lambda pair: self._value(*pair), (s, t))
        return value if is_wrong is None else value * nan_unless(~is_wrong)

    def _value(self, s: Points, t: Points) -> Array:
        name = f"{type(self.kernel).__name__}.evaluate"
        return scalar(apply(self.kernel, s, t), name, "Sum over the coordinates of a point.")
