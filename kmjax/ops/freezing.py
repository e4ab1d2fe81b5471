"""Snapshots of kernels."""

from typing import Any

import jax

from kmjax.core.kernel import Kernel, as_kernel, ready
from kmjax.core.parameters import reference
from kmjax.numerics.checks import operation


class Frozen(Kernel):
    """A prepared kernel that is never trained."""

    kernel: Kernel = reference()

    def prepare(self) -> Kernel:
        return jax.tree.map(jax.lax.stop_gradient, self.kernel)

    @property
    def finite(self) -> bool:
        return self.kernel.finite


def freeze(k: Kernel) -> Kernel:
    """A snapshot of `k` with its set-up work, such as the Fisher information, done once.

    Nothing in it is trainable. It stays differentiable in the points.
    """
    return Frozen(_prepare(as_kernel(k)))


@operation
def _prepare(k: Kernel) -> Any:
    return ready(k)
