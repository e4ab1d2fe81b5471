"""The device of a run, which is JAX's default one, and how memory is read on it."""

import ctypes
import os
import re
import sys
from pathlib import Path

# JAX would otherwise take most of a GPU at once, in this process and in each contender's.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def on_gpu() -> bool:
    import jax

    return jax.default_backend() == "gpu"


def sized(for_cpu: int, for_gpu: int) -> int:
    """The size of a case. A GPU needs a larger one to fill it."""
    return for_gpu if on_gpu() else for_cpu


def to_torch(array):
    """A NumPy array as a tensor on the device."""
    import torch

    return torch.as_tensor(array, device="cuda" if on_gpu() else "cpu")


def wait_for(result) -> None:
    """Return once the device has finished its work on `result`."""
    getattr(result, "block_until_ready", lambda: None)()
    if getattr(result, "is_cuda", False):
        sys.modules["torch"].cuda.synchronize()


def peak_mb() -> float:
    """The most memory used so far: that of the device on a GPU, and otherwise the process's."""
    if not on_gpu():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**10
    import jax

    of_torch = sys.modules["torch"].cuda.max_memory_allocated() if "torch" in sys.modules else 0
    return (jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] + of_torch) / 2**20


def reset_peak() -> None:
    """Hand freed memory back to Linux, and start its count afresh. A GPU's cannot be reset."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
