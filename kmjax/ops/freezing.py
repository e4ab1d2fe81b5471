"""Snapshots of kernels."""

from typing import Any

import jax
from jax.sharding import Mesh

from kmjax.core.kernel import Kernel, as_kernel, ready
from kmjax.core.parameters import reference
from kmjax.numerics.checks import operation


class Frozen(Kernel):
    """A prepared kernel that is never trained."""

    kernel: Kernel = reference()

    def __repr__(self) -> str:
        return f"freeze({self.kernel!r})"

    def prepare(self) -> Kernel:
        return jax.tree.map(jax.lax.stop_gradient, self.kernel)

    @property
    def finite(self) -> bool:
        return self.kernel.finite


def freeze(k: Kernel, *, mesh: Mesh | None = None) -> Kernel:
    """A snapshot of `k` with its set-up work, such as the Fisher information, done once.

    Nothing in it is trainable. It stays differentiable in the points. With a `mesh`, its devices
    share the points behind the information.
    """
    return Frozen(_prepare(as_kernel(k), mesh=mesh))


@operation
def _prepare(k: Kernel, mesh: Mesh | None) -> Any:
    return ready(k)
