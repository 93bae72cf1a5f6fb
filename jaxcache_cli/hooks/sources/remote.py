"""An entry that another machine has uploaded."""

from __future__ import annotations

from collections.abc import Iterator

from ...keys.rekey import portable_id_of
from ..caches.folder import FolderCache
from ..fates import never_stored
from ..request import Request, SourceResult
from .equivalent import equivalents_of


class FromRemote:
    name = "the remote"
    is_at_hand = False

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache

    def find(self, request: Request) -> Iterator[SourceResult]:
        cache = self._cache
        if never_stored(cache, request) == "host-callback" or (remote := cache.remote(request.call)) is None:
            return
        hashed = cache.recorder.components(request)
        portable = portable_id_of(request.key, hashed.module_digest, hashed.others) if hashed else None
        yield from remote.candidates(portable, [request.key, *equivalents_of(cache, request)])
        if remote.failure:
            yield {"kind": "remote-unavailable", "detail": remote.failure}
