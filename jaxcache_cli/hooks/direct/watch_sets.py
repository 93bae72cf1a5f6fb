"""Sees a trace depend on the order of a set, which for strings differs from one process to the next.

No event gives an instruction's operands. But the collector is off during a trace, so its youngest objects include the
set or the iterator that an instruction has just made. And a set that only variables hold is no operand.
"""

from __future__ import annotations

import dis
import functools
import gc
import inspect
import os
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple

from ..capture.introspection import owner_of_frame, owner_of_function, owner_of_module
from . import allowlist
from .allowlist import WATCHED
from .lookahead import variable
from .shortcut import Fact
from .watch_findings import TraceFindings, is_pardoned

_SETS = (set, frozenset)
_SET_ITERATOR: type = type(iter({0}))
_HASHED_ALIKE = (type(None), bool, int, float)
_HASHED_BY_SEED = (*_HASHED_ALIKE, str, bytes)
"""Those whose hashes `PYTHONHASHSEED` fixes. Any other object may be hashed by its address."""
_INDIFFERENT = (len, bool, int, float, range, isinstance, type, *_SETS, any, all, hash, id, getattr, hasattr, super)
_INDIFFERENT_WITH_NO_KEY = (sorted, min, max)
_SEEING_WHEN_MAPPED = (list, tuple, dict, str, repr, iter, enumerate)
"""Those that see a set's order when they are handed on, as to `jax.tree.map`."""
_METHODS_THAT_SEE = ("join", "format", "format_map", "extend", "update")
_ITERATING = frozenset(filter(None, map(dis.opmap.get, ("GET_ITER", "GET_YIELD_FROM_ITER"))))
_SEEING = ("LIST_EXTEND", "STORE_SLICE", "UNPACK_", "CALL_FUNCTION_EX", "FORMAT_", "CONVERT_VALUE")
_ENDING_OPERANDS = ("CALL", "STORE_", "POP_", "JUMP", "CONTAINS_OP", "COMPARE_OP")
_ENDING_A_LOOP = ("END_FOR", "POP_TOP", "POP_ITER")
_TURNS, _MOST_STEADY_SETS = 200, 100
_REASON = "it depends on the order of a set, which differs from run to run"


def _is_made_of(kinds: tuple[type, ...], value: Any) -> bool:
    return all(_is_made_of(kinds, each) for each in value) if type(value) is tuple else type(value) in kinds


def _varies(value: Any, steady: tuple[type, ...] = _HASHED_ALIKE) -> bool:
    base: Any = next((base for base in _SETS if issubclass(type(value), base)), None)
    return base is not None and base.__len__(value) > 1 and not _is_made_of(steady, tuple(base.__iter__(value)))


def _class_of_method(function: Any) -> object:
    if type(function) is MethodDescriptorType:
        return function.__objclass__
    return type(function.__self__) if type(function) is BuiltinFunctionType else None


def _may_see_order(function: Any, code: CodeType) -> bool:
    """Whether a function may see the order of a set that it is given. One that is watched speaks for itself."""
    function = function.__func__ if type(function) is MethodType else function
    if any(function is each for each in _INDIFFERENT_WITH_NO_KEY):
        return any(type(each) is tuple and "key" in each for each in code.co_consts)
    if (owner := _class_of_method(function)) in (*_SETS, str, list, dict):
        return function.__name__ in (("pop",) if owner in _SETS else _METHODS_THAT_SEE)
    if type(function) is FunctionType:
        return owner_of_function(function) in ("python", "numpy")
    kind = function if issubclass(type(function), type) else type(function)
    is_native = owner_of_module(kind.__module__) in ("python", "numpy")
    return is_native and not any(function is each for each in _INDIFFERENT)


class _SetStep(NamedTuple):
    """An instruction that may have to do with a set."""

    may_see: bool
    may_make: bool
    end: int
    """The offset at which what it makes is complete."""
    operands: list[str]
    """The variables that were loaded just before it."""


@functools.lru_cache(maxsize=1024)
def _steps(code: CodeType) -> tuple[dict[int, _SetStep], set[int]]:
    """The code's steps by offset, and the offsets that must be watched on every turn."""
    instructions = list(dis.get_instructions(code))
    steps, loaded, watched = {}, list[str](), set[int]()
    for place, each in enumerate(instructions[:-1]):
        name, end = each.opname, instructions[place + 1]
        operator = each.argrepr if name == "BINARY_OP" else None
        may_see = name.startswith(_SEEING) or operator in ("+=", "|=", "%")
        may_make = name == "BUILD_SET" or operator in ("-", "|", "&", "^", "|=", "^=")
        if may_see or may_make or name.startswith("CALL") or each.opcode in _ITERATING:
            watched |= {each.offset, end.offset}
            if name == "BUILD_SET" and not each.arg and end.opname == "SWAP":  # A comprehension.
                last = next(later.argval for later in instructions[place:] if later.opname == "FOR_ITER")
                end = next(one for one in instructions if one.offset >= last and one.opname not in _ENDING_A_LOOP)
            steps[each.offset] = _SetStep(may_see, may_make, end.offset, loaded)
            watched.add(end.offset)
        if name.startswith(_ENDING_OPERANDS):
            loaded = []
        if any(word in name for word in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
            loaded = [*loaded, *(each.argval if type(each.argval) is tuple else [each.argval])]
    return steps, watched


class SetWatch:
    def __init__(self, findings: TraceFindings, restart: Callable[[], None]) -> None:
        self._findings, self._restart = findings, restart
        self._turns: Counter[tuple[int, int]] = Counter()
        self._has_dropped = self._is_grouping = False
        self._is_due = False
        """Whether the last instruction may have made a set or an iterator."""
        self._maker: tuple[int, int] | None = None
        self._filling: dict[tuple[int, int], list[weakref.ref[Any]]] = {}
        """Sets in the making, by the id of their frame and the offset at which they are complete."""
        self._made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The sets that the program's code has come by in this trace. The fingerprint has the order of older ones."""

    def concerns(self, code: CodeType, offset: int) -> bool:
        return offset in _steps(code)[1]

    def wants_another_turn(self, code: CodeType, offset: int) -> bool:
        """Whether to go on watching. A line may get a list, and later a set, but a long loop waits for one."""
        self._turns[id(code), offset] += 1
        is_wanted = self._turns[id(code), offset] < _TURNS or any(map(_varies, self._made.values()))
        self._has_dropped |= not is_wanted
        return is_wanted and not self._findings.objection

    def is_of_note(self, code: CodeType, offset: int) -> bool:
        return self._is_due or code.co_code[offset] in _ITERATING

    def reached(self, frame: FrameType, offset: int, is_own: bool) -> None:
        if self._is_due:
            self._look(frame)
        for reference in self._filling.pop((id(frame), offset), ()):
            self.note_made(reference(), frame)
        step = _steps(frame.f_code)[0].get(offset) if is_own else None
        if step and step.may_see:
            self._judge_operands(frame, step)
        if (step and step.may_make) or frame.f_code.co_code[offset] in _ITERATING:
            self._look_after((id(frame), step.end) if step and step.may_make else None)

    def calling(self, frame: FrameType, offset: int, function: Any, first: Any, is_own: bool) -> None:
        step = _steps(frame.f_code)[0].get(offset) if is_own else None
        owner = function.__self__ if type(function) is BuiltinFunctionType else first
        is_native = (owner_of_function(function) if type(function) is FunctionType else None) not in WATCHED
        if step and is_native and (first is set or first is frozenset):
            self._is_grouping |= function is defaultdict
            if function is map:  # No instruction would have to do with those.
                self._findings.refuse(_REASON, frame)
        is_handed_on = step and is_native and any(first is each for each in _SEEING_WHEN_MAPPED)
        if is_handed_on or _may_see_order(function, frame.f_code):
            self._judge([first, owner], frame)
            if step:
                self._judge_operands(frame, step)
                self._look_after(None)
        elif step and (function is set or function is frozenset or _class_of_method(function) in _SETS):
            if function.__name__ in ("add", "update"):  # As a defaultdict's.
                self.note_made(owner, frame)
            self._look_after((id(frame), step.end))

    def note_made(self, value: object, frame: FrameType) -> None:
        """Note a set that a function has come by. A module or a class keeps what its body has made."""
        if issubclass(type(value), _SETS) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            if len(self._made) > _MOST_STEADY_SETS:
                self._made = weakref.WeakValueDictionary(
                    {key: each for key, each in self._made.items() if _varies(each)}
                )
            self._made[id(value)] = value
            if self._has_dropped and _varies(value):
                self._has_dropped = False
                self._restart()

    def _look_after(self, maker: tuple[int, int] | None) -> None:
        if self._is_grouping:  # A defaultdict makes its sets with no call that can be seen.
            self._made.update({id(each): each for each in gc.get_objects(0) if type(each) is set and not each})
        gc.collect(0)
        self._is_due, self._maker = True, maker

    def _look(self, frame: FrameType) -> None:
        young, self._is_due = gc.get_objects(0), False
        self._judge(gc.get_referents(*(each for each in young if type(each) is _SET_ITERATOR)), frame)
        if self._maker and (sets := [each for each in young if type(each) in _SETS]):
            # An operator on arrays leads into JAX, which keeps sets of its own in its objects.
            held = {id(part) for each in young if each is not sets for part in gc.get_referents(each)}
            self._filling[self._maker] = [weakref.ref(each) for each in sets if id(each) not in held]

    def _judge_operands(self, frame: FrameType, step: _SetStep) -> None:
        self._judge([variable(frame, name, frame.f_globals.get(name)) for name in step.operands], frame)
        for reference in self._made.valuerefs():
            if _varies(reference()) and sys.getrefcount(reference()) - 1 > self._variables_with(reference, frame):
                self._judge([reference()], frame)

    def _variables_with(self, reference: weakref.ref[Any], frame: FrameType | None) -> int:
        found = set()
        while frame and frame is not self._findings.outer:
            code = frame.f_code
            cells = (*code.co_cellvars, *code.co_freevars)  # Several frames may share one.
            for name in (*code.co_varnames, *cells) if owner_of_frame(frame) == "own" else ():
                if variable(frame, name) is reference():
                    found.add((name, None if name in cells else id(frame)))
            frame = frame.f_back
        return len(found)

    def _judge(self, values: Iterable[object], frame: FrameType) -> None:
        if (sets := list(filter(_varies, values))) and not is_pardoned(frame, allowlist.SETS):
            is_seeded = os.environ.get("PYTHONHASHSEED", "").isdigit()
            if is_seeded and not any(_varies(each, _HASHED_BY_SEED) for each in sets):
                self._findings.note(Fact("hash-seed", ""), frame)
            else:
                self._findings.refuse(_REASON, frame)
