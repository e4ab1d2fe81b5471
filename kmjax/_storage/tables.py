"""The stored form of a frame that `like` holds too, such as the points of `Empirical`."""

from typing import Any

import jax
import numpy as np

from kmjax._runtime.holding import decode, pin
from kmjax._storage.archive import Archive, mismatch
from kmjax._storage.forms import Get, OwnForm, Put, below, get_each, put_each
from kmjax.data.fields import Table, Unusable


def _on_host(table: Table) -> Table:
    return jax.tree.map(np.asarray, decode(table))


def _columns(table: Table) -> dict[Any, Any]:
    """The columns that hold numbers, pinned, by name."""
    named = zip(table.names, _on_host(table).columns, strict=True)
    return {name: pin(column) for name, column in named if not isinstance(column, Unusable)}


def _put(archive: Archive, name: str, table: Table, put: Put) -> None:
    put_each(archive, name, _columns(table), put)


def _get(archive: Archive, name: str, like: Table, get: Get) -> Table:
    own, host = _columns(like), _on_host(like)
    keys = [below(name, label) for label in own]
    if list(filter(set(keys).__contains__, archive.arrays)) != keys:
        mismatch(f"{name} has other columns than {list(own)!s:.200}, or has them in another order")
    _split_blocks(archive, keys, [jax.tree.leaves(decode(x))[0].ndim for x in own.values()])
    found = dict(zip(own, decode(get_each(archive, name, own, get)), strict=True))
    columns = [found.get(*pair) for pair in zip(like.names, host.columns, strict=True)]
    table = Table.of_columns(jax.tree.map(np.asarray, columns), like.names, host.is_nested)
    return pin(table)


def _split_blocks(archive: Archive, keys: list[str], ranks: list[int]) -> None:
    """Earlier releases stored under a column's name the block of all columns of its type."""
    seen: dict[np.dtype, list[np.ndarray]] = {}
    for key, rank in zip(keys, ranks, strict=True):
        if (block := archive.arrays[key]).ndim == rank + 1:
            earlier = seen.setdefault(block.dtype, [])
            position = sum(np.array_equal(block, other) for other in earlier)
            archive.arrays[key] = block[..., position % block.shape[-1]]
            earlier.append(block)


TABLE = OwnForm(Table, _put, _get)
