"""What is written down about each request. `request_flow.folder_listeners` has the order."""

from __future__ import annotations

from ..clock import time
from ..debug import log, swallowing
from ..keys.fields import Outcome, Provenance
from ..keys.names import short_name
from ..projects import Project
from ..runs.events import NEVER_STORED, HitEvent, MissEvent
from ..runs.journal import MAX_KEYS
from ..store.opening import keeps_last_use
from .cache import FolderCache, HookedCache
from .jax import state
from .request import Listener, Request


class _CacheListener(Listener):
    def __init__(self, cache: HookedCache) -> None:
        self._cache = cache


class WriteJournal(_CacheListener):
    """Gives each request its line in the journal."""

    def hit(self, request: Request) -> None:
        event = HitEvent(event="hit", key=request.key, served=request.stored_as, seconds=0.0, via=None)
        if request.call.shortcut_key:
            event["direct"] = True
        if request.served:
            found, contents = request.served
            seconds = (found.header["seconds"] if found.header else None) or contents.compile_seconds
            seconds *= found.header.get("share", 1) if found.header else 1
            event["seconds"] = round(max(seconds - request.load_seconds, 0), 4)
            if prepared := found.prepared:
                event["ahead"] = "read" if prepared.executable is None else "loaded"
                event["hidden"] = round(prepared.seconds, 4)
            if found.found_in == "remote":
                event["via"] = "remote"
            elif found.found_in == "cache" and found.key != request.key:
                event["via"] = "equivalent"
                # Without a copy under its own key, it is the equivalent entry that the run depends on.
                event["served"] = request.stored_as or (None if request.outcome == "stored" else found.key)
        self._cache.run.journal.add_request(event)

    def missed(self, request: Request) -> None:
        self._cache.run.journal.add_request(miss_event(request, self._cache.run.current_test()))


def miss_event(request: Request, test: str) -> MissEvent:
    return MissEvent(
        event="miss",
        key=request.key,
        served=request.stored_as,
        time=request.started,
        seconds=round(request.compile_seconds or 0, 4),
        stored=request.outcome == "stored",
        not_stored=next((reason for reason in NEVER_STORED if reason == request.outcome), None),
        outcome=request.outcome,
        detail=request.detail,
        obstacle=request.obstacle,
        unserved=request.unserved,
        earlier=request.earlier,
        rank=state.rank(),
        test=test or None,
    )


class UpdateHistory(_CacheListener):
    """Keeps a note of each key, for `why` to compare later ones with."""

    def hit(self, request: Request) -> None:
        if self._cache.is_read_only and self._cache.is_on_this_machine:
            return
        # The program has its executable, so a failure here, on a full disk say, is worth no warning.
        with swallowing(OSError):
            history = self._cache.history
            if not (request.served or self._cache.has(request.key)):
                return
            # With more keys than notes, each hit would push out the note that a later one wants.
            if request.borrowed or not (history.touch(request.key) or history.is_full(request.key)):
                self._add_note(request, "stored")

    def missed(self, request: Request) -> None:
        # Another rank, another build or an earlier run may have stored this very key. Its note must then stand.
        was_passed_by = request.unserved and request.outcome != "stored"
        is_anothers = request.stored_as or request.outcome == "not-writer" or was_passed_by
        if request.record and not (is_anothers and self._cache.recall(request.key)):
            self._add_note(request, request.outcome or "failed")

    def _add_note(self, request: Request, outcome: Outcome) -> None:
        if record := self._cache.recorder.record(request):
            first = request.earlier["first"] if request.earlier else request.started
            seen: Provenance = {**record.header["seen"], "time": time.time(), "first": first}
            self._cache.history.add(record.with_header(seen={**seen, "outcome": outcome, "detail": request.detail}))


class _FolderListener(Listener):
    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache


class TouchEntry(_FolderListener):
    """Notes each use of an entry, and gives a record to one that stock JAX wrote."""

    def hit(self, request: Request) -> None:
        entries, served = self._cache.entries, request.served
        # The program has its executable, so a failure here, on a full disk say, is worth no warning.
        with swallowing(OSError):
            if not request.borrowed and (served or entries.has(request.key)):
                entries.note_use(request.stored_as or request.key)
                if (served.entry.header if served else entries.record_header(request.key)) is None:
                    self._add_record(request)

    def missed(self, request: Request) -> None:
        if request.outcome == "stored" and not request.has_reached_store:
            self._add_record(request)

    def _add_record(self, request: Request) -> None:
        is_due = not request.stored_as and not self._cache.entries.has_newer_record(request.key)
        if is_due and (record := self._cache.record_of_found(request, None)):
            log(f"{short_name(request.key)}: adding a record to an entry that had none")
            self._cache.add_record(request, record)


class NoteUsage(_FolderListener):
    """Gathers the keys that this process's project has used, which the cache writes down as it closes."""

    def hit(self, request: Request) -> None:
        if request.replayed:
            return
        self._add(request.stored_as or request.key)
        # On a remote it is under that key. Here the run depends on it only if it has no copy of its own.
        if (borrowed := request.borrowed) and (borrowed.entry.found_in == "remote" or request.outcome != "stored"):
            self._add(borrowed.entry.key)
        header, own = request.served and request.served.entry.header, self._cache.run.project
        compiler = header["seen"].get("project") if header else None
        self._cache.has_hit_anothers |= not (own and compiler and Project(*compiler).id == own.id)

    def missed(self, request: Request) -> None:
        if not request.replayed:  # That is for the project in its recipe, wherever `warm` is run.
            self._add(request.stored_as or request.key)

    def _add(self, key: str) -> None:
        # No rank claims a key of a read-only cache, and a thousand may share the user's folder.
        if len(self._cache.used) < MAX_KEYS and (
            not self._cache.is_read_only or self._cache.claims_task_for_all("usage")
        ):
            self._cache.used.add(key)


class TellRemote(_FolderListener):
    """Reports each use to a remote that is a folder, since that is pruned by last use."""

    def hit(self, request: Request) -> None:
        place, served = self._cache.settings.remote, request.served
        if place and keeps_last_use(place) and (remote := self._cache.remote(request.call)):
            remote.note_use(served.entry.key if served and served.entry.found_in == "remote" else request.key)


class ByOneRank(Listener):
    """Keeps a thousand ranks from each writing the same thing to a directory that they share."""

    def __init__(self, cache: HookedCache, writer: Listener) -> None:
        self._cache, self._writer = cache, writer

    def hit(self, request: Request) -> None:
        if self._cache.claims_task("note-hit", request):
            self._writer.hit(request)

    def missed(self, request: Request) -> None:
        if self._cache.claims_task("note-miss", request) if request.is_keeper is None else request.is_keeper:
            self._writer.missed(request)
