"""The classes of a classification, and the codes from 0 that stand for their labels."""

import contextlib
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array
from jax.core import Tracer

from kmjax._runtime.transforms import is_traced
from kmjax.data.reading import labelled


def _as_column(labels: Any) -> Any:
    """Labels of any type as an array of shape (n,), in which None, NaN or a mask is missing."""
    array: Any
    if isinstance(found := labelled(labels), nw.DataFrame) and found.shape[1] == 1:
        found = found[:, 0]
    if isinstance(found, nw.Series):
        array = np.ma.masked_array(found.to_numpy(), found.is_null().to_numpy())
    elif isinstance(labels, list | tuple):
        # NumPy would take tuples apart, and turn the numbers that stand beside text into text.
        kinds = set(map(type, labels))
        is_mixed = tuple in kinds or (str in kinds and len(kinds) > 1)
        stack = jnp.asarray if any(issubclass(x, Tracer) for x in kinds) else np.asarray
        array = np.fromiter(labels, object) if is_mixed else stack(labels)
    else:
        array = labels if is_traced(labels) else np.asanyarray(labels)
    if array.shape[1:] not in ((), (1,)) or not array.ndim:
        raise ValueError(
            f"The labels must have shape (n,), one for each point, got {array.shape}. For one-hot "
            "columns, pass y.argmax(axis=1)."
        )
    return array.ravel()


def _is_missing(label: Any) -> bool:
    same = label == label  # This is False for NaN, and no boolean for the NA of pandas.
    return label is None or not (isinstance(same, bool | np.bool) and same)


class Classes(eqx.Module):
    """The distinct labels: `names` of some `dtype`, or two `traced` numbers."""

    names: tuple[Any, ...] = eqx.field(static=True, default=())
    dtype: str = eqx.field(static=True, default="int64")
    traced: Array | None = None

    @staticmethod
    def of(labels: Any, number: int | None) -> "Classes":
        """The classes among `labels`, or the whole numbers below a stated `number`."""
        if number is not None:
            return Classes(tuple(range(number)))
        if is_traced(column := _as_column(labels)):
            return Classes(traced=jnp.stack([column.min(), column.max()]))
        names = [x for x in dict.fromkeys(column.tolist()) if not _is_missing(x)]
        # Labels that have no order keep the one in which they first appear.
        with contextlib.suppress(TypeError):
            names = sorted(names)
        return Classes(tuple(names), column.dtype.str)

    def __len__(self) -> int:
        return len(self.names) if self.traced is None else len(self.traced)

    @property
    def labels(self) -> Any:
        """The label of each class, as an array."""
        if self.traced is not None:
            return self.traced
        return np.fromiter(self.names, self.dtype, len(self.names))

    def codes(self, labels: Any) -> Any:
        """The class of each label. One that has none is an error, or -1 if it is traced."""
        column = _as_column(labels)
        if is_traced(column) or self.traced is not None:
            matches = column[:, None] == jnp.asarray(self.labels)[None]
            return jnp.where(matches.sum(axis=1) == 1, matches.argmax(axis=1), -1)
        known, items = {name: i for i, name in enumerate(self.names)}, column.tolist()
        codes = np.array([known.get(item, -1) for item in items], np.int32)
        if (codes < 0).any():
            if _is_missing(items[row := codes.argmin()]):
                raise ValueError(f"The label in row {row} is missing. Drop the row or fill it.")
            raise ValueError(
                f"The label {items[row]!r} in row {row} is not among the classes, which are "
                f"{list(self.names)!s:.200}."
            )
        return codes
