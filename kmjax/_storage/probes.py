"""Values of a user's functions, kept in the file to tell whether `like` has the same functions.

A file holds no code. Where stored numbers were computed with a function, other code in `like` would
give wrong results in silence.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from kmjax._runtime.precision import float_type
from kmjax._storage.archive import Archive, mismatch

# The share by which values may differ on another machine, and under the other precision setting.
_ROUND_OFF, _OTHER_PRECISION = 2e-4, 2e-3


def note_probe(archive: Archive, name: str, values: Any) -> None:
    archive.note(name, probe=np.asarray(values, float).ravel().tolist(), work=float_type().name)


def require_same_probe(
    archive: Archive, name: str, probe: Callable[[], Any], round_off: float = 0.0
) -> None:
    """Refuse `like` unless `probe()` gives the noted values. Older files have none."""
    if "probe" not in (facts := archive.facts(name)):
        return
    saved, found = np.array(facts["probe"]), np.asarray(probe(), float).ravel()
    is_same_work = facts["work"] == float_type().name
    share = max(_ROUND_OFF if is_same_work else _OTHER_PRECISION, round_off)
    # Only the same precision setting overflows at the same places.
    compared = np.isfinite(saved) & (is_same_work | np.isfinite(found))
    if compared.any():
        saved, found = saved[compared], found[compared]
        if not np.allclose(found, saved, share, share * np.median(np.abs(saved))):
            mismatch(f"{name} has other values in like, so one of its functions has changed")
