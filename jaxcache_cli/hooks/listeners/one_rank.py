"""Keeps a thousand ranks from each writing the same thing to a directory that they share."""

from __future__ import annotations

from ..caches.base import HookedCache
from ..request import Request
from .base import Listener


class ByOneRank(Listener):
    def __init__(self, cache: HookedCache, writer: Listener) -> None:
        self._cache, self._writer = cache, writer

    def hit(self, request: Request) -> None:
        if self._cache.takes("note-hit", request):
            self._writer.hit(request)

    def missed(self, request: Request) -> None:
        if self._cache.takes("note-miss", request) if request.is_keeper is None else request.is_keeper:
            self._writer.missed(request)
