"""Watches a call's trace, finds its side effects, and makes a fresh trace of which the program sees nothing."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from ...debug import log_swallowed
from ..capture.introspection import owner_of_frame
from ..jax.names import DirectNames
from ..steps import StepFile
from .allowlist import RefusalError
from .call_fingerprints import CallFingerprints
from .fills import Fill, take_back, taken_back
from .jax import executable
from .jax.executable import FreshTrace
from .jax.jit_call import code_of
from .jax.patch_scan import PatchScan
from .lookahead import variable
from .monitor import Monitor
from .shortcut import label_of
from .side_effects import Baseline
from .watch_findings import HaltTrace, TraceFindings
from .watcher import Probes, Watcher


def _is_ours(frame: FrameType) -> bool:
    """Whether it is of the thread that watches steps, which `threading` does not list."""
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code is StepFile.watch.__code__


def _other_threads() -> dict[FrameType, int | None]:
    """The program's other threads' frames. One that waits in Python's own code, as a pool's does, has an offset."""
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("jaxcache-")} | {threading.get_ident()}
    frames = (frame for thread, frame in sys._current_frames().items() if thread not in ours and not _is_ours(frame))
    return {frame: frame.f_lasti if owner_of_frame(frame) == "python" else None for frame in frames}


class WatchedTrace:
    def __init__(self, fingerprints: CallFingerprints, monitor: Monitor, scan: PatchScan) -> None:
        self._fingerprints, self._monitor, self._first_scan = fingerprints, monitor, scan
        self.scan = scan
        """The latest, as it would be without the trace's own registrations."""
        self.baseline = Baseline(fingerprints.roots, scan, fingerprints.arrays)
        self.findings = TraceFindings(self.baseline)
        self.registered: list[type] = []
        """The classes that it has made pytrees."""
        self.has_passing_state = False
        """Whether an `lru_cache` of the program's may have got an entry from something that was set for a while."""
        self.ran_only_afresh: list[CodeType] = []
        self._others: dict[FrameType, int | None] = {}

    @contextmanager
    def watching(self, outer: FrameType, probes: Probes) -> Iterator[None]:
        calling_back = functools.partial(self.findings.refuse, executable.CALLS_BACK)
        probes |= {code_of(name): calling_back for name in (DirectNames.LOWER_CALLBACK, DirectNames.CALL_BACK)}
        probes[code_of(DirectNames.REGISTER_CLASS)] = self._registering
        watcher = Watcher(self._monitor, self.findings, probes)
        self._others, self.findings.have_others_run = _other_threads(), False
        try:
            watcher.start(outer)
            yield
        finally:
            watcher.stop()

    def _registering(self, frame: FrameType) -> None:
        kind: Any = variable(frame, "cls")
        is_new = id(kind) not in self._first_scan.rules and not any(kind is each for each in self.registered)
        if is_new and self.findings.is_in_trace(frame) and not self.findings.is_importing(frame):
            if self.findings.is_halting or not self.baseline.has_met(kind):
                self.findings.refuse(f"it registers {kind.__qualname__} as a pytree", frame)
            self.registered.append(kind)

    def _were_others_idle(self) -> bool:
        """With another thread at work, a change might not be the trace's."""
        others = self._others
        return not self.findings.have_others_run and None not in others.values() and others == _other_threads()

    def raise_any_objection(self) -> None:
        if self.findings.objection:
            raise RefusalError(*self.findings.objection)
        if self.baseline.error:
            raise self.baseline.error

    def check_for_effects(self, *, may_fill: bool, has_new_code: bool = True) -> list[Fill]:
        """Raise if the trace has had a side effect, other than the fills that this returns."""
        self.raise_any_objection()
        if (name := self.baseline.unseen_write()) and self._were_others_idle():
            raise self.side_effect(name)
        if label := self.baseline.unseen_entry():
            reason = f"it adds to {label}, which only a plain function of yours under the cache may do"
            raise RefusalError(reason, self.source_of(label, ""))
        if passing := self.findings.at_records.conclude():
            raise RefusalError(f"it logs while {passing[0]} is set, which a filter or a formatter may read", passing[1])
        self.has_passing_state |= self.findings.at_entries is None or bool(self.findings.at_entries.conclude())
        if has_new_code:  # Code that has left JAX alone once will do so again, from the same state.
            scan = self._fingerprints.scan_now()
            self.scan = scan.without(self.registered) if self.registered else scan
        if (label := self.baseline.change(self.scan)) is None:
            return []
        if fills := may_fill and self.baseline.fills():
            if not self._were_others_idle():
                raise RefusalError(
                    f"{label} changes while it traces, with another thread at work", self.source_of(label, "")
                )
            # A further trace would make another, and its finalizer would run.
            if any("__del__" in vars(base) for each in self.baseline.made_for(fills) for base in type(each).__mro__):
                raise self.side_effect(label)
            with taken_back(fills):
                if (label := self.baseline.change(self.scan)) is None:
                    return fills
        raise self.side_effect(label)

    def side_effect(self, label: str) -> RefusalError:
        return RefusalError(f"it changes {label} while tracing", self.source_of(label, ""))

    def trace_afresh(self, *, may_fill: bool) -> tuple[FreshTrace | Exception, list[Fill]]:
        """Trace again, with no earlier trace reused. The program has its result, and must see nothing of this.

        Code that JAX had traced earlier runs here for the first time under watch. The trace is halted before that code
        reaches outside Python's objects, and what it does to those is taken back.
        """
        findings, ran = self.findings, set(self.findings.ran)
        findings.output = []
        self.baseline.keep_copies()
        with executable.without_earlier_traces():
            try:
                with self.watching(sys._getframe(), {}):
                    try:
                        findings.is_halting = True
                        lowered = executable.lower_afresh(self._fingerprints.call)
                    finally:
                        findings.is_halting = False
                described: FreshTrace | Exception = executable.describe_fresh(lowered)
            except (HaltTrace, Exception) as error:
                log_swallowed(error)
                described = RefusalError(f"an error ({type(error).__name__})")
        self.ran_only_afresh = [code for number, (code, _) in findings.ran.items() if number not in ran]
        try:
            take_back(fills := self.check_for_effects(may_fill=may_fill, has_new_code=bool(self.ran_only_afresh)))
        except RefusalError:
            if (self.ran_only_afresh or may_fill) and self._were_others_idle():
                self.baseline.undo()
            raise
        return described, fills

    def source_of(self, label: str, root: str) -> str:
        read = {label_of(fact): source for fact, source in self.findings.sources.items() if fact.kind == "global"}
        words = label.partition(" (")[0].partition("[")[0].split(".")
        lines = (self.findings.lines.get(word) for word in reversed(words))
        return read.get(label) or read.get(root) or next(filter(None, lines), "")
