"""Fills in what can be known of entries only by opening them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from ..errors import FormatError, MissingError, UnsupportedError
from ..formats import entry as entry_format
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.parallel import Progress, each, no_progress

if TYPE_CHECKING:
    from ..store.index import RecordFacts

_FIRST_READ = 8192
# The header is in zstd's first block, which is decoded whole and takes up to 128 KiB.
_LONGEST_READ = 132 * 1024
_UNREADABLE = (MissingError, FormatError, UnsupportedError, OSError)

_Head = tuple[int | None, str | None]
"""Compile seconds and codec."""


def _read_heads(cache: EntryStore, entries: Sequence[Entry]) -> list[_Head | None]:
    heads = cache.read_heads([entry.name for entry in entries], _FIRST_READ)
    return [_read_head(cache, entry, head) for entry, head in zip(entries, heads, strict=True)]


def _read_head(cache: EntryStore, entry: Entry, head: bytes) -> _Head | None:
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
        return platform_of(entry_format.open_plain(cache.reader(entry))[entry_format.HEADER_BYTES :]) or ""
    except (FormatError, UnsupportedError):
        return ""
    except _UNREADABLE:
        return None


def fill_details(
    cache: EntryStore,
    entries: Sequence[Entry],
    *,
    with_platform: bool = False,
    is_everything: bool = False,
    progress: Progress = no_progress,
) -> None:
    """Set `compile_seconds`, `codec` and perhaps `platform`. What cannot be read stays None."""
    index = None
    if with_platform or len(entries) >= cache.indexed_from_entries:
        from ..store.index import Index

        index = Index(cache.place)
    unread, learned = index.fill(entries) if index else entries, []
    for entry, head in zip(unread, cache.spread(partial(_read_heads, cache), unread, progress), strict=True):
        if head:
            entry.compile_seconds, entry.codec = head
            learned.append(entry)
    if with_platform:
        unknown = [entry for entry in entries if entry.platform is None and entry.codec]
        platforms = cache.spread(each(partial(_read_platform, cache)), unknown, progress, is_slow=True)
        for entry, platform in zip(unknown, platforms, strict=True):
            entry.platform = platform
        learned += unknown
    if index:
        index.update(learned, entries if is_everything else None)


def fill_platforms(
    cache: EntryStore, entries: Sequence[Entry], recorded: Mapping[str, RecordFacts], progress: Progress = no_progress
) -> None:
    for entry in entries:
        if found := recorded.get(entry.key):
            entry.platform = found.origin.platform
    fill_details(cache, entries, with_platform=True, progress=progress)


def best_seconds(entry: Entry, recorded: Mapping[str, RecordFacts]) -> float | None:
    """The precise compile time where it was recorded. The header has only whole seconds, rounded down."""
    found = recorded.get(entry.key)
    return found.seconds if found and found.seconds is not None else entry.compile_seconds
