"""Reads from bytecode what becomes of a value that was just loaded, as in `config["optimizer"].rate`.

Nothing reports the reads of a dict or of another native record. But if each load of one leads straight to a part, or to
a variable or a parameter of which the same holds, no other part can have been read.
"""

from __future__ import annotations

import bisect
import ctypes
import dis
import functools
from collections.abc import Collection
from types import CodeType, FrameType, FunctionType
from typing import Any, Literal, NamedTuple

from ..capture.introspection import closure_of, nested_code

_NAMING = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR")
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF")
_PLAIN_LOADS = (*_VARIABLES, "LOAD_CONST", "LOAD_SMALL_INT")
_STARTING_AN_ARGUMENT = (*_PLAIN_LOADS, "LOAD_GLOBAL", "PUSH_NULL", "KW_NAMES")
_ASKING_FOR_KEYS = ("CONTAINS_OP", "TO_BOOL", "POP_JUMP_IF_FALSE", "POP_JUMP_IF_TRUE")
_BY_NAME = ("getattr", "hasattr", "setattr")
_SEEING_VARIABLES = frozenset({"locals", "vars", "super"})
_LEAVING = ("RETURN", "YIELD", "RAISE", "RERAISE")
_MOST_HANDOVERS = 6

# On Python 3.12, reading `f_locals` changes the dict that the program has from `locals()`.
_get_variable = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))


def variable(frame: FrameType, name: str, default: object = None) -> object:
    code = frame.f_code
    if name in code.co_varnames and name in code.co_freevars:  # A comprehension's, and an outer function's.
        return None
    try:
        return _get_variable(ctypes.py_object(frame), name)
    except NameError:
        return default


# Instructions, alike on each Python.


class _Op(NamedTuple):
    name: str
    arg: int
    value: Any
    effect: int
    """On the stack's height."""
    end: int
    is_straight: bool
    """Whether it neither jumps, nor is jumped to, nor reaches down the stack."""


@functools.lru_cache(maxsize=1024)
def _ops(code: CodeType) -> list[_Op]:
    every, ops, is_target = list(dis.get_instructions(code)), list[_Op](), False
    for each, end in zip(every, [*(each.offset for each in every[1:]), len(code.co_code)], strict=True):
        name = each.opname.replace("_BORROW", "").removesuffix("_CHECK")
        is_target |= each.is_jump_target
        if name in ("EXTENDED_ARG", "NOP", "NOT_TAKEN"):
            continue
        is_straight, is_target = not (is_target or each.opcode in dis.hasjrel or name in ("SWAP", "COPY")), False
        if name.count("_FAST") == 2:
            names = name.replace("_FAST_", "_FAST ").split()
            effects = (1 if half == "LOAD_FAST" else -1 for half in names)
            ops += (_Op(*half, end, is_straight) for half in zip(names, (0, 0), each.argval, effects, strict=True))
        else:
            name = "BINARY_SUBSCR" if name == "BINARY_OP" and each.argrepr == "[]" else name
            value = code.co_consts[each.arg or 0] if name == "KW_NAMES" else each.argval
            ops.append(_Op(name, each.arg or 0, value, dis.stack_effect(each.opcode, each.arg), end, is_straight))
    return ops


class _Argument(NamedTuple):
    callee: _Op
    place: int | str
    """Its position, or its keyword."""
    call: int


def _as_argument(ops: list[_Op], after: int) -> _Argument | None:
    """The call that takes the value which `ops[after]` leaves, if that is of a global or a variable."""
    above, at = 0, after + 1
    while not ((op := ops[at]).name in ("CALL", "CALL_KW") and (later := above - (op.name == "CALL_KW")) < op.arg):
        if not (above or op.name in _STARTING_AN_ARGUMENT) or not op.is_straight or op.name.startswith(_LEAVING):
            return None
        above, at = above + op.effect, at + 1
        if above < (op.name != "KW_NAMES") or at == len(ops):
            return None
    start, height = at, -(op.name == "CALL_KW")
    while start and height < op.arg:
        height += ops[start := start - 1].effect
    callee = start - 1 - (ops[start - 1].name == "PUSH_NULL")
    is_named = ops[callee].name in (*_VARIABLES, "LOAD_GLOBAL") and height == op.arg and start <= after
    if not (is_named and all(each.is_straight for each in ops[callee + 1 : at + 1])):
        return None
    keywords = ops[at - 1].value if op.name == "CALL_KW" or ops[at - 1].name == "KW_NAMES" else ()
    return _Argument(ops[callee], keywords[-1 - later] if later < len(keywords) else op.arg - 1 - later, at)


@functools.lru_cache(maxsize=4096)
def _load_at(code: CodeType, offset: int, name: str) -> int | None:
    """The place of the instruction at that offset, if it loads a global or an attribute of that name."""
    ops = _ops(code)
    place = bisect.bisect_right(ops, offset, key=lambda op: op.end)
    return place if ops[place].name in _NAMING and ops[place].value == name else None


# Paths.


class PathStep(NamedTuple):
    """After the last step of a path, the value may go anywhere."""

    kind: Literal["item", "attribute", "keys", "nothing"]
    name: str = ""
    is_variable: bool = False
    """Whether the name is a variable's value, and no literal of the code."""


Path = tuple[PathStep, ...]
ANYWHERE: list[Path] = [()]


class _PathFinder:
    """Follows values through one function. A variable's value is known only in a frame, just before its use."""

    def __init__(
        self, namespace: dict[str, Any], closure: dict[str, object], handovers: tuple[object, ...] = ()
    ) -> None:
        self._namespace, self._closure, self._handovers = namespace, closure, handovers
        self.is_constant = True

    def _value_of(self, op: _Op, frame: FrameType | None) -> object:
        if op.name == "LOAD_CONST":
            return op.value
        if op.name in _VARIABLES and frame:
            self.is_constant = False
            return variable(frame, op.value)
        return None

    def _step(self, kind: Any, key: _Op, frame: FrameType | None, rest: list[Path]) -> list[Path]:
        name = self._value_of(key, frame)
        return [(PathStep(kind, name, key.name != "LOAD_CONST"), *path) for path in rest] if type(name) is str else [()]

    def after(self, code: CodeType, at: int, frame: FrameType | None) -> list[Path]:
        """The paths of the value that the instruction at that place leaves."""
        ops = _ops(code)
        first, second, third = (*ops[at + 1 : at + 4], *[ops[-1]] * 3)[:3]
        if first.name in _PLAIN_LOADS and second.name == "BINARY_SUBSCR":
            return self._step("item", first, frame, self.after(code, at + 2, frame))
        if first.name == "LOAD_CONST" and second.name == "STORE_SUBSCR":
            return self._step("item", first, frame, ANYWHERE)
        if first.name == "LOAD_ATTR" and first.value == "get":
            key = at + 2 + (second.name == "PUSH_NULL")
            call = key + 1 + _is_default(ops[min(key + 1, len(ops) - 1)])
            is_plain = call < len(ops) and (ops[call].name, ops[call].arg) == ("CALL", call - key)
            return self._step("item", ops[key], frame, self.after(code, call, frame)) if is_plain else ANYWHERE
        if first.name == "LOAD_ATTR":
            return [(PathStep("attribute", first.value), *path) for path in self.after(code, at + 1, frame)]
        if first.name.endswith(("IF_NONE", "IF_NOT_NONE")) or (first.name, second.name) == ("LOAD_CONST", "IS_OP"):
            return [(PathStep("nothing"),)]
        if first.name in _ASKING_FOR_KEYS:
            return [(PathStep("keys"),)]
        if first.name == "STORE_FAST" or (first.name == "STORE_DEREF" and first.value in code.co_cellvars):
            return self._further(self._namespace, self._closure).of_variable(code, first.value)
        argument = _as_argument(ops, at)
        if argument and self.is_builtin(argument.callee, _BY_NAME):
            is_plain = argument.place == 0 and (
                argument.call == at + 2 or (third.name == "CALL" and _is_default(second))
            )
            return self._step("attribute", first, frame, ANYWHERE) if is_plain else ANYWHERE
        return self._into(argument, code, frame) if argument else ANYWHERE

    def is_builtin(self, callee: _Op, names: Collection[str]) -> bool:
        return callee.name == "LOAD_GLOBAL" and callee.value in names and callee.value not in self._namespace

    def _further(self, namespace: dict[str, Any], closure: dict[str, object]) -> _PathFinder:
        return _PathFinder(namespace, closure, self._handovers)

    def _into(self, argument: _Argument, code: CodeType, frame: FrameType | None) -> list[Path]:
        name = argument.callee.value
        if argument.callee.name == "LOAD_GLOBAL":
            function = self._namespace.get(name)
        elif frame:
            function = self._value_of(argument.callee, frame)
        else:
            function = None if name in (*code.co_varnames, *code.co_cellvars) else self._closure.get(name)
        if type(function) is not FunctionType:
            return ANYWHERE
        inner, place = function.__code__, argument.place
        positional = inner.co_varnames[: inner.co_argcount]
        named = _keywords_of(inner)
        parameter = dict(enumerate(positional)).get(place) if isinstance(place, int) else place in named and place
        finder = self._further(function.__globals__, closure_of(function))
        return finder.of_variable(inner, parameter) if parameter else ANYWHERE

    def of_variable(self, code: CodeType, name: str) -> list[Path]:
        """The paths of all loads of a variable, here or in an inner function."""
        is_cell = name in code.co_freevars or name in code.co_cellvars
        codes = list(nested_code(code)) if is_cell else [code]
        is_endless = (id(code), name) in self._handovers or len(self._handovers) > _MOST_HANDOVERS
        if is_endless or any(_SEEING_VARIABLES.intersection(each.co_names) for each in codes):
            return ANYWHERE
        self._handovers += ((id(code), name),)
        # An inner function's free variables may be those of one in between.
        own = {word for each in codes for word in each.co_cellvars}
        self._closure = {word: value for word, value in self._closure.items() if word not in own}
        paths: dict[Path, None] = {}
        for each in codes:
            for at, op in enumerate(_ops(each)):
                if type(op.value) is str and op.value == name and ("DEREF" if is_cell else "LOAD_FAST") in op.name:
                    if "LOAD" in op.name:
                        paths |= dict.fromkeys(self.after(each, at, None) if op.name in _VARIABLES else ANYWHERE)
                    if () in paths:
                        return ANYWHERE
        return list(paths) or [(PathStep("nothing"),)]


def _keywords_of(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]


def _is_default(op: _Op) -> bool:
    return op.name in _PLAIN_LOADS or (op.name in ("BUILD_MAP", "BUILD_LIST") and not op.arg)


def paths_in(frame: FrameType, name: str) -> tuple[list[Path], bool]:
    """The paths of the global or the attribute that a frame is loading, and whether they are the same each time."""
    if (at := _load_at(frame.f_code, frame.f_lasti, name)) is None:
        return ANYWHERE, True
    finder = _PathFinder(frame.f_globals, {})
    return finder.after(frame.f_code, at, frame), finder.is_constant


def paths_of(function: FunctionType, name: str) -> list[Path]:
    """The paths of a function's parameter or free variable."""
    return _PathFinder(function.__globals__, closure_of(function)).of_variable(function.__code__, name)


def paths_of_keyword(function: FunctionType, name: str) -> list[Path]:
    return paths_of(function, name) if name in _keywords_of(function.__code__) else ANYWHERE


def is_only_written_to(frame: FrameType, name: str) -> bool:
    """Whether the stream that a frame is loading goes straight to `print`, `write` or `flush`."""
    if (at := _load_at(frame.f_code, frame.f_lasti, name)) is None:
        return False
    ops = _ops(frame.f_code)
    if argument := _as_argument(ops, at):
        return argument.place == "file" and _PathFinder(frame.f_globals, {}).is_builtin(argument.callee, ["print"])
    return ops[at + 1].name == "LOAD_ATTR" and ops[at + 1].value in ("write", "flush")


def may_swap_a_helper(frame: FrameType) -> bool:
    """Whether it may set a `nonlocal` that holds a function, into which a value may have been followed."""
    helpers = [name for name in frame.f_code.co_freevars if type(variable(frame, name)) is FunctionType]
    return bool(helpers) and any(op.name == "STORE_DEREF" and op.value in helpers for op in _ops(frame.f_code))


def read_through_super(code: CodeType) -> Collection[str]:
    """The names that it may read from `super()`."""
    names = [op.value for op in _ops(code) if op.name == "LOAD_SUPER_ATTR"]
    uses = sum(op.name == "LOAD_GLOBAL" and op.value == "super" for op in _ops(code))
    return names if len(names) == uses else code.co_names
