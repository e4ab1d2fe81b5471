"""The plan of a kernel that is known only by its value at two points."""

from typing import Any

from jax import Array

from kmjax._runtime.tiling import pairwise
from kmjax.data.batches import Batch
from kmjax.data.calling import apply, scalar
from kmjax.data.points import Points, plain
from kmjax.plans.base import Plan


class Pairwise(Plan):
    """`kernel.evaluate(s, t)` on every pair of points."""

    kernel: Any

    def embed(self, X: Batch) -> Points:
        return plain(X)

    def block(self, A: Points, B: Points) -> Array:
        return pairwise(self._entry, A, B)

    def _entry(self, s: Points, t: Points) -> Array:
        cls = type(self.kernel)
        value = apply(cls.evaluate, s, t, given=(self.kernel,))
        return scalar(value, f"{cls.__name__}.evaluate", "Sum over the coordinates of a point.")
