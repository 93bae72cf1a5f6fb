"""Watches one call's trace and then a fresh one, and works out a shortcut for it, or why there can be none."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, ModuleType
from typing import NamedTuple

from ...debug import log_swallowed
from ...words import listing
from ..ahead.usage import is_path_hashed, portable_name
from ..caches.folder import FolderCache
from ..jax import mlir
from ..jax.direct import fresh, program
from ..jax.direct.fresh import Fresh
from ..jax.direct.program import Dispatch
from ..jax.direct.support import RefusalError
from ..jax.names import Direct
from ..listeners.base import Listener
from ..request import Request
from .data import Encoder
from .fingerprint import changes, fingerprint
from .fingerprint.baseline import Baseline
from .fingerprint.code import with_inner
from .fingerprint.fingerprint import Fingerprint
from .fingerprint.walk import WalkError
from .inquiry import Before, Inquiry
from .manifest import Fact, Manifest, label_of
from .shortcut import Loading, Outcome
from .traced import Traced
from .watching import stack
from .watching.findings import Findings, Halt, Objection
from .watching.monitor import Monitor
from .watching.watcher import Probes, Watcher


class Requested(NamedTuple):
    key: str
    loading: Loading
    refusal: str | None


class Recorded(NamedTuple):
    fingerprint: Fingerprint
    before: Before | None
    """None if this manifest was not known before the trace."""
    outcome: Outcome
    loading: Loading
    traced: Traced


class _PlacedError(RefusalError):
    def __init__(self, reason: str, source: str) -> None:
        super().__init__(reason)
        self.source = source


def _other_threads() -> dict[FrameType, int | None]:
    """Where each is. One that waits in Python's own code, as an idle pool's does, has an offset."""
    ours = {each.ident for each in threading.enumerate() if each.name.startswith("jaxcache-")} | {threading.get_ident()}
    frames = (frame for thread, frame in sys._current_frames().items() if thread not in ours)
    return {frame: frame.f_lasti if stack.origin_of(frame) == "python" else None for frame in frames}


def _is_data(value: object) -> bool:
    return not callable(value) and not issubclass(type(value), ModuleType)


class Recording(Listener):
    def __init__(self, inquiry: Inquiry, cache: FolderCache, monitor: Monitor) -> None:
        self._inquiry, self._cache, self._monitor, self._thread = inquiry, cache, monitor, threading.get_ident()
        self._baseline = Baseline(inquiry.roots, inquiry.first_sweep, inquiry.arrays)
        self._findings = Findings(self._baseline)
        self._requested: Requested | None = None
        self._dispatch: Dispatch | None = None
        self._ran_only_afresh: list[CodeType] = []
        self.manifest = Manifest()

    @contextmanager
    def watching(self, outer: FrameType) -> Iterator[None]:
        probes: Probes = dict.fromkeys(
            program.callbacks(), lambda frame: self._findings.refuse(program.CALLS_BACK, frame)
        )
        watcher = Watcher(self._monitor, self._findings, probes | {Direct.FAST_PATH.get().__code__: self._dispatching})
        try:
            watcher.start(outer)
            yield
        finally:
            watcher.stop()

    def _is_for_this_call(self, frame: FrameType | None) -> bool:
        return threading.get_ident() == self._thread and program.is_in_call_from(frame, self._findings.outer)

    def _dispatching(self, frame: FrameType) -> None:
        if self._is_for_this_call(frame) and not self._dispatch:
            self._dispatch = program.dispatch_in(frame)

    def began(self, request: Request) -> None:
        """Now, since the compiler changes the module and the options."""
        computed, portable = request.call.keys.get(request.key), portable_name(self._cache, request)
        if computed and portable and self._is_for_this_call(request.call.frame):
            serialized, has_path = request.call.options.SerializeAsString().hex(), is_path_hashed(request)
            loading = Loading(options=serialized, portable=portable, is_path_hashed=has_path, needs_lapack=False)
            try:
                loading["needs_lapack"], refusal = program.needs_lapack(mlir.module_text(computed.module)), None
            except RefusalError as error:
                refusal = str(error)
            self._requested = Requested(request.key, loading, refusal)

    @property
    def files(self) -> list[str]:
        return sorted({os.path.abspath(code.co_filename) for code, _ in self._findings.ran.values()})

    @property
    def first_source(self) -> str | None:
        """Where the program's own code began, which a library's wrapper hides from JAX."""
        ran = self._findings.ran.values()
        return next((source for code, source in ran if changes.label_for(code)), None)

    def conclude(self) -> Recorded | Objection | None:
        """None if the trace led to no request that a shortcut could stand for."""
        try:
            return self._conclude()
        except WalkError as error:
            reason, label = str(error), error.spot.label
            through = "" if label.rpartition(".")[2] in reason or not label else f" (reached through {label})"
            return Objection(reason + through, self._source_of(label, error.spot.root))
        except RecursionError:
            return Objection("what it reads is nested too deeply to fingerprint", "")
        except RefusalError as error:
            return Objection(str(error), error.source if isinstance(error, _PlacedError) else "")
        finally:
            self.manifest = self.manifest or self._findings.split()[0]

    def _conclude(self) -> Recorded | None:
        if self._findings.objection:
            raise _PlacedError(*self._findings.objection)
        if (dispatch := self._dispatch) is None:
            return None
        interface, call = dispatch.interface, self._inquiry.call
        requested = self._requested or call.memory.requested.get(dispatch.executable)
        if requested and requested.refusal:
            raise RefusalError(requested.refusal)
        if dispatch.arguments != len(call.leaves):
            raise RefusalError("it closes over a tracer")
        self._check_for_effects()
        if requested is None:
            return None
        call.memory.requested[dispatch.executable] = requested
        afresh = self._trace_afresh()
        seen, imported = self._findings.split()
        self.manifest, after = self._inquiry.after(seen, self._findings.used)
        if isinstance(before := self._inquiry.befores.get(self.manifest), RefusalError):
            raise before
        if before and before.fingerprint.digest != after.digest:
            labels = changes.differing(before.fingerprint.rows.notes(), after.rows.notes())
            raise self._side_effect(next(iter(labels), "an object"))
        self._check_for_unseen_code(after, imported)
        self._inquiry.note_passed(self.manifest, after, self._baseline.memos)
        encoder, traced = Encoder(after), Traced(requested.key, dispatch, afresh, after)
        constants, tree = list(map(encoder.constant, afresh.constants)), encoder.encode(afresh.out_tree)
        interface = encoder.encode(interface, is_name=True)
        outcome = Outcome(key=requested.key, interface=interface, tree=tree, constants=constants, shared=encoder.shared)
        if difference := traced.difference_of_fresh():
            raise self._out_of_date(difference)
        if difference := traced.difference_of(outcome, requested.loading):
            raise RefusalError(f"a hit would give {difference}")
        return Recorded(after, before, outcome, requested.loading, traced)

    def _check_for_effects(self) -> None:
        if self._findings.objection:
            raise _PlacedError(*self._findings.objection)
        if self._baseline.error:
            raise self._baseline.error
        if label := self._baseline.change(self._inquiry.sweep_now()):
            raise self._side_effect(label)

    def _side_effect(self, label: str) -> RefusalError:
        return _PlacedError(f"it changes {label} while tracing", self._source_of(label, ""))

    def _trace_afresh(self) -> Fresh:
        """The program has its result, and must see nothing of this trace.

        Code that JAX had traced earlier runs here for the first time under watch. The trace is halted before that code
        reaches outside Python's objects, and what it does to those is taken back.
        """
        findings, ran, described, failure = self._findings, set(self._findings.ran), None, None
        others, findings.have_others_run = _other_threads(), False
        self._baseline.keep_copies()
        with fresh.forgetting():
            try:
                with self.watching(sys._getframe()):
                    try:
                        findings.is_halting = True
                        lowered = fresh.lower(self._inquiry.call)
                    finally:
                        findings.is_halting = False
                described = fresh.describe(lowered)
            except (Halt, Exception) as error:
                log_swallowed(error)
                failure = type(error).__name__
        self._ran_only_afresh = [code for number, (code, _) in findings.ran.items() if number not in ran]
        try:
            self._check_for_effects()
        except RefusalError:
            # With another thread at work, a change might not be ours to take back.
            are_idle = not findings.have_others_run and None not in others.values() and others == _other_threads()
            if self._ran_only_afresh and are_idle:
                self._baseline.undo()
            raise
        if described is None:
            raise self._out_of_date(f"an error ({failure})")
        return described

    def _out_of_date(self, difference: str) -> RefusalError:
        """What the values were when JAX traced with them is not known, only what that code reads."""
        own = [code for code in self._ran_only_afresh if changes.label_for(code)]
        if not (code := next(iter(own or self._ran_only_afresh), None)):
            return RefusalError(f"a second trace gave {difference}")
        self._inquiry.outdated += own or self._ran_only_afresh
        data = (
            fact for fact in self._findings.sources if fact.kind == "global" and _is_data(fingerprint.read_global(fact))
        )
        names = {word for each in own or [code] for word in each.co_names}
        read = [
            *(label_of(fact) for fact in data if fact.detail in names),
            *(w for each in own for w in each.co_freevars),
        ]
        what = listing(list(dict.fromkeys(read)), ", ", 4) or "a value"
        reason = (
            f"a fresh trace gave {difference}, so what {code.co_name} reads ({what}) has changed since JAX traced it"
        )
        return _PlacedError(reason, f"{code.co_filename}:{code.co_firstlineno}")

    def _check_for_unseen_code(self, after: Fingerprint, imported: list[Fact]) -> None:
        """Code that the walk never met came by some way that is not known."""
        fingerprint.add_globals(after.walk, imported)
        after.walk.finish()
        met = {id(inner) for code in after.walk.codes.values() for inner in with_inner(code)}
        for code, source in self._findings.ran.values():
            if id(code) not in met and id(code) not in self._findings.born:
                raise _PlacedError(f"it runs {code.co_name}, and where that comes from cannot be seen", source)

    def _source_of(self, label: str, root: str) -> str:
        read = {label_of(fact): source for fact, source in self._findings.sources.items() if fact.kind == "global"}
        words = label.partition("[")[0].split(".")
        lines = (self._findings.lines.get(word) for word in reversed(words))
        return read.get(label) or read.get(root) or next(filter(None, lines), "")
