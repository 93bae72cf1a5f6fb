"""Fills in what can be known of entries only by opening them, through an index that saves doing it twice.

The index is only an accelerator. Each row is checked against its file's size and times, and read again if they differ.
"""

from __future__ import annotations

import contextlib
import marshal
import time
from collections.abc import Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

from ..errors import FormatError, MissingError, UnsupportedError
from ..formats import entry as entry_format
from ..settings import is_url
from ..store.entries import Entry, EntryStore
from ..store.local import LocalEntryStore
from ..store.parallel import Progress, map_batches, map_items, no_progress
from ..store.user.folder import CompanionStore
from ..units import SECOND_NS

_INDEX = "index-2"
_FIRST_READ = 8192
# The header is in zstd's first block, which is decoded whole and takes up to 128 KiB.
_LONGEST_READ = 132 * 1024
_MIN_INDEXED = 64
_UNREADABLE = (MissingError, FormatError, UnsupportedError, OSError)

Header = tuple[int | None, str | None]
"""Compile seconds and codec."""
Row = tuple[int, int, int, int | None, str | None, str | None]
"""Size, two times, then compile seconds, codec and platform. A platform of "" was looked for and not found."""


class Recorded(NamedTuple):
    jaxlib: str
    platform: str
    seconds: float | None


def _load(store: CompanionStore) -> dict[str, Any]:
    with contextlib.suppress(MissingError, OSError, EOFError, ValueError, TypeError, MemoryError):
        import zlib

        data = store.read(_INDEX)
        if zlib.crc32(memoryview(data)[4:]) == int.from_bytes(data[:4], "little"):
            rows: dict[str, Any] = marshal.loads(memoryview(data)[4:])
            return rows
    return {}


def _save(store: CompanionStore, rows: dict[str, Row]) -> None:
    import zlib

    data = marshal.dumps(rows, 2)
    with contextlib.suppress(OSError):
        store.write(_INDEX, [zlib.crc32(data).to_bytes(4, "little"), data])


def _read_headers(cache: EntryStore, entries: Sequence[Entry]) -> list[Header | None]:
    names = [entry.name for entry in entries]
    heads = cache.folder.read_each("", names, _FIRST_READ) if isinstance(cache, LocalEntryStore) else repeat(None)
    return [_read_header(cache, entry, head) for entry, head in zip(entries, heads, strict=False)]


def _read_header(cache: EntryStore, entry: Entry, head: bytes | None) -> Header | None:
    try:
        head = head or cache.store.read(entry.name, _FIRST_READ)
        seconds = entry_format.peek_compile_seconds(head)
        if seconds is None and len(head) == _FIRST_READ:
            seconds = entry_format.peek_compile_seconds(cache.store.read(entry.name, _LONGEST_READ))
    except _UNREADABLE:
        return None
    return seconds, entry_format.codec_of(head)


def _read_platform(cache: EntryStore, entry: Entry) -> str | None:
    from ..formats.executable import platform_of

    try:
        return platform_of(entry_format.open_plain(cache.source(entry))[entry_format.HEADER_BYTES :]) or ""
    except (FormatError, UnsupportedError):
        return ""
    except _UNREADABLE:
        return None


def _is_stable(entry: Entry, now_ns: int) -> bool:
    """A file could change again within the tick of its clock, and look the same."""
    changed_ns = entry.changed_ns or entry.modified_ns
    return now_ns - changed_ns > (SECOND_NS // 20 if changed_ns % SECOND_NS else 2 * SECOND_NS)


def fill_details(
    cache: EntryStore,
    entries: Sequence[Entry],
    *,
    with_platform: bool = False,
    is_everything: bool = False,
    progress: Progress = no_progress,
) -> None:
    """Set `compile_seconds`, `codec` and perhaps `platform`. What cannot be read stays None."""
    is_remote, now_ns = is_url(cache.place), time.time_ns()
    is_indexed = with_platform or is_remote or len(entries) >= _MIN_INDEXED
    store = CompanionStore(cache.place)
    rows = _load(store) if is_indexed else {}
    unread = []
    for entry in entries:
        row = rows.get(entry.name)
        if row and row[0] == entry.size and row[1] == entry.modified_ns and row[2] == entry.changed_ns:
            entry.compile_seconds, entry.codec = row[3], row[4]
            entry.platform = entry.platform or row[5]
        else:
            unread.append(entry)
    learned = []
    headers = map_batches(partial(_read_headers, cache), unread, is_remote=is_remote, progress=progress)
    for entry, header in zip(unread, headers, strict=True):
        if header:
            entry.compile_seconds, entry.codec = header
            learned.append(entry)
    if with_platform:
        unknown = [entry for entry in entries if entry.platform is None and entry.codec]
        platforms = map_items(
            lambda e: _read_platform(cache, e), unknown, is_remote=is_remote, is_slow=True, progress=progress
        )
        for entry, platform in zip(unknown, platforms, strict=True):
            entry.platform = platform
        learned += unknown
    if is_indexed and (learned or (is_everything and len(rows) > len(entries))):
        if is_everything:
            rows = {entry.name: rows[entry.name] for entry in entries if entry.name in rows} if rows else {}
        for e in learned:
            if _is_stable(e, now_ns):
                rows[e.name] = e.size, e.modified_ns, e.changed_ns, e.compile_seconds, e.codec, e.platform
        _save(store, rows)


def read_recorded(cache: EntryStore, entries: Sequence[Entry]) -> dict[str, Recorded]:
    """By key, for those that have a record."""
    from ..store.backends.base import RECORDS

    def read(key: str) -> Recorded | None:
        header = cache.record_header(key)
        return Recorded(header["jaxlib"], header["platform"], header["seconds"]) if header else None

    keys = [entry.key for entry in entries]
    if len(keys) >= _MIN_INDEXED:
        keys = list(set(cache.store.names(RECORDS)).intersection(keys))
    found = map_items(read, keys, is_remote=is_url(cache.place))
    return {key: recorded for key, recorded in zip(keys, found, strict=True) if recorded}


def fill_platforms(
    cache: EntryStore, entries: Sequence[Entry], recorded: dict[str, Recorded], progress: Progress = no_progress
) -> None:
    for entry in entries:
        if found := recorded.get(entry.key):
            entry.platform = found.platform
    fill_details(cache, entries, with_platform=True, progress=progress)


def best_seconds(entry: Entry, recorded: dict[str, Recorded]) -> float | None:
    """The precise compile time where it was recorded. The header has only whole seconds, rounded down."""
    found = recorded.get(entry.key)
    return found.seconds if found and found.seconds is not None else entry.compile_seconds
