"""The two places that entries are prepared from: the cache itself, and the remote."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...errors import MissingError
from ...keys.names import entry_key, entry_names
from ...store import load_lists
from ...store.backends.base import FileInfo
from ...store.backends.folder import FolderStore
from ...store.load_lists import Item, LoadList
from ..caches.folder import FolderCache
from ..request import Candidate, Request
from .program import Program
from .usage import MAX_FAILURES, has_our_keys, portable_name

if TYPE_CHECKING:
    from ..remote.ahead import AheadClient
    from ..remote.client import RemoteClient

_BATCH_ITEMS = 16
_BATCH_BYTES = 32 << 20


class FromCache:
    def __init__(self, cache: FolderCache, load_list: LoadList) -> None:
        self._cache, self._list = cache, load_list
        self._files: dict[str, FileInfo] = {}
        self._asked: set[str] = set()
        self._folder = FolderStore(cache.location.place)
        self._moved_times: dict[str, tuple[int, int]] = {}
        self._folder.on_access_time_moved = lambda name, *times: self._moved_times.update({name: times})

    def open(self) -> tuple[LoadList, bool]:
        return self._list, True

    def name_of(self, item: Item) -> str:
        return item.key

    def name_for(self, request: Request) -> str:
        return request.key

    def read(self, item: Item, upcoming: Callable[[], list[Item]]) -> Candidate | None:
        for name in entry_names(item.entry):
            with contextlib.suppress(MissingError, OSError):
                if file := self._folder.stat(name):
                    self._files[item.entry] = file
                    data, header = self._folder.read(name, file.size), self._cache.entries.record_header(item.entry)
                    return Candidate(item.entry, data, header, "cache")
        return None

    def note_request(self, name: str) -> None:
        self._asked.add(name)

    def note_wait(self, seconds: float) -> None:
        """It has no budget."""

    def confirm(self, found: Candidate) -> bool:
        file = self._files[found.key]
        if self._folder.stat(file.name) != file:
            return False
        if self._cache.is_read_only:
            self._cache.entries.load(found.key, 1)  # Its access time is all that can show the use.
        return True

    def interrupt(self) -> None:
        """A read of a file ends by itself."""

    def close(self) -> None:
        """Only a file's owner can read it unseen. What was never asked for must not pass for used."""
        used = {item.entry for item in self._list.items if item.key in self._asked}
        for name, times in self._moved_times.items():
            if entry_key(name) not in used:
                self._cache.entries.own_reads.note(name, *times)

    def abandon(self) -> None:
        """It holds nothing open."""


class FromRemote:
    """Keys there may be of another path or codec, so it goes by portable ids."""

    def __init__(self, cache: FolderCache, program: Program, client: AheadClient, budget: RemoteClient) -> None:
        self._cache, self._program, self._client, self._budget = cache, program, client, budget
        self.list: LoadList | None = None
        self._ordered: deque[Item] = deque()

    def open(self) -> tuple[LoadList, bool] | None:
        data = self._client.load_list(*self._program)
        self.list = found = load_lists.decode(data) if data else None
        return (found, has_our_keys(self._cache, found)) if found and found.failures < MAX_FAILURES else None

    def name_of(self, item: Item) -> str:
        return item.portable

    def name_for(self, request: Request) -> str | None:
        return portable_name(self._cache, request)

    def read(self, item: Item, upcoming: Callable[[], list[Item]]) -> Candidate | None:
        if item not in self._ordered and self._cache.has(item.key):
            return None
        while self._ordered:
            ordered, found = self._ordered.popleft(), self._client.next_entry()
            if ordered == item:
                return found
        self._order(item, upcoming())
        return self.read(item, upcoming)

    def _order(self, first: Item, upcoming: list[Item]) -> None:
        """Several at once, since a small entry's time is all in the round trip."""
        self._ordered.append(first)
        for item in upcoming:
            if len(self._ordered) == _BATCH_ITEMS or item.size + sum(e.size for e in self._ordered) > _BATCH_BYTES:
                break
            if not self._cache.has(item.key):
                self._ordered.append(item)
        self._client.order([(item.entry, item.portable) for item in self._ordered])

    def note_request(self, name: str) -> None:
        """A use reaches the remote as that of any hit does."""

    def note_wait(self, seconds: float) -> None:
        self._budget.charge(seconds)

    def confirm(self, found: Candidate) -> bool:
        self._budget.credit(found)
        return True

    def interrupt(self) -> None:
        self._client.interrupt()

    def close(self) -> None:
        self._client.close()

    def abandon(self) -> None:
        self._client.abandon()
