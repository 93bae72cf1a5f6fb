"""The entry that another process on this machine is compiling. If none is, this one claims the key."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ...debug import swallowing
from ...store.claims import claim
from ..caches.folder import FolderCache
from ..fates import never_stored
from ..jax import capabilities
from ..jax.state import SIZE_THRESHOLD, TIME_THRESHOLD, setting
from ..request import Candidate, Request
from .own import own_entries


class AnotherProcess:
    name = "another process"
    is_at_hand = False

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache

    def find(self, request: Request) -> Iterator[Candidate]:
        cache = self._cache
        if not cache.is_read_only and not os.path.lexists(cache.location.place):
            cache.run.warn("fault", f"{cache.location.place} has vanished. It is made again, empty.")
        may_wait = request.may_wait and capabilities.has("waiting") and never_stored(cache, request) is None
        if may_wait and not request.call.is_multi_process():
            # A claim only saves work, so one that cannot be made is no fault.
            with swallowing(OSError):
                request.held.enter_context(
                    claim(cache.entries.folder, request.key, lambda age: _will_store(request, age))
                )
        # Even with no wait, another process may have stored or replaced it while we read its note.
        return own_entries(cache, request)


def _will_store(request: Request, seconds_so_far: float) -> bool:
    """Whether the process that is compiling this key can be expected to store it."""
    last_outcome = request.earlier.get("outcome") if request.earlier else None
    if last_outcome in ("too-large", "crowded-out", "kept", "failed"):
        return False
    if last_outcome == "stored":
        return True
    return bool(setting(SIZE_THRESHOLD, 0) <= 0 and seconds_so_far >= setting(TIME_THRESHOLD, 0))
