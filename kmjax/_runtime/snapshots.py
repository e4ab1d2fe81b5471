"""A function as it was at one moment, although the variables that it reads may change later.

A function is traced only once the type of its points is known. By then a loop may have moved on,
as in `[FeatureMap(lambda x: s * x) for s in scales]`.
"""

import types
from typing import Any

import numpy as np


class Snapshot:
    """The variables that a function reads, and likewise those of the functions among them.

    NumPy arrays are copied. Other objects are shared, so a change inside one is not undone. A
    snapshot takes no part in comparisons: to JAX, a function is known by its identity.
    """

    def __init__(self, function: Any):
        self._function = function
        self._variables: dict[types.FunctionType, dict[str, Any]] = {}
        pending = [function]
        while pending:
            fn = pending.pop()
            if isinstance(fn, types.FunctionType) and fn not in self._variables:
                cells, names = _cells(fn), _globals(fn)
                self._variables[fn] = {name: _copied(x) for name, x in (names | cells).items()}
                # What a function imports from another module is taken to stay as it is.
                is_local = lambda x, fn=fn: getattr(x, "__globals__", None) is fn.__globals__
                helpers = (x for x in names.values() if isinstance(x, types.FunctionType))
                pending += [*cells.values(), *filter(is_local, helpers)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Snapshot, (self._function,)

    def function(self) -> Any:
        """A function that reads the variables of the snapshot: the very one, if it still does."""
        if all(_is_unchanged(fn, then) for fn, then in self._variables.items()):
            return self._function
        copies = {fn: _unbound_copy(fn) for fn in self._variables}
        for fn, copy in copies.items():
            cells = dict(zip(fn.__code__.co_freevars, copy.__closure__ or (), strict=True))
            for name, x in (_cells(fn) | self._variables[fn]).items():
                value = copies.get(x, x) if isinstance(x, types.FunctionType) else x
                if name in cells:
                    cells[name].cell_contents = value
                else:
                    copy.__globals__[name] = value
        return copies[self._function]


def _cells(fn: types.FunctionType) -> dict[str, Any]:
    """The closure of `fn`, without the variables that have no value yet."""
    cells = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
    found = {}
    for name, cell in cells:
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*nested)


def _globals(fn: types.FunctionType) -> dict[str, Any]:
    return {name: fn.__globals__[name] for name in _names(fn.__code__) if name in fn.__globals__}


def _copied(x: Any) -> Any:
    """A copy of an array that can be edited in place. JAX would miss such an edit too."""
    return x.copy() if type(x) is np.ndarray and x.flags.writeable else x


def _is_unchanged(fn: types.FunctionType, then: dict[str, Any]) -> bool:
    now = _globals(fn) | _cells(fn)
    return all(name in now and now[name] is old for name, old in then.items())


def _unbound_copy(fn: types.FunctionType) -> types.FunctionType:
    """A copy of `fn` with globals of its own, and with a closure that has no values yet."""
    cells = tuple(types.CellType() for _ in fn.__closure__ or ())
    copy = types.FunctionType(
        fn.__code__, dict(fn.__globals__), fn.__name__, fn.__defaults__, cells
    )
    copy.__kwdefaults__, copy.__dict__ = fn.__kwdefaults__, fn.__dict__
    return copy
