"""Reading one container, such as a list, a frame or a sparse matrix, as numbers and labels."""

import decimal
import numbers
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np
from jax import Array
from narwhals import Series

from kmjax._runtime.limits import require_memory

Names = tuple[Hashable, ...]
Frame = nw.DataFrame[Any]
_NUMERIC = numbers.Real | decimal.Decimal | np.bool | list | np.ndarray


class StrayEntry(TypeError):
    """Among numbers lies an entry that is none, such as a word."""


class NamedArray(np.ndarray):
    """An array whose last axis holds the columns `names`. What is computed from it has none."""

    names: Names | None = None


def named(array: np.ndarray, names: Names | None) -> NamedArray:
    """`array` with these names, if its last axis has an entry for each."""
    view = array.view(NamedArray)
    view.names = names if names and array.shape[-1:] == (len(names),) else None
    return view


def labelled(data: Any) -> Frame | Series[Any] | None:
    """`data` as narwhals sees it, if it is a frame or a series of some library."""
    if isinstance(data, np.ndarray | Array | list | tuple | numbers.Number):
        return None
    if (pandas := nw.dependencies.get_pandas()) and isinstance(
        data, pandas.api.extensions.ExtensionArray
    ):
        data = pandas.Series(data)
    found = nw.from_native(data, pass_through=True, allow_series=True)
    if isinstance(found, nw.DataFrame | nw.Series):
        return found
    if isinstance(found, nw.LazyFrame):
        raise TypeError("A lazy frame holds no data yet. Pass frame.collect().")
    if hasattr(data, "__array__") and (hasattr(data, "dims") or hasattr(data, "columns")):
        raise TypeError(
            f"The labels of a {type(data).__name__} cannot be matched. Pass its .to_pandas() to "
            "keep them, or a NumPy array to go by position."
        )
    return None


def index_of(data: Any) -> Any:
    """The row labels of a pandas frame or series, and None for anything else."""
    found = labelled(data) if hasattr(data, "index") else None
    return None if found is None else nw.maybe_get_index(found)


def is_row(data: Any) -> bool:
    """Whether `data` may be a row of a pandas frame: a series, whose index names the columns."""
    return nw.dependencies.is_pandas_like_series(data)


def is_sparse(data: Any) -> bool:
    """Whether `data` is a sparse array of SciPy or of JAX."""
    return hasattr(data, "todense")


def is_container(data: Any) -> bool:
    """Whether `data` is read whole, although JAX would take it apart or warn about it."""
    return isinstance(data, list | Iterator) or is_sparse(data)


def _may_hold_labels(data: Any) -> bool:
    """Whether `data` is a list whose items must be read one by one, for their labels or masks."""
    if not isinstance(data, list | tuple) or not data or isinstance(data[0], numbers.Number):
        return False
    kinds = set(map(type, data))
    return _may_hold_labels(data[0]) if kinds <= {list, tuple} else kinds != {np.ndarray}


def _item_names(items: Sequence[Any]) -> list[Names | None]:
    return [tuple(item.index) if is_row(item) else column_names(item) for item in items]


def column_names(data: Any) -> Names | None:
    """The labels of the last axis of `to_array(data)`, if it has any."""
    if isinstance(data, NamedArray):
        return data.names
    if _may_hold_labels(data):
        return next(filter(None, _item_names(data)), None)
    frame = labelled(data)
    return tuple(frame.columns) if isinstance(frame, nw.DataFrame) else None


def _positions(wanted: Names, names: Names) -> list[int]:
    """Where each of the `wanted` labels lies among `names`, which must be the same labels."""
    if names == wanted:
        return list(range(len(names)))
    position = {name: i for i, name in enumerate(names)}
    if position.keys() != set(wanted) or not len(position) == len(names) == len(wanted):
        raise ValueError(
            f"The columns {list(names)!s:.200} cannot be matched to {list(wanted)!s:.200}. Give "
            "all the same labels, or pass arrays to go by position."
        )
    return [position[name] for name in wanted]


def to_arrays(items: Any) -> list[Any]:
    """Each sequence or bag as an array. Frames get the column order of the first."""
    items = list(items)
    return _in_one_order(items, list(map(column_names, items)))


def _in_one_order(items: Sequence[Any], names: list[Names | None]) -> list[Any]:
    first = next(filter(None, names), ())
    arrays = map(to_array, items)
    return [
        x[..., _positions(first, own)] if own and own != first else x
        for x, own in zip(arrays, names, strict=True)
    ]


def column_values(series: Series[Any]) -> np.ndarray:
    """A column as real numbers, with NaN for those that are missing."""
    if not len(series):
        return np.zeros(0)
    # NumPy has no integers of 128 bits.
    is_huge = series.dtype in (nw.Int128, nw.UInt128)
    values = np.asarray(series.to_list() if is_huge else series.to_numpy())
    if values.ndim == 1 and values.dtype.kind in "biufO" and series.null_count():
        # Libraries convert a null in many ways, and PyArrow may put another value in its place.
        values = np.where(series.is_null().to_numpy(), np.nan, values)
    return _real(values)


def _stacked(data: Any) -> Any:
    try:
        return np.asarray(data)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(data)
    except ValueError as error:
        raise ValueError(
            "The points differ in length. For sequences, use km.pad(sequences). For the parts of a "
            "batch, use a tuple such as (X, y), and not a list."
        ) from error


def _is_number(entry: Any) -> bool:
    """Whether `entry` is a number, or text that spells one."""
    try:
        float(entry)
    except (TypeError, ValueError):
        return False
    return True


def _refuse_stray_entry(array: np.ndarray) -> None:
    """Name the first entry that is no number, if most of the first entries are numbers."""
    if not array.ndim or 2 * sum(map(_is_number, array.flat[:100])) < min(array.size, 100):
        return
    for i in (i for i, entry in enumerate(array.flat) if not _is_number(entry)):
        raise StrayEntry(
            f"Points must be real numbers, but row {i // array[:1].size} holds "
            f"{array.item(i)!r:.40}. Mend or drop that row, and convert the rest to numbers."
        )


def _real(array: Any) -> Any:
    """`array`, checked to hold real numbers, in a type that JAX has."""
    if array.dtype == object and all(isinstance(item, _NUMERIC) for item in array.flat):
        nested = any(np.ndim(item) for item in array.flat)
        return to_array(array.tolist()) if nested else array.astype(float)
    if (kind := getattr(array.dtype, "kind", None)) in ("m", "M"):
        raise TypeError(
            f"Points must be real numbers, got {array.dtype}. Choose an origin and a unit, as in "
            '(t - start) / np.timedelta64(1, "D").'
        )
    if not any(jnp.issubdtype(array.dtype, real) for real in (jnp.floating, jnp.integer, bool)):
        if kind in ("O", "S", "U", "T"):
            _refuse_stray_entry(array)
        raise TypeError(
            f"Points must be real numbers, got {array.ravel()[:2]!r}. Encode text and dates as "
            "numbers, sets with km.indicators, and records as a dict of arrays."
        )
    if array.dtype.itemsize > 8:
        return array.astype(np.float64)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def to_array(data: Any) -> Any:
    """`data` as a NumPy or JAX array of real numbers. Masked and missing entries are NaN.

    Rows of frames, or frames, in a list get the column order of the first.
    """
    if isinstance(data, Array):
        return _real(data)
    if _may_hold_labels(data):
        return _real(_stacked(_in_one_order(data, _item_names(data))))
    if isinstance(data, np.ma.MaskedArray) and data.mask.any():
        return np.where(data.mask, np.nan, _real(np.asarray(data)))
    if is_sparse(data):
        require_memory(data.shape, "The sparse array, made dense,", "Pass fewer rows or columns.")
        return to_array(data.todense())
    if isinstance(data, Iterator):
        raise TypeError(f"A {type(data).__name__} can be read only once. Pass list(...) of it.")
    if isinstance(found := labelled(data), nw.DataFrame):
        columns = [column_values(series) for series in found.iter_columns()]
        return np.column_stack(columns) if columns else np.zeros((len(found), 0))
    return _real(_stacked(data)) if found is None else column_values(found)
