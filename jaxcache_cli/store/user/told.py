"""The keys whose use a shared folder has been told of today, by this user and from one cache."""

from __future__ import annotations

import contextlib

from ...clock import time
from ...debug import swallowing
from ...encoding import short_digest
from ...errors import MissingError, OversizeError
from .folder import CompanionStore

_FILE = "told"
_VERSION = 1
_MAX_BYTES = 128_000_000


class ToldToday:
    def __init__(self, cache_place: str, remote_place: str, user_place: str) -> None:
        self._store = CompanionStore(cache_place, user_place)
        self._heading = f"{_VERSION} {time.strftime('%Y-%m-%d', time.gmtime())} {short_digest(remote_place)}"

    def keys(self) -> set[str]:
        with swallowing(OSError, OversizeError), contextlib.suppress(MissingError):
            heading, *keys = self._store.read_within(_FILE, _MAX_BYTES).decode(errors="replace").split("\n")
            if heading == self._heading:
                return set(keys)
        return set()

    def add(self, keys: list[str]) -> None:
        self._store.write(_FILE, "\n".join([self._heading, *self.keys().union(keys)]).encode())
