"""Checks entries and their records, in bounded memory."""

from __future__ import annotations

from typing import Literal, NamedTuple

from ...encoding import to_json
from ...errors import FormatError, MissingError, OversizeError, TruncatedError, UnsupportedError
from ...formats import entry as entry_format
from ...formats.container import check_framing
from ...formats.executable import check_structure
from ...keys.record import MAX_RECORD_BYTES, Record, check_record
from ...store.backends.base import RECORDS
from ...store.entries import EntryStore
from ...store.listing import AtimeFault, Entry

ProblemKind = Literal[
    "empty",
    "truncated",
    "undecodable",
    "short-header",
    "unreadable",
    "broken-executable",
    "damaged-record",
    AtimeFault,
    "orphan-atime",
    "abandoned-temporary",
    "partial-copy",
    "load-error",
    "load-crash",
    "load-killed",
    "load-hang",
]

_READ_WHOLE_BYTES = 8 << 20
_SMALL_RECORD_BYTES = 32 << 10
_FAST_PLAIN_BYTES = 16 << 20

_FORMAT_KINDS: dict[type, ProblemKind] = {TruncatedError: "truncated", entry_format.ShortHeaderError: "short-header"}


class Fault(NamedTuple):
    kind: ProblemKind
    message: str


class EntryCheck(NamedTuple):
    """What was found in one entry and its record."""

    has_checksum: bool = True
    damage: Fault | None = None
    not_checked: str | None = None
    """Why its structure, or all of it, could not be checked."""
    record_damage: Fault | None = None


_SOUND = {True: EntryCheck(True), False: EntryCheck(False)}


def _plain(cache: EntryStore, entry: Entry, deep: bool) -> tuple[bool, bytes | memoryview | None]:
    """Whether it has a checksum, and its plain bytes unless there are too many to keep."""
    if entry.size <= _READ_WHOLE_BYTES:
        head = cache.store.read(entry.name, entry.size + 1)
        if plain := entry_format.decompress_small(head, _FAST_PLAIN_BYTES):
            entry_format.check_length(len(plain))
            return entry_format.has_checksum(head), plain
    else:
        head = cache.store.read(entry.name, 32)
    reader = (lambda: [head]) if len(head) == entry.size else cache.reader(entry)
    if deep:
        return entry_format.has_checksum(head), entry_format.open_plain(reader)
    kept: bytearray | None = bytearray()
    for piece in entry_format.decompress_stream(reader()):
        if kept is not None:
            kept += piece
            kept = kept if len(kept) <= _FAST_PLAIN_BYTES else None
    if kept is not None:
        entry_format.check_length(len(kept))
    return entry_format.has_checksum(head), None if kept is None else memoryview(kept)


def _check_entry(cache: EntryStore, entry: Entry, deep: bool) -> EntryCheck | None:
    try:
        has_checksum, plain = _plain(cache, entry, deep)
    except MissingError:
        return None
    except OSError as error:
        return EntryCheck(damage=Fault("unreadable", f"it cannot be read: {error.strerror}"))
    except UnsupportedError as error:
        return EntryCheck(not_checked=str(error))
    except FormatError as error:
        kind = _FORMAT_KINDS.get(type(error), "undecodable") if entry.size else "empty"
        return EntryCheck(damage=Fault(kind, str(error)))
    if plain is None:
        return EntryCheck(has_checksum, not_checked="the structure of a large executable is checked only by --deep")
    try:
        (check_structure if deep else check_framing)(memoryview(plain)[entry_format.HEADER_BYTES :])
    except UnsupportedError as error:
        return EntryCheck(has_checksum, not_checked=str(error))
    except FormatError as error:
        return EntryCheck(has_checksum, Fault("broken-executable", f"its executable is not whole: {error}"))
    return _SOUND[has_checksum]


def _check_record(cache: EntryStore, key: str, deep: bool) -> Fault | None:
    name = f"{RECORDS}/{key}"
    try:
        head = cache.store.read(name, _SMALL_RECORD_BYTES)
        if len(head) == _SMALL_RECORD_BYTES and (file := cache.store.stat(name)) and file.size > MAX_RECORD_BYTES:
            raise OversizeError("the record")
        check_record([head] if len(head) < _SMALL_RECORD_BYTES else cache.store.stream(name))
        # Finding the key in the header's text spares parsing it, which would cost more than all the rest.
        if deep or b'"key":' + to_json(key) not in head:
            record = Record.decode(cache.store.read(name))
            if record.key != key:
                raise FormatError("the record is of another key")
            if record.has_module and not record.proves_key():
                raise FormatError("the record's components do not hash to its key")
    except FormatError as error:
        return Fault("damaged-record", str(error))
    except (MissingError, UnsupportedError, PermissionError):
        pass
    return None


def check(cache: EntryStore, entry: Entry, *, has_record: bool, deep: bool) -> EntryCheck | None:
    """Check an entry and its record. None if it has vanished."""
    checked = _check_entry(cache, entry, deep)
    if checked and has_record and (damage := _check_record(cache, entry.key, deep)):
        return checked._replace(record_damage=damage)
    return checked
