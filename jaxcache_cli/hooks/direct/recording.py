"""Works out a shortcut from a call's watched trace and a fresh one, or why there can be none."""

from __future__ import annotations

import contextlib
import json
import os
import sys
import threading
from collections.abc import Callable
from itertools import filterfalse
from types import FrameType, ModuleType
from typing import NamedTuple, TypeVar

from ...clock import time
from ...words import listing
from ..cache import FolderCache
from ..capture.introspection import nested_code, owner_of_file, owner_of_module
from ..jax import mlir
from ..jax.names import DirectNames
from ..prefetch.load_list_builder import is_path_hashed, portable_name
from ..request import Listener, Request
from .allowlist import RefusalError
from .call_fingerprints import BeforeTrace, CallFingerprints
from .describers import own_code_label
from .fills import Fill, taken_back
from .fingerprint import TraceFingerprint, add_globals, differing_labels, read_global
from .jax import executable
from .jax.executable import Dispatch, FreshTrace
from .jax.jit_call import code_of
from .jax.staged import dispatch_of
from .lru_caches import changes_between_calls
from .monitor import Monitor
from .output import encode_output
from .serialization import ValueEncoder
from .serving import OTHER_EFFECTS, Effects, RealTrace
from .shortcut import Fact, LoadSettings, Manifest, TraceOutcome, label_of
from .walk import WalkError
from .watch_findings import Objection
from .watched_trace import WatchedTrace

T = TypeVar("T")


class _SeenRequest(NamedTuple):
    key: str
    loading: LoadSettings
    refusal: str | None


class _Examined(NamedTuple):
    """All that needs the program's values as they were at the trace. After `.lower()`, the compile may come later."""

    fingerprint: TraceFingerprint
    before: BeforeTrace | None
    afresh: FreshTrace
    effects: str
    """Their digest."""
    encoder: ValueEncoder
    outcome: TraceOutcome
    """It still lacks the interface."""


class RecordedTrace(NamedTuple):
    fingerprint: TraceFingerprint
    before: BeforeTrace | None
    """The fingerprint before the trace. None if this manifest was not known then."""
    outcome: TraceOutcome
    loading: LoadSettings
    traced: RealTrace


def is_own_line(source: str | None) -> bool:
    return bool(source and owner_of_file(source.rpartition(":")[0]) == "own")


def shortened(source: str) -> str:
    return source.removeprefix(os.getcwd() + "/")


def _is_data(value: object) -> bool:
    return not callable(value) and not issubclass(type(value), ModuleType)


def _outcome_of(afresh: FreshTrace, effects: Effects, settled: TraceFingerprint, encoder: ValueEncoder) -> TraceOutcome:
    constants, tree = list(map(encoder.constant, afresh.constants)), encoder.encode(afresh.out_tree)
    outcome = TraceOutcome(key=afresh.key, interface=None, tree=tree, constants=constants, shared=encoder.shared)
    if effects.fills or effects.registered:
        outcome["settled"], outcome["fills"] = settled.digest, list(map(encoder.fill, effects.fills))
        outcome["registered"] = list(map(encoder.encode, effects.registered))
    if effects.output:
        outcome["output"] = [encode_output(said, encoder) for said in effects.output]
    return outcome


class Recording(Listener):
    def __init__(self, fingerprints: CallFingerprints, cache: FolderCache, monitor: Monitor) -> None:
        self._fingerprints, self._cache, self._monitor = fingerprints, cache, monitor
        self._thread, self._was_traced = threading.get_ident(), fingerprints.call.traces.is_traced
        self._watch = WatchedTrace(fingerprints, monitor, fingerprints.first_scan)
        self._findings = self._watch.findings
        self._requested: _SeenRequest | None = None
        self._examined: _Examined | None = None
        self._started = time.perf_counter()
        self._dispatch: Dispatch | None = None
        self.is_compiling = False
        """Whether the program is in the `compile` of what it has lowered."""
        self.seconds = self.watch_seconds = 0.0
        """Of tracing and lowering, and what the watch has added to them."""
        self.manifest = Manifest()
        self.marks: dict[str, str] = {}

    def watching(self, outer: FrameType) -> contextlib.AbstractContextManager[None]:
        return self._watch.watching(outer, {code_of(DirectNames.FAST_PATH): self._dispatching})

    def end_timing(self) -> None:
        if not self.seconds:
            self.watch_seconds = self._findings.spent
            self.seconds = max(time.perf_counter() - self._started - self.watch_seconds, 1e-6)

    def _is_for_this_call(self, frame: FrameType | None) -> bool:
        is_inside = self.is_compiling or executable.is_in_call_from(frame, self._findings.outer)
        return threading.get_ident() == self._thread and is_inside

    def _dispatching(self, frame: FrameType) -> None:
        if self._is_for_this_call(frame) and not self._dispatch and not self._fingerprints.call.is_lowering:
            self._dispatch = executable.dispatch_in(frame)

    def began(self, request: Request) -> None:
        """Note the call's request at once, since the compiler changes the module and the options."""
        computed, portable = request.call.keys.get(request.key), portable_name(self._cache, request)
        is_expected = self.is_compiling == self._fingerprints.call.is_lowering
        if computed and portable and is_expected and self._is_for_this_call(request.call.frame):
            self.end_timing()
            serialized, has_path = request.call.options.SerializeAsString().hex(), is_path_hashed(request)
            loading = LoadSettings(options=serialized, portable=portable, is_path_hashed=has_path, needs_lapack=False)
            try:
                loading["needs_lapack"], refusal = executable.needs_lapack(mlir.module_text(computed.module)), None
            except RefusalError as error:
                refusal = str(error)
            self._requested = _SeenRequest(request.key, loading, refusal)

    @property
    def files(self) -> list[str]:
        """Those whose editing may cure a refusal."""
        script = getattr(sys.modules["__main__"], "__file__", None)
        files = [script, *(code.co_filename for code, _ in self._findings.ran.values())]
        return sorted({os.path.abspath(file) for file in files if file})

    @property
    def first_source(self) -> str | None:
        """Where the program's own code began, which a library's wrapper hides from JAX."""
        ran = self._findings.ran.values()
        return next((source for code, source in ran if own_code_label(code)), None)

    @property
    def readers(self) -> dict[str, str]:
        """For each global of a library's that the trace read, the program's line that led to it."""
        sources = self._findings.sources.items()
        read = ((fact, line) for fact, line in sources if fact.kind == "global" and is_own_line(line))
        return {label_of(fact): shortened(line) for fact, line in read if owner_of_module(fact.subject) == "library"}

    @property
    def manifest_so_far(self) -> Manifest:
        if self.manifest:
            return self.manifest
        names = {name for each in self._watch.baseline.reads.names.values() for name in each or ()}
        read = (fact for fact in self._findings.split()[0] if fact.kind not in ("ran", "tested"))
        return Manifest([*read, Fact("parts", "", json.dumps(sorted(names)))])

    def _objecting(self, step: Callable[[], T]) -> T | Objection:
        try:
            return step()
        except WalkError as error:
            reason, label = str(error), error.position.label
            through = "" if label.rpartition(".")[2] in reason or not label else f" (reached through {label})"
            return Objection(reason + through, self._watch.source_of(label, error.position.root))
        except RecursionError:
            return Objection("what it reads is nested too deeply to fingerprint")
        except RefusalError as error:
            return Objection(str(error), error.source)

    def examine(self) -> Objection | None:
        """Do all that needs no executable, and say why there can be no shortcut, if that shows."""
        return self._objecting(self._examine)

    def conclude(self, compiled: object = None) -> RecordedTrace | Objection | None:
        """What to store, or why nothing can be. None if the trace led to no request for a shortcut to stand for."""
        return self._objecting(lambda: self._conclude(compiled))

    def _request_of(self, dispatch: Dispatch) -> _SeenRequest | None:
        _, call = dispatch.interface, self._fingerprints.call  # Which raises for a callback.
        requested = self._requested or call.memory.requested.get(dispatch.executable.xla_executable)
        if requested and requested.refusal:
            raise RefusalError(requested.refusal)
        if dispatch.arguments != len(call.leaves):
            raise RefusalError("it closes over a tracer")
        if requested:
            call.memory.requested[dispatch.executable.xla_executable] = requested
        return requested

    def _examine(self) -> None:
        watch, findings, fingerprints = self._watch, self._findings, self._fingerprints
        if findings.objection:
            raise RefusalError(*findings.objection)
        is_wanted = fingerprints.call.is_lowering or (self._dispatch and self._request_of(self._dispatch))
        fills, output = watch.check_for_effects(may_fill=True), findings.output
        if not is_wanted:
            return
        again = self._trace_as_filled() if fills else None
        with taken_back(fills):
            afresh, fresh_fills = watch.trace_afresh(may_fill=bool(fills))
            if isinstance(afresh, Exception):
                raise self._out_of_date(str(afresh))
            seen, imported = findings.split()
            after = fingerprints.after(seen, watch.baseline.parts, findings.used, watch.scan)
        self.manifest = after.manifest
        if isinstance(before := fingerprints.befores.get(self.manifest), RefusalError):
            raise before
        if before and before.fingerprint.digest != after.digest:
            labels = differing_labels(before.fingerprint.rows.notes(), after.rows.notes())
            raise watch.side_effect(next(iter(labels), "an object"))
        self._check_for_unseen_code(after, imported)
        if again and again.key != afresh.key:
            raise self._fill_refused(after, fills[0])
        fills, fresh_fills = (list(filterfalse(watch.baseline.is_made_again, each)) for each in (fills, fresh_fills))
        effects = Effects(fills, watch.registered, findings.output if self._was_traced else output)
        if (digest := effects.digest(after)) != Effects(fresh_fills, watch.registered, findings.output).digest(after):
            raise self._out_of_date(OTHER_EFFECTS)
        settled = fingerprints.now(self.manifest) if fills or watch.registered else after
        self.marks = fingerprints.note_lru_writes(
            after, settled is after, watch.baseline.lru_caches, watch.has_passing_state
        )
        encoder = ValueEncoder(after)
        self._examined = _Examined(
            after, before, afresh, digest, encoder, _outcome_of(afresh, effects, settled, encoder)
        )

    def _trace_as_filled(self) -> FreshTrace:
        """Trace with the fills in place, as the program may after a hit. A memo then fills no more."""
        watch = WatchedTrace(self._fingerprints, self._monitor, self._fingerprints.scan_now())
        if isinstance(traced := watch.trace_afresh(may_fill=False)[0], Exception):
            raise RefusalError(f"a second trace gave {traced}")
        return traced

    def _fill_refused(self, after: TraceFingerprint, fill: Fill) -> RefusalError:
        return self._watch.side_effect(next((at[0] for at, each in after.objects.items() if each is fill.holder), ""))

    def _conclude(self, compiled: object) -> RecordedTrace | None:
        self._dispatch = self._dispatch if compiled is None else dispatch_of(compiled)
        if not (self._dispatch and (requested := self._request_of(self._dispatch)) and self._examined):
            return None
        after, before, afresh, effects, encoder, outcome = self._examined
        traced = RealTrace(requested.key, self._dispatch, afresh, after, effects, self._fingerprints.call.jitted)
        outcome["interface"] = encoder.encode(self._dispatch.interface, is_name=True)
        if self._dispatch.staged:
            outcome["staged"] = encoder.encode(self._dispatch.staged, is_name=True)
        if difference := traced.difference_of_fresh():
            raise self._out_of_date(difference)
        if difference := traced.difference_of(outcome, requested.loading):
            raise RefusalError(f"a hit would give {difference}")
        return RecordedTrace(after, before, outcome, requested.loading, traced)

    def _out_of_date(self, difference: str) -> RefusalError:
        """The refusal for a fresh trace that differs. It names what the code reads, as the old values are unknown."""
        only_afresh = self._watch.ran_only_afresh
        own = [code for code in only_afresh if own_code_label(code)]
        if not (code := next(iter(own or only_afresh), None)):
            return RefusalError(f"a second trace gave {difference}")
        source = f"{code.co_filename}:{code.co_firstlineno}"
        if difference == OTHER_EFFECTS:
            reason = f"{code.co_name} prints or logs only if JAX has not traced it before"
            self._fingerprints.outdated |= dict.fromkeys(own or only_afresh, reason)
            return RefusalError(reason, source)
        self._fingerprints.outdated |= {each: changes_between_calls(each) for each in own or only_afresh}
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
        return RefusalError(reason, source)

    def _check_for_unseen_code(self, after: TraceFingerprint, imported: list[Fact]) -> None:
        """Refuse code that the walk never met, since it came by some way that is not known."""
        add_globals(after.walk, imported)
        after.walk.finish()
        met = {id(inner) for code in after.walk.codes.values() for inner in nested_code(code)}
        for code, source in self._findings.ran.values():
            if id(code) not in met and id(code) not in self._findings.born:
                raise RefusalError(f"it runs {code.co_name}, and where that comes from cannot be seen", source)
