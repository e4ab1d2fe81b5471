"""The plan of a kernel that is known only by its value at two points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from kmjax._linalg.near import uncancelled
from kmjax._runtime.tiling import count, pairwise, take
from kmjax._runtime.transforms import computed_once, nan_unless
from kmjax._tracing.calling import apply, scalar
from kmjax._tracing.labels import has_integers, overflows, require_in_range
from kmjax._tracing.thresholds import points_for
from kmjax.data.batches import Batch
from kmjax.data.points import Points
from kmjax.plans.base import Plan


class Pairwise(Plan):
    """`kernel.evaluate(s, t)` on every pair of points."""

    kernel: Any

    def embed(self, X: Batch) -> Points:
        if has_integers(points := points_for(lambda x: self._value(x, x), X)):
            # Each point meets itself and the first. Any other pair that overflows gives NaN.
            first = take(points, 0) if count(points) else points
            pairs = lambda x: (self._value(x, x), self._value(x, first))
            require_in_range(pairs, points, "the kernel's domain")
        return computed_once(points)

    def block(self, A: Points, B: Points) -> Array:
        return pairwise(self._entry, A, B)

    def squared_distances(self, A: Points, B: Points) -> Array:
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
        cls = type(self.kernel)
        value = apply(cls.evaluate, s, t, given=(self.kernel,))
        return scalar(value, f"{cls.__name__}.evaluate", "Sum over the coordinates of a point.")
