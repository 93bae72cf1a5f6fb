"""Watches one trace, and the lowering that follows it: which code runs, and which names it reads."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from dis import opmap
from sys import _getframe
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from ...errors import JaxCacheError
from ..capture.introspection import owner_of_file, owner_of_frame
from . import allowlist
from .allowlist import WATCHED
from .watch_environment import EnvironmentWatch
from .watch_findings import TraceFindings, is_pardoned, source_in_trace
from .watch_sets import SetWatch

Probes = dict[CodeType, Callable[[FrameType], object]]
"""Functions that each hear of each call of some code."""

_NOTABLE_ATTRIBUTES = allowlist.REFUSED_ATTRIBUTES | allowlist.REFUSED_IN_OWN_CODE

# The others are set aside for debuggers, coverage, profilers and optimizers.
_FREE_TOOL_IDS = (4, 3)


def _is_in_own_source(frame: FrameType) -> bool:
    """Whether the program wrote this code, which a library did not generate, as Equinox does to flatten a class."""
    file = frame.f_code.co_filename
    return owner_of_file(file) == "own" and (file[:1] != "<" or frame.f_globals.get("__name__") == "__main__")


class Watcher:
    """Follows one trace. Each method that the monitor calls says whether it is done with that code or instruction."""

    def __init__(self, monitor: Monitor, findings: TraceFindings, probes: Probes) -> None:
        self._monitor, self.findings = monitor, findings
        self._environment, self._sets = EnvironmentWatch(findings), SetWatch(findings, monitor.restart)
        self._probes = {id(code): probe for code, probe in (probes | self._environment.probes()).items()}
        self._was_collecting = gc.isenabled()

    def start(self, outer: FrameType) -> None:
        """Start to watch. `outer` is the frame that calls JAX."""
        self.findings.outer = outer
        gc.disable()  # Any object's finalizer could run in the trace, and so could the program's own callbacks.
        self._environment.start()
        self._monitor.follow(self)

    def stop(self) -> None:
        self._monitor.stop_following()
        self._environment.stop()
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
        self.findings.have_others_run |= not self.findings.is_its_thread()
        return self.findings.is_here() and bool(self.findings.guarded(self._started, frame))

    def _started(self, frame: FrameType) -> bool:
        if owner_of_frame(frame) not in WATCHED:
            return True
        if (source := source_in_trace(frame, self.findings.outer)) is None:
            return False
        self.findings.ran[id(frame.f_code)] = frame.f_code, source
        self._monitor.step_through(frame.f_code)
        return True

    def reached(self, frame: FrameType, code: CodeType, offset: int) -> bool:
        is_own = _is_in_own_source(frame)
        is_concerned = is_own and self._sets.concerns(code, offset)
        if (is_concerned or self._sets.is_of_note(code, offset)) and self.findings.is_here():
            self.findings.guarded(self._sets.reached, frame, offset, is_own)
        return self._note_use(frame, code, offset) and not (is_concerned and self._is_kept(code, offset))

    def calling(self, frame: FrameType, offset: int, function: object, first: object) -> bool:
        if not self.findings.is_here():
            return False
        is_own = _is_in_own_source(frame)
        self.findings.guarded(self._sets.calling, frame, offset, function, first, is_own)
        return not (is_own and self._is_kept(frame.f_code, -offset))

    def _is_kept(self, code: CodeType, offset: int) -> bool:
        return not self.findings.is_here() or bool(self.findings.guarded(self._sets.wants_another_turn, code, offset))

    def returning(self, frame: FrameType, value: object) -> bool:
        """Note a set that a library hands to the program."""
        is_set = type(value) is set or type(value) is frozenset
        caller = frame.f_back if is_set and self.findings.is_here() else None
        if caller and (owner_of_frame(frame), owner_of_frame(caller)) == ("library", "own"):
            self._sets.note_made(value, caller)
        return not is_set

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


class Monitor:
    """Our use of `sys.monitoring`, which sees code run without putting a frame of ours in its way."""

    def __init__(self) -> None:
        self._api: Any = vars(sys)["monitoring"]
        self._tool = next((tool for tool in _FREE_TOOL_IDS if self._api.get_tool(tool) is None), None)
        if self._tool is None:
            raise JaxCacheError("other tools have taken all of sys.monitoring")
        self._api.use_tool_id(self._tool, "jaxcache")
        self._events = events = self._api.events
        self._probes: dict[int, tuple[CodeType, Callable[[FrameType], object]]] = {}
        self._stepped: list[CodeType] = []
        self._watcher: Watcher | None = None
        self._callbacks: dict[int, Callable[..., object]] = {
            events.PY_START: self._start,
            events.CALL: self._call,
            events.INSTRUCTION: self._step,
            events.PY_RETURN: self._return,
        }
        for event, callback in self._callbacks.items():
            self._api.register_callback(self._tool, event, callback)

    def probe(self, code: CodeType, on_start: Callable[[FrameType], object]) -> None:
        """Call `on_start` at each call of that code, from now on."""
        self._probes[id(code)] = code, on_start
        self._api.set_local_events(self._tool, code, self._events.PY_START)

    def follow(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self.restart()
        self._api.set_events(self._tool, self._events.PY_START)

    def restart(self) -> None:
        """Give the watcher again what it was done with."""
        self._api.restart_events()

    def step_through(self, code: CodeType) -> None:
        self._stepped.append(code)
        self._api.set_local_events(
            self._tool, code, self._events.INSTRUCTION | self._events.CALL | self._events.PY_RETURN
        )

    def stop_following(self) -> None:
        self._watcher = None
        self._api.set_events(self._tool, 0)
        while self._stepped:
            self._api.set_local_events(self._tool, self._stepped.pop(), 0)

    def close(self) -> None:
        self._stepped += [code for code, *_ in self._probes.values()]
        self.stop_following()
        for event in self._callbacks:
            self._api.register_callback(self._tool, event, None)
        self._api.free_tool_id(self._tool)

    def _start(self, code: CodeType, offset: int) -> object:
        if probe := self._probes.get(id(code)):
            probe[1](_getframe(1))
        elif (watcher := self._watcher) and watcher.started(_getframe(1)):
            return self._api.DISABLE
        return None

    def _call(self, code: CodeType, offset: int, function: object, first: object) -> object:
        watcher = self._watcher
        return self._api.DISABLE if watcher and watcher.calling(_getframe(1), offset, function, first) else None

    def _return(self, code: CodeType, offset: int, value: object) -> object:
        watcher = self._watcher
        return self._api.DISABLE if watcher and watcher.returning(_getframe(1), value) else None

    def _step(self, code: CodeType, offset: int) -> object:
        watcher = self._watcher
        return self._api.DISABLE if watcher and watcher.reached(_getframe(1), code, offset) else None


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
