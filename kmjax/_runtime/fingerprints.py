"""A digest of a user's code and of all that it reads, which changes when its result may.

The walk follows globals, closure cells, defaults, attributes, classes and the user's own modules.
It does not enter the code of installed libraries, but does find a function that one has wrapped.
"""

import collections
import dataclasses
import functools
import hashlib
import itertools
import marshal
import os
import sys
import sysconfig
import types
import weakref
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from kmjax._runtime.bytecode import UPDATING_METHODS, Step, usage

PLAIN_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINERS = list, tuple, set, frozenset, dict, collections.deque
_DATA = (*_CONTAINERS, int, float, np.ndarray, np.generic)
_LIBRARY_ROOTS = (
    sysconfig.get_path("stdlib") + os.sep,
    str(Path(__file__).parents[1]) + os.sep,
    "<frozen",
)
# JAX keeps the trace of a function that is passed to one of these.
_CACHING = {"checkpoint", "cond", "fori_loop", "jit", "remat", "scan", "switch", "while_loop"}
_HEAP_TYPE = 1 << 9  # CPython's flag for a class that was made at run time.

_serials: dict[int, int] = {}
_counter = itertools.count()


class Fingerprint(NamedTuple):
    """`is_cached` says that JAX may hold a trace of part of the code, as of a jitted helper."""

    digest: bytes
    is_cached: bool


def fingerprint(value: Any) -> Fingerprint:
    """The fingerprint of a function or of any other object, as it is now."""
    walk = _Walk(value, ignored=set())
    if tallies := walk.updated - walk.read:
        walk = _Walk(value, ignored=tallies)
    passes_function = walk.functions > 1 and not _CACHING.isdisjoint(walk.read)
    is_cached = passes_function or (walk.met_wrapper and walk.functions > 0)
    return Fingerprint(walk.hash.digest(), is_cached)


def mentions(value: Any, names: Iterable[str]) -> bool:
    """Whether any of the user's code that `value` reaches spells out one of these names."""
    return not _Walk(value, ignored=set()).words.isdisjoint(names)


@functools.cache
def is_library_file(path: str) -> bool:
    """Whether a source file belongs to Python, to kmjax or to an installed package."""
    folders = Path(path).parts
    return path.startswith(_LIBRARY_ROOTS) or bool({"site-packages", "dist-packages"} & {*folders})


def _is_library_module(name: str) -> bool:
    package = name.partition(".")[0]
    if name == "__main__":
        return False
    for module in sys.modules.get(name), sys.modules.get(package):
        if path := getattr(module, "__dict__", {}).get("__file__"):
            return is_library_file(path)
    return package in sys.stdlib_module_names


def is_library_class(cls: type) -> bool:
    """Whether `cls` belongs to Python, to kmjax or to an installed package."""
    if cls.__module__ == "builtins":  # So says a class that `exec` has made, too.
        return not cls.__flags__ & _HEAP_TYPE
    return _is_library_module(str(cls.__module__))


def _identity(x: Any) -> int:
    """A number for this very object. Unlike `id`, it is not used again once the object is gone."""
    if not type(x).__weakrefoffset__:
        return -id(x)
    if id(x) not in _serials:
        _serials[id(x)] = next(_counter)
        weakref.finalize(x, _serials.pop, id(x), None)
    return _serials[id(x)]


def _attributes(x: Any) -> dict[str, Any]:
    """The attributes that `x` stores, in its dictionary or its slots. No property runs."""
    found = dict(getattr(x, "__dict__", {}))
    if hasattr(type(x), "__slots__"):
        for cls in type(x).__mro__:
            for name, slot in vars(cls).items():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(x, name):
                    found[name] = getattr(x, name)
    return found


def _cells(fn: types.FunctionType) -> dict[str, Any]:
    """The closure of `fn`, without the cells that are still empty."""
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    found = {}
    for name, cell in cells:
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


class _Walk:
    """One pass over all that `root` reaches, without the data attributes named in `ignored`."""

    def __init__(self, root: Any, ignored: set[str]):
        self.ignored = ignored
        self.hash = hashlib.blake2b(digest_size=16)
        self.read: set[str] = set()
        self.updated: set[str] = set()
        self.words: set[str] = set()
        self.functions = 0
        self.met_wrapper = False
        # The objects are kept, so that a temporary one cannot pass its id on.
        seen: dict[int, tuple[int, Any]] = {}
        pending = [root]
        while pending:
            x = pending.pop()
            if type(x) in PLAIN_TYPES:
                self._write(x)
            elif id(x) in seen:
                self._write("again", seen[id(x)][0])
            else:
                seen[id(x)] = len(seen), x
                parts = list(self._visit(x))
                self._write(type(x).__name__, len(parts))
                pending += parts

    def _write(self, *plain: Any) -> None:
        # Later versions of this format also record which objects are shared.
        self.hash.update(marshal.dumps(plain, 2))

    def _visit(self, x: Any) -> Iterable[Any]:
        """Record what `x` is in itself, and give the objects that it leads to."""
        if isinstance(x, jax.Array | jax.core.Tracer):
            return [_identity(x)]
        if isinstance(x, np.ndarray | np.generic):
            return self._array(np.asarray(x))
        if isinstance(x, types.FunctionType):
            return self._function(x)
        if isinstance(x, types.ModuleType):
            return [x.__name__] if _is_library_module(x.__name__) else self._named(vars(x))
        if isinstance(x, type):
            own = (cls for cls in x.__mro__ if not is_library_class(cls))
            return [_identity(x), *(part for cls in own for part in self._named(vars(cls)))]
        if isinstance(x, types.MethodType):
            return x.__func__, x.__self__
        if isinstance(x, functools.partial):
            return x.func, x.args, x.keywords
        if isinstance(x, property):
            return [x.fget]
        if isinstance(x, staticmethod | classmethod):
            return [x.__func__]
        if isinstance(x, range | slice):
            return x.start, x.stop, x.step
        items = self._items(x) if isinstance(x, _CONTAINERS) else []
        if is_library_class(type(x)) and not dataclasses.is_dataclass(x):
            return items if isinstance(x, _CONTAINERS) else self._library_object(x)
        return type(x), *items, *self._named(_attributes(x))

    def _named(self, attributes: Mapping[str, Any]) -> list[Any]:
        """Names and values, without tallies and without Python's own records."""
        is_record = lambda name, x: name.startswith("__") and not callable(x)
        kept = (x for x in attributes.items() if not (is_record(*x) or self._is_tally(*x)))
        return [part for pair in kept for part in pair]

    def _is_tally(self, name: str, value: Any) -> bool:
        return name in self.ignored and isinstance(value, _DATA)

    def _items(self, container: Any) -> list[Any]:
        items = [*container, *container.values()] if isinstance(container, dict) else [*container]
        if not PLAIN_TYPES.issuperset(map(type, items)):
            return items
        self._write(items)
        return []

    def _array(self, x: np.ndarray) -> Iterable[Any]:
        self._write(str(x.dtype), x.shape)
        if x.dtype.hasobject:
            return self._items(x.ravel().tolist())
        owner = x
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if isinstance(owner, np.memmap) and not owner.flags.writeable:
            return _identity(owner), x.ctypes.data, x.strides  # It may not even fit in memory.
        return x.flags.f_contiguous, zlib.crc32(x.ravel("A").view(np.uint8).data)

    def _library_object(self, x: Any) -> Iterable[Any]:
        if not jax.tree_util.all_leaves([x]):
            return type(x), *jax.tree.leaves(x)
        if hasattr(type(x), "__array__"):
            return np.asarray(x), [str(name) for name in getattr(x, "columns", ())]
        self.met_wrapper |= callable(x) and hasattr(x, "__wrapped__") and self._wraps_own_code(x)
        is_namespace = type(x).__name__.endswith("Namespace")
        shown = {
            name: value
            for name, value in _attributes(x).items()
            if name == "__wrapped__" or not name.startswith("_")
            if is_namespace or callable(value) or isinstance(value, (*_DATA, str, jax.Array))
        }
        return _identity(x), *self._named(shown)

    @staticmethod
    def _wraps_own_code(wrapper: Any) -> bool:
        code = getattr(wrapper.__wrapped__, "__code__", None)
        return code is None or not is_library_file(code.co_filename)

    def _function(self, fn: types.FunctionType) -> Iterable[Any]:
        code, cells = fn.__code__, _cells(fn)
        if is_library_file(code.co_filename):
            return _identity(code), *filter(callable, cells.values())
        used = usage(code)
        self.functions += 1
        self.read |= used.read_attributes
        self.updated |= used.updated_attributes
        self.words |= used.words
        parameters = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(parameters, reversed(fn.__defaults__ or ()), strict=False))
        local = defaults | (fn.__kwdefaults__ or {}) | cells
        parts = [_identity(code), *self._named(vars(fn))]
        for is_global, name, steps in used.reads:
            if name in (scope := fn.__globals__ if is_global else local):
                parts += name, self._follow(scope[name], steps)
        imported = (name for name in used.imports if not _is_library_module(name))
        return *parts, *(sys.modules[name] for name in imported if name in sys.modules)

    def _follow(self, x: Any, steps: tuple[Step, ...]) -> Any:
        """The part of `x` that `steps` lead to, as far as that shows without running any code."""
        for is_attribute, key in steps:
            if not is_attribute:
                if type(x) is not dict or key not in x:
                    break
                x = x[key]
            elif key in UPDATING_METHODS and isinstance(x, _CONTAINERS):
                return None
            elif isinstance(x, types.ModuleType) and _is_library_module(x.__name__):
                break
            elif key in (stored := getattr(x, "__dict__", {})):
                if isinstance(stored[key], classmethod):
                    break
                x = stored[key]
                if self._is_tally(key, x):
                    return None
            else:
                break
        return x
