"""Imports of the optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def needs(extra: str) -> Iterator[None]:
    """Add the install command to a failed import."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This part of kmjax needs {error.name}. In your clone of kmjax, run: "
            f'pip install ".[{extra}]"',
            name=error.name,
        ) from error
