"""Watches one trace, and works out what a shortcut for it would hold, or why there can be none."""

from __future__ import annotations

import os
import threading
from types import FrameType
from typing import NamedTuple

from ..ahead.usage import is_path_hashed, portable_name
from ..caches.folder import FolderCache
from ..jax import mlir
from ..jax.direct import program
from ..jax.direct.program import Dispatch
from ..jax.direct.support import RefusalError
from ..jax.names import Direct
from ..listeners.base import Listener
from ..request import Request
from .data import Encoder
from .fingerprint import changes, fingerprint
from .fingerprint.code import with_inner
from .fingerprint.contents import Contents
from .fingerprint.fingerprint import Fingerprint
from .fingerprint.walk import WalkError
from .inquiry import Before, Inquiry
from .manifest import Fact, Manifest, label_of
from .shortcut import Loading, Outcome
from .watching.findings import Objection
from .watching.monitor import Monitor
from .watching.watcher import Watcher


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


class Recording(Listener):
    def __init__(self, inquiry: Inquiry, cache: FolderCache, monitor: Monitor, outer: FrameType) -> None:
        self._inquiry, self._cache, self._thread = inquiry, cache, threading.get_ident()
        probes = {Direct.FAST_PATH.get().__code__: self._dispatching}
        self.watcher = Watcher(monitor, outer, probes)  # type: ignore[arg-type]
        self._findings = self.watcher.findings
        self._requested: Requested | None = None
        self._dispatch: Dispatch | None = None
        self.manifest = Manifest()
        memos = {
            id(memo.holder): memo
            for each in inquiry.befores.values()
            if isinstance(each, Before)
            for memo in each.memos
        }
        self._kept = [(memo.label, Contents(value for _, value in memo.entries)) for memo in memos.values()]

    def _is_for_this_call(self, frame: FrameType | None) -> bool:
        return threading.get_ident() == self._thread and program.is_in_call_from(frame, self._findings.outer)

    def _dispatching(self, frame: FrameType) -> None:
        if self._is_for_this_call(frame):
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
        self.manifest, imported = self._findings.split()
        if self._findings.objection:
            return self._findings.objection
        try:
            return self._conclude(imported)
        except WalkError as error:
            reason, label = str(error), error.spot.label
            through = "" if label.rpartition(".")[2] in reason or not label else f" (reached through {label})"
            return Objection(reason + through, self._source_of(label, error.spot.root))
        except RecursionError:
            return Objection("what it reads is nested too deeply to fingerprint", "")
        except RefusalError as error:
            return Objection(str(error), "")

    def _conclude(self, imported: list[Fact]) -> Recorded | Objection | None:
        if self._dispatch is None:
            return None
        interface, memory = self._dispatch.interface, self._inquiry.call.memory
        requested = self._requested or memory.requested.get(self._dispatch.executable)
        if requested and requested.refusal:
            raise RefusalError(requested.refusal)
        self.manifest, after = self._inquiry.after(self.manifest, self._findings.used)
        if isinstance(before := self._inquiry.befores.get(self.manifest), RefusalError):
            raise before
        if label := self._side_effect(before, after):
            return Objection(f"it changes {label} while tracing", self._source_of(label, ""))
        if objection := self._unaccounted_code(after, imported):
            return objection
        self._inquiry.note_passed(self.manifest, after, before)
        if requested is None:
            return None
        memory.requested[self._dispatch.executable] = requested
        return Recorded(
            after, before, self._outcome(requested.key, interface, self._dispatch, after), requested.loading
        )

    def _side_effect(self, before: Before | None, after: Fingerprint) -> str | None:
        """The label of what the trace has changed."""
        if before and before.fingerprint.digest != after.digest:
            return next(iter(changes.differing(before.fingerprint.rows.notes(), after.rows.notes())), "an object")
        imported = [(label_of(fact), contents) for fact, contents in self._findings.when_first_read.items()]
        return next((label for label, contents in (*self._kept, *imported) if contents.has_changed()), None)

    def _unaccounted_code(self, after: Fingerprint, imported: list[Fact]) -> Objection | None:
        """Code that the walk never met came by some way that is not known."""
        fingerprint.add_globals(after.walk, imported)
        after.walk.finish()
        met = {
            id(inner) for code in after.walk.codes.values() for inner in with_inner(code)
        } | self._findings.born.keys()
        for code, source in self._findings.ran.values():
            if id(code) not in met:
                return Objection(f"it runs {code.co_name}, and where that comes from cannot be seen", source)
        return None

    def _outcome(self, key: str, interface: object, dispatch: Dispatch, after: Fingerprint) -> Outcome:
        if dispatch.arguments != len(self._inquiry.call.leaves):
            raise RefusalError("it closes over a tracer")
        encoder = Encoder(after)
        constants = list(map(encoder.constant, dispatch.constants))
        interface, tree = encoder.encode(interface, is_name=True), encoder.encode(dispatch.out_tree)
        return Outcome(key=key, interface=interface, tree=tree, constants=constants, shared=encoder.shared)

    def _source_of(self, label: str, root: str) -> str:
        read = {label_of(fact): source for fact, source in self._findings.sources.items() if fact.kind == "global"}
        words = label.partition("[")[0].split(".")
        lines = (self._findings.lines.get(word) for word in reversed(words))
        return read.get(label) or read.get(root) or next(filter(None, lines), "")
