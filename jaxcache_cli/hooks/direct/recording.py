"""Watches one call's trace and then a fresh one, and works out a shortcut for it, or why there can be none."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from ...debug import log_swallowed
from ...words import listing
from ..cache import FolderCache
from ..capture.introspection import nested_code, owner_of_frame
from ..jax import mlir
from ..jax.names import DirectNames
from ..prefetch.load_list_builder import is_path_hashed, portable_name
from ..request import Listener, Request
from ..steps import StepFile
from .allowlist import RefusalError
from .call_fingerprints import BeforeTrace, CallFingerprints
from .describers import own_code_label
from .fingerprint import TraceFingerprint, add_globals, differing_labels, read_global
from .jax import executable
from .jax.executable import Dispatch, FreshTrace
from .jax.jit_call import code_of
from .jax.patch_scan import PatchScan
from .serialization import ValueEncoder
from .serving import RealTrace
from .shortcut import Fact, LoadSettings, Manifest, TraceOutcome, label_of
from .side_effects import Baseline
from .walk import WalkError
from .watch_findings import HaltTrace, Objection, TraceFindings
from .watcher import Monitor, Probes, Watcher


class _SeenRequest(NamedTuple):
    key: str
    loading: LoadSettings
    refusal: str | None


class RecordedTrace(NamedTuple):
    fingerprint: TraceFingerprint
    before: BeforeTrace | None
    """The fingerprint before the trace. None if this manifest was not known then."""
    outcome: TraceOutcome
    loading: LoadSettings
    traced: RealTrace


def _is_watcher(frame: FrameType) -> bool:
    """Whether it is of the thread that watches steps, which `threading` does not list."""
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code is StepFile.watch.__code__


def _other_threads() -> dict[FrameType, int | None]:
    """The program's other threads' frames. One that waits in Python's own code, as a pool's does, has an offset."""
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("jaxcache-")} | {threading.get_ident()}
    frames = (frame for thread, frame in sys._current_frames().items() if thread not in ours and not _is_watcher(frame))
    return {frame: frame.f_lasti if owner_of_frame(frame) == "python" else None for frame in frames}


def _is_data(value: object) -> bool:
    return not callable(value) and not issubclass(type(value), ModuleType)


class Recording(Listener):
    def __init__(self, fingerprints: CallFingerprints, cache: FolderCache, monitor: Monitor) -> None:
        self._fingerprints, self._cache, self._monitor, self._thread = (
            fingerprints,
            cache,
            monitor,
            threading.get_ident(),
        )
        self._baseline = Baseline(fingerprints.roots, fingerprints.first_scan, fingerprints.arrays)
        self._findings = TraceFindings(self._baseline)
        self._requested: _SeenRequest | None = None
        self._dispatch: Dispatch | None = None
        self._ran_only_afresh: list[CodeType] = []
        self.manifest = Manifest()

    @contextmanager
    def watching(self, outer: FrameType) -> Iterator[None]:
        calling_back = functools.partial(self._findings.refuse, executable.CALLS_BACK)
        probes: Probes = {code_of(name): calling_back for name in (DirectNames.LOWER_CALLBACK, DirectNames.CALL_BACK)}
        watcher = Watcher(self._monitor, self._findings, probes | {code_of(DirectNames.FAST_PATH): self._dispatching})
        try:
            watcher.start(outer)
            yield
        finally:
            watcher.stop()

    def _is_for_this_call(self, frame: FrameType | None) -> bool:
        return threading.get_ident() == self._thread and executable.is_in_call_from(frame, self._findings.outer)

    def _dispatching(self, frame: FrameType) -> None:
        if self._is_for_this_call(frame) and not self._dispatch:
            self._dispatch = executable.dispatch_in(frame)

    def began(self, request: Request) -> None:
        """Note the call's request at once, since the compiler changes the module and the options."""
        computed, portable = request.call.keys.get(request.key), portable_name(self._cache, request)
        if computed and portable and self._is_for_this_call(request.call.frame):
            serialized, has_path = request.call.options.SerializeAsString().hex(), is_path_hashed(request)
            loading = LoadSettings(options=serialized, portable=portable, is_path_hashed=has_path, needs_lapack=False)
            try:
                loading["needs_lapack"], refusal = executable.needs_lapack(mlir.module_text(computed.module)), None
            except RefusalError as error:
                refusal = str(error)
            self._requested = _SeenRequest(request.key, loading, refusal)

    @property
    def files(self) -> list[str]:
        return sorted({os.path.abspath(code.co_filename) for code, _ in self._findings.ran.values()})

    @property
    def first_source(self) -> str | None:
        """Where the program's own code began, which a library's wrapper hides from JAX."""
        ran = self._findings.ran.values()
        return next((source for code, source in ran if own_code_label(code)), None)

    def conclude(self) -> RecordedTrace | Objection | None:
        """What to store, or why nothing can be. None if the trace led to no request for a shortcut to stand for."""
        try:
            return self._conclude()
        except WalkError as error:
            reason, label = str(error), error.position.label
            through = "" if label.rpartition(".")[2] in reason or not label else f" (reached through {label})"
            return Objection(reason + through, self._source_of(label, error.position.root))
        except RecursionError:
            return Objection("what it reads is nested too deeply to fingerprint")
        except RefusalError as error:
            return Objection(str(error), error.source)
        finally:
            self.manifest = self.manifest or self._findings.split()[0]

    def _conclude(self) -> RecordedTrace | None:
        if self._findings.objection:
            raise RefusalError(*self._findings.objection)
        if (dispatch := self._dispatch) is None:
            return None
        interface, call = dispatch.interface, self._fingerprints.call
        requested = self._requested or call.memory.requested.get(dispatch.executable)
        if requested and requested.refusal:
            raise RefusalError(requested.refusal)
        if dispatch.arguments != len(call.leaves):
            raise RefusalError("it closes over a tracer")
        self._check_for_effects()
        if requested is None:
            return None
        call.memory.requested[dispatch.executable] = requested
        afresh, scan = self._trace_afresh()
        seen, imported = self._findings.split()
        self.manifest, after = self._fingerprints.after(seen, self._findings.used, scan)
        if isinstance(before := self._fingerprints.befores.get(self.manifest), RefusalError):
            raise before
        if before and before.fingerprint.digest != after.digest:
            labels = differing_labels(before.fingerprint.rows.notes(), after.rows.notes())
            raise self._side_effect(next(iter(labels), "an object"))
        self._check_for_unseen_code(after, imported)
        self._fingerprints.note_lru_writes(self.manifest, after, self._baseline.lru_caches)
        encoder, traced = ValueEncoder(after), RealTrace(requested.key, dispatch, afresh, after)
        constants, tree = list(map(encoder.constant, afresh.constants)), encoder.encode(afresh.out_tree)
        interface = encoder.encode(interface, is_name=True)
        outcome = TraceOutcome(
            key=requested.key, interface=interface, tree=tree, constants=constants, shared=encoder.shared
        )
        if difference := traced.difference_of_fresh():
            raise self._out_of_date(difference)
        if difference := traced.difference_of(outcome, requested.loading):
            raise RefusalError(f"a hit would give {difference}")
        return RecordedTrace(after, before, outcome, requested.loading, traced)

    def _check_for_effects(self) -> PatchScan:
        """Raise if the trace has had a side effect. Return the scan for patches that this took."""
        if self._findings.objection:
            raise RefusalError(*self._findings.objection)
        if self._baseline.error:
            raise self._baseline.error
        if label := self._baseline.change(scan := self._fingerprints.scan_now()):
            raise self._side_effect(label)
        return scan

    def _side_effect(self, label: str) -> RefusalError:
        return RefusalError(f"it changes {label} while tracing", self._source_of(label, ""))

    def _trace_afresh(self) -> tuple[FreshTrace, PatchScan]:
        """Trace again, with no earlier trace reused. The program has its result, and must see nothing of this.

        Code that JAX had traced earlier runs here for the first time under watch. The trace is halted before that code
        reaches outside Python's objects, and what it does to those is taken back.
        """
        findings, ran, described, failure = self._findings, set(self._findings.ran), None, None
        others, findings.have_others_run = _other_threads(), False
        self._baseline.keep_copies()
        with executable.without_earlier_traces():
            try:
                with self.watching(sys._getframe()):
                    try:
                        findings.is_halting = True
                        lowered = executable.lower_afresh(self._fingerprints.call)
                    finally:
                        findings.is_halting = False
                described = executable.describe_fresh(lowered)
            except (HaltTrace, Exception) as error:
                log_swallowed(error)
                failure = type(error).__name__
        self._ran_only_afresh = [code for number, (code, _) in findings.ran.items() if number not in ran]
        try:
            scan = self._check_for_effects()
        except RefusalError:
            # With another thread at work, a change might not be ours to take back.
            are_idle = not findings.have_others_run and None not in others.values() and others == _other_threads()
            if self._ran_only_afresh and are_idle:
                self._baseline.undo()
            raise
        if described is None:
            raise self._out_of_date(f"an error ({failure})")
        return described, scan

    def _out_of_date(self, difference: str) -> RefusalError:
        """The refusal for a fresh trace that differs. It names what the code reads, as the old values are unknown."""
        own = [code for code in self._ran_only_afresh if own_code_label(code)]
        if not (code := next(iter(own or self._ran_only_afresh), None)):
            return RefusalError(f"a second trace gave {difference}")
        self._fingerprints.outdated += own or self._ran_only_afresh
        data = (fact for fact in self._findings.sources if fact.kind == "global" and _is_data(read_global(fact)))
        names = {word for each in own or [code] for word in each.co_names}
        read = [
            *(label_of(fact) for fact in data if fact.detail in names),
            *(w for each in own for w in each.co_freevars),
        ]
        what = listing(list(dict.fromkeys(read)), ", ", 4) or "a value"
        reason = (
            f"a fresh trace gave {difference}, so what {code.co_name} reads ({what}) has changed since JAX traced it"
        )
        return RefusalError(reason, f"{code.co_filename}:{code.co_firstlineno}")

    def _check_for_unseen_code(self, after: TraceFingerprint, imported: list[Fact]) -> None:
        """Refuse code that the walk never met, since it came by some way that is not known."""
        add_globals(after.walk, imported)
        after.walk.finish()
        met = {id(inner) for code in after.walk.codes.values() for inner in nested_code(code)}
        for code, source in self._findings.ran.values():
            if id(code) not in met and id(code) not in self._findings.born:
                raise RefusalError(f"it runs {code.co_name}, and where that comes from cannot be seen", source)

    def _source_of(self, label: str, root: str) -> str:
        read = {label_of(fact): source for fact, source in self._findings.sources.items() if fact.kind == "global"}
        words = label.partition("[")[0].split(".")
        lines = (self._findings.lines.get(word) for word in reversed(words))
        return read.get(label) or read.get(root) or next(filter(None, lines), "")
