"""The same program, stored under another spelling of the cache's path or another codec."""

from __future__ import annotations

from collections.abc import Iterator

from ...formats import options
from ...keys.names import module_of
from ...keys.rekey import equivalent_keys
from ..caches.folder import FolderCache
from ..request import Candidate, Request


def equivalents_of(cache: FolderCache, request: Request) -> Iterator[str]:
    if (components := cache.recorder.components(request)) is None:
        return iter(())
    if options.cache_path(components.others["compile_options"]) is not None:
        cache.paths.learn_from_entries(module_of(request.key), persist=not cache.is_read_only)
    return equivalent_keys(request.key, components, cache.paths.known())


class EquivalentKeys:
    name = "equivalent keys"
    is_at_hand = True

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache

    def find(self, request: Request) -> Iterator[Candidate]:
        return filter(None, map(self._cache.read, equivalents_of(self._cache, request)))
