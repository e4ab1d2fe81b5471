"""What a piece of Python code reads, as far as its bytecode shows.

State that the code only updates, as in `calls[0] += 1` or `log.append(x)`, is not read: it cannot
change the code's result.
"""

import dis
import functools
import types
from typing import Any, NamedTuple

# On a built-in container, these methods give nothing of its contents back.
UPDATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "extend", "insert", "update", "__setitem__"}
)
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_GLOBAL_LOADS = "LOAD_GLOBAL", "LOAD_NAME"
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


class Step(NamedTuple):
    """`.key` if `is_attribute`, and otherwise `[key]`."""

    is_attribute: bool
    key: Any


class Read(NamedTuple):
    """A variable, and the attributes and constant subscripts that follow it."""

    is_global: bool
    name: str
    steps: tuple[Step, ...]


class Usage(NamedTuple):
    """What some code, and the code nested in it, does with names.

    `words` holds its global names, its attributes and its strings.
    """

    reads: tuple[Read, ...]
    imports: tuple[str, ...]
    read_attributes: frozenset[str]
    updated_attributes: frozenset[str]
    words: frozenset[str]


@functools.lru_cache(maxsize=4096)
def usage(code: types.CodeType) -> Usage:
    """The names that `code` reads, and those that it updates."""
    program = [x for x in dis.get_instructions(code) if x.opname not in ("EXTENDED_ARG", "NOP")]
    cells = code.co_cellvars + code.co_freevars
    reads, imports = [], []
    read: set[str] = set()
    updated: set[str] = set()
    words = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    for i, op in enumerate(program):
        if op.opname == "IMPORT_NAME":
            imports.append(op.argval)
        elif op.opname == "STORE_ATTR":
            updated.add(op.argval)
        elif op.opname in _ATTRIBUTE_LOADS:
            following = program[i + 1]
            calls = following.opname in _ATTRIBUTE_LOADS and following.argval in UPDATING_METHODS
            (updated if calls or _only_updates(program, i) else read).add(op.argval)
        elif "LOAD_FAST" in op.opname and isinstance(op.argval, tuple):
            # From Python 3.13, one instruction may load two locals.
            reads += [Read(False, name, ()) for name in op.argval if name not in cells]
        elif "LOAD_FAST" in op.opname and op.argval in cells:
            continue  # This hands a cell to nested code, which says itself what it reads.
        elif _loads_variable(op) and not _only_updates(program, i):
            reads.append(Read(op.opname in _GLOBAL_LOADS, op.argval, _steps(program, i + 1)))
    for nested in (usage(x) for x in code.co_consts if isinstance(x, types.CodeType)):
        reads += nested.reads
        imports += nested.imports
        read |= nested.read_attributes
        updated |= nested.updated_attributes
        words |= nested.words
    names = map(frozenset, (read, updated, words))
    return Usage(tuple(dict.fromkeys(reads)), tuple(imports), *names)


def _loads_variable(op: dis.Instruction) -> bool:
    is_cell = op.opname.startswith("LOAD") and op.opname.endswith("DEREF")
    return is_cell or op.opname in _GLOBAL_LOADS or "LOAD_FAST" in op.opname


def _steps(program: list[dis.Instruction], start: int) -> tuple[Step, ...]:
    op = program[start]
    if op.opname in _ATTRIBUTE_LOADS:
        return Step(True, op.argval), *_steps(program, start + 1)
    if op.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and isinstance(op.argval, str | int):
        following = program[start + 1]
        if following.opname == "BINARY_SUBSCR" or following.argrepr == "[]":
            return Step(False, op.argval), *_steps(program, start + 2)
    return ()


def _only_updates(program: list[dis.Instruction], load: int) -> bool:
    """Whether the value that this instruction loads is only assigned into, or stored back."""
    name, depth = program[load].argval, 1
    for i in range(load + 1, len(program)):
        op = program[i]
        if op.opcode in _JUMPS:
            return False
        depth += dis.stack_effect(op.opcode, op.arg)
        if depth > 0:
            continue
        if op.opname not in ("STORE_SUBSCR", "STORE_ATTR"):
            is_variable = program[load].opname not in _ATTRIBUTE_LOADS
            return is_variable and op.opname.startswith("STORE") and op.argval == name  # n += 1
        is_target = depth == -1  # a[i] = x
        is_augmented = depth == 0 and program[i - 1].opname == "SWAP"  # a[i] += x
        target = op if op.opname == "STORE_ATTR" else program[i - 2]
        return is_target or is_augmented or target.argval == name  # a[i] = a[i] + x
    return False
