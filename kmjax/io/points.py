"""Batches of points for which `like` has no counterpart, stored with their own layout."""

import collections
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kmjax._runtime.transforms import is_traced
from kmjax.data.batches import Batch, Padded
from kmjax.data.fields import Table, Unusable, holds_one_array, origins_of
from kmjax.io.archive import Archive


def as_json(label: Any) -> Any:
    """A key, a column's name or a setting, as JSON gives it back."""
    if isinstance(label, tuple | list):
        return [as_json(item) for item in label]
    label = label.item() if isinstance(label, np.generic) else label
    if not isinstance(label, str | int | float | None):
        raise TypeError(f"km.save cannot store the name {label!r}. Use text or a number.")
    return label


def _as_label(value: Any) -> Any:
    return tuple(map(_as_label, value)) if isinstance(value, list) else value


def _put_array(archive: Archive, name: str, field: Any) -> None:
    """Store a field in the float type that it came in. The format notes one of 16 bits by name."""
    (array,), (origin, *others) = jax.tree.leaves(field), origins_of(field)
    if others or not jnp.issubdtype(origin, jnp.floating) or is_traced(array):
        return archive.put(name, array)
    archive.put(name, np.asarray(array).astype(origin))
    if origin.itemsize < 4:
        archive.note(name, kind=origin.name)


def put_points(archive: Archive, name: str, X: Batch) -> None:
    """Store a batch. The parts of one that has several are numbered."""
    if holds_one_array(X) or hasattr(X, "dtype"):
        return _put_array(archive, name, X)
    if isinstance(X, Unusable):
        return archive.note(name, kind="unusable", reason=X.reason, length=len(X.rows))
    if X is None:
        return archive.note(name, kind="none")
    labels: Any
    if isinstance(X, Table):
        kind, labels, parts = "frames" if X.is_nested else "frame", X.names, X.columns
    elif isinstance(X, dict):
        kind, labels, parts = "dict", tuple(X), tuple(X.values())
    elif isinstance(X, tuple) and hasattr(X, "_fields"):
        kind, labels, parts = "padded" if isinstance(X, Padded) else "record", X._fields, X
    elif isinstance(X, tuple | list):
        kind, labels, parts = type(X).__name__, tuple(range(len(X))), tuple(X)
    else:
        raise TypeError(
            f"km.save cannot store points that are a {type(X).__name__}. Hold them in arrays, "
            "frames, dicts, tuples or named tuples."
        )
    archive.note(name, kind=kind, labels=as_json(labels))
    for i, part in enumerate(parts):
        put_points(archive, f"{name}/{i}", part)


def get_points(archive: Archive, name: str, convert: Callable[[np.ndarray], Any]) -> Batch:
    """The batch that `put_points` stored, with each array converted."""
    if not (facts := archive.facts(name)):
        return convert(archive.get(name))
    labels = _as_label(facts.get("labels", []))
    parts = tuple(get_points(archive, f"{name}/{i}", convert) for i in range(len(labels)))
    builders: dict[str, Callable[[], Batch]] = {
        "none": lambda: None,
        "float16": lambda: convert(archive.get(name).astype(jnp.float16)),
        "bfloat16": lambda: convert(archive.get(name).astype(jnp.bfloat16)),
        "unusable": lambda: Unusable(np.zeros(facts["length"], np.float32), facts["reason"]),
        "frame": lambda: Table.of_columns(parts, labels),
        "frames": lambda: Table.of_columns(parts, labels, nested=True),
        "dict": lambda: dict(zip(labels, parts, strict=True)),
        "padded": lambda: Padded(*parts),
        "record": lambda: collections.namedtuple("Point", labels)(*parts),
        "tuple": lambda: parts,
        "list": lambda: list(parts),
    }
    return builders[facts["kind"]]()
