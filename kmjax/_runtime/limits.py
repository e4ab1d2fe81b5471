"""The guard that refuses work beyond memory or a stated size, before anything is allocated."""

import functools
import math
import operator
import os
import sys
from pathlib import Path

import numpy as np
from jax.typing import DTypeLike

from kmjax._runtime.devices import current_mesh, default_device, device_count
from kmjax._runtime.precision import float_type

# Where Linux states the memory limit of a container, in its newer and its older form.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


class TooLarge(ValueError):
    """The work is beyond the memory of the devices, or beyond a stated size."""


def positive_integer(value: int, name: str) -> int:
    """`value`, checked to be an integer of at least 1."""
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}.")
    return int(value)


def _memory() -> float:
    """The bytes that the devices at work can hold."""
    if stats := default_device().memory_stats():
        return stats.get("bytes_limit", math.inf) * device_count()
    mesh = current_mesh()
    hosts = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
    return hosts * min(_host_memory(), _free_address_space())


def _free_address_space() -> float:
    """The bytes that `ulimit -v` still allows. JAX's threads and libraries take gigabytes of it."""
    if sys.platform != "linux":
        return math.inf
    import resource  # Windows lacks this module.

    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return math.inf
    return limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


@functools.cache
def _host_memory() -> float:
    if not hasattr(os, "sysconf"):
        return math.inf
    stated = (Path(name).read_text().strip() for name in _CONTAINER_LIMITS if Path(name).exists())
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min([physical, *(int(text) for text in stated if text.isdigit())])


def require_size(
    size: int, most: int, what: str, remedy: str, error: type[TooLarge] = TooLarge
) -> None:
    """Refuse work whose `size`, which `what` names, is above a stated limit."""
    if size > most:
        shown = f"{size:,}" if size < 10**18 else f"about 1e{math.log10(size):.0f}"
        raise error(f"{what} is {shown}, which is too large: the limit is {most:,}. {remedy}")


def _bytes(shape: tuple[int, ...], copies: int, dtype: DTypeLike | None) -> int:
    return copies * math.prod(shape) * np.dtype(dtype or float_type()).itemsize


def fits_in_memory(shape: tuple[int, ...], copies: int = 1, dtype: DTypeLike | None = None) -> bool:
    """Whether `copies` arrays of `shape` fit at once. By default they hold working floats."""
    return _bytes(shape, copies, dtype) <= _memory()


def require_memory(
    shape: tuple[int, ...], what: str, remedy: str, copies: int = 1, dtype: DTypeLike | None = None
) -> None:
    """Refuse work whose arrays do not pass `fits_in_memory`."""
    if (needed := _bytes(shape, copies, dtype)) > _memory():
        raise TooLarge(
            f"{what} is {' x '.join(map(str, shape))} and needs {needed / 1e9:,.1f} GB, but the "
            f"device has {_memory() / 1e9:,.1f} GB. {remedy}"
        )
