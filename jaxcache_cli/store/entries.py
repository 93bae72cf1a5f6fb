"""A cache in any store: its entries, their records and their pins."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..advice import for_cache
from ..debug import swallowing
from ..errors import (
    BlockedError,
    FormatError,
    JaxCacheError,
    MissingError,
    NewerFormatError,
    RefusedError,
    UnsupportedError,
)
from ..formats.options import AUTOTUNE_FOLDER, KERNEL_CACHE_FILE
from ..keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, entry_key, entry_names, is_key, module_of
from .backends.base import ALIASES, FORMAT_FILE, PINS, RECORDS, TEMPORARY, VERSION, FileInfo, Store
from .backends.folder import FolderStore
from .listing import Entry, Listing, entry_of, is_settled
from .parallel import Progress, R, T, Work, meanwhile, no_progress, over_connections

if TYPE_CHECKING:
    from ..formats.entry import Reader
    from ..keys.fields import Header
    from ..keys.record import Record


RemovalCause = Literal["prune", "cap", "corrupt", "replaced", "moved"]


_PROBE_SUFFIX = ".probe"


def _build_of(record: Record | None) -> object:
    """The build of jaxlib, with whatever else shaped the entry and is not in its key."""
    if record and (inputs := record.header.get("inputs")):
        return record.header["build"], inputs
    return record.header["build"] if record else None


class Removal(NamedTuple):
    removed: list[Entry]
    freed_bytes: int
    blocked: str | None = None
    """Why some could not go."""


class SizedScan(NamedTuple):
    """The entries with their records' sizes counted in, and the names of the records that matched none."""

    entries: list[Entry]
    unmatched_records: list[str]


class EntryStore:
    """A cache in a store. `LocalEntryStore` overrides what a folder does differently, so no caller has to ask."""

    indexed_from_entries = 0
    """The fewest entries for which loading an index is quicker than opening them."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.place = store.place

    @cached_property
    def _format_mark(self) -> bytes | None:
        with swallowing(OSError), contextlib.suppress(MissingError):
            return self.store.read(FORMAT_FILE, 32)
        return None

    @cached_property
    def newer_format(self) -> NewerFormatError | None:
        """The error, if a later jaxcache owns `.jaxcache/`. The entries are still JAX's, and can be read."""
        version = (self._format_mark or b"").strip()
        is_newer = version.isdigit() and int(version) > VERSION
        return NewerFormatError(f"{self.place}/.jaxcache", int(version), VERSION) if is_newer else None

    def require_known_format(self) -> None:
        if self.newer_format:
            raise self.newer_format

    def own_folder(self) -> FolderStore | None:
        """The folder where journals, locks and files with owners can be kept. A bucket has none."""
        return None

    def require_folder(self, what: str) -> FolderStore:
        if (folder := self.own_folder()) is None:
            raise JaxCacheError(
                f"{what} needs a local directory, and {self.place} is a URL. `jaxcache pull URL --dir DIR` makes one."
            )
        return folder

    def mark_format(self) -> None:
        if self._format_mark is None:
            self.store.write_new(FORMAT_FILE, b"%d\n" % VERSION)

    def is_writable(self) -> bool:
        """Whether it may be. A bucket says no only when it is tried."""
        return True

    def has_stock_cap(self) -> bool:
        """Whether a stock JAX with a size cap has been here."""
        return False

    def spread(
        self, work: Work[T, R], items: Sequence[T], progress: Progress = no_progress, *, is_slow: bool = False
    ) -> list[R]:
        """Do work that reads from here, in parallel. `is_slow` is for work that decodes whole entries."""
        return over_connections(work, items, progress)

    def read_heads(self, names: Sequence[str], limit: int) -> Iterable[bytes]:
        """The first bytes of many files, quickly. It gives none for those that have to be read one by one."""
        return [b""] * len(names)

    def listing(self) -> Listing:
        return Listing(self.store)

    def keys(self) -> list[str]:
        return [key for key in map(entry_key, self.store.names()) if key]

    def names_by_module(self, containing: str = "") -> dict[str, list[str]]:
        """File names by module, for finding a few among 100,000. They are not checked, so check each that is used."""
        modules: dict[str, list[str]] = defaultdict(list)
        for name in self.listing().names():
            if containing in name:
                modules[module_of(name.removesuffix(ENTRY_SUFFIX))].append(name)
        return modules

    def scan(self, *, listing: Listing | None = None) -> list[Entry]:
        entries, pins = (listing or self.listing()).entries(), self.pins()
        if pins or self.newer_format:
            for entry in entries:
                entry.pinned = None if self.newer_format else entry.key in pins
        return entries

    def survey(self) -> SizedScan:
        """Scan the entries, and add each record's size to its entry's footprint."""
        listing = self.listing()
        with meanwhile(lambda: list(listing.records()), listing.known_size()) as records:
            entries = self.scan(listing=listing)
            return SizedScan(entries, self.match_records(entries, records))

    def match_records(
        self, entries: Sequence[Entry], records: Callable[[], Iterable[tuple[str, int, int]]]
    ) -> list[str]:
        """Stamp the entries and add their records' sizes, once. Return the names of the records that matched none."""
        by_key, unmatched = {entry.key: entry for entry in entries}, []
        for entry in entries:
            entry.record_stamp = 0
        for name, size, changed_ns in () if self.newer_format else records():
            if found := by_key.get(name):
                found.companion_bytes += size
                found.record_stamp = changed_ns + size
            else:
                unmatched.append(name)
        return unmatched

    def find(self, key: str) -> Entry | None:
        entry = next(filter(None, (self._stat(key, name) for name in entry_names(key))), None)
        if entry:
            entry.pinned = None if self.newer_format else self.is_pinned(key)
        return entry

    def _stat(self, key: str, name: str) -> Entry | None:
        return entry_of(key, file) if (file := self.store.stat(name)) else None

    def has(self, key: str) -> bool:
        return any(self.store.stat(name) for name in entry_names(key))

    def reader(self, entry: Entry) -> Reader:
        return lambda: self.store.stream(entry.name)

    def is_finished(self, entry: Entry) -> bool:
        """Whether its writer is done. If not, it may be cut short and yet not damaged."""
        return True

    def note_shared_use(self, key: str, *, is_read_only: bool) -> None:
        """Note that another machine has used an entry. A bucket keeps no such time."""

    def is_wanted_again(self, listed: Entry, *, is_use_enough: bool) -> bool:
        """Whether it has been pinned or used since it was listed. In a bucket that is not worth a round trip."""
        return False

    def is_damaged(self, entry: Entry) -> bool:
        """Whether its bytes, as they are now, fail their own checks."""
        from ..formats.container import check_framing
        from ..formats.entry import HEADER_BYTES, decompress_stream, open_plain

        try:
            # With no limit, since the size that it states may be what is damaged.
            for _ in decompress_stream(self.store.stream(entry.name), None):
                pass
            check_framing(open_plain(self.reader(entry))[HEADER_BYTES:])
        except (FormatError, UnsupportedError, MissingError) as error:
            return isinstance(error, FormatError)
        return False

    def record(self, key: str) -> Record | None:
        """The key's record. Raises FormatError for a damaged one, and NewerFormatError for a later one."""
        from ..keys.record import MAX_RECORD_BYTES, Record

        self.require_known_format()
        try:
            record = Record.decode(self.store.read_within(f"{RECORDS}/{key}", MAX_RECORD_BYTES))
        except MissingError:
            return None
        if record.key != key:
            raise FormatError("the record is of another key")
        return record

    def usable_record(self, key: str) -> Record | None:
        with swallowing(FormatError, NewerFormatError, OSError):
            return self.record(key)
        return None

    def record_header(self, key: str) -> Header | None:
        from ..keys.record import HEADER_READ_BYTES, read_header

        with swallowing(FormatError, NewerFormatError, OSError), contextlib.suppress(MissingError):
            return None if self.newer_format else read_header(self.store.read(f"{RECORDS}/{key}", HEADER_READ_BYTES))
        return None

    def pins(self) -> set[str]:
        return set() if self.newer_format else set(self.store.names(PINS))

    def is_pinned(self, key: str) -> bool:
        return self.store.stat(f"{PINS}/{key}") is not None

    def set_pinned(self, key: str, pinned: bool) -> None:
        self.require_known_format()
        if pinned:
            self.store.write_new(f"{PINS}/{key}", b"")
        else:
            self.store.delete(f"{PINS}/{key}")

    def add(self, key: str, data: bytes | Iterable[bytes], record: Record | None) -> bool:
        """Store an entry with its record. False if the key has an entry already.

        The record goes first, and claims the key for its build. So whoever's entry gets there, the record is true.
        """
        if record and self.store.stat(key + ENTRY_SUFFIX):
            return False
        if not (record and self.add_record(record)):
            self._settle_claim(key, record)
        return self.store.write_new(key + ENTRY_SUFFIX, data)

    def add_record(self, record: Record) -> bool:
        return self.store.write_new(f"{RECORDS}/{record.key}", record.encode())

    def _settle_claim(self, key: str, ours: Record | None) -> None:
        """Deal with a record that has no entry, which is of an upload that is under way or was cut off."""
        name = f"{RECORDS}/{key}"
        try:
            theirs = self.record(key)
        except FormatError:
            if ours:
                with swallowing(RefusedError):  # Nobody believes a damaged record.
                    self.store.write(name, ours.unvouched().encode())
            return
        if theirs is None or _build_of(theirs) in (None, _build_of(ours)) or self.store.stat(key + ENTRY_SUFFIX):
            return
        if (item := self.store.stat(name)) and not self._is_abandoned(item):
            raise BlockedError("an upload that may be another build's has just begun. Try again in five minutes")
        try:
            # Their entry may come yet, and a record that names no build is true of either.
            self.store.write(name, (ours or theirs).unvouched().encode())
        except RefusedError:
            raise self._blocked_by("another build's record", "prune --max-size 100%") from None

    def make_way(self, key: str, record: Record | None) -> None:
        """Remove a damaged entry, for the one that `record` describes."""
        try:
            self.store.delete(key + ENTRY_SUFFIX)
            if _build_of(self.usable_record(key)) != _build_of(record):
                self.remove_record(key)
        except RefusedError:
            raise self._blocked_by("a damaged entry", "verify --fix") from None

    def _blocked_by(self, what: str, command: str) -> BlockedError:
        advice = for_cache(f"With some that may, run `jaxcache {command}`", self.place)
        return BlockedError(f"{what} is in its place, and these credentials may not delete. {advice}")

    def remove(
        self, entries: Sequence[Entry], cause: RemovalCause, *, spare: Callable[[Entry], bool] | None = None
    ) -> Removal:
        """Remove entries with their records. `spare` is asked about each just before it goes, and may keep it."""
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
        """Remove a record, and return the bytes freed. A record in a later format stays."""
        return 0 if self.has_newer_record(key) else self._remove(f"{RECORDS}/{key}")

    def orphan_records(self, scan: SizedScan) -> Iterator[FileInfo]:
        """Records with no entry. Stock JAX leaves them behind when it evicts."""
        for name in scan.unmatched_records:
            if is_key(name) and not self.has(name):
                item = self.store.stat(f"{RECORDS}/{name}")
                if item and self._is_abandoned(item):
                    yield item

    def removable_records(self, scan: SizedScan) -> list[FileInfo]:
        """The orphans that any prune removes."""
        return [record for record in self.orphan_records(scan) if not self.has_newer_record(record.name)]

    def _is_abandoned(self, record: FileInfo) -> bool:
        """Whether a record is too old for its entry to be still on its way up."""
        return is_settled(record.modified_ns)

    def xla_cache_bytes(self) -> int:
        """What XLA's own caches take, beside JAX's."""
        kernels = self.store.stat(KERNEL_CACHE_FILE)
        return (kernels.size if kernels else 0) + (self.total_bytes(AUTOTUNE_FOLDER) or 0)

    def total_bytes(self, folder: str = "") -> int | None:
        """The total length of the files, whoever wrote them. None if a folder cannot be read."""
        with swallowing(OSError):
            return self.store.bytes_under(folder)
        return None

    def probe_writing(self) -> bool:
        """Raise unless a file can be made. False if it cannot be deleted again."""
        name = f"{TEMPORARY}/{os.urandom(8).hex()}{_PROBE_SUFFIX}"
        self.store.write_new(name, b"")
        try:
            self.store.delete(name)
        except RefusedError:
            return False
        return True

    def remove_leftovers(self) -> None:
        """Remove old probes, and the `-atime` files and the aliases whose entries are gone."""
        for file in self.store.items(TEMPORARY):
            if file.name.endswith(_PROBE_SUFFIX) and is_settled(file.modified_ns):
                self.store.delete(f"{TEMPORARY}/{file.name}")
        for file in self.listing().orphan_atimes():
            if is_settled(file.modified_ns):
                with contextlib.suppress(OSError):
                    self.store.delete(file.name)
        aliases = self.store.names(ALIASES)
        keys = set(self.keys()) if aliases else set()
        for name in aliases:
            key = name.partition(".")[2]
            if is_key(key) and key not in keys and not self.has(key):
                self.store.delete(f"{ALIASES}/{name}")
