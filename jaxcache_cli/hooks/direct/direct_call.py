"""One call that JAX has not met: serve it from a shortcut, or record its trace and judge what came of that."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from types import FrameType
from typing import Any, TypeVar

from ...runs.events import DirectState
from ...store.sidecars.shortcuts import ShortcutName
from ..cache import FolderCache
from ..faults import failing_open
from ..jax.signals import shielded
from .call_fingerprints import BeforeTrace, CallFingerprints
from .earlier_calls import EarlierCall, Refusal, with_message, withdraw_if_changed
from .fills import put
from .fingerprint import TraceFingerprint, describe_change, file_stamps, outline, shallow_fingerprint
from .jax import executable
from .jax.executable import DirectExecutable
from .jax.staged import AwaitedCompile
from .process import ProcessState
from .recording import RecordedTrace, Recording, is_own_line, shortened
from .serving import OTHER_CONSTANTS, OTHER_EFFECTS, OTHER_PROGRAM, OTHER_RESULT, Effects, ShortcutLoader, serve_from
from .shortcut import Manifest, Shortcut, ShortcutBody, StoredRefusal, TraceOutcome
from .shortcut_store import ShortcutStore
from .watch_findings import Objection
from .worth import NetReporter, Reporter, is_too_quick, too_quick

T = TypeVar("T")

_MANIFESTS_TRIED, _RUNS_IN_VAIN = 4, 3

_NOT_COMPILED = "the program wants more of `.lower()` than a plain `.compile()`, which takes a trace"
_COMPILED_BEFORE = "JAX had traced and compiled it before this call"


class DirectCall:
    def __init__(
        self,
        fingerprints: CallFingerprints,
        store: ShortcutStore,
        cache: FolderCache,
        shared: ProcessState,
        report: Reporter,
        started: float,
    ) -> None:
        self._fingerprints, self._call, self._store, self._cache = fingerprints, fingerprints.call, store, cache
        self._shared, self._reporter, self._is_checking = shared, report, shared.is_checking
        self._times, self._minimum = shared.trace_times(cache), shared.minimum
        self._report = NetReporter(report, started)
        self._known, self._process = store.here(), cache.run.journal.id
        self._outline = outline(fingerprints.roots)
        self._shallow: dict[Manifest, str] = {}
        self._match: Shortcut | None = None
        self._loader: ShortcutLoader | None = None
        self._recording: Recording | None = None
        self._unless_compiled: list[ShortcutName] = []
        self._held, self._watching = contextlib.ExitStack(), contextlib.ExitStack()

    # 1. Before the trace.

    def is_ruled_out(self) -> bool:
        """Whether a stored refusal has not lapsed. If so, it is reported."""
        for _, body, manifest in self._known:
            timing = body.get("seconds", 0.0), body.get("check_seconds", 0.0)
            if (refusal := body["refusal"]) and (not timing[1] or is_too_quick(timing, self._minimum)):
                now = self._shallow[manifest] = shallow_fingerprint(self._fingerprints.roots, manifest)
                if (now, file_stamps(refusal["files"])) == (refusal["glance"], refusal["stamps"]):
                    message = too_quick(timing, self._minimum) if timing[1] else refusal["message"]
                    self._report("not-worth-it" if body.get("has_no_gain") else "refused", message)
                    return True
        return False

    def search(self) -> bool:
        """Look for a shortcut, and return whether there is one to serve."""
        if (match := self._find(self._known)) is None and (fetched := self._store.in_remote()):
            self._known = sorted([*self._known, *fetched], key=lambda each: -each.name.time_ns)
            if match := self._find(fetched):
                self._store.keep(match)
        self._match = match
        self._withdraw_outdated()
        if match is None or self._is_checking:
            for manifest in self._fingerprints.befores:
                self._shallow[manifest] = shallow_fingerprint(self._fingerprints.roots, manifest)
        is_worth_it = match and match.body.get("seconds", 0.0) >= (self._minimum or 0.0)
        if match and (before := self._fingerprints.before(match.manifest)) and is_worth_it and not self._is_checking:
            outcome, loading = match.body["outcome"], match.body["loading"]
            if outcome and loading:
                self._loader = ShortcutLoader(match.manifest, outcome, loading, before.fingerprint).prepare()
        return self._loader is not None

    def keeps_changing(self) -> bool:
        """Whether recording is likely to be in vain again. Its digest is then noted, in case these values come back."""
        befores = [each for each in self._fingerprints.befores.values() if isinstance(each, BeforeTrace)]
        now = {each.fingerprint.digest: each.lru_caches.digest for each in befores}
        # One that is confirmed for these values is of no use if the `lru_cache`s never hold the same again.
        recent = list(takewhile(lambda each: each.name.stage != "confirmed" or each.body["digest"] in now, self._known))
        runs = {each.body["process"] for each in recent if each.name.stage != "refused"} - {self._process}
        bodies = (each.body for each in self._known)
        is_known = any(body["digest"] in now and body["history"] in (None, now[body["digest"]]) for body in bodies)
        if self._minimum == 0 or len(runs) < _RUNS_IN_VAIN or is_known or not (befores and (change := self._change())):
            return False
        body = self._body(befores[0].fingerprint.manifest)
        body["digest"], body["history"] = befores[0].fingerprint.digest, befores[0].lru_caches.digest
        body["notes"] = befores[0].notes()
        noted = [each.name for each in recent if each.body["digest"] and not each.body["outcome"]]
        self._store.add("candidate", body, noted[_RUNS_IN_VAIN:])
        self._report("changed", f"{change}, and it is not recorded until two runs have the same values")
        return True

    def _find(self, shortcuts: list[Shortcut]) -> Shortcut | None:
        likely = sorted(
            shortcuts, key=lambda each: (each.body["outline"] != self._outline, each.name.stage == "refused")
        )
        for manifest in list(dict.fromkeys(each.manifest for each in likely))[:_MANIFESTS_TRIED]:
            if before := self._fingerprints.before(manifest):
                wanted = "confirmed", manifest, before.fingerprint.digest, before.lru_caches.digest
                for each in likely:
                    if (each.name.stage, each.manifest, each.body["digest"], each.body["history"]) == wanted:
                        return each
        return None

    # 2. A hit.

    def serve(self) -> Any:
        if (loader := self._loader) is None or (match := self._match) is None:
            return None
        call = self._call
        self._report.pause()
        with contextlib.nullcontext() if loader.is_loaded(call) else executable.timed_as_request(loader.interface):
            loaded = shielded(self._failing_open, loader.load, call, self._cache.location.spelled)
        self._report.resume()
        if loaded is None:
            return None
        loader.import_as_the_trace_would()
        if (ready := shielded(self._failing_open, self._take, loader, loaded, match)) is None:
            return None
        program, effects = ready
        if not call.traces.is_traced:
            call.traces.is_traced = True
            for holder, key, _, value in effects.fills:
                put(holder, key, value)
            for said in effects.output:
                said.repeat()
        call.memory.decided[call.placed, call.is_lowering] = program
        # Without the shortcut, the next run finds out whether the program always wants more.
        return serve_from(program, call, self._if_more_is_wanted(None, [match.name], match.body.get("seconds", 0.0)))

    def _if_more_is_wanted(
        self, refusal: Refusal | None, spent: list[ShortcutName], seconds: float = 0.0
    ) -> Callable[[], None]:
        """What to do if the program asks its lowered object for more. It holds none of the call's arrays."""
        run, store, report, is_checking = self._cache.run, self._store, self._reporter, self._is_checking

        def note() -> None:
            with failing_open(run):
                if is_checking:
                    return
                if refusal:
                    store.add("refused", with_message(refusal, _NOT_COMPILED, "not-worth-it"), spent)
                else:
                    store.remove(spent)
                report("not-worth-it", _NOT_COMPILED, -seconds)

        return partial(shielded, note)

    def _failing_open(self, function: Callable[..., T], *arguments: object) -> T | None:
        with failing_open(self._cache.run):
            return function(*arguments)
        return None

    def _take(self, loader: ShortcutLoader, loaded: object, match: Shortcut) -> tuple[DirectExecutable, Effects]:
        for kind in loader.registered:
            executable.register_class(kind)
        ready, seconds = (loader.around(loaded), loader.effects()), match.body.get("seconds", 0.0)
        if (before := self._fingerprints.before(match.manifest)) and (outcome := match.body["outcome"]):
            self._remember(before.fingerprint, outcome, [match.name], None)
        self._fingerprints.lru_caches.leave_marks(match.body.get("marks", {}))
        self._call.traces.seconds = max(self._call.traces.seconds, seconds)
        self._times.note(self._call.jitted, (seconds, self._fingerprints.check_seconds), self._minimum)
        self._report("hit", "its trace was skipped", seconds)
        return ready

    def _remember(
        self, taken: TraceFingerprint, outcome: TraceOutcome, names: list[ShortcutName], refusal: Refusal | None
    ) -> None:
        function, options, *_ = self._call.jitted
        earlier = EarlierCall(
            options=options,
            modules=self._fingerprints.modules,
            codes={id(code): code for code in taken.codes},
            manifest=taken.manifest,
            digest=outcome.get("settled", taken.digest),
            notes=taken.notes(),
            store=self._store,
            shortcuts=names,
            state=self._state_if_wrong,
            refusal=refusal,
            has_output="output" in outcome,
        )
        self._call.traces.earlier_calls.append(earlier)
        self._shared.taken[id(function)] = function
        self._shared.earlier_calls[names[0]] = earlier._replace(options=None, notes={})  # It outlives the function.

    @property
    def _state_if_wrong(self) -> DirectState:
        return "stale" if self._match and self._is_checking else "refused"

    def _withdraw_outdated(self) -> None:
        """Withdraw each call whose trace left behind something that this one uses, if a value has changed since."""
        earlier_calls = self._shared.earlier_calls
        for code, message in self._fingerprints.outdated.items():
            for name in [name for name, each in list(earlier_calls.items()) if id(code) in each.codes]:
                (each := earlier_calls.pop(name)).withdraw(message)
                if each.state == "stale":
                    self._report("stale", message)

    # 3. Or a trace, under watch.

    def __enter__(self) -> None:
        try:
            shielded(self._start_watching, sys._getframe(1))
        except BaseException:
            with self._held:
                self._watching.close()
            raise

    def _start_watching(self, outer: FrameType) -> None:
        shared = self._shared
        self._report.resume()
        with failing_open(self._cache.run):
            # The calls that it would have to agree with must be traced too, which the next run does.
            if withdraw_if_changed(self._fingerprints, self._report, only_hits=True):
                return
            if not shared.watching.acquire(blocking=False):
                withdraw_if_changed(self._fingerprints, self._report)
                self._report("recording", "another trace was being watched at the time")
                return
            self._held.callback(shared.watching.release)
            recording = Recording(self._fingerprints, self._cache, shared.monitor)
            self._watching.enter_context(shared.listening(recording))
            self._watching.enter_context(recording.watching(outer))
            self._recording = recording
            self._report.pause()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._held:
            if recording := self._recording:
                recording.end_timing()
            self._watching.close()
            self._recording = None
            self._report.resume()
            self._call.traces.is_traced |= error is None
            if recording and error is None:
                shielded(self._failing_open, self._examine, recording)
            elif recording:
                shielded(self._report, "recording", "its call ended in an error, so nothing was kept")

    # 4. What came of it.

    def _examine(self, recording: Recording) -> None:
        self._report.cost += recording.watch_seconds
        self._call.traces.seconds = max(self._call.traces.seconds, recording.seconds)
        if self._steps_aside(recording):
            return
        if objection := recording.examine():
            self._conclude(objection, recording)
        elif self._steps_aside(recording):  # Now that more of a hit's check has been measured.
            return
        elif self._call.is_lowering:
            # In case the program never compiles it.
            self._recording = recording
            self._unless_compiled = self._store_refusal("not-worth-it", _NOT_COMPILED, recording)
            self._report.pause()
        else:
            self._conclude(recording.conclude(), recording)

    def _steps_aside(self, recording: Recording) -> bool:
        jitted, timing = self._call.jitted, (self._call.traces.seconds, self._fingerprints.check_seconds)
        if not is_too_quick(timing, self._minimum):
            return False
        if self._times.has_slow_calls(jitted, self._minimum):
            body = with_message(self._refusal(recording), "", "not-worth-it")
            self._store.add("refused", {**body, "seconds": timing[0], "check_seconds": timing[1]}, [])
        self._times.note(jitted, timing, self._minimum)
        withdraw_if_changed(self._fingerprints, self._report)
        self._report("not-worth-it", too_quick(timing, self._minimum))
        return True

    def staged(self, lowered: Any) -> Any:
        if self._recording is None:
            return lowered
        recording, self._recording = self._recording, None
        return AwaitedCompile(lowered, partial(self._compile, recording), self._if_more_is_wanted(None, [])).stand_in()

    def _compile(self, recording: Recording, lowered: Any) -> tuple[Any, Callable[[], None] | None]:
        recording.is_compiling = True
        with self._shared.listening(recording):
            compiled = lowered.compile()
        return compiled, shielded(self._failing_open, self._compiled, recording, compiled)

    def _compiled(self, recording: Recording, compiled: object) -> Callable[[], None]:
        self._report.resume()
        self._store.remove(self._unless_compiled)
        self._conclude(recording.conclude(compiled), recording)
        return self._if_more_is_wanted(self._refusal(recording), [])

    def _conclude(self, found: RecordedTrace | Objection | None, recording: Recording) -> None:
        self._times.note(
            self._call.jitted, (self._call.traces.seconds, self._fingerprints.check_seconds), self._minimum
        )
        self._withdraw_outdated()
        if isinstance(found, RecordedTrace):
            self._judge(found, recording)
        elif withdraw_if_changed(self._fingerprints, self._report):
            self._store.remove(self._matched)
        elif found:
            self._refuse(self._state_if_wrong, found, recording, self._matched)
        else:
            self._store_refusal("not-worth-it", _COMPILED_BEFORE, recording)
            self._report("not-worth-it", _COMPILED_BEFORE)

    @property
    def _matched(self) -> list[ShortcutName]:
        return [self._match.name] if self._match else []

    def _judge(self, recorded: RecordedTrace, recording: Recording) -> None:
        if not (self._match and (outcome := self._match.body["outcome"]) and (loading := self._match.body["loading"])):
            names = self._keep(recorded, recording)
        elif difference := recorded.traced.difference_of(outcome, loading):
            self._refuse("stale", Objection(f"its shortcut gave {difference}"), recording, self._matched)
            return
        elif self._is_checking:
            self._report("hit", "it was traced as a check, and its shortcut is right")
            names = self._matched
        else:
            self._report("recording", "it was traced, because its entry was missing")
            names = self._matched
        if names:
            self._remember(recorded.fingerprint, recorded.outcome, names, self._refusal(recording))

    def _keep(self, recorded: RecordedTrace, recording: Recording) -> list[ShortcutName]:
        before = recorded.before
        alike = [each for each in self._known if each.body["digest"] == recorded.fingerprint.digest]
        others = [each for each in alike if before and each.body["outcome"] and each.body["process"] != self._process]
        history = before.lru_caches.digest if before else None
        body = self._body(recording.manifest)
        body["digest"], body["history"] = recorded.fingerprint.digest, history
        body["outcome"], body["loading"] = recorded.outcome, recorded.loading
        body["seconds"], body["marks"] = round(recording.seconds, 4), recording.marks
        body["notes"] = before.notes() if before else recorded.fingerprint.notes()
        spent = [each.name for each in alike if each.name.stage == "candidate"]
        differences = [(each.body["history"], _difference(each, recorded)) for each in others]
        if rival := next((difference for theirs, difference in differences if theirs == history and difference), None):
            objection = Objection(f"two runs read the same values, and one gave {rival}")
            self._refuse("refused", objection, recording, spent)
            return []
        if any(not difference for _, difference in differences):
            name = self._store.add("confirmed", body, spent)
            self._report("recording", "two runs agree, so the next one skips its trace")
        else:
            name, change = self._store.add("candidate", body, spent), self._change(recording.readers)
            self._report(
                "changed" if change else "recording", change or "it hits once another run agrees with this one"
            )
        return [name]

    def _change(self, readers: dict[str, str] | None = None) -> str | None:
        """What differs from the most alike of this call's recordings by other processes."""
        earlier = [each for each in self._known if each.body["digest"] and each.body["process"] != self._process]
        befores = self._fingerprints.befores.items()
        now = {manifest: (each, each.notes()) for manifest, each in befores if isinstance(each, BeforeTrace)}
        if shortcut := min(
            (each for each in earlier if each.manifest in now),
            key=lambda each: len(each.body["notes"].items() ^ now[each.manifest][1].items()),
            default=None,
        ):
            before, notes = now[shortcut.manifest]
            is_same = before.fingerprint.digest == shortcut.body["digest"]
            if is_same and shortcut.body["history"] in (None, before.lru_caches.digest):
                return None
            return describe_change(shortcut.body["notes"], notes, readers)
        is_new_kind = not self._known and self._store.has_others_from_before(self._shared.started_ns)
        return "its arguments' types, names or placements changed" if is_new_kind else None

    def _body(self, manifest: Manifest) -> ShortcutBody:
        return ShortcutBody(
            function=self._call.jitted.name,
            process=self._process,
            outline=self._outline,
            manifest=sorted(manifest),
            digest=None,
            history=None,
            notes={},
            outcome=None,
            loading=None,
            refusal=None,
        )

    def _refuse(
        self, state: DirectState, objection: Objection, recording: Recording, wrong: list[ShortcutName]
    ) -> None:
        defined = self._call.jitted.source
        source = objection.source or (not is_own_line(defined) and recording.first_source) or defined
        message = objection.reason + (f", at {shortened(source)}" if source else "")
        self._report(state, message)
        if self._fingerprints.outdated and state != "stale":
            self._store.remove(wrong)  # Each run must see it again, in case an earlier call's refusal has lapsed.
            return
        self._store_refusal(state, message, recording, wrong)

    def _store_refusal(
        self, state: DirectState, message: str, recording: Recording, wrong: Iterable[ShortcutName] = ()
    ) -> list[ShortcutName]:
        manifest = recording.manifest_so_far
        lapsed = [each.name for each in self._known if each.body["refusal"] and each.manifest == manifest]
        return [self._store.add("refused", with_message(self._refusal(recording), message, state), [*wrong, *lapsed])]

    def _refusal(self, recording: Recording) -> Refusal:
        manifest, files = recording.manifest_so_far, recording.files
        # As things were before the trace, if that is known. A trace with a side effect leaves them otherwise.
        seen = self._shallow.get(manifest) or shallow_fingerprint(self._fingerprints.roots, manifest)
        return self._body(manifest), StoredRefusal(message="", files=files, stamps=file_stamps(files), glance=seen)


def _difference(shortcut: Shortcut, recorded: RecordedTrace) -> str | None:
    theirs, ours = shortcut.body["outcome"], recorded.outcome
    if theirs == ours:
        return None
    if theirs is None or theirs["key"] != ours["key"]:
        return OTHER_PROGRAM
    if any(theirs.get(name) != ours.get(name) for name in ("fills", "registered", "output", "settled")):
        return OTHER_EFFECTS
    return OTHER_CONSTANTS if theirs["constants"] != ours["constants"] else OTHER_RESULT
