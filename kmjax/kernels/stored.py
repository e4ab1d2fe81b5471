"""The stored forms of frozen kernels and of change points, and the probe of any kernel."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from kmjax._runtime.tiling import count, take
from kmjax._storage.archive import Archive
from kmjax._storage.forms import Get, OwnForm, Put, get_each, put_each
from kmjax.data.batches import Batch
from kmjax.kernel import Kernel, on_float64_plans
from kmjax.kernels.freezing import Frozen, snapshot
from kmjax.kernels.processes import ChangePoint, change_point
from kmjax.kernels.tying import untied
from kmjax.plans.base import Plan

_PROBED_ROWS = 16


@on_float64_plans
def probe_of(plan: Plan, X: Batch) -> Array:
    """The lengths of some rows of a kernel's Gram matrix, to which every point contributes."""
    A = plan.embed(X)
    rows = np.unique(np.linspace(0, count(X) - 1, _PROBED_ROWS).astype(int))
    return jnp.linalg.norm(plan.block(take(A, rows), A), axis=1)


def _put_frozen(archive: Archive, name: str, k: Frozen, put: Put) -> None:
    archive.note(name, frozen=True)
    put(archive, name, k.kernel)


def _get_frozen(archive: Archive, name: str, like: Kernel, get: Get) -> Frozen:
    del archive.parts[name]["frozen"]  # The kernel inside has the same name.
    like = untied(like)
    while isinstance(like, Frozen):
        like = like.kernel
    return snapshot(get(archive, name, like))


FROZEN = OwnForm(
    Frozen,
    _put_frozen,
    _get_frozen,
    lambda archive, name, like: "frozen" in archive.facts(name) and isinstance(like, Kernel),
)


def _parts_of_change_point(k: ChangePoint) -> dict[str, Any]:
    return {"before": k.before, "after": k.after, "location": k.exact_location(), "width": k.width}


def _put_change_point(archive: Archive, name: str, k: ChangePoint, put: Put) -> None:
    archive.note(name, type="ChangePoint", column=k.column)
    put_each(archive, name, _parts_of_change_point(k), put)


def _get_change_point(archive: Archive, name: str, like: ChangePoint, get: Get) -> Kernel:
    archive.require_facts(name, type="ChangePoint", column=like.column)
    parts = get_each(archive, name, _parts_of_change_point(like), get)
    return change_point(*parts, column=like.column)


CHANGE_POINT = OwnForm(ChangePoint, _put_change_point, _get_change_point)
