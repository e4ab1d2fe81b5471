"""The guard that refuses work too large for the devices, before anything is allocated."""

import math
import operator
import os

import jax
import numpy as np
from jax.typing import DTypeLike

from kmjax._runtime.devices import current_mesh, device_count
from kmjax._runtime.precision import float_type


def positive_integer(value: int, name: str) -> int:
    """`value`, checked to be an integer of at least 1."""
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}.")
    return int(value)


def _memory() -> float:
    """The bytes that the devices at work can hold."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats.get("bytes_limit", math.inf) * device_count()
    mesh = current_mesh()
    hosts = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
    if not hasattr(os, "sysconf"):
        return math.inf
    return hosts * os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def require_memory(
    shape: tuple[int, ...], what: str, remedy: str, copies: int = 1, dtype: DTypeLike | None = None
) -> None:
    """Refuse work that needs `copies` arrays of `shape` at once, by default working floats."""
    needed = copies * math.prod(shape) * np.dtype(dtype or float_type()).itemsize
    if needed > _memory():
        raise ValueError(
            f"{what} is {' x '.join(map(str, shape))} and needs {needed / 1e9:,.1f} GB, but the "
            f"device has {_memory() / 1e9:,.1f} GB. {remedy}"
        )
