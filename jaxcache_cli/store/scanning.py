"""Lists the entries of a folder, with the time at which each was last used."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Iterable, Iterator

from ..keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, entry_key, entry_names, is_key
from ..units import SECOND_NS
from .backends.base import RECORDS, Item
from .backends.folder import FolderStore
from .entries import Entry, add_record_sizes
from .forking import beside
from .user.own_reads import OwnReads

ATIME_BYTES = 8

# Some file systems set the access time a moment after the last write.
_COPY_SLACK_NS = SECOND_NS // 50
_FUTURE_SLACK_NS = 86400 * SECOND_NS

_Status = tuple[int, int, int, int]
"""A file's size, and when it was modified, changed and accessed."""


def parse_atime(content: bytes, now_ns: int) -> int | None:
    used_ns = int.from_bytes(content, "little")
    return used_ns if len(content) == ATIME_BYTES and used_ns < now_ns + _FUTURE_SLACK_NS else None


class Scanner:
    def __init__(self, folder: FolderStore) -> None:
        self._folder = folder
        self._own_reads = OwnReads(folder.place)
        folder.on_access_time_moved = self._own_reads.note

    def names(self) -> list[str]:
        try:
            return os.listdir(self._folder.place)
        except FileNotFoundError:
            return []

    def split_names(self) -> tuple[list[str], set[str]]:
        """The names that may be entries', and those of the `-atime` files."""
        names = self.names()
        atimes = {name for name in names if name.endswith(ATIME_SUFFIX)}
        return [name for name in names if name not in atimes] if atimes else names, atimes

    def entries(self, *, with_records: bool) -> list[Entry]:
        names, atime_names = self.split_names()
        if not with_records:
            return self.describe(names, atime_names)
        with beside(self._record_sizes, len(names)) as record_sizes:
            return add_record_sizes(self.describe(names, atime_names), record_sizes())

    def describe(self, names: list[str], atime_names: set[str]) -> list[Entry]:
        """The entries among `names`, without their pins."""

        def read_atimes() -> list[bytes | None]:
            wanted = [name.removesuffix(ENTRY_SUFFIX) + ATIME_SUFFIX for name in names]
            contents = self._folder.read_each("", filter(atime_names.__contains__, wanted), 64, unseen=False)
            return [next(contents) if name in atime_names else None for name in wanted]

        # The second core reads the `-atime` files or, if there are none, the larger part of the statuses.
        ours = len(names) if atime_names else len(names) * 2 // 5
        with contextlib.suppress(FileNotFoundError), self._folder.opened() as root:
            with (
                beside(read_atimes, min(len(names), len(atime_names))) as atimes,
                beside(lambda: _read_statuses(root, names[ours:]), len(names) - ours) as other_statuses,
            ):
                own_reads = self._own_reads.load()
                entries = _entries(names[:ours], _read_statuses(root, names[:ours]), own_reads)
                entries += _entries(names[ours:], other_statuses(), own_reads)
                if atime_names:
                    _apply_atimes(entries, atimes())
            return [entry for entry in entries if entry]
        return []

    def _record_sizes(self) -> dict[str, int]:
        sizes = {}
        if names := self._folder.names(RECORDS):
            with contextlib.suppress(FileNotFoundError), self._folder.opened(RECORDS) as records:
                for name in names:
                    try:
                        sizes[name] = os.lstat(name, dir_fd=records).st_size
                    except FileNotFoundError:
                        continue
        return sizes

    def orphan_atimes(self, names: Iterable[str], atime_names: set[str]) -> Iterator[Item]:
        """An entry that is a link is not ours to list, but stock JAX still needs its `-atime`."""
        for name in atime_names.difference([name.removesuffix(ENTRY_SUFFIX) + ATIME_SUFFIX for name in names]):
            key = name.removesuffix(ATIME_SUFFIX)
            if is_key(key) and not any(os.path.lexists(self._folder.path(entry)) for entry in entry_names(key)):
                yield from filter(None, [self._folder.stat(name)])


def _read_statuses(root: int, names: list[str]) -> list[_Status | None]:
    """The inner loop of every listing. It gives None for each name that is not an entry's."""
    statuses: list[_Status | None] = []
    for name in names:
        try:
            status = os.lstat(name, dir_fd=root) if entry_key(name) else None
        except OSError:
            status = None
        if status and stat.S_ISREG(status.st_mode):
            statuses.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_atime_ns))
        else:
            statuses.append(None)
    return statuses


def _entries(
    names: list[str], statuses: list[_Status | None], own_reads: dict[str, tuple[int, int]]
) -> list[Entry | None]:
    entries: list[Entry | None] = []
    for name, status in zip(names, statuses, strict=True):
        if status is None:
            entries.append(None)
            continue
        size, modified_ns, changed_ns, accessed_ns = status
        entries.append(entry := Entry(name.removesuffix(ENTRY_SUFFIX), name, size, modified_ns, changed_ns))
        if own_reads and (noted := own_reads.get(name)) and noted[1] == accessed_ns:
            accessed_ns = noted[0]
        # An uncapped stock JAX leaves no other trace of a hit.
        if accessed_ns > modified_ns + _COPY_SLACK_NS:
            entry.last_used_ns, entry.is_use_known = accessed_ns, True
    return entries


def _apply_atimes(entries: list[Entry | None], contents: list[bytes | None]) -> None:
    now_ns = time.time_ns()
    for entry, content in zip(entries, contents, strict=True):
        if entry and content:
            entry.companion_bytes = len(content)
            # It outranks the time of writing, which a copy of the directory resets, but not a later read.
            if (used_ns := parse_atime(content, now_ns)) is not None:
                if not entry.is_use_known or used_ns > entry.last_used_ns:
                    entry.last_used_ns = used_ns
                entry.is_use_known = entry.has_sound_atime = True
