"""Checks entries and their records, in bounded memory."""

from __future__ import annotations

import time
from collections.abc import Sequence
from itertools import repeat
from typing import NamedTuple

from ...errors import FormatError, JaxCacheError, MissingError, TruncatedError, UnsupportedError
from ...formats import entry as entry_format
from ...formats.container import check_framing
from ...formats.executable import check_structure
from ...keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, entry_key
from ...keys.record import Record, check_record
from ...store.backends.base import RECORDS
from ...store.entries import Entry, EntryStore
from ...store.local import LocalEntryStore
from ...store.scanning import ATIME_BYTES, parse_atime

_SIFTED_BYTES = 64 << 10
_READ_WHOLE_BYTES = 8 << 20
_SMALL_RECORD_BYTES = 32 << 10
_FAST_PLAIN_BYTES = 16 << 20

Finding = tuple[str, str]
"""A kind and a message."""


class Checked(NamedTuple):
    has_checksum: bool = True
    damage: Finding | None = None
    not_checked: str | None = None
    """Why its structure, or all of it, could not be checked."""
    record_damage: Finding | None = None


_SOUND = {True: Checked(True), False: Checked(False)}


def _plain(cache: EntryStore, entry: Entry, deep: bool) -> tuple[bool, bytes | memoryview | None]:
    """Whether it has a checksum, and its plain bytes unless there are too many to keep."""
    if entry.size <= _READ_WHOLE_BYTES:
        head = cache.store.read(entry.name, entry.size + 1)
        if plain := entry_format.decompress_small(head, _FAST_PLAIN_BYTES):
            entry_format.check_length(len(plain))
            return entry_format.has_checksum(head), plain
    else:
        head = cache.store.read(entry.name, 32)
    source = (lambda: [head]) if len(head) == entry.size else cache.source(entry)
    if deep:
        return entry_format.has_checksum(head), entry_format.open_plain(source)
    kept: bytearray | None = bytearray()
    for piece in entry_format.decompress_stream(source()):
        if kept is not None:
            kept += piece
            kept = kept if len(kept) <= _FAST_PLAIN_BYTES else None
    if kept is not None:
        entry_format.check_length(len(kept))
    return entry_format.has_checksum(head), None if kept is None else memoryview(kept)


def _check_entry(cache: EntryStore, entry: Entry, deep: bool) -> Checked | None:
    try:
        has_checksum, plain = _plain(cache, entry, deep)
    except MissingError:
        return None
    except OSError as error:
        return Checked(damage=("unreadable", f"it cannot be read: {error.strerror}"))
    except UnsupportedError as error:
        return Checked(not_checked=str(error))
    except FormatError as error:
        kinds = {TruncatedError: "truncated" if entry.size else "empty", entry_format.ShortHeaderError: "short-header"}
        return Checked(damage=(kinds.get(type(error), "undecodable"), str(error)))
    if plain is None:
        return Checked(has_checksum, not_checked="the structure of a large executable is checked only by --deep")
    try:
        (check_structure if deep else check_framing)(memoryview(plain)[entry_format.HEADER_BYTES :])
    except UnsupportedError as error:
        return Checked(has_checksum, not_checked=str(error))
    except FormatError as error:
        return Checked(has_checksum, ("broken-executable", f"its executable is not whole: {error}"))
    return _SOUND[has_checksum]


def _check_record(cache: EntryStore, key: str, deep: bool) -> Finding | None:
    name = f"{RECORDS}/{key}"
    try:
        head = cache.store.read(name, _SMALL_RECORD_BYTES)
        check_record([head] if len(head) < _SMALL_RECORD_BYTES else cache.store.stream(name))
        if deep:
            record = Record.decode(cache.store.read(name))
            if record.key != key or (record.has_module and not record.proves_key()):
                raise FormatError("the record's components do not hash to its key")
    except FormatError as error:
        return "damaged-record", str(error)
    except (MissingError, UnsupportedError, PermissionError):
        pass
    return None


def check(cache: EntryStore, entry: Entry, *, has_record: bool, deep: bool) -> Checked | None:
    """None if it has vanished."""
    checked = _check_entry(cache, entry, deep)
    if checked and has_record and (damage := _check_record(cache, entry.key, deep)):
        return checked._replace(record_damage=damage)
    return checked


def sift(cache: LocalEntryStore, names: Sequence[str], *, needs_atime: bool) -> tuple[list[bool], list[str]]:
    """Pass the small entries that are plainly sound, without the overhead that would be most of their cost.

    Return whether each of those has a checksum, and the other names, which are for `check` to judge.
    """
    keys, doubtful = [], []
    for name in names:
        if name.endswith(ENTRY_SUFFIX) and (key := entry_key(name)):
            keys.append(key)
        else:
            doubtful.append(name)
    read, now_ns = cache.folder.read_each, time.time_ns()
    entries = read("", [key + ENTRY_SUFFIX for key in keys], _SIFTED_BYTES)
    records = repeat(None) if cache.newer_format else read(RECORDS, keys, _SIFTED_BYTES)
    atimes = read("", [key + ATIME_SUFFIX for key in keys], ATIME_BYTES + 1) if needs_atime else repeat(None)
    checksums = []
    for key, data, record, atime in zip(keys, entries, records, atimes, strict=False):
        if data and _is_plainly_sound(data, record) and (not needs_atime or parse_atime(atime or b"", now_ns)):
            checksums.append(entry_format.has_checksum(data))
        else:
            doubtful.append(key + ENTRY_SUFFIX)
    return checksums, doubtful


def _is_plainly_sound(data: bytes, record: bytes | None) -> bool:
    if len(data) == _SIFTED_BYTES or not (plain := entry_format.decompress_small(data, _FAST_PLAIN_BYTES)):
        return False
    try:
        entry_format.check_length(len(plain))
        check_framing(memoryview(plain)[entry_format.HEADER_BYTES :])
        if record is not None:
            check_record([record])
    except JaxCacheError:
        return False
    return record is None or len(record) < _SIFTED_BYTES
