"""Reads from bytecode what becomes of a value that was just loaded, as in `config["optimizer"].rate`.

Nothing reports the reads of a dict or of another native record. But if each load of one leads straight to a
part, no other part can have been read.
"""

from __future__ import annotations

import bisect
import ctypes
import dis
import functools
from collections.abc import Collection
from itertools import takewhile
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from ..capture.introspection import nested_code

_IDLE = ("EXTENDED_ARG", "PUSH_NULL", "NOP", "NOT_TAKEN")
_NAMING = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR")
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF")
_DEFAULTS = (*_VARIABLES, "LOAD_CONST", "LOAD_SMALL_INT")
_ASKING_FOR_KEYS = ("CONTAINS_OP", "TO_BOOL", "POP_JUMP_IF_FALSE", "POP_JUMP_IF_TRUE")
_BY_NAME = frozenset({"getattr", "hasattr", "setattr"})
_SEEING_VARIABLES = frozenset({"locals", "vars", "super"})

# On Python 3.12, reading `f_locals` changes the dict that the program has from `locals()`.
_get_variable = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))


def variable(frame: FrameType, name: str) -> object:
    try:
        return _get_variable(ctypes.py_object(frame), name)
    except NameError:
        return frame.f_globals.get(name)


class PathStep(NamedTuple):
    """One step of a path. After the last, the value may go anywhere."""

    kind: Literal["item", "attribute", "keys", "nothing"]
    name: str = ""
    is_variable: bool = False
    """Whether the name is that of a variable, which holds the real one."""


Path = tuple[PathStep, ...]


@functools.lru_cache(maxsize=1024)
def _instructions(code: CodeType) -> tuple[list[int], list[dis.Instruction]]:
    """The instructions that do something, with the offset at which each ends."""
    every = list(dis.get_instructions(code))
    ends = [*(each.offset for each in every[1:]), len(code.co_code)]
    kept = [place for place, each in enumerate(every) if each.opname not in _IDLE]
    return [ends[place] for place in kept], [every[place] for place in kept]


def _item(key: dis.Instruction) -> PathStep | None:
    if key.opname == "LOAD_CONST" and type(key.argval) is str:
        return PathStep("item", key.argval)
    return PathStep("item", key.argval, True) if key.opname in _VARIABLES else None


def _is_default(load: dis.Instruction) -> bool:
    return load.opname in _DEFAULTS or (load.opname in ("BUILD_MAP", "BUILD_LIST") and not load.arg)


def _through_call(access: PathStep, following: list[dis.Instruction], arguments: int) -> Path:
    """The path of a call that has those arguments so far, if it takes at most one more, and a plain one."""
    more = int(bool(following) and _is_default(following[0]))
    is_plain = [(each.opname, each.arg) for each in following[more : more + 1]] == [("CALL", arguments + more)]
    return (access, *_path(following[more + 1 :])) if is_plain else ()


def _path(following: list[dis.Instruction]) -> Path:
    """What these instructions do with the value on top of the stack."""
    names = [
        "BINARY_SUBSCR" if each.argrepr == "[]" and each.opname == "BINARY_OP" else each.opname for each in following
    ]
    match names:
        case [_, "BINARY_SUBSCR", *_] if item := _item(following[0]):
            return item, *_path(following[2:])
        case [_, "STORE_SUBSCR", *_] if item := _item(following[0]):
            return (item,)
        case ["LOAD_ATTR", _, _, *_] if following[0].argval == "get" and (item := _item(following[1])):
            return _through_call(item, following[2:], 1)
        case ["LOAD_ATTR", *_]:
            return PathStep("attribute", following[0].argval), *_path(following[1:])
        case ["POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE", *_] | ["LOAD_CONST", "IS_OP", *_]:
            return (PathStep("nothing"),)
        case [first, *_] if first in _ASKING_FOR_KEYS:
            return (PathStep("keys"),)
    return ()


@functools.lru_cache(maxsize=4096)
def _path_at(code: CodeType, offset: int, name: str) -> Path:
    ends, instructions = _instructions(code)
    load = instructions[place := bisect.bisect_right(ends, offset)]
    if load.opname not in _NAMING or load.argval != name:
        return ()
    before, following = instructions[place - 1], instructions[place + 1 : place + 20]
    if load.opname == before.opname == "LOAD_GLOBAL" and before.argval in _BY_NAME and (before.arg or 0) & 1:
        # The flag says that it is loaded to be called. From Python 3.13, two variables may be loaded at once.
        first, rest = following[0], following[1:]
        if type(first.argval) is tuple and first.opname.startswith("LOAD_FAST"):
            return _through_call(PathStep("attribute", first.argval[0], True), rest, 3)[:1]
        item = _item(first)
        return _through_call(item._replace(kind="attribute"), rest, 2)[:1] if item else ()
    return _path(following)


def path_in(frame: FrameType, name: str) -> tuple[Path, bool]:
    """The path of the global or the attribute that a frame is loading, and whether it is the same each time."""
    if any(each in frame.f_globals for each in _BY_NAME):
        return (), True
    found = []
    for access in (path := _path_at(frame.f_code, frame.f_lasti, name)):
        if access.is_variable:
            if type(key := variable(frame, access.name)) is not str:
                break
            access = PathStep(access.kind, key)
        found.append(access)
    return tuple(found), tuple(found) == path


def paths_of(code: CodeType, name: str) -> list[Path]:
    """The path of each load of a variable, here or in an inner function."""
    is_cell = name in code.co_freevars or name in code.co_cellvars
    paths: list[Path] = []
    for each in nested_code(code) if is_cell else [code]:
        if not _SEEING_VARIABLES.isdisjoint(each.co_names):
            return [()]
        for place, load in enumerate(_instructions(each)[1]):
            if ("DEREF" if is_cell else "LOAD_FAST") in load.opname:
                *under, top = load.argval if type(load.argval) is tuple else [load.argval]
                if name in under or (name == top and load.opname == "LOAD_FAST_AND_CLEAR"):
                    return [()]
                path = _path(_instructions(each)[1][place + 1 : place + 20]) if name == top else None
                paths += [] if path is None else [tuple(takewhile(lambda access: not access.is_variable, path))]
    return paths


def read_through_super(code: CodeType) -> Collection[str]:
    """The names that it may read from `super()`."""
    instructions = _instructions(code)[1]
    names = [each.argval for each in instructions if each.opname == "LOAD_SUPER_ATTR"]
    uses = sum(each.argval == "super" for each in instructions)
    return names if len(names) == uses else code.co_names
