"""One call that JAX has not met: serve it from a shortcut, or record its trace and judge what came of that."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from ...runs.events import DirectState
from ..caches.folder import FolderCache
from ..faults import failing_open
from ..jax.direct import origins, program
from ..jax.direct.call import Outcome
from ..jax.direct.program import Program
from ..jax.direct.traces import Traces
from ..jax.signals import shielded
from ..listeners.base import Listener
from .fingerprint import changes
from .fingerprint.glance import glance, outline, stamps
from .inquiry import Inquiry
from .manifest import Manifest
from .recording import Recorded, Recording
from .serving import Serving
from .shelf import Shelf
from .shortcut import Body, Refusal, Shortcut
from .watching.findings import Objection
from .watching.monitor import Monitor

_MANIFESTS_TRIED = 4

Tell = Callable[[DirectState, str], None]


class Means(NamedTuple):
    """What the attempts of one process share."""

    monitor: Monitor
    traces: Traces
    listening: Callable[[Listener], contextlib.AbstractContextManager[None]]
    watching: threading.Lock
    """One trace is watched at a time."""
    started_ns: int
    is_checking: bool


class Attempt:
    def __init__(self, inquiry: Inquiry, shelf: Shelf, cache: FolderCache, means: Means, tell: Tell) -> None:
        self._inquiry, self._shelf, self._cache, self._means, self._tell = inquiry, shelf, cache, means, tell
        self._known = shelf.here()
        self._outline = outline(inquiry.roots)
        self._glances: dict[Manifest, str] = {}
        self._match: Shortcut | None = None
        self._serving: Serving | None = None
        self._recording: Recording | None = None
        self._held = contextlib.ExitStack()

    # 1. Before the trace.

    def known_refusal(self) -> str | None:
        for shortcut in self._known:
            if refusal := shortcut.body["refusal"]:
                now = self._glances[shortcut.manifest] = glance(self._inquiry.roots, shortcut.manifest)
                if (now, stamps(refusal["files"])) == (refusal["glance"], refusal["stamps"]):
                    return refusal["message"]
        return None

    def search(self) -> bool:
        """Whether there is a shortcut to serve."""
        if (match := self._find(self._known)) is None and (fetched := self._shelf.in_remote()):
            self._known = sorted([*self._known, *fetched], key=lambda each: -each.name.time_ns)
            if match := self._find(fetched):
                self._shelf.keep(match)
        self._match = match
        if match is None or self._means.is_checking:
            self._glances |= {each: glance(self._inquiry.roots, each) for each in self._inquiry.befores}
        if match and (before := self._inquiry.before(match.manifest)) and not self._means.is_checking:
            outcome, loading = match.body["outcome"], match.body["loading"]
            self._serving = Serving(match, outcome, loading, before) if outcome and loading else None
        return self._serving is not None

    def _find(self, shortcuts: list[Shortcut]) -> Shortcut | None:
        likely = sorted(
            shortcuts, key=lambda each: (each.body["outline"] != self._outline, each.name.stage == "refused")
        )
        tried = list(dict.fromkeys(each.manifest for each in likely))[:_MANIFESTS_TRIED]
        for manifest in tried:
            if before := self._inquiry.before(manifest):
                wanted = manifest, before.fingerprint.digest, before.history.digest
                for each in likely:
                    if (
                        each.name.stage == "confirmed"
                        and (each.manifest, each.body["digest"], each.body["history"]) == wanted
                    ):
                        return each
        return None

    # 2. A hit.

    def serve(self) -> Outcome | None:
        if (serving := self._serving) is None:
            return None
        call = self._inquiry.call
        with contextlib.nullcontext() if serving.is_loaded(call) else program.timed_as_request(serving.interface):
            loaded = shielded(self._load, serving)
        if loaded is None:
            return None
        serving.import_as_the_trace_would()
        call.memory.decided[call.placed] = loaded
        return loaded.call(call)

    def _load(self, serving: Serving) -> Program | None:
        with failing_open(self._cache.run):
            if loaded := serving.load(self._inquiry.call, self._cache.location.spelled):
                self._tell("hit", "its trace was skipped")
            return loaded
        return None

    # 3. Or a trace, under watch.

    def __enter__(self) -> None:
        try:
            shielded(self._start_watching, sys._getframe(1))
        except BaseException:
            self._held.close()
            raise

    def _start_watching(self, outer: FrameType) -> None:
        means = self._means
        if not means.watching.acquire(blocking=False):
            self._tell("recording", "another trace was being watched at the time")
        else:
            self._held.callback(means.watching.release)
            with failing_open(self._cache.run):
                recording = Recording(self._inquiry, self._cache, means.monitor, outer)
                self._held.enter_context(means.listening(recording))
                self._held.enter_context(means.traces.watched_by(self._inquiry.basis))
                self._held.callback(recording.watcher.stop)
                recording.watcher.start()
                self._recording = recording

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._held.close()
        recording, self._recording = self._recording, None
        if recording and error is None:
            shielded(self._conclude, recording)
        elif recording:
            shielded(self._tell, "recording", "its call ended in an error, so nothing was kept")

    # 4. What came of it.

    def _conclude(self, recording: Recording) -> None:
        with failing_open(self._cache.run):
            found = recording.conclude()
            if found is None:
                self._tell("refused", "JAX had compiled it before this call, as `.lower().compile()` does")
            elif isinstance(found, Objection):
                self._refuse("refused", found, recording, [self._match] if self._match else [])
            else:
                self._judge(found, recording)

    def _judge(self, recorded: Recorded, recording: Recording) -> None:
        if match := self._match:
            if difference := _difference(match, recorded):
                self._refuse(
                    "stale", Objection(f"its trace gave {difference} than its shortcut had", ""), recording, [match]
                )
            elif self._means.is_checking:
                self._tell("hit", "it was traced as a check, and its shortcut is right")
            else:
                self._tell("recording", "it was traced, because its entry was missing")
            return
        before, process = recorded.before, self._cache.run.journal.id
        alike = [each for each in self._known if each.body["digest"] == recorded.fingerprint.digest]
        others = [each for each in alike if before and each.body["process"] != process]
        history = before.history.digest if before else None
        body = self._body(recording.manifest)
        body["digest"], body["history"] = recorded.fingerprint.digest, history
        body["outcome"], body["loading"] = recorded.outcome, recorded.loading
        body["notes"] = before.notes() if before else recorded.fingerprint.notes()
        spent = [each for each in alike if each.name.stage == "candidate"]
        if rival := next(
            (each for each in others if each.body["history"] == history and _difference(each, recorded)), None
        ):
            reason = f"two runs read the same values, and one gave {_difference(rival, recorded)}"
            self._refuse("refused", Objection(reason, ""), recording, spent)
        elif any(not _difference(each, recorded) for each in others):
            self._shelf.add("confirmed", body, spent)
            self._tell("recording", "two runs agree, so the next one skips its trace")
        else:
            self._shelf.add("candidate", body, spent)
            change = self._change()
            self._tell("changed" if change else "recording", change or "it hits once another run agrees with this one")

    def _change(self) -> str | None:
        earlier = [
            each for each in self._known if each.body["digest"] and each.body["process"] != self._cache.run.journal.id
        ]
        for shortcut in sorted(earlier, key=lambda each: each.body["outline"] != self._outline):
            if shortcut.manifest in self._inquiry.befores and (before := self._inquiry.before(shortcut.manifest)):
                is_same = before.fingerprint.digest == shortcut.body["digest"]
                if is_same and shortcut.body["history"] in (None, before.history.digest):
                    return None
                return changes.describe(shortcut.body["notes"], before.notes())
        is_new_kind = not self._known and self._shelf.has_others_from_before(self._means.started_ns)
        return "its arguments' types, names or placements changed" if is_new_kind else None

    def _body(self, manifest: Manifest) -> Body:
        name, process = self._inquiry.call.jitted.name, self._cache.run.journal.id
        return Body(
            function=name,
            process=process,
            outline=self._outline,
            manifest=sorted(manifest),
            digest=None,
            history=None,
            notes={},
            outcome=None,
            loading=None,
            refusal=None,
        )

    def _refuse(self, state: DirectState, objection: Objection, recording: Recording, wrong: list[Shortcut]) -> None:
        defined = self._inquiry.call.jitted.source
        is_own = defined and origins.of_file(defined.rpartition(":")[0]) == "own"
        source = objection.source or (not is_own and recording.first_source) or defined
        message = objection.reason + (f", at {_shown(source)}" if source else "")
        self._tell(state, message)
        manifest, files = recording.manifest, recording.files
        lapsed = [each for each in self._known if each.body["refusal"] and each.manifest == manifest]
        body = self._body(manifest)
        # As things were before the trace, if that is known. A trace with a side effect leaves them otherwise.
        seen = self._glances.get(manifest) or glance(self._inquiry.roots, manifest)
        body["refusal"] = Refusal(message=message, files=files, stamps=stamps(files), glance=seen)
        self._shelf.add("refused", body, [*wrong, *lapsed])


def _shown(source: str) -> str:
    return source.removeprefix(os.getcwd() + "/")


def _difference(shortcut: Shortcut, recorded: Recorded) -> str | None:
    theirs, ours = shortcut.body["outcome"], recorded.outcome
    if theirs == ours:
        return None
    if theirs is None or theirs["key"] != ours["key"]:
        return "another program"
    return "other constants" if theirs["constants"] != ours["constants"] else "another kind of result"
