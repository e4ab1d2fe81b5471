"""The fields of a batch: arrays that keep their digits and types, and tables with their names."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from narwhals import Series

from kmjax._runtime.nodes import Node
from kmjax._runtime.precision import USE_X64, Wide, float_type, is_single, to_device
from kmjax._runtime.tiling import count
from kmjax.data.reading import Frame, Names, StrayEntry, column_values

# A pair of float32 numbers holds whole numbers up to this size exactly.
_MOST_WHOLE = 2**48


class Unusable(eqx.Module):
    """A column that is an error to use, and harmless otherwise."""

    rows: Any
    reason: str = eqx.field(static=True)


class Retyped(Node):
    """Numbers that may be held in another type than the one that they came in, their origin.

    A user's function may mean something else in that type. Numbers that were joined from batches
    of different types have several `origins`.
    """

    value: Any
    origins: tuple[np.dtype, ...] = eqx.field(static=True)


class Place(NamedTuple):
    """Where a column lies in a `Table`. A column of arrays fills its block, and has no position."""

    block: int
    position: int | None


class Table(eqx.Module):
    """Points whose last axis has names, such as the rows of a data frame.

    Columns of one type share a block, so that the time to compile does not grow with their number.
    A column that is an error to use has the reason instead of a place.
    """

    blocks: tuple[Any, ...]
    names: Names = eqx.field(static=True)
    places: tuple[Place | str, ...] = eqx.field(static=True)

    def __repr__(self) -> str:
        return f"frame{list(self.names)}"

    @classmethod
    def of_array(cls, array: Any, names: Names) -> "Table":
        """The table whose columns lie along the last axis of `array`."""
        if len(set(names)) < len(names):
            raise ValueError(f"A column name is repeated in {list(names)!s:.200}. Rename one.")
        return cls((as_field(array),), names, tuple(Place(0, i) for i in range(len(names))))

    @classmethod
    def of_frame(cls, frame: Frame) -> "Table":
        """The table of a data frame."""
        groups: dict[Hashable, list[np.ndarray]] = {}
        places: list[Place | str] = []
        for series in frame.iter_columns():
            if isinstance(values := _column(series), str):
                places.append(values)
                continue
            kind = values.dtype.str if values.ndim == 1 else len(places)
            group = groups.setdefault(kind, [])
            places.append(Place(list(groups).index(kind), len(group) if values.ndim == 1 else None))
            group.append(values)
        arrays = [np.stack(x, axis=1) if x[0].ndim == 1 else x[0] for x in groups.values()]
        blocks = tuple(map(as_field, arrays)) or (_no_columns(len(frame)),)
        return cls(blocks, tuple(frame.columns), tuple(places))

    @classmethod
    def of_columns(cls, columns: Sequence[Any], names: Names, nested: bool = False) -> "Table":
        """The table with these `columns`, each a block of its own. See also `is_nested`."""
        blocks: list[Any] = []
        places: list[Place | str] = []
        for column in columns:
            if isinstance(column, Unusable):
                places.append(column.reason)
            else:
                places.append(Place(len(blocks), 0 if nested else None))
                blocks.append(_along_last(column, None) if nested else column)
        return cls(tuple(blocks) or (_no_columns(count(columns)),), names, tuple(places))

    @property
    def columns(self) -> tuple[Any, ...]:
        """Each column as a field."""
        return tuple(map(self._field_at, self.places))

    @property
    def is_nested(self) -> bool:
        """Whether a point holds many rows of a frame, as a padded sequence does."""
        return len(self.point_shape) > 1

    def _field_at(self, place: Place | str) -> Any:
        if isinstance(place, str):
            return Unusable(_no_columns(count(self)), place)
        block = self.blocks[place.block]
        return block if place.position is None else _along_last(block, place.position)

    @property
    def point_shape(self) -> tuple[int, ...]:
        """The shape of one point, in which each column counts once."""
        has_arrays = any(isinstance(x, Place) and x.position is None for x in self.places)
        return (*(() if has_arrays else jax.tree.leaves(self)[0].shape[1:-1]), len(self.names))

    def pick(self, names: Sequence[Hashable]) -> "Table":
        """The table of these columns, in this order."""
        if tuple(names) == self.names:
            return self
        found = dict(zip(self.names, self.places, strict=True))
        absent = f"in {list(self.names)!s:.400}."
        taken: dict[int, list[int | None]] = {}
        places: list[Place | str] = []
        for name in names:
            place = found.get(name, f"There is no column {name!r} {absent}")
            if isinstance(place, Place):
                group = taken.setdefault(place.block, [])
                position = None if place.position is None else len(group)
                group.append(place.position)
                place = Place(list(taken).index(place.block), position)
            places.append(place)
        blocks = tuple(
            self.blocks[i]
            if None in positions
            else _along_last(self.blocks[i], np.array(positions))
            for i, positions in taken.items()
        )
        return Table(blocks or (_no_columns(count(self)),), tuple(names), tuple(places))

    def join(self, blocks: Sequence[jax.Array]) -> jax.Array:
        """The columns in their order, from arrays of one type that stand for the blocks."""
        if reasons := [place for place in self.places if isinstance(place, str)]:
            raise ValueError(reasons[0])
        if not self.is_nested:
            blocks = [x.reshape(len(x), math.prod(x.shape[1:])) for x in blocks]
        starts = np.cumsum([0, *(x.shape[-1] for x in blocks)])
        order: list[int] = []
        for block, position in (place for place in self.places if isinstance(place, Place)):
            span = range(starts[block], starts[block + 1])
            order += span if position is None else [span[position]]
        joined = jax.lax.concatenate(blocks, blocks[0].ndim - 1)
        return joined if order == list(range(starts[-1])) else joined[..., np.array(order)]


def _along_last(block: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[..., index], block)


def _no_columns(rows: int) -> np.ndarray:
    return np.zeros((rows, 0), float_type())


def is_field(x: Any) -> bool:
    """Whether `x` stands for one array of a batch."""
    return isinstance(x, Wide | Retyped | Unusable | Table)


def holds_one_array(x: Any) -> bool:
    """Whether `x` is a field that only says how to treat its array."""
    return isinstance(x, Wide | Retyped)


def is_retyped(x: Any) -> bool:
    return isinstance(x, Retyped)


def without_origins(tree: Any) -> Any:
    """`tree` with the value of each `Retyped` in its place."""
    return jax.tree.map(lambda x: x.value if is_retyped(x) else x, tree, is_leaf=is_retyped)


def origins_of(field: Any) -> tuple[np.dtype, ...]:
    """The types that a field came in. The columns of a table count as their common type."""
    if isinstance(field, Retyped):
        return field.origins
    if not isinstance(field, Table):
        return (jax.tree.leaves(field)[0].dtype,)
    each = list(map(origins_of, field.blocks))
    types = tuple(dict.fromkeys(dtype for origins in each for dtype in origins))
    return types if max(map(len, each)) > 1 else (np.result_type(*types),)


def standing_for(value: Any, *fields: Any) -> Any:
    """An array or a `Wide` that holds the numbers of `fields`, `Retyped` if theirs were others."""
    origins = tuple(dict.fromkeys(dtype for field in fields for dtype in origins_of(field)))
    return value if origins == origins_of(value) else Retyped(without_origins(value), origins)


def _narrowed(array: np.ndarray) -> np.ndarray:
    """In a float32 program, 64-bit integers as int32 if they fit. Huge values are refused."""
    if not is_single() or array.dtype.itemsize <= 4:
        return array
    size = lambda x: max(-float(x.min(initial=0)), float(x.max(initial=0)))
    if not math.isfinite(largest := size(array)):
        largest = size(array[np.isfinite(array)])
    whole = array.dtype.kind in "iu"
    if whole and largest < 2**31:
        return array.astype(np.int32)
    if largest >= (_MOST_WHOLE if whole else float(np.finfo(np.float32).max)):
        raise ValueError(f"Values such as {largest:.17g} do not fit float32. {USE_X64}.")
    return array


def as_field(array: Any) -> Any:
    """`array` as a field, `Wide` if the working precision would lose digits of its type.

    A float that some work may widen is `Retyped`.
    """
    if not isinstance(array, jax.Array):
        array = _narrowed(array)
        if is_single() and array.dtype.itemsize == 8:
            wide = Wide(to_device(array.astype(np.float64, copy=False)))
            return wide if array.dtype.kind == "f" else Retyped(wide, (np.dtype(np.int32),))
    is_narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 8
    return Retyped(array, (array.dtype,)) if is_narrow else array


def _column(series: Series[Any]) -> np.ndarray | str:
    """The values of a column, or the reason why it cannot be used."""
    label = "A column" if series.name in (None, "") else f"Column {series.name!r}"
    try:
        values = _narrowed(column_values(series))
    except (StrayEntry, ValueError) as error:
        return f"{label} cannot be used. {error}"
    except TypeError:
        remedy = "Divide by a unit of time." if series.dtype.is_temporal() else "Encode it."
        return f"{label} holds {series.dtype} values, not real numbers. {remedy}"
    if (missing := np.isnan(values)).any():
        return f"{label} has a missing value in row {missing.nonzero()[0][0]}. Drop or fill it."
    return values


def series_field(series: Series[Any]) -> Any:
    """A series as a field."""
    values = _column(series)
    return (
        Unusable(_no_columns(len(series)), values) if isinstance(values, str) else as_field(values)
    )
