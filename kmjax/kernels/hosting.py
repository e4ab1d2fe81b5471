"""Kernels for which the host takes some steps of an operation, in a loop over small programs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jax import Array

from kmjax._runtime.transforms import detached, is_traced
from kmjax.data.batches import Batch
from kmjax.kernel import Kernel
from kmjax.kernels.freezing import Frozen


class HostPlan(NamedTuple):
    """What the host does in place of the compiled plan of a kernel that stands alone.

    Attributes:
        features: gives those of a batch, or None to leave that batch to the plan.
        queries: `Plan.queries`, if only the host can prepare them.
        diagonal: `k(x, x)` for each point, likewise.
    """

    features: Callable[[Batch], np.ndarray | Array | None] = lambda _: None
    queries: Callable[[Batch], Any] | None = None
    diagonal: Callable[[Batch], Array] | None = None


class WithHostPlan(Kernel):
    """A kernel that has a `HostPlan` beside its plan."""

    def _host_plan(self) -> HostPlan:
        raise NotImplementedError


def host_plan(k: Kernel) -> HostPlan:
    """That of a kernel whose set-up work is done. For most kernels it leaves all to the plan."""
    while isinstance(k, Frozen):
        k = detached(k.kernel) if is_traced(k) else k.kernel
    return k._host_plan() if isinstance(k, WithHostPlan) else HostPlan()
