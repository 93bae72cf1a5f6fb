"""Watches one trace, and the lowering that follows it: which code runs, and which names it reads."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dis import opmap
from types import CodeType, FrameType
from typing import Literal, NamedTuple

from ...clock import time
from ..capture.introspection import owner_of_file, owner_of_frame
from . import allowlist
from .allowlist import WATCHED
from .jax import executable
from .monitor import Monitor
from .walk import ATOMS, LruCache
from .watch_environment import EnvironmentWatch
from .watch_findings import TraceFindings, is_pardoned
from .watch_objects import ObjectWatch, is_own_lookup
from .watch_output import OutputWatch
from .watch_sets import SetWatch

Probes = dict[CodeType, Callable[[FrameType], object]]
"""Functions that each hear of each call of some code."""

_ENTRIES_CHECKED = 50
_NOTABLE_ATTRIBUTES = allowlist.REFUSED_ATTRIBUTES | allowlist.REFUSED_IN_OWN_CODE


def _is_in_own_source(frame: FrameType) -> bool:
    """Whether the program wrote this code, which a library did not generate, as Equinox does to flatten a class."""
    file = frame.f_code.co_filename
    return owner_of_file(file) == "own" and (file[:1] != "<" or frame.f_globals.get("__name__") == "__main__")


class Watcher:
    """Follows one trace for the monitor."""

    def __init__(self, monitor: Monitor, findings: TraceFindings, probes: Probes) -> None:
        self._monitor, self.findings = monitor, findings
        self._objects, self._output = ObjectWatch(findings), OutputWatch(findings)
        self._environment, self._sets = EnvironmentWatch(findings, self._output), SetWatch(findings, monitor.restart)
        probes = probes | self._environment.probes() | self._objects.probes() | self._output.probes()
        self._probes = {id(code): probe for code, probe in probes.items()}
        self._was_collecting = gc.isenabled()
        self._entries, self._settings = 0, executable.settings()

    def timed(self, method: Callable[..., bool], *details: object) -> bool:
        findings = self.findings
        without, is_done = findings.spent - time.perf_counter(), method(*details)
        if findings.is_its_thread():
            findings.spent = without + time.perf_counter()
        return is_done

    def start(self, outer: FrameType) -> None:
        """Start to watch. `outer` is the frame that calls JAX."""
        self.findings.outer = outer
        gc.disable()  # Any object's finalizer could run in the trace, and so could the program's own callbacks.
        for watch in (self._objects, self._output, self._environment):
            watch.start()
        self._monitor.follow(self)

    def stop(self) -> None:
        self._monitor.stop_following()
        for watch in (self._environment, self._output, self._objects):
            watch.stop()
        if self._was_collecting:
            gc.enable()
        self.findings.outer = None
        self._probes.clear()  # They make a cycle, which would keep the call's arguments in memory.

    def started(self, frame: FrameType) -> bool:
        if probe := self._probes.get(id(frame.f_code)):
            if self.findings.is_here():
                self.findings.guarded(probe, frame)
            return False
        if owner_of_file(frame.f_code.co_filename) not in WATCHED:
            return True
        self.findings.have_others_run |= not self.findings.is_its_thread() and owner_of_frame(frame) in WATCHED
        return self.findings.is_here() and bool(self.findings.guarded(self._started, frame))

    def _started(self, frame: FrameType) -> bool:
        if owner_of_frame(frame) not in WATCHED:
            return True
        if (source := self.findings.source_in_trace(frame)) is None:
            return False
        self.findings.ran[id(frame.f_code)] = frame.f_code, source
        self._objects.started(frame, _is_in_own_source(frame))
        self._monitor.step_through(frame.f_code)
        return True

    def reached(self, frame: FrameType, code: CodeType, offset: int) -> bool:
        is_own = _is_in_own_source(frame)
        is_concerned = is_own and self._sets.concerns(code, offset)
        if (is_concerned or self._sets.is_of_note(code, offset)) and self.findings.is_here():
            self.findings.guarded(self._sets.reached, frame, offset, is_own)
        return self._note_use(frame, code, offset) and not (is_concerned and self._is_kept(code, offset))

    def calling(self, frame: FrameType, offset: int, function: object, first: object) -> bool:
        if self._objects.is_idle(function, first):
            return is_own_lookup(frame, function)
        if not self.findings.is_here():
            return False
        is_own = _is_in_own_source(frame)
        self.findings.guarded(self._sets.calling, frame, offset, function, first, is_own)
        is_wanted = self._objects.calling(frame, offset, function, first)
        return not ((is_own and self._is_kept(frame.f_code, -offset)) or is_wanted)

    def _is_kept(self, code: CodeType, offset: int) -> bool:
        return not self.findings.is_here() or bool(self.findings.guarded(self._sets.wants_another_turn, code, offset))

    def returning(self, frame: FrameType, value: object) -> bool:
        """Note what an `lru_cache` is to keep, and a set that a library hands to the program."""
        cache = self.findings.baseline.cached_codes.get(id(frame.f_code))
        if cache and self.findings.is_here():
            self.findings.guarded(self._keeping, frame, cache, value)
        is_set = type(value) is set or type(value) is frozenset
        caller = frame.f_back if is_set and self.findings.is_here() else None
        if caller and (owner_of_frame(frame), owner_of_frame(caller)) == ("library", "own"):
            self._sets.note_made(value, caller)
        return not (is_set or cache)

    def _keeping(self, frame: FrameType, cache: LruCache, value: object) -> None:
        findings = self.findings
        if not findings.is_in_trace(frame):
            return
        if cache.own_name and findings.at_entries and not findings.is_halting:
            findings.at_entries.note("")
            self._entries += 1
            if self._entries > _ENTRIES_CHECKED or executable.settings() != self._settings:
                findings.at_entries = None
        if id(type(value)) not in ATOMS:
            findings.baseline.add_new_entry(cache, value)
            findings.catch_up()

    def _note_use(self, frame: FrameType, code: CodeType, offset: int) -> bool:
        if (use := _use_at(code, offset)) is None:
            return True
        findings = self.findings
        (findings.tested if use.is_tested else findings.used).add(use.name)
        if use.name not in findings.lines and owner_of_file(code.co_filename) == "own":
            findings.lines[use.name] = f"{code.co_filename}:{frame.f_lineno}"
        if use.action == "variable" or (use.action == "attribute" and use.name not in _NOTABLE_ATTRIBUTES):
            return True
        return findings.is_here() and bool(findings.guarded(self._judge, use, frame))

    def _judge(self, use: _NameUse, frame: FrameType) -> bool:
        if use.action == "global":
            return self.findings.note_global(frame.f_globals, use.name, frame)
        if is_pardoned(frame, use.name):
            return True
        if use.action == "store":
            return frame.f_code.co_name == "<module>" or self.findings.refuse(f"it sets the global {use.name}", frame)
        if use.name in allowlist.REFUSED_ATTRIBUTES or owner_of_frame(frame) == "own":
            return self.findings.refuse(allowlist.not_pure(f".{use.name}"), frame)
        return True


# What one instruction does with a name. `dis` would take longer over a library than the trace does.

_Action = Literal["global", "attribute", "variable", "store"]

_ACTIONS: dict[str, tuple[_Action, int]] = {
    "LOAD_GLOBAL": ("global", 1),
    "LOAD_NAME": ("global", 0),
    "LOAD_FROM_DICT_OR_GLOBALS": ("global", 0),
    "LOAD_ATTR": ("attribute", 1),
    "IMPORT_FROM": ("attribute", 0),
    "LOAD_DEREF": ("variable", 0),
    "STORE_GLOBAL": ("store", 0),
    "DELETE_GLOBAL": ("store", 0),
}
"""What each instruction does, with the number of bits of its argument that are flags."""
_BY_OPCODE = {opmap[name]: action for name, action in _ACTIONS.items() if name in opmap}
_EXTENDED, _CONTAINS = opmap["EXTENDED_ARG"], opmap["CONTAINS_OP"]


class _NameUse(NamedTuple):
    action: _Action
    name: str
    is_tested: bool
    """Whether its value goes straight to the right of an `in`."""


def _use_at(code: CodeType, offset: int) -> _NameUse | None:
    instructions = code.co_code
    argument, start = 0, offset
    while start and instructions[start - 2] == _EXTENDED:
        start -= 2
    while instructions[offset] == _EXTENDED:
        offset += 2
    if (found := _BY_OPCODE.get(instructions[offset])) is None:
        return None
    for at in range(start, offset + 2, 2):
        argument = argument << 8 | instructions[at + 1]
    following = offset + 2
    while not instructions[following]:  # Room that the interpreter keeps for itself.
        following += 2
    action, index = found[0], argument >> found[1]
    name = code._varname_from_oparg(index) if action == "variable" else code.co_names[index]  # type: ignore[attr-defined]
    return _NameUse(action, name, instructions[following] == _CONTAINS)
