"""Gives each request its line in the journal."""

from __future__ import annotations

from ...runs.events import NEVER_STORED, Hit, Miss
from ..caches.base import HookedCache
from ..jax import state
from ..request import Request
from .base import Listener


class WriteJournal(Listener):
    def __init__(self, cache: HookedCache) -> None:
        self._cache = cache

    def hit(self, request: Request) -> None:
        event = Hit(event="hit", key=request.key, served=request.stored_as, seconds=0.0, via=None)
        if request.call.known:
            event["direct"] = True
        if request.served:
            found, contents = request.served
            seconds = (found.header["seconds"] if found.header else None) or contents.compile_seconds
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
        self._cache.run.journal.add_request(
            Miss(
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
                test=self._cache.run.current_test() or None,
            )
        )
