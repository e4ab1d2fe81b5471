"""Batches of points for which `like` has no counterpart, stored with their own layout."""

import collections
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from kmjax._runtime.precision import Wide
from kmjax._storage.archive import Archive
from kmjax.data.batches import Batch, Padded
from kmjax.data.fields import Retyped, Table, Unusable, without_origins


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


def put_points(archive: Archive, name: str, X: Batch) -> None:
    """Store a batch. The parts of one that has several are numbered."""
    if isinstance(X, Retyped):
        archive.note(name, origins=[dtype.name for dtype in X.origins])
        X = X.value
    X = X.value if isinstance(X, Wide) else X
    if hasattr(X, "dtype"):
        return archive.put(name, X)
    if isinstance(X, Unusable):
        return archive.note(name, kind="unusable", reason=X.reason, length=len(X.rows))
    if X is None:
        return archive.note(name, kind="none")
    labels: Any
    if isinstance(X, Table):
        kind, labels, parts = "frames" if X.is_nested else "frame", X.names, X.columns
    elif isinstance(X, dict):
        kind, labels, parts = "dict", tuple(X), tuple(X.values())
    elif isinstance(X, Padded):
        kind, labels, parts = "padded", ("values", "mask"), tuple(X)
    elif isinstance(X, tuple) and hasattr(X, "_fields"):
        kind, labels, parts = "record", X._fields, X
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
    if "kind" not in (facts := archive.facts(name)):
        field, origins = convert(archive.get(name)), tuple(map(jnp.dtype, facts.get("origins", ())))
        return Retyped(without_origins(field), origins) if origins else field
    labels = _as_label(facts.get("labels", []))
    parts = tuple(get_points(archive, f"{name}/{i}", convert) for i in range(len(labels)))
    builders: dict[str, Callable[[], Batch]] = {
        "none": lambda: None,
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
