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
from ...store.direct.shortcuts import ShortcutName
from ..caches.folder import FolderCache
from ..faults import failing_open
from ..jax.direct import origins, program
from ..jax.direct.call import Outcome
from ..jax.direct.program import Program
from ..jax.signals import shielded
from ..listeners.base import Listener
from .fingerprint import changes
from .fingerprint.fingerprint import Fingerprint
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
    listening: Callable[[Listener], contextlib.AbstractContextManager[None]]
    watching: threading.Lock
    """One trace is watched at a time."""
    started_ns: int
    is_checking: bool
    relying: dict[ShortcutName, Reliance]
    """Of all functions, since they may share an inner one's trace."""


class Reliance(NamedTuple):
    """An earlier call of the function, with the same types. Stock JAX would go on with the values that it had then."""

    options: object
    codes: set[int]
    """The ids of all that it can reach."""
    manifest: Manifest
    digest: str
    notes: dict[str, str]
    shelf: Shelf
    shortcuts: list[ShortcutName]
    state: DirectState
    """If it is withdrawn."""
    refusal: tuple[Body, Refusal] | None
    """All but its message. None if the call was a hit, so that nothing has been traced to compare with."""

    def change(self, inquiry: Inquiry) -> str | None:
        now = inquiry.with_options(self.options).before(self.manifest)
        if now and now.fingerprint.digest == self.digest:
            return None
        what = changes.describe(self.notes, now.fingerprint.notes()) if now else "something that it reads changed"
        return f"{what} after JAX had traced it, and JAX goes on with the old value"

    def withdraw(self, message: str) -> None:
        if self.refusal:
            body, refusal = self.refusal
            self.shelf.add("refused", {**body, "refusal": {**refusal, "message": message}}, self.shortcuts)
        else:
            self.shelf.remove(self.shortcuts)


def withdraw_if_changed(inquiry: Inquiry, tell: Tell, *, only_hits: bool = False) -> bool:
    """Call this where JAX is to use its own trace again. After a hit it would have none, and read the new values."""
    relying, changed = inquiry.call.relying, False
    for each in [each for each in relying if not (only_hits and each.refusal)]:
        if message := each.change(inquiry):
            relying.remove(each)
            each.withdraw(message)
            tell(each.state, message)
            changed = True
    return changed


class Attempt:
    def __init__(self, inquiry: Inquiry, shelf: Shelf, cache: FolderCache, means: Means, tell: Tell) -> None:
        self._inquiry, self._shelf, self._cache, self._means, self._tell = inquiry, shelf, cache, means, tell
        self._known = shelf.here()
        self._outline = outline(inquiry.roots)
        self._glances: dict[Manifest, str] = {}
        self._match: Shortcut | None = None
        self._serving: Serving | None = None
        self._recording: Recording | None = None
        self._held, self._watching = contextlib.ExitStack(), contextlib.ExitStack()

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
        self._withdraw_outdated()
        if match is None or self._means.is_checking:
            self._glances |= {each: glance(self._inquiry.roots, each) for each in self._inquiry.befores}
        if match and (before := self._inquiry.before(match.manifest)) and not self._means.is_checking:
            outcome, loading = match.body["outcome"], match.body["loading"]
            self._serving = (
                Serving(match.manifest, outcome, loading, before.fingerprint) if outcome and loading else None
            )
        return self._serving is not None

    def _find(self, shortcuts: list[Shortcut]) -> Shortcut | None:
        likely = sorted(
            shortcuts, key=lambda each: (each.body["outline"] != self._outline, each.name.stage == "refused")
        )
        tried = list(dict.fromkeys(each.manifest for each in likely))[:_MANIFESTS_TRIED]
        for manifest in tried:
            if before := self._inquiry.before(manifest):
                wanted = manifest, before.fingerprint.digest, before.memos.digest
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
                if self._match and (before := self._inquiry.before(self._match.manifest)):
                    self._rely(self._match.manifest, before.fingerprint, [self._match.name], None)
            return loaded
        return None

    def _rely(
        self, manifest: Manifest, taken: Fingerprint, names: list[ShortcutName], refusal: tuple[Body, Refusal] | None
    ) -> None:
        options, codes = self._inquiry.call.jitted.info, set(map(id, taken.codes))
        state: DirectState = "stale" if self._match and self._means.is_checking else "refused"
        reliance = Reliance(options, codes, manifest, taken.digest, taken.notes(), self._shelf, names, state, refusal)
        self._inquiry.call.relying.append(reliance)
        self._means.relying[names[0]] = reliance._replace(options=None, notes={})  # It outlives the function.

    def _withdraw_outdated(self) -> None:
        """An earlier call's trace left something behind that this one uses, and a value has changed since."""
        relying = self._means.relying
        for code in self._inquiry.outdated:
            message = f"what {code.co_name} reads changes between two calls, and the second goes on with the old value"
            for name in [name for name, each in list(relying.items()) if id(code) in each.codes]:
                (each := relying.pop(name)).withdraw(message)
                if each.state == "stale":
                    self._tell("stale", message)

    # 3. Or a trace, under watch.

    def __enter__(self) -> None:
        try:
            shielded(self._start_watching, sys._getframe(1))
        except BaseException:
            with self._held:
                self._watching.close()
            raise

    def _start_watching(self, outer: FrameType) -> None:
        means = self._means
        with failing_open(self._cache.run):
            # The calls that it would have to agree with must be traced too, which the next run does.
            if withdraw_if_changed(self._inquiry, self._tell, only_hits=True):
                return
            if not means.watching.acquire(blocking=False):
                withdraw_if_changed(self._inquiry, self._tell)
                self._tell("recording", "another trace was being watched at the time")
                return
            self._held.callback(means.watching.release)
            recording = Recording(self._inquiry, self._cache, means.monitor)
            self._watching.enter_context(means.listening(recording))
            self._watching.enter_context(recording.watching(outer))
            self._recording = recording

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._held:
            self._watching.close()
            recording, self._recording = self._recording, None
            if recording and error is None:
                shielded(self._conclude, recording)
            elif recording:
                shielded(self._tell, "recording", "its call ended in an error, so nothing was kept")

    # 4. What came of it.

    def _conclude(self, recording: Recording) -> None:
        with failing_open(self._cache.run):
            found = recording.conclude()
            self._withdraw_outdated()
            if isinstance(found, Recorded):
                self._judge(found, recording)
            elif withdraw_if_changed(self._inquiry, self._tell):
                self._shelf.remove(self._matched)
            elif found:
                self._refuse(
                    "stale" if self._match and self._means.is_checking else "refused", found, recording, self._matched
                )
            else:
                self._tell("refused", "JAX had compiled it before this call, as `.lower().compile()` does")

    @property
    def _matched(self) -> list[ShortcutName]:
        return [self._match.name] if self._match else []

    def _judge(self, recorded: Recorded, recording: Recording) -> None:
        if not (self._match and (outcome := self._match.body["outcome"]) and (loading := self._match.body["loading"])):
            names = self._keep(recorded, recording)
        elif difference := recorded.traced.difference_of(outcome, loading):
            self._refuse("stale", Objection(f"its shortcut gave {difference}", ""), recording, self._matched)
            return
        elif self._means.is_checking:
            self._tell("hit", "it was traced as a check, and its shortcut is right")
            names = self._matched
        else:
            self._tell("recording", "it was traced, because its entry was missing")
            names = self._matched
        if names:
            self._rely(recording.manifest, recorded.fingerprint, names, self._refusal(recording))

    def _keep(self, recorded: Recorded, recording: Recording) -> list[ShortcutName]:
        before, process = recorded.before, self._cache.run.journal.id
        alike = [each for each in self._known if each.body["digest"] == recorded.fingerprint.digest]
        others = [each for each in alike if before and each.body["process"] != process]
        history = before.memos.digest if before else None
        body = self._body(recording.manifest)
        body["digest"], body["history"] = recorded.fingerprint.digest, history
        body["outcome"], body["loading"] = recorded.outcome, recorded.loading
        body["notes"] = before.notes() if before else recorded.fingerprint.notes()
        spent = [each.name for each in alike if each.name.stage == "candidate"]
        differences = [(each.body["history"], _difference(each, recorded)) for each in others]
        if rival := next((difference for theirs, difference in differences if theirs == history and difference), None):
            self._refuse(
                "refused", Objection(f"two runs read the same values, and one gave {rival}", ""), recording, spent
            )
            return []
        if any(not difference for _, difference in differences):
            name = self._shelf.add("confirmed", body, spent)
            self._tell("recording", "two runs agree, so the next one skips its trace")
        else:
            name, change = self._shelf.add("candidate", body, spent), self._change()
            self._tell("changed" if change else "recording", change or "it hits once another run agrees with this one")
        return [name]

    def _change(self) -> str | None:
        earlier = [
            each for each in self._known if each.body["digest"] and each.body["process"] != self._cache.run.journal.id
        ]
        for shortcut in sorted(earlier, key=lambda each: each.body["outline"] != self._outline):
            if shortcut.manifest in self._inquiry.befores and (before := self._inquiry.before(shortcut.manifest)):
                is_same = before.fingerprint.digest == shortcut.body["digest"]
                if is_same and shortcut.body["history"] in (None, before.memos.digest):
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

    def _refuse(
        self, state: DirectState, objection: Objection, recording: Recording, wrong: list[ShortcutName]
    ) -> None:
        defined = self._inquiry.call.jitted.source
        is_own = defined and origins.of_file(defined.rpartition(":")[0]) == "own"
        source = objection.source or (not is_own and recording.first_source) or defined
        message = objection.reason + (f", at {_shown(source)}" if source else "")
        self._tell(state, message)
        if self._inquiry.outdated and state != "stale":
            self._shelf.remove(wrong)  # Each run must see it again, in case an earlier call's refusal has lapsed.
            return
        body, refusal = self._refusal(recording)
        lapsed = [each.name for each in self._known if each.body["refusal"] and each.manifest == recording.manifest]
        self._shelf.add("refused", {**body, "refusal": {**refusal, "message": message}}, [*wrong, *lapsed])

    def _refusal(self, recording: Recording) -> tuple[Body, Refusal]:
        manifest, files = recording.manifest, recording.files
        # As things were before the trace, if that is known. A trace with a side effect leaves them otherwise.
        seen = self._glances.get(manifest) or glance(self._inquiry.roots, manifest)
        return self._body(manifest), Refusal(message="", files=files, stamps=stamps(files), glance=seen)


def _shown(source: str) -> str:
    return source.removeprefix(os.getcwd() + "/")


def _difference(shortcut: Shortcut, recorded: Recorded) -> str | None:
    theirs, ours = shortcut.body["outcome"], recorded.outcome
    if theirs == ours:
        return None
    if theirs is None or theirs["key"] != ours["key"]:
        return "another program"
    return "other constants" if theirs["constants"] != ours["constants"] else "another kind of result"
