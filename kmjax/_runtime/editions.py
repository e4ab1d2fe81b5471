"""Keys that keep compiled code from outliving the Python code that it was traced from.

JAX knows a function or a class by its identity, which stays the same when a global that it reads
changes. So a held function carries a `Stamp`. Code that lies in the structure of a user's own
pytree, such as the methods of an Equinox module, has no place for one, and has an edition here.
"""

import collections
import contextlib
import dataclasses
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax

from kmjax._runtime.fingerprints import PLAIN_TYPES, fingerprint, is_library_class

# Part of the key of every `jit`, so that the user's own jitted helpers are traced again too.
_context = jax.make_user_context(frozenset())
_retired: collections.Counter[bytes] = collections.Counter()
# Both are keyed by the id of a class or a function. Only one that has changed has an edition.
_digests: dict[int, bytes] = {}
_editions: dict[int, int] = {}
_counter = itertools.count(1)


class Stamp(NamedTuple):
    """The fingerprint of a held object, and how often that fingerprint has been retired."""

    digest: bytes
    is_cached: bool
    retired: int


def stamp(value: Any) -> Stamp | None:
    """The stamp of `value` as it is now. A number or a string needs none."""
    if type(value) in PLAIN_TYPES:
        return None
    found = fingerprint(value)
    return Stamp(*found, _retired[found.digest])


def retire_if_stale(value: Any, old: Stamp | None) -> None:
    """Call this before tracing `value` under the key `old`.

    If it has changed since, the trace must not serve a kernel built once the change is undone.
    """
    if old is not None and fingerprint(value).digest != old.digest:
        _retired[old.digest] += 1


def _code_in(node: Any) -> Iterator[Any]:
    """The user's classes and functions that this one node puts in the structure of a tree."""
    if not is_library_class(type(node)):
        yield type(node)
    if isinstance(node, jax.tree_util.Partial):
        yield node.func
    elif dataclasses.is_dataclass(node):
        for field in dataclasses.fields(node):
            is_static = field.metadata.get("static") or field.metadata.get("pytree_node") is False
            value = getattr(node, field.name, None) if is_static else None
            # A tuple is how a wrapper such as `equinox.filter_jit` keeps its function.
            for x in jax.tree.leaves(value) if isinstance(value, tuple) else [value]:
                if type(x).__weakrefoffset__ and (callable(x) or not is_library_class(type(x))):
                    yield x


def _distinct_code(nodes: Iterable[Any]) -> dict[int, Any]:
    return {id(code): code for node in nodes for code in _code_in(node)}


def review(nodes: Iterable[Any]) -> frozenset[int]:
    """Give a new edition to the code of these nodes that has changed, and return all it has."""
    found = _distinct_code(nodes)
    for key, code in found.items():
        digest = fingerprint(code).digest
        if key not in _digests:
            weakref.finalize(code, _forget, key)
        elif digest != _digests[key]:
            _editions[key] = next(_counter)
        _digests[key] = digest
    return frozenset(_editions[key] for key in found if key in _editions)


def _forget(key: int) -> None:
    _digests.pop(key, None)
    _editions.pop(key, None)


def keyed_on(
    nodes: Iterable[Any], stamps: Iterable[Stamp | None]
) -> contextlib.AbstractContextManager[Any]:
    """A context in which no `jit` reuses a trace of an earlier state of this code."""
    keys: set[Any] = {x for x in stamps if x is not None and x.is_cached}
    if _editions:
        keys |= {_editions[key] for key in _distinct_code(nodes) if key in _editions}
    return _context(_context.value | keys) if keys else contextlib.nullcontext()
