"""An index that saves opening entries twice. A row counts only while its file has the same size and times."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Sequence

import msgspec

from ..clock import time
from ..errors import MissingError, OversizeError
from ..units import SECOND_NS
from .listing import Entry
from .user import PerCacheStore

_FILE = "index-3"
_CHECKSUM_BYTES = 4
_MAX_BYTES = 160_000_000
"""Room for over a million entries."""


class _IndexRow(msgspec.Struct, array_like=True, gc=False):
    size: int
    modified_ns: int
    changed_ns: int
    compile_seconds: int | None
    codec: str | None
    platform: str | None
    """The platform's name, or empty if it was looked for and not found."""


def _checksum(data: bytes | memoryview) -> bytes:
    return zlib.crc32(data).to_bytes(_CHECKSUM_BYTES, "little")


def _is_stable(entry: Entry, now_ns: int) -> bool:
    """Whether its file is too old to change again within the same tick of its clock, and look the same."""
    changed_ns = entry.changed_ns or entry.modified_ns
    return now_ns - changed_ns > (SECOND_NS // 20 if changed_ns % SECOND_NS else 2 * SECOND_NS)


class Index:
    def __init__(self, cache_place: str) -> None:
        self._store, self._opened_ns = PerCacheStore(cache_place), time.time_ns()
        self._rows: dict[str, _IndexRow] = {}
        with contextlib.suppress(MissingError, OversizeError, OSError, msgspec.DecodeError, MemoryError):
            data = memoryview(self._store.read_within(_FILE, _MAX_BYTES))
            if _checksum(data[_CHECKSUM_BYTES:]) == data[:_CHECKSUM_BYTES]:
                self._rows = msgspec.msgpack.decode(data[_CHECKSUM_BYTES:], type=dict[str, _IndexRow])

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
        # A name that is not UTF-8 is not printable either, and msgpack could not hold it.
        for e in (e for e in learned if _is_stable(e, self._opened_ns) and e.name.isprintable()):
            rows[e.name] = _IndexRow(e.size, e.modified_ns, e.changed_ns, e.compile_seconds, e.codec, e.platform)
        data = msgspec.msgpack.encode(rows)
        with contextlib.suppress(OSError):
            self._store.write(_FILE, [_checksum(data), data])
