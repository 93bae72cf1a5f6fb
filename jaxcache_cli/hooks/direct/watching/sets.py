"""Sees a trace depend on the order of a set, which for strings differs from one process to the next.

No event gives an instruction's operands. But the collector is off during a trace, so its youngest objects include an
iterator that has just been made, and a set that only the interpreter's stack holds.
"""

from __future__ import annotations

import dis
import functools
import gc
import os
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType
from typing import Any, cast

from ...jax.direct import origins
from .. import libraries
from ..manifest import Fact
from . import stack
from .findings import Findings, is_pardoned

_SETS = (set, frozenset)
_SET_ITERATOR: type = type(iter({0}))
_HASHED_ALIKE = (type(None), bool, int, float)
_HASHED_BY_SEED = (*_HASHED_ALIKE, str, bytes)
"""Any other object may be hashed by its address."""
_INDIFFERENT = (len, bool, isinstance, type, set, frozenset, any, all, hash, id, getattr, hasattr, super)
_INDIFFERENT_WITH_NO_KEY = (sorted, min, max)
_ITERATING = frozenset(filter(None, map(dis.opmap.get, ("GET_ITER", "GET_YIELD_FROM_ITER", "IMPORT_NAME"))))
"""With an import, so that the look after it forgets the sets that it has made."""
_SPELLING_OUT = ("LIST_EXTEND", "UNPACK_", "CALL_FUNCTION_EX", "FORMAT_", "CONVERT_VALUE")
_ENDING_OPERANDS = ("CALL", "STORE_", "POP_", "JUMP", "CONTAINS_OP", "COMPARE_OP")
_CALLS_WITH_ONE = [bytes([dis.opmap.get("CALL", 0), count]) for count in (0, 1)]
_REASON = "it depends on the order of a set, which differs from run to run"


def _is_made_of(kinds: tuple[type, ...], value: Any) -> bool:
    return all(_is_made_of(kinds, each) for each in value) if type(value) is tuple else type(value) in kinds


def _varies(value: Any, steady: tuple[type, ...] = _HASHED_ALIKE) -> bool:
    base: Any = next((base for base in _SETS if issubclass(type(value), base)), None)
    return base is not None and base.__len__(value) > 1 and not _is_made_of(steady, tuple(base.__iter__(value)))


def _is_jaxs(members: Any) -> bool:
    return type(members) in _SETS and any(origins.of_module_named(type(each).__module__) == "jax" for each in members)


def _may_see_order(function: Any, code: CodeType) -> bool:
    """A function that is watched speaks for itself."""
    function = function.__func__ if type(function) is MethodType else function
    if any(function is each for each in _INDIFFERENT_WITH_NO_KEY):
        return any(type(each) is tuple and "key" in each for each in code.co_consts)
    owner = getattr(function, "__self__", None) if type(function) is BuiltinFunctionType else None
    if issubclass(type(owner), _SETS) or (
        type(function) is type(set.add) and cast(Any, function).__objclass__ in _SETS
    ):
        return bool(function.__name__ == "pop")
    if type(function) is FunctionType:
        return origins.of_function(function) in ("python", "numpy")
    kind = function if issubclass(type(function), type) else type(function)
    return origins.of_module_named(kind.__module__) in ("python", "numpy") and not any(
        function is each for each in _INDIFFERENT
    )


@functools.lru_cache(maxsize=1024)
def _operands(code: CodeType) -> dict[int, tuple[bool, list[object]]]:
    """By offset: whether the instruction spells a value out, and the names and constants that led straight to it."""
    found, loaded = {}, list[object]()
    for each in dis.get_instructions(code):
        found[each.offset] = each.opname.startswith(_SPELLING_OUT) or each.argrepr == "+=", loaded
        if each.opname.startswith(_ENDING_OPERANDS):
            loaded = []
        if "LOAD_" in each.opname and each.opname != "LOAD_ATTR":
            is_pair = type(each.argval) is tuple and each.opname != "LOAD_CONST"
            loaded = [*loaded, *(each.argval if is_pair else [each.argval])]
    return found


def _youngest() -> list[object]:
    """The objects that were made since the last look."""
    young = gc.get_objects(0)
    gc.collect(0)
    return young


def _without_holder(sets: tuple[object, ...], frame: FrameType | None, outer: FrameType | None) -> list[object]:
    """JAX and libraries make sets for their own ends, which a variable or another object then holds."""
    if not sets:
        return []
    held = {id(each) for holder in gc.get_referrers(*sets) if holder is not sets for each in gc.get_referents(holder)}
    while frame and frame is not outer:
        held.update(map(id, frame.f_locals.values()))
        frame = frame.f_back
    return [each for each in sets if id(each) not in held]


class SetWatch:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self.has_iterated = False
        """Whether the last instruction may have made an iterator."""

    def is_of_note(self, code: CodeType, offset: int, is_own: bool) -> bool:
        is_spelling = is_own and _operands(code).get(offset, (False,))[0]
        return self.has_iterated or is_spelling or code.co_code[offset] in _ITERATING

    def reached(self, frame: FrameType, offset: int, is_own: bool) -> None:
        if self.has_iterated:
            iterators = (each for each in _youngest() if type(each) is _SET_ITERATOR)
            self._judge(gc.get_referents(*iterators), frame)
        if is_own and _operands(frame.f_code).get(offset, (False,))[0]:
            self._judge_operands(frame, offset)
        self.has_iterated = frame.f_code.co_code[offset] in _ITERATING
        if self.has_iterated:
            gc.collect(0)  # JAX may be in a loop of its own.

    def calling(self, frame: FrameType, offset: int, function: Any, first: Any) -> None:
        if _may_see_order(function, frame.f_code):
            owner = getattr(function, "__self__", None) if type(function) is BuiltinFunctionType else None
            self._judge([first, owner], frame)
            is_plain = type(function) is BuiltinFunctionType or issubclass(type(function), type)
            has_only_first = is_plain and frame.f_code.co_code[offset : offset + 2] in _CALLS_WITH_ONE
            if stack.origin_of(frame) == "own" and not has_only_first:
                self._judge_operands(frame, offset)
                self.has_iterated = True

    def _judge_operands(self, frame: FrameType, offset: int) -> None:
        variables = {**frame.f_globals, **frame.f_locals}
        loaded = [variables.get(each) if type(each) is str else each for each in _operands(frame.f_code)[offset][1]]
        young = tuple(each for each in _youngest() if _varies(each) and not _is_jaxs(each))
        self._judge([*loaded, *_without_holder(young, frame, self._findings.outer)], frame)

    def _judge(self, values: list[object], frame: FrameType) -> None:
        if any(map(_varies, values)) and not is_pardoned(frame, libraries.SETS):
            is_seeded = os.environ.get("PYTHONHASHSEED", "").isdigit()
            if is_seeded and not any(_varies(each, _HASHED_BY_SEED) for each in values):
                self._findings.note(Fact("hash-seed", ""), frame)
            else:
                self._findings.refuse(_REASON, frame)
