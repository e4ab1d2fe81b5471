"""How the code of a user's function crosses into a compiled operation: as its traces alone.

Inside an operation, a `Slot` takes the place of a function's `Traces`, and its callables are
`Blank`. The compiled code is thus keyed on what the function computes, and takes the constants of
its traces as arguments. Which traces an operation needs shows only while it is itself traced. So
it starts with empty slots, and starts again whenever it asks for a trace that its slot lacks.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

import equinox as eqx
import jax
import numpy as np

from kmjax._runtime.holding import Code, Static, Traces
from kmjax._runtime.nodes import Node
from kmjax._runtime.precision import HoldsCode, holds_code, with_all_digits
from kmjax._runtime.transforms import is_traced

T = TypeVar("T")

# This is part of the key of every `jit`. The trace of a function with jitted helpers or loops takes
# a value of its own, so that those are traced afresh too.
occasion = jax.make_user_context(0)


class Trace(NamedTuple):
    """A program, which equal traces share, and the constants to run it with.

    If tracing fails, a `Failure` takes the place of the program.
    """

    program: Any
    constants: tuple[Any, ...]


@dataclasses.dataclass(frozen=True)
class Failure:
    """The program that raises an `error`.

    An operation may try a call and go on without it. So errors that read alike count as equal,
    or that operation would compile each time.
    """

    text: str
    error: Exception = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any) -> NoReturn:
        raise self.error


class Signature(Hashable, Protocol):
    """The structure and the types of a call, which are all that tracing it takes."""

    def trace(self, source: "Source") -> Trace: ...


class Blank(Static):
    """The place of a callable, or of the `Traces` of a function inside another."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise AssertionError("Inside an operation, call a user's function through `apply`.")


class Source(NamedTuple):
    """What belongs in the blanks of a function, in their order, and its own `Traces`."""

    fillings: tuple[Any, ...]
    traces: Traces

    def trace(self, signature: Signature) -> Trace:
        """The trace for a signature, which is made only once."""
        key = signature, jax.tree.structure(self.fillings)
        if (found := self.traces.known.get(key)) is None:
            try:
                found = signature.trace(self)
            except Exception as error:
                return Trace(Failure(repr(error), error), ())
            # A traced value that the function closes over ends with its transformation.
            if not is_traced(found.constants):
                self.traces.known[key] = found
        return found

    def filled(self, function: T) -> T:
        """A blanked function with its callables again."""
        fillings = iter(self.fillings)
        is_whole = lambda x: isinstance(x, Blank) or has_slot(x)
        fill = lambda x: next(fillings) if isinstance(x, Blank) else x
        return jax.tree.map(fill, function, is_leaf=is_whole)


class Slot(Node):
    """The traces of a function that the running operation has asked for so far.

    Attributes:
        place: how deeply the operation is nested in others with slots, and which of its functions
            this is. Functions of equal structure share a place, so that they can be stacked.
    """

    constants: tuple[tuple[Any, ...], ...]
    programs: tuple[tuple[Signature, Any], ...] = eqx.field(static=True)
    place: tuple[int, int] = eqx.field(static=True)

    def trace(self, signature: Signature) -> Trace:
        for (known, program), constants in zip(self.programs, self.constants, strict=True):
            if known == signature:
                return Trace(program, constants)
        raise _MissingTrace(self.place, signature)


class _MissingTrace(BaseException):
    """Ends the tracing of an operation. It is no `Exception`, so that no handler swallows it."""


def has_slot(x: Any) -> bool:
    return isinstance(x, HoldsCode) and isinstance(x._traces, Slot)


def is_code(x: Any) -> bool:
    """Whether `x` stands for code in a tree. The arrays in a slot are no hyperparameters."""
    return isinstance(x, Code | Blank | Traces | Slot)


def with_traces(function: T, traces: Any) -> T:
    """A copy of a function with something else in the place of its `Traces`."""
    copy = object.__new__(type(function))
    vars(copy).update(vars(function), _traces=traces)
    return copy


def blanked(function: Any) -> tuple[Any, Source]:
    """A function without its code, and that code. Its float64 leaves keep their digits."""
    fillings = []

    def blank(x: Any) -> Any:
        if isinstance(x, Code | Traces):
            fillings.append(x)
            return Blank(None)
        return with_all_digits(x) if getattr(x, "dtype", None) == np.float64 else x

    is_whole = lambda x: is_code(x) or has_slot(x)
    shell = jax.tree.map(blank, with_traces(function, None), is_leaf=is_whole)
    return shell, Source(tuple(fillings), function._traces)


@dataclasses.dataclass
class _Occupant:
    """A function among the arguments of an operation, and what its slot is to hold."""

    shell: Any
    source: Source
    place: tuple[int, int]
    traces: dict[Signature, Trace] = dataclasses.field(default_factory=dict)

    def slotted(self) -> Any:
        programs = tuple((signature, x.program) for signature, x in self.traces.items())
        constants = tuple(x.constants for x in self.traces.values())
        return with_traces(self.shell, Slot(constants, programs, self.place))


@functools.lru_cache(maxsize=2**14)
def _asked_next(state: int) -> list[tuple[tuple[int, int], Signature]]:
    """What an operation asked for, if anything, when it last started in the state of this hash."""
    return []


def with_slots(run: Callable[[list[Any]], T], leaves: Sequence[Any], outline: Hashable) -> T:
    """`run(leaves)`, with slots for the functions among them.

    `outline` stands for the operation and for the rest of its arguments. It serves only to foresee
    which traces will be asked for, so that a second call need not start again.
    """
    depth = 1 + max((x._traces.place[0] for x in leaves if has_slot(x)), default=0)
    occupants: dict[int, _Occupant] = {}
    places: dict[Any, tuple[int, int]] = {}
    for i, leaf in enumerate(leaves):
        if holds_code(leaf) and not has_slot(leaf):
            place = places.setdefault(jax.tree.structure(leaf), (depth, len(places)))
            occupants[i] = _Occupant(*blanked(leaf), place)
    shells = [occupants[i].shell if i in occupants else x for i, x in enumerate(leaves)]
    arrays, structure = jax.tree.flatten(shells)
    types = ((x.shape, x.dtype) if eqx.is_array(x) else isinstance(x, float) or x for x in arrays)
    state = hash((outline, structure, *types, *(x.place for x in occupants.values())))
    while True:
        asked = _asked_next(state)
        try:
            if not asked:
                slotted = {i: x.slotted() for i, x in occupants.items()}
                return run([slotted.get(i, x) for i, x in enumerate(leaves)])
            place, signature = asked[0]
            sharing = [x for x in occupants.values() if x.place == place]
            for occupant in sharing:
                occupant.traces[signature] = occupant.source.trace(signature)
            state = hash((state, *(x.traces[signature].program for x in sharing)))
        except _MissingTrace as missing:
            if missing.args[0][0] != depth:
                raise
            asked[:] = [missing.args]
