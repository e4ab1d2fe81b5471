"""Reading points as users hold them: arrays, lists, data frames, sequences and pytrees of them."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import jax
import narwhals.stable.v2 as nw
import numpy as np

from kmjax._runtime.tiling import take
from kmjax.data.fields import Retyped, Table, as_field, is_field, series_field
from kmjax.data.labels import require_same_index
from kmjax.data.reading import (
    NamedArray,
    column_names,
    is_container,
    is_row,
    labelled,
    named,
    to_array,
    to_arrays,
)

# A pytree of fields with one row per point. A field is an array, or one of the kinds in `is_field`.
Batch = Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """Sequences of one common length: `mask` is true where `values` holds a real item.

    A batch has a length and is indexed by sequence, as in `X[:3]`. A batch and a single sequence
    both unpack as `values, mask`.
    """

    values: Any
    mask: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the mask. With it, scikit-learn splits a batch as it does an array."""
        return np.shape(self.mask)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.values, self.mask))

    def __len__(self) -> int:
        return self.shape[0] if len(self.shape) > 1 else 2

    def __getitem__(self, index: Any) -> Any:
        if len(self.shape) < 2:
            return tuple(self)[index]
        index = np.asarray(index) if isinstance(index, list | range) else index

        def rows(field: Any) -> Any:
            picked = to_array(field)[index]
            return named(picked, field.names) if isinstance(field, NamedArray) else picked

        return jax.tree.map(rows, self, is_leaf=is_container)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "Padded sequences are not one array. Use their .values and .mask, and take some of a "
            "batch as X[indices]."
        )


def is_padded(x: Any) -> bool:
    return isinstance(x, Padded)


def _field(data: Any) -> Any:
    if is_field(data):
        return data
    if isinstance(data, Padded):
        values = jax.tree.map(_field, data.values, is_leaf=_is_data)
        return Padded(values, to_array(data.mask).astype(bool, copy=False))
    if (found := labelled(data)) is not None:
        return Table.of_frame(found) if isinstance(found, nw.DataFrame) else series_field(found)
    if np.ndim(array := to_array(data)) == 0:
        raise ValueError(
            "A batch needs one point per row along axis 0, got a single number. Use a list or "
            "an array (a tuple is read as the parts of one point), or k(s, t) for two points."
        )
    names = column_names(data)
    return as_field(array) if names is None else Table.of_array(array, names)


def _is_data(x: Any) -> bool:
    return is_container(x) or is_field(x)


def as_batch(X: Any) -> Batch:
    """`X` as a pytree of arrays that all have one row per point."""
    batch = jax.tree.map(_field, X, is_leaf=lambda x: _is_data(x) or is_padded(x))
    counts = [leaf.shape[0] for leaf in jax.tree.leaves(batch)]
    if not counts:
        raise TypeError(f"Expected a batch of points, got {X!r}.")
    if len(set(counts)) > 1:
        raise ValueError(
            f"The parts of the batch hold different numbers of points: {counts}. Every array "
            "needs one row per point. For sequences, use km.pad(sequences)."
        )
    require_same_index(X=X)
    return batch


def _batch_of_one(part: Any) -> Any:
    if is_row(part):
        return part.to_frame().T.infer_objects().reset_index(drop=True)
    if isinstance(found := labelled(part), nw.DataFrame) and len(found) == 1:
        return Table.of_frame(found)
    return take(part, None) if isinstance(part, jax.Array | Retyped) else [part]


def single(point: Any) -> Batch:
    """One point as a batch of one. A row of a frame keeps the names of its columns."""
    return as_batch(jax.tree.map(_batch_of_one, point, is_leaf=_is_data))


def _layout(batch: Any) -> Any:
    """The shape of a point, less the length of its sequences."""

    def dims(x: Any) -> tuple[int, ...]:
        return x.point_shape if isinstance(x, Table) else jax.tree.leaves(x)[0].shape[1:]

    def shape(x: Any) -> Any:
        if isinstance(x, Padded):
            fields = jax.tree.leaves(x.values, is_leaf=is_field)
            return "padded", [dims(field)[x.mask.ndim - 1 :] for field in fields[:1]]
        return str(dims(x) or (1,))

    return jax.tree.map(shape, batch, is_leaf=lambda x: is_field(x) or isinstance(x, Padded))


def match(Y: Batch, X: Batch) -> Batch:
    """The batch `Y`, checked to hold the same kind of point as `X`, its columns in X's order."""
    structure: Any = lambda batch: jax.tree.structure(batch, is_leaf=is_field)
    if structure(X) == structure(Y):
        by_name = lambda y, x: y.pick(x.names) if type(x) is type(y) is Table else y
        Y = jax.tree.map(by_name, Y, X, is_leaf=is_field)
    if len(names := {getattr(batch, "_fields", ()) for batch in (X, Y)} - {()}) > 1:
        raise ValueError(f"The two sets of points have other fields, or another order: {names}.")
    if _layout(X) != _layout(Y):
        raise ValueError(
            f"The two sets of points differ in shape: {_layout(X)} against {_layout(Y)}. A batch "
            "has one point per row, and only km.pad sequences may differ in length."
        )
    return Y


def as_batches(X: Any, Y: Any) -> tuple[Batch, Batch | None]:
    """Two matching batches. The second is None if it is missing or is the first."""
    batch = as_batch(X)
    return batch, None if Y is None or Y is X else match(as_batch(Y), batch)


def pad(sequences: Iterable[Any], length: int | None = None) -> Padded:
    """Sequences of different lengths as one batch, filled with zeros up to `length`.

    Each sequence has its items along axis 0. `length` defaults to that of the longest. Frames
    are matched to the first by the names of their columns.
    """
    if isinstance(sequences, Padded):
        raise TypeError("These sequences are padded already. Pass them on as they are.")
    sequences = list(sequences)
    arrays = [np.asarray(array) for array in to_arrays(sequences)]
    if not arrays or any(array.ndim == 0 for array in arrays):
        raise ValueError("pad needs a non-empty list of sequences, each a list or an array.")
    filled = [array for array in arrays if len(array)] or arrays
    if len(shapes := {array.shape[1:] for array in filled}) > 1:
        raise ValueError(f"The sequences' items differ in shape: {sorted(shapes)}.")
    lengths = np.array([len(array) for array in arrays])
    if length is not None and length < lengths.max():
        raise ValueError(
            f"Sequence {lengths.argmax()} has {lengths.max()} items, more than length={length}."
        )
    mask = np.arange(lengths.max() if length is None else length) < lengths[:, None]
    items = np.concatenate(filled)
    values = np.zeros(mask.shape + items.shape[1:], items.dtype)
    values[mask] = items
    names = next(filter(None, map(column_names, sequences)), None)
    return Padded(named(values, names) if names else values, mask)
