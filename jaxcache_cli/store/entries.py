"""A cache in any store: its entries, their records and their pins."""

from __future__ import annotations

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import FormatError, MissingError, NewerFormatError, UnsupportedError
from ..keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, entry_key, entry_names, is_key, module_of
from ..units import SECOND_NS
from .backends.base import ALIASES, FORMAT_FILE, PINS, RECORDS, SETTLE_SECONDS, VERSION, Item, Store

if TYPE_CHECKING:
    from ..formats.entry import Source
    from ..keys.record import Record


class Entry:
    """What a listing knows of an entry. Plain slots, since there may be 100,000."""

    __slots__ = (
        *("key", "name", "size", "modified_ns", "changed_ns", "last_used_ns", "is_use_known", "companion_bytes"),
        *("has_sound_atime", "pinned", "compile_seconds", "codec", "platform"),
    )

    def __init__(self, key: str, name: str, size: int, modified_ns: int, changed_ns: int = 0) -> None:
        self.key = key
        self.name = name
        self.size = size
        self.modified_ns = modified_ns
        self.changed_ns = changed_ns
        self.last_used_ns = modified_ns
        self.is_use_known = False
        """False where `last_used_ns` is only the time of writing."""
        self.has_sound_atime = False
        self.companion_bytes = 0
        """Its `-atime` file and, where they were asked for, its record."""
        self.pinned: bool | None = False
        self.compile_seconds: int | None = None
        self.codec: str | None = None
        self.platform: str | None = None

    @property
    def module(self) -> str:
        return module_of(self.key)

    @property
    def footprint(self) -> int:
        return self.size + self.companion_bytes


class Removal(NamedTuple):
    removed: list[Entry]
    freed_bytes: int
    blocked: str | None = None
    """Why some could not go."""


def is_settled(modified_ns: int) -> bool:
    return abs(time.time_ns() - modified_ns) > SETTLE_SECONDS * SECOND_NS


def add_record_sizes(entries: list[Entry], sizes: dict[str, int]) -> list[Entry]:
    for entry in entries if sizes else ():
        entry.companion_bytes += sizes.pop(entry.key, 0)
    return entries


class EntryStore:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.place = store.place

    @cached_property
    def newer_format(self) -> NewerFormatError | None:
        """Set if a later jaxcache owns `.jaxcache/`. The entries are still JAX's, and can be read."""
        try:
            version = self.store.read(FORMAT_FILE, 32).strip()
        except (MissingError, OSError):
            return None
        is_newer = version.isdigit() and int(version) > VERSION
        return NewerFormatError(f"{self.place}/.jaxcache", int(version), VERSION) if is_newer else None

    def require_known_format(self) -> None:
        if self.newer_format:
            raise self.newer_format

    def keys(self) -> list[str]:
        return [key for key in map(entry_key, self.store.names()) if key]

    def _top_names(self) -> list[str]:
        return self.store.names()

    def names_by_module(self, containing: str = "") -> dict[str, list[str]]:
        """For finding a few among 100,000. The names are cut by length alone, so check each that is used."""
        modules: dict[str, list[str]] = defaultdict(list)
        names = self._top_names()
        for name in [name for name in names if containing in name] if containing else names:
            if name[-6:] == ENTRY_SUFFIX:
                modules[name[:-71]].append(name)
            elif name[-6:] != ATIME_SUFFIX:
                modules[name[:-65]].append(name)
        return modules

    def scan(self, *, with_records: bool = False) -> list[Entry]:
        entries = self._list(with_records and not self.newer_format)
        pins = self.pins()
        if pins or self.newer_format:
            for entry in entries:
                entry.pinned = None if self.newer_format else entry.key in pins
        return entries

    def _list(self, with_records: bool) -> list[Entry]:
        entries = [Entry(key, *item) for item in self.store.items() if (key := entry_key(item.name))]
        return add_record_sizes(
            entries, {item.name: item.size for item in self.store.items(RECORDS)} if with_records else {}
        )

    def find(self, key: str) -> Entry | None:
        entry = next(filter(None, (self._stat(key, name) for name in entry_names(key))), None)
        if entry:
            entry.pinned = None if self.newer_format else self.is_pinned(key)
        return entry

    def _stat(self, key: str, name: str) -> Entry | None:
        return Entry(key, *item) if (item := self.store.stat(name)) else None

    def has(self, key: str) -> bool:
        return any(self.store.stat(name) for name in entry_names(key))

    def source(self, entry: Entry) -> Source:
        return lambda: self.store.stream(entry.name)

    def is_damaged(self, entry: Entry) -> bool:
        """Whether its bytes, as they are now, fail their own checks."""
        from ..formats.container import check_framing
        from ..formats.entry import HEADER_BYTES, decompress_stream, open_plain

        try:
            # With no limit, since the size that it states may be what is damaged.
            for _ in decompress_stream(self.store.stream(entry.name), None):
                pass
            check_framing(open_plain(self.source(entry))[HEADER_BYTES:])
        except (FormatError, UnsupportedError, MissingError) as error:
            return isinstance(error, FormatError)
        return False

    def record(self, key: str) -> Record | None:
        """Raises FormatError for a damaged record, and NewerFormatError for a later one."""
        from ..keys.record import Record

        self.require_known_format()
        try:
            record = Record.decode(self.store.read(f"{RECORDS}/{key}"))
        except MissingError:
            return None
        if record.key != key:
            raise FormatError("the record is of another key")
        return record

    def usable_record(self, key: str) -> Record | None:
        with contextlib.suppress(FormatError, NewerFormatError, OSError):
            return self.record(key)
        return None

    def record_header(self, key: str) -> dict[str, Any] | None:
        from ..keys.record import HEADER_READ_BYTES, read_header

        with contextlib.suppress(MissingError, FormatError, NewerFormatError, OSError):
            return None if self.newer_format else read_header(self.store.read(f"{RECORDS}/{key}", HEADER_READ_BYTES))
        return None

    def pins(self) -> set[str]:
        return set() if self.newer_format else set(self.store.names(PINS))

    def is_pinned(self, key: str) -> bool:
        return self.store.stat(f"{PINS}/{key}") is not None

    def set_pinned(self, key: str, pinned: bool) -> None:
        self.require_known_format()
        if pinned:
            self.store.write(f"{PINS}/{key}", b"")
        else:
            self.store.delete(f"{PINS}/{key}")

    def put(self, key: str, data: bytes | Iterable[bytes], record: Record | None = None) -> None:
        """Create or replace. The record goes first, so that no entry is ever seen without the one it has."""
        if record:
            self.put_record(record)
        self.store.write(key + ENTRY_SUFFIX, data)

    def put_record(self, record: Record) -> None:
        self.store.write(f"{RECORDS}/{record.key}", record.encode())

    def remove(self, entries: Sequence[Entry], cause: str, *, spare: Callable[[Entry], bool] | None = None) -> Removal:
        """`spare` is asked about each entry just before it goes, and may keep it."""
        from concurrent.futures import ThreadPoolExecutor

        def remove_one(entry: Entry) -> int | None:
            if (spare and spare(entry)) or not self.store.delete(entry.name):
                return None
            return entry.size + self.remove_record(entry.key) + self._remove(entry.key + ATIME_SUFFIX)

        with ThreadPoolExecutor(16) as pool:
            freed = list(pool.map(remove_one, entries))
        removed = [entry for entry, size in zip(entries, freed, strict=True) if size is not None]
        return Removal(removed, sum(filter(None, freed)))

    def _remove(self, name: str) -> int:
        item = self.store.stat(name)
        return item.size if item and self.store.delete(name) else 0

    def has_newer_record(self, key: str) -> bool:
        from ..keys.record import is_newer

        try:
            return is_newer(self.store.read(f"{RECORDS}/{key}", 64))
        except MissingError:
            return False

    def remove_record(self, key: str) -> int:
        """Return the bytes freed. A record in a later format stays."""
        return 0 if self.has_newer_record(key) else self._remove(f"{RECORDS}/{key}")

    def orphan_records(self, keys: set[str]) -> Iterator[Item]:
        """Records whose entry is not among `keys`. Stock JAX leaves them behind when it evicts."""
        for name in self.store.names(RECORDS):
            if name not in keys and is_key(name) and not self.has(name):
                item = self.store.stat(f"{RECORDS}/{name}")
                if item and self._is_abandoned(item):
                    yield item

    def _is_abandoned(self, record: Item) -> bool:
        """Its entry may still be on its way up."""
        return is_settled(record.modified_ns)

    def remove_dangling_aliases(self) -> None:
        aliases = self.store.names(ALIASES)
        keys = set(self.keys()) if aliases else set()
        for name in aliases:
            key = name.partition(".")[2]
            if is_key(key) and key not in keys and not self.has(key):
                self.store.delete(f"{ALIASES}/{name}")
