"""Indexes that save opening entries and records twice. A row counts only while its file has the same size and times."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec

from ..clock import time
from ..errors import MissingError, OversizeError
from ..keys.variants import Kinship
from ..projects import Project
from ..units import SECOND_NS
from .listing import Entry
from .user import PerCacheStore

T = TypeVar("T")

_FILE, _RECORDS_FILE = "index-3", "records-1"
_CHECKSUM_BYTES = 4
_MAX_BYTES = 160_000_000
"""Room for over a million entries."""


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def _load(store: PerCacheStore, name: str, kind: type[T]) -> T | None:
    with contextlib.suppress(MissingError, OversizeError, OSError, msgspec.DecodeError, MemoryError):
        data = memoryview(store.read_within(name, _MAX_BYTES))
        if _checksum(data[_CHECKSUM_BYTES:]) == data[:_CHECKSUM_BYTES]:
            return msgspec.msgpack.decode(data[_CHECKSUM_BYTES:], type=kind)
    return None


def _save(store: PerCacheStore, name: str, value: object) -> None:
    # msgpack cannot hold a path that is not UTF-8.
    with contextlib.suppress(OSError, UnicodeEncodeError):
        data = msgspec.msgpack.encode(value)
        store.write(name, [_checksum(data), data])


def _is_stable(changed_ns: int, now_ns: int) -> bool:
    """Whether a file is too old to change again within the same tick of its clock, and look the same."""
    return now_ns - changed_ns > (SECOND_NS // 20 if changed_ns % SECOND_NS else 2 * SECOND_NS)


class _IndexRow(msgspec.Struct, array_like=True, gc=False):
    size: int
    modified_ns: int
    changed_ns: int
    compile_seconds: int | None
    codec: str | None
    platform: str | None
    """The platform's name, or empty if it was looked for and not found."""


class Index:
    """What the first bytes of each entry say."""

    def __init__(self, cache_place: str) -> None:
        self._store, self._opened_ns = PerCacheStore(cache_place), time.time_ns()
        self._rows = _load(self._store, _FILE, dict[str, _IndexRow]) or {}

    def fill(self, entries: Iterable[Entry]) -> list[Entry]:
        """Fill in the entries' details, and return those that it does not know."""
        unknown = []
        for entry in entries:
            row = self._rows.get(entry.name)
            if (
                row
                and row.size == entry.size
                and (row.modified_ns, row.changed_ns) == (entry.modified_ns, entry.changed_ns)
            ):
                entry.compile_seconds, entry.codec = row.compile_seconds, row.codec
                entry.platform = entry.platform or row.platform
            else:
                unknown.append(entry)
        return unknown

    def update(self, learned: Sequence[Entry], everything: Sequence[Entry] | None) -> None:
        """Save what was learned. Given `everything` that the cache holds, drop the rows of what is gone."""
        has_stale_rows = everything is not None and len(self._rows) > len(everything)
        if not learned and not has_stale_rows:
            return
        rows = self._rows
        if rows and everything is not None:
            rows = {entry.name: rows[entry.name] for entry in everything if entry.name in rows}
        for e in learned:
            # A name that is not UTF-8 is not printable either.
            if _is_stable(e.changed_ns or e.modified_ns, self._opened_ns) and e.name.isprintable():
                rows[e.name] = _IndexRow(e.size, e.modified_ns, e.changed_ns, e.compile_seconds, e.codec, e.platform)
        _save(self._store, _FILE, rows)


class RecordOrigin(msgspec.Struct, array_like=True, frozen=True, cache_hash=True, gc=False):
    """The part of a record's facts that many share."""

    jaxlib: str
    platform: str
    function: str
    source: str | None
    is_jaxs_own: bool
    """Whether it is one of JAX's small operations."""
    project: Project | None
    """The project that compiled it, which an earlier release did not note."""
    users_file: str | None
    """The program's file that defines or calls the function."""


class RecordFacts(msgspec.Struct, gc=False):
    """What listing and choosing need from an entry's record."""

    origin: RecordOrigin
    stamp: int
    seconds: float | None
    kinship: Kinship
    code_version: bytes | None = None
    """It takes the whole record, so it is None until somebody has needed it."""

    @property
    def jaxlib(self) -> str:
        return self.origin.jaxlib


_RecordRow = tuple[str, int, float | None, Kinship, bytes | None]


def load_record_index(cache_place: str, stamps: Mapping[str, int]) -> dict[str, RecordFacts]:
    """What each record says, by key, for those whose stamps are still the same."""
    groups = _load(PerCacheStore(cache_place), _RECORDS_FILE, list[tuple[RecordOrigin, msgspec.Raw]])
    known: dict[str, RecordFacts] = {}
    decoder = msgspec.msgpack.Decoder(list[_RecordRow])
    for origin, rows in groups or ():
        known |= {row[0]: RecordFacts(origin, *row[1:]) for row in decoder.decode(rows) if stamps.get(row[0]) == row[1]}
    return known


def save_record_index(cache_place: str, recorded: Mapping[str, RecordFacts]) -> None:
    groups: dict[RecordOrigin, list[_RecordRow]] = {}
    for key, each in recorded.items():
        groups.setdefault(each.origin, []).append((key, each.stamp, each.seconds, each.kinship, each.code_version))
    _save(PerCacheStore(cache_place), _RECORDS_FILE, list(groups.items()))
