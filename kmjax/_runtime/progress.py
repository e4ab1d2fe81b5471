"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm


def progress_bar(steps: Iterable[Any], label: str, wanted: bool, total: Any = None) -> tqdm:
    """A bar that appears after a second, and only on a terminal or in a notebook."""
    is_watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return tqdm(steps, label, total, delay=1, disable=not (wanted and is_watched))
