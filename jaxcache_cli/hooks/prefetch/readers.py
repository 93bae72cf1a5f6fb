"""Where a loader gets its list and its entries: from the cache itself, or from the remote."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from ...errors import MissingError
from ...keys.names import entry_key, entry_names
from ...store.backends.base import FileInfo
from ...store.backends.folder import FolderStore
from ...store.sidecars.load_lists import LoadList, LoadListItem, LoadLists
from ..cache import FolderCache
from ..request import Candidate, Request
from .load_list_builder import MAX_FAILURES, has_our_keys, portable_name
from .load_list_store import ProgramId

if TYPE_CHECKING:
    from ..remote.client import RemoteClient
    from ..remote.connection import HelperProcess

_BATCH_ITEMS = 16
_BATCH_BYTES = 32 << 20


class AheadReader(Protocol):
    """What a loader reads through. `open`, `read` and `close` are called on its thread."""

    def open(self) -> tuple[LoadList, bool] | None:
        """The list, and whether its keys are those that this process computes."""

    def name_of(self, item: LoadListItem) -> str: ...
    def name_for(self, request: Request) -> str | None: ...
    def read(self, item: LoadListItem, upcoming: Callable[[], list[LoadListItem]]) -> Candidate | None: ...
    def close(self) -> None: ...

    def confirm(self, found: Candidate) -> bool:
        """Note that a request is about to use an entry. False if it is no longer to be had."""

    def note_request(self, name: str) -> None:
        return

    def note_wait(self, seconds: float) -> None:
        return

    def interrupt(self) -> None:
        return

    def abandon(self) -> None:
        return


class CacheReader(AheadReader):
    def __init__(self, cache: FolderCache, load_list: LoadList) -> None:
        self._cache, self._list = cache, load_list
        self._files: dict[str, FileInfo] = {}
        self._asked: set[str] = set()
        self._folder = FolderStore(cache.location.place)
        self._moved_times: dict[str, tuple[int, int]] = {}
        self._folder.on_access_time_moved = lambda name, *times: self._moved_times.update({name: times})

    def open(self) -> tuple[LoadList, bool]:
        return self._list, True

    def name_of(self, item: LoadListItem) -> str:
        return item.key

    def name_for(self, request: Request) -> str:
        return request.key

    def read(self, item: LoadListItem, upcoming: Callable[[], list[LoadListItem]]) -> Candidate | None:
        for name in entry_names(item.entry):
            with contextlib.suppress(MissingError, OSError):
                if file := self._folder.stat(name):
                    self._files[item.entry] = file
                    data, header = self._folder.read(name, file.size), self._cache.entries.record_header(item.entry)
                    return Candidate(item.entry, data, header, "cache")
        return None

    def note_request(self, name: str) -> None:
        self._asked.add(name)

    def confirm(self, found: Candidate) -> bool:
        file = self._files[found.key]
        if self._folder.stat(file.name) != file:
            return False
        if self._cache.is_read_only:
            self._cache.entries.load(found.key, 1)  # Its access time is all that can show the use.
        return True

    def close(self) -> None:
        """Log our reads of what was never asked for, or it would pass for used. Only its owner reads a file unseen."""
        used = {item.entry for item in self._list.items if item.key in self._asked}
        for name, times in self._moved_times.items():
            if entry_key(name) not in used:
                self._cache.entries.own_reads.note(name, *times)


class RemoteReader(AheadReader):
    """Reads by portable id, as keys there may be of another path or codec. No request queues behind its helper."""

    def __init__(self, cache: FolderCache, program: ProgramId, helper: HelperProcess, budget: RemoteClient) -> None:
        self._cache, self._program, self._helper, self._budget = cache, program, helper, budget
        self.list: LoadList | None = None
        self._ordered: deque[LoadListItem] = deque()

    def open(self) -> tuple[LoadList, bool] | None:
        lists = self._helper.sidecars(LoadLists, self._program.id, self._program.home, [])
        self.list = found = next(iter(lists.values()), None)
        return (found, has_our_keys(self._cache, found)) if found and found.failures < MAX_FAILURES else None

    def name_of(self, item: LoadListItem) -> str:
        return item.portable

    def name_for(self, request: Request) -> str | None:
        return portable_name(self._cache, request)

    def read(self, item: LoadListItem, upcoming: Callable[[], list[LoadListItem]]) -> Candidate | None:
        if item not in self._ordered and self._cache.has(item.key):
            return None
        while self._ordered:
            ordered, found = self._ordered.popleft(), self._helper.entry()
            if ordered == item:
                return found
        self._order(item, upcoming())
        return self.read(item, upcoming)

    def _order(self, first: LoadListItem, upcoming: list[LoadListItem]) -> None:
        """Ask for several entries at once, since a small entry's time is all in the round trip."""
        self._ordered.append(first)
        for item in upcoming:
            if len(self._ordered) == _BATCH_ITEMS or item.size + sum(e.size for e in self._ordered) > _BATCH_BYTES:
                break
            if not self._cache.has(item.key):
                self._ordered.append(item)
        self._helper.ask({"kind": "fetch-each", "wanted": [(item.entry, item.portable) for item in self._ordered]})

    def note_wait(self, seconds: float) -> None:
        self._budget.charge(seconds)

    def confirm(self, found: Candidate) -> bool:
        self._budget.credit(found)
        return True

    def interrupt(self) -> None:
        self._helper.kill()

    def close(self) -> None:
        self._helper.stop()

    def abandon(self) -> None:
        self._helper.abandon()
