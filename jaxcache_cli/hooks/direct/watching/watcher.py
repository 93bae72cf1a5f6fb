"""Watches one trace, and the lowering that follows it: which code runs, and which names it reads."""

from __future__ import annotations

import gc
import importlib.util
import sys
from collections.abc import Callable
from types import CodeType, FrameType

from ...jax.direct import origins
from .. import allowed
from . import stack
from .findings import Findings, is_pardoned
from .instructions import Use, use_at
from .modules import ModuleWatch
from .monitor import Monitor
from .outside import OutsideWatch
from .sets import SetWatch

Probes = dict[CodeType, Callable[[FrameType], object]]


def _is_in_own_source(frame: FrameType) -> bool:
    """The program's own, and not what a library generates, such as Equinox's code to flatten each class."""
    file = frame.f_code.co_filename
    return origins.of_file(file) == "own" and (file[:1] != "<" or frame.f_globals.get("__name__") == "__main__")


class Watcher:
    def __init__(self, monitor: Monitor, findings: Findings, probes: Probes) -> None:
        """Each probe hears of each call of its code."""
        self._monitor, self.findings = monitor, findings
        self._outside = OutsideWatch(findings)
        self._modules = ModuleWatch(findings, self._outside.substitute)
        self._sets = SetWatch(findings, monitor.restart)
        searches = (vars(sys.modules["_frozen_importlib"])["_find_and_load"], importlib.util.find_spec)
        probes = probes | self._outside.probes() | {each.__code__: self._modules.searching for each in searches}
        self._probes = {id(code): probe for code, probe in probes.items()}
        self._was_collecting = gc.isenabled()

    def start(self, outer: FrameType) -> None:
        """`outer` is the frame that calls JAX."""
        self.findings.outer = outer
        gc.disable()  # Any object's finalizer could run in the trace, and so could the program's own callbacks.
        self._outside.start()
        self._modules.start()
        self._monitor.follow(self)

    def stop(self) -> None:
        self._monitor.stop_following()
        self._modules.stop()
        self._outside.stop()
        if self._was_collecting:
            gc.enable()
        self.findings.outer = None
        self._probes.clear()  # They make a cycle, which would keep the call's arguments in memory.

    def started(self, frame: FrameType) -> bool:
        if probe := self._probes.get(id(frame.f_code)):
            if self.findings.is_here():
                self.findings.guarded(probe, frame)
            return False
        if origins.of_file(frame.f_code.co_filename) not in origins.WATCHED:
            return True
        self.findings.have_others_run |= not self.findings.is_its_thread()
        return self.findings.is_here() and bool(self.findings.guarded(self._started, frame))

    def _started(self, frame: FrameType) -> bool:
        if stack.origin_of(frame) not in origins.WATCHED:
            return True
        if (source := self.findings.source(frame)) is None:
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
        """A library may hand the program a set."""
        is_set = type(value) is set or type(value) is frozenset
        caller = frame.f_back if is_set and self.findings.is_here() else None
        if caller and (stack.origin_of(frame), stack.origin_of(caller)) == ("library", "own"):
            self._sets.note_made(value, caller)
        return not is_set

    def _note_use(self, frame: FrameType, code: CodeType, offset: int) -> bool:
        if (use := use_at(code, offset)) is None:
            return True
        findings = self.findings
        (findings.tested if use.is_tested else findings.used).add(use.name)
        if use.name not in findings.lines and origins.of_file(code.co_filename) == "own":
            findings.lines[use.name] = f"{code.co_filename}:{frame.f_lineno}"
        if use.action == "variable" or (use.action == "attribute" and use.name not in _NOTABLE_ATTRIBUTES):
            return True
        return findings.is_here() and bool(findings.guarded(self._judge, use, frame))

    def _judge(self, use: Use, frame: FrameType) -> bool:
        if use.action == "global":
            return self.findings.note_global(frame.f_globals, use.name, frame)
        if is_pardoned(frame, use.name):
            return True
        if use.action == "store":
            return frame.f_code.co_name == "<module>" or self.findings.refuse(f"it sets the global {use.name}", frame)
        if use.name in allowed.REFUSED_ATTRIBUTES or stack.origin_of(frame) == "own":
            return self.findings.refuse(allowed.not_pure(f".{use.name}"), frame)
        return True


_NOTABLE_ATTRIBUTES = allowed.REFUSED_ATTRIBUTES | allowed.REFUSED_IN_OWN_CODE
