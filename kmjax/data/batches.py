"""Reading points as users hold them: arrays, lists, data frames, sequences and pytrees of them."""

import decimal
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from kmjax._runtime.precision import USE_X64, Wide, float_type, is_single, to_device

# A pytree of fields with one row per point. A field is an array, a `Wide`, a `Table` or `Unusable`.
Batch = Any
_NUMERIC = numbers.Real | decimal.Decimal | np.bool | list | np.ndarray


class Padded(NamedTuple):
    """Sequences of one common length: `mask` is true where `values` holds a real item."""

    values: Any
    mask: Any


class Unusable(eqx.Module):
    """A column that is an error to use, and harmless otherwise."""

    rows: Any
    reason: str = eqx.field(static=True)


class Table(eqx.Module):
    """A data frame: each point is the vector of its columns."""

    columns: tuple[Any, ...]
    names: tuple[Any, ...] = eqx.field(static=True)

    def pick(self, names: Sequence[Any]) -> "Table":
        """The table of these columns, in this order."""
        found = dict(zip(self.names, self.columns, strict=True))
        rows = jnp.zeros(len(jax.tree.leaves(self)[0]))
        absent = lambda name: Unusable(rows, f"There is no column {name!r} in {list(self.names)}.")
        return Table(tuple(found[n] if n in found else absent(n) for n in names), tuple(names))


def is_field(x: Any) -> bool:
    """Whether `x` stands for one array of a batch."""
    return isinstance(x, Wide | Unusable | Table)


def _numbers(data: Any) -> Any:
    """`data` as a NumPy or JAX array of real numbers."""
    if isinstance(data, jax.Array):
        array: Any = data
    else:
        try:
            array = np.asarray(data)
        except jax.errors.TracerArrayConversionError:
            return jnp.asarray(data)
        except ValueError as error:
            raise ValueError(
                "The points differ in length. For sequences, use km.pad(sequences)."
            ) from error
    if np.ma.is_masked(data):
        array = np.where(data.mask, np.nan, array)
    if array.dtype == object and all(isinstance(item, _NUMERIC) for item in array.flat):
        nested = any(np.ndim(item) for item in array.flat)
        array = _numbers(array.tolist()) if nested else array.astype(float)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"Points must be real numbers, got {array.ravel()[:2]!r}. Encode text and dates as "
            "numbers, sets with km.indicators, and records as a dict of arrays."
        )
    return array


def _with_digits(array: Any) -> Any:
    """`array` as a field. If the working precision would lose digits of its type, it is `Wide`."""
    if isinstance(array, jax.Array) or not is_single() or array.dtype.itemsize <= 4:
        return array
    largest = max(
        abs(float(end(array, where=np.isfinite(array), initial=0))) for end in (np.min, np.max)
    )
    whole = array.dtype.kind in "iu"
    if whole and largest < 2**31:
        return array.astype(np.int32)
    if largest >= (2**48 if whole else float(np.finfo(np.float32).max)):
        raise ValueError(f"Values such as {largest:.17g} do not fit float32. {USE_X64}.")
    return Wide(to_device(array.astype(np.float64, copy=False)))


def _column(series: Any) -> Any:
    label = "A column" if series.name in (None, "") else f"Column {series.name!r}"
    unusable = lambda reason: Unusable(np.zeros(len(series), float_type()), f"{label} {reason}")
    values = np.asarray(series.to_numpy())
    missing = np.asarray(series.isna() if hasattr(series, "isna") else series.is_null())
    if values.dtype.kind == "f":
        missing = missing | np.isnan(values).reshape(len(values), -1).any(axis=1)
    if missing.any():
        return unusable(f"has a missing value in row {missing.argmax()}. Drop or fill it.")
    try:
        return _with_digits(_numbers(values))
    except TypeError:
        return unusable(f"holds {series.dtype} values such as {values[0]!r}. Encode it as numbers.")
    except ValueError as error:
        return unusable(f"cannot be used. {error}")


def _field(data: Any) -> Any:
    if is_field(data):
        return data
    if hasattr(data, "columns"):
        names = tuple(data.columns)
        if len(set(names)) < len(names):
            raise ValueError(f"The frame repeats a column name: {list(names)}. Rename one.")
        return Table(tuple(_column(data[name]) for name in names), names)
    if hasattr(data, "to_numpy") and hasattr(data, "name"):
        return _column(data)
    if np.ndim(array := _numbers(data)) == 0:
        raise ValueError(
            "A batch needs one point per row along axis 0, got a single number. Use a list or "
            "an array (a tuple is read as the parts of one point), or k(s, t) for two points."
        )
    return _with_digits(array)


def _is_data(x: Any) -> bool:
    return isinstance(x, list) or is_field(x)


def as_batch(X: Any) -> Batch:
    """`X` as a pytree of arrays that all have one row per point."""
    batch = jax.tree.map(_field, X, is_leaf=_is_data)
    counts = [len(leaf) for leaf in jax.tree.leaves(batch)]
    if not counts:
        raise TypeError(f"Expected a batch of points, got {X!r}.")
    if len(set(counts)) > 1:
        raise ValueError(
            f"The parts of the batch hold different numbers of points: {counts}. Every array "
            "needs one row per point. For sequences, use km.pad(sequences)."
        )
    return batch


def single(point: Any) -> Batch:
    """One point as a batch of one."""
    return as_batch(jax.tree.map(lambda x: _numbers(x)[None], point, is_leaf=_is_data))


def _layout(batch: Any) -> Any:
    """The shape of a point, less the length of its sequences."""

    def shape(x: Any) -> Any:
        if isinstance(x, Padded):
            return "padded", [leaf.shape[x.mask.ndim :] for leaf in jax.tree.leaves(x.values)][:1]
        dims = (len(x.names),) if isinstance(x, Table) else jax.tree.leaves(x)[0].shape[1:]
        return str(dims or (1,))

    return jax.tree.map(shape, batch, is_leaf=lambda x: is_field(x) or isinstance(x, Padded))


def match(Y: Batch, X: Batch) -> Batch:
    """The batch `Y`, checked to hold the same kind of point as `X`, its columns in X's order."""
    structure: Any = lambda batch: jax.tree.structure(batch, is_leaf=is_field)
    if structure(X) == structure(Y):
        by_name = lambda y, x: y.pick(x.names) if type(x) is type(y) is Table else y
        Y = jax.tree.map(by_name, Y, X, is_leaf=is_field)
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


def pad(sequences: Sequence[Any], length: int | None = None) -> Padded:
    """Sequences of different lengths as one batch, filled with zeros up to `length`.

    Each sequence has its items along axis 0. `length` defaults to that of the longest.
    """
    arrays = [np.asarray(_numbers(sequence)) for sequence in sequences]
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
    return Padded(values, mask)
