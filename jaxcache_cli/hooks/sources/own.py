"""The entry under the key that JAX computed."""

from __future__ import annotations

from collections.abc import Iterator

from ...keys.rekey import key_of
from ..caches.base import HookedCache
from ..request import Candidate, Request


def own_entries(cache: HookedCache, request: Request) -> Iterator[Candidate]:
    """If the first turns out to be another build's, this build's may be beside it."""
    if found := cache.read(request.key):
        yield found
    if aside := cache.set_aside(request):
        request.stored_as = key_of(request.key, aside)
        if found := cache.read(request.stored_as):
            yield found


class OwnKey:
    name = "its own key"
    is_at_hand = True

    def __init__(self, cache: HookedCache) -> None:
        self._cache = cache

    def find(self, request: Request) -> Iterator[Candidate]:
        yield from own_entries(self._cache, request)
        # Now, before another process that is compiling the key writes its note.
        request.earlier = self._cache.recall(request.key)
