"""The sources of entries. `request_flow.folder_sources` has their order, and adds those of `prefetch/`."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ..formats import options
from ..keys.names import module_of
from ..keys.rekey import equivalent_keys, portable_id_of
from ..store.claims import claim
from .cache import FolderCache, HookedCache
from .jax import versions
from .jax.state import SIZE_THRESHOLD, TIME_THRESHOLD, setting
from .request import Candidate, KeyClaim, LastSeen, Request, SourceResult
from .store_policy import never_stored


class OwnKey:
    """The entry under the key that JAX computed."""

    name, is_at_hand = "its own key", True

    def __init__(self, cache: HookedCache) -> None:
        self._cache = cache

    def find(self, request: Request) -> Iterator[SourceResult]:
        yield from _own_entries(self._cache, request)
        # Now, before another process that is compiling the key writes its note.
        yield LastSeen(self._cache.recall(request.key))


def _own_entries(cache: HookedCache, request: Request) -> Iterator[Candidate]:
    if found := cache.read(request.key):
        yield found
    # If that has turned out to be another build's, this build's may be beside it.
    if request.stored_as and (found := cache.read(request.stored_as)):
        yield found


class EquivalentKeys:
    """The same program, stored under another spelling of the cache's path or another codec."""

    name, is_at_hand = "equivalent keys", True

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache

    def find(self, request: Request) -> Iterator[Candidate]:
        return filter(None, map(self._cache.read, equivalents_of(self._cache, request)))


def equivalents_of(cache: FolderCache, request: Request) -> Iterator[str]:
    if (components := cache.recorder.components(request)) is None:
        return iter(())
    if options.cache_path(components.others["compile_options"]) is not None:
        cache.paths.learn_from_entries(module_of(request.key), persist=not cache.is_read_only)
    return equivalent_keys(request.key, components, cache.paths.known())


class AnotherProcess:
    """The entry that another process on this machine is compiling. If none is, this one claims the key."""

    name, is_at_hand = "another process", False

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache

    def find(self, request: Request) -> Iterator[SourceResult]:
        cache = self._cache
        if not cache.is_read_only and not os.path.lexists(cache.location.place):
            cache.run.warn("fault", f"{cache.location.place} has vanished. It is made again, empty.")
        may_wait = request.may_wait and versions.supports("waiting") and never_stored(cache, request) is None
        if may_wait and not request.call.is_multi_process():
            yield KeyClaim(claim(cache.entries.folder, request.key, lambda age: _will_store(request, age)))
        # Even with no wait, another process may have stored or replaced it while we read its note.
        yield from _own_entries(cache, request)


def _will_store(request: Request, seconds_so_far: float) -> bool:
    """Whether the process that is compiling this key can be expected to store it."""
    last_outcome = request.earlier.get("outcome") if request.earlier else None
    if last_outcome in ("too-large", "crowded-out", "kept", "failed"):
        return False
    if last_outcome == "stored":
        return True
    return bool(setting(SIZE_THRESHOLD, 0) <= 0 and seconds_so_far >= setting(TIME_THRESHOLD, 0))


class FromRemote:
    """An entry that another machine has uploaded."""

    name, is_at_hand = "the remote", False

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
