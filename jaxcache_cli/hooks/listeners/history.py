"""Keeps a note of each key, for `why` to compare later ones with."""

from __future__ import annotations

from ...clock import time
from ...debug import swallowing
from ...keys.fields import Outcome, Seen
from ..caches.base import HookedCache
from ..request import Request
from .base import Listener


def _remember(cache: HookedCache, request: Request, outcome: Outcome) -> None:
    if record := cache.recorder.record(request):
        first = request.earlier["first"] if request.earlier else request.started
        seen: Seen = {**record.header["seen"], "time": time.time(), "first": first}
        cache.history.add(record.with_header(seen={**seen, "outcome": outcome, "detail": request.detail}))


class NoteMisses(Listener):
    def __init__(self, cache: HookedCache) -> None:
        self._cache = cache

    def missed(self, request: Request) -> None:
        # Another rank, another build or an earlier run may have stored this very key. Its note must then stand.
        was_passed_by = request.unserved and request.outcome != "stored"
        is_anothers = request.stored_as or request.outcome == "not-writer" or was_passed_by
        if request.record and not (is_anothers and self._cache.recall(request.key)):
            _remember(self._cache, request, request.outcome or "failed")


class NoteHits(Listener):
    def __init__(self, cache: HookedCache) -> None:
        self._cache = cache

    def hit(self, request: Request) -> None:
        # The program has its executable, so a failure here, on a full disk say, is worth no warning.
        with swallowing(OSError):
            is_here = request.served or self._cache.has(request.key)
            if is_here and (not self._cache.history.touch(request.key) or request.borrowed):
                _remember(self._cache, request, "stored")
