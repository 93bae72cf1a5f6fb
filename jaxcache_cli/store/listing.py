"""What can be known of a store's entries without opening them: their sizes, and when each was last used."""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..clock import time
from ..errors import MissingError
from ..keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, entry_key, entry_names, is_key, module_of
from ..units import SECOND_NS
from .backends.base import RECORDS, SETTLE_SECONDS, TEMPORARY, FileInfo, Store
from .backends.folder import FolderStore
from .parallel import Progress, R, Work, over_connections, over_cores
from .user import OwnReads

AtimeFault = Literal["missing-atime", "malformed-atime"]

ATIME_BYTES = 8
_ATIME_READ_BYTES = 64
# Some file systems set the access time a moment after the last write.
_COPY_SLACK_NS = SECOND_NS // 50
_FUTURE_SLACK_NS = 86400 * SECOND_NS
_TEMPORARY_NAME = re.compile(r"\d+-[0-9a-f]{16}\.tmp")


@dataclass(slots=True, eq=False)
class Entry:
    key: str
    name: str
    size: int
    modified_ns: int
    changed_ns: int
    """The file's `ctime`, or 0 where the store has none."""
    last_used_ns: int
    is_use_known: bool = False
    """False where `last_used_ns` is only the time of writing."""
    has_sound_atime: bool = False
    companion_bytes: int = 0
    """The size of its `-atime` file and, where they were asked for, its record."""
    record_stamp: int | None = None
    """A number that changes when its record does. It is 0 if it has none, and None if nobody has looked."""
    pinned: bool | None = False
    compile_seconds: int | None = None
    codec: str | None = None
    platform: str | None = None

    @property
    def module(self) -> str:
        return module_of(self.key)

    @property
    def footprint(self) -> int:
        """Its counted size."""
        return self.size + self.companion_bytes


def entry_of(key: str, file: FileInfo) -> Entry:
    return Entry(key, file.name, file.size, file.modified_ns, 0, file.modified_ns)


def is_settled(modified_ns: int) -> bool:
    return abs(time.time_ns() - modified_ns) > SETTLE_SECONDS * SECOND_NS


class Listing:
    """One look at a store that keeps no times of use."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def names(self) -> list[str]:
        """The file names that may be entries'."""
        return self._store.names()

    def known_size(self) -> int:
        """About how many entries there are, if that costs nothing to say, and otherwise 0."""
        return 0

    def entries(self) -> list[Entry]:
        """The entries, with `pinned` not filled in."""
        files = self._store.items()
        entries = [entry_of(key, file) for file in files if (key := entry_key(file.name))]
        # A capped stock JAX writes these in a bucket too.
        atimes = {file.name: file.size for file in files if file.name.endswith(ATIME_SUFFIX)}
        for entry in entries if atimes else ():
            entry.companion_bytes = atimes.get(entry.key + ATIME_SUFFIX, 0)
        return entries

    def map_entries(self, work: Work[Entry, R], progress: Progress) -> list[R]:
        return over_connections(work, self.entries(), progress)

    def records(self) -> Iterator[tuple[str, int, int]]:
        """Each record's name, size and the time of its last change."""
        return iter(self._store.items(RECORDS))

    def has_atimes(self) -> bool:
        return False

    def atime_fault(self, entry: Entry) -> AtimeFault | None:
        return None

    def orphan_atimes(self) -> Iterator[FileInfo]:
        return iter(())

    def abandoned_temporaries(self) -> Iterator[FileInfo]:
        return iter(())


def _parse_atime(content: bytes, now_ns: int) -> int | None:
    used_ns = int.from_bytes(content, "little")
    return used_ns if len(content) == ATIME_BYTES and used_ns < now_ns + _FUTURE_SLACK_NS else None


class FolderListing(Listing):
    """One look at a folder, which has access times and `-atime` files."""

    def __init__(self, folder: FolderStore, own_reads: OwnReads) -> None:
        super().__init__(folder)
        self._folder, self._own_reads = folder, own_reads

    @cached_property
    def _all_names(self) -> list[str]:
        try:
            return os.listdir(self._folder.place)
        except FileNotFoundError:
            return []

    @cached_property
    def _keys_with_atimes(self) -> set[str]:
        return {name.removesuffix(ATIME_SUFFIX) for name in self._all_names if name.endswith(ATIME_SUFFIX)}

    def names(self) -> list[str]:
        return [name for name in self._all_names if not name.endswith(ATIME_SUFFIX)]

    def known_size(self) -> int:
        return len(self._all_names) - len(self._keys_with_atimes)

    def entries(self) -> list[Entry]:
        return self.describe(self.names(), self._keys_with_atimes)

    def map_entries(self, work: Work[Entry, R], progress: Progress) -> list[R]:
        """Do work on every entry, in processes that each list their own share."""
        with_atimes = self._keys_with_atimes
        return over_cores(lambda names: work(self.describe(names, with_atimes)), self.names(), progress, is_slow=True)

    def describe(self, names: Sequence[str], keys_with_atimes: Collection[str]) -> list[Entry]:
        """The entries among `names`."""
        entries, own_reads = [], self._own_reads.load()
        for name, status in self._folder.statuses("", names):
            if stat.S_ISREG(status.st_mode) and (key := entry_key(name)):
                modified_ns, accessed_ns = status.st_mtime_ns, status.st_atime_ns
                if own_reads and (ours := own_reads.get(name)) and ours.after_ns == accessed_ns:
                    accessed_ns = ours.before_ns
                # An uncapped stock JAX leaves no other trace of a hit.
                was_read = accessed_ns > modified_ns + _COPY_SLACK_NS
                used_ns = accessed_ns if was_read else modified_ns
                entries.append(Entry(key, name, status.st_size, modified_ns, status.st_ctime_ns, used_ns, was_read))
        if keys_with_atimes:
            self._apply_atimes([entry for entry in entries if entry.key in keys_with_atimes])
        return entries

    def _apply_atimes(self, entries: list[Entry]) -> None:
        names, now_ns = [entry.key + ATIME_SUFFIX for entry in entries], time.time_ns()
        for entry, content in zip(entries, self._folder.read_each(names, _ATIME_READ_BYTES, unseen=False), strict=True):
            entry.companion_bytes = len(content)
            # It outranks the time of writing, which a copy of the directory resets, but not a later read.
            if (used_ns := _parse_atime(content, now_ns)) is not None:
                if not entry.is_use_known or used_ns > entry.last_used_ns:
                    entry.last_used_ns = used_ns
                entry.is_use_known = entry.has_sound_atime = True

    def records(self) -> Iterator[tuple[str, int, int]]:
        statuses = self._folder.statuses(RECORDS, self._folder.names(RECORDS))
        return ((name, status.st_size, status.st_ctime_ns) for name, status in statuses)

    def has_atimes(self) -> bool:
        return bool(self._keys_with_atimes)

    def atime_fault(self, entry: Entry) -> AtimeFault | None:
        if entry.has_sound_atime:
            return None
        if entry.key not in self._keys_with_atimes:
            is_needed = entry.name.endswith(ENTRY_SUFFIX) and self._folder.status(entry.name) is not None
            return "missing-atime" if is_needed else None
        content = b""
        with contextlib.suppress(MissingError):  # Again, since stock JAX may have been writing it.
            content = self._folder.read(entry.key + ATIME_SUFFIX, _ATIME_READ_BYTES)
        return "malformed-atime" if _parse_atime(content, time.time_ns()) is None else None

    def orphan_atimes(self) -> Iterator[FileInfo]:
        """The `-atime` files with no entry. An entry that is a link is not listed, but stock JAX needs its file."""
        listed = (name.removesuffix(ENTRY_SUFFIX) for name in self._all_names)
        for key in self._keys_with_atimes.difference(listed) if self.has_atimes() else ():
            if is_key(key) and not any(os.path.lexists(self._folder.path(name)) for name in entry_names(key)):
                yield from filter(None, [self._folder.stat(key + ATIME_SUFFIX)])

    def abandoned_temporaries(self) -> Iterator[FileInfo]:
        files = self._folder.items(TEMPORARY)
        return (file for file in files if _TEMPORARY_NAME.fullmatch(file.name) and is_settled(file.modified_ns))
