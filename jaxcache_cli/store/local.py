"""A cache in a folder, which stock JAX and other users may be using at the same time."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..errors import MissingError, from_os_error
from ..keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, entry_key, entry_names, is_key
from ..units import SECOND_NS
from .base import RECORDS, Item
from .entries import Entry, EntryStore, Removal, add_record_sizes
from .folder import SAFE_OPEN, FolderStore
from .forking import beside
from .locks import STOCK_LOCK, stock_lock
from .own_reads import OwnReads

if TYPE_CHECKING:
    from ..keys.record import Record

ATIME_BYTES = 8
LOCK_PATIENCE_SECONDS = 15.0

_BATCH_SECONDS = 0.1
# filelock polls every 50 ms, so a shorter pause would let us take the lock back before JAX sees it free.
_PAUSE_BETWEEN_BATCHES = 0.06
# Some file systems set the access time a moment after the last write.
_COPY_SLACK_NS = SECOND_NS // 50
_FUTURE_SLACK_NS = 86400 * SECOND_NS


def parse_atime(content: bytes, now_ns: int) -> int | None:
    used_ns = int.from_bytes(content, "little")
    return used_ns if len(content) == ATIME_BYTES and used_ns < now_ns + _FUTURE_SLACK_NS else None


class Staged(NamedTuple):
    size: int
    """The bytes that it will add."""
    publish: Callable[[], None]


class LocalEntryStore(EntryStore):
    def __init__(self, place: str) -> None:
        self.folder = FolderStore(place)
        super().__init__(self.folder)
        self._own_reads = OwnReads(place)
        self.folder.on_access_time_moved = self._own_reads.note

    def is_writable(self) -> bool:
        return os.access(self.place, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids)

    def has_stock_cap(self) -> bool:
        """Whether a stock JAX with a size cap has used this directory."""
        return self.folder.status(STOCK_LOCK) is not None

    @contextlib.contextmanager
    def _opened(self, folder: str = "") -> Iterator[int]:
        """Names resolve faster from a descriptor than from a path."""
        descriptor = os.open(self.folder.path(folder), os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _top_names(self) -> list[str]:
        try:
            return os.listdir(self.place)
        except FileNotFoundError:
            return []

    def split_names(self) -> tuple[list[str], set[str]]:
        """The names that may be entries', and those of the `-atime` files."""
        names = self._top_names()
        atimes = {name for name in names if name.endswith(ATIME_SUFFIX)}
        return [name for name in names if name not in atimes] if atimes else names, atimes

    def describe(self, names: list[str], atime_names: set[str]) -> list[Entry]:
        """The entries among `names`, without their pins."""
        with contextlib.suppress(FileNotFoundError), self._opened() as root:

            def read_atimes() -> list[bytes]:
                wanted = (name.removesuffix(ENTRY_SUFFIX) + ATIME_SUFFIX for name in names)
                return [_read_atime(root, name) if name in atime_names else b"" for name in wanted]

            with beside(read_atimes, min(len(names), len(atime_names))) as atimes:
                entries = self._read_statuses(root, names)
                if atime_names:
                    _apply_atimes(entries, atimes())
            return [entry for entry in entries if entry]
        return []

    def _list(self, with_records: bool) -> list[Entry]:
        names, atime_names = self.split_names()
        if not with_records:
            return self.describe(names, atime_names)
        with beside(self._record_sizes, len(names)) as record_sizes:
            return add_record_sizes(self.describe(names, atime_names), record_sizes())

    def _stat(self, key: str, name: str) -> Entry | None:
        return next(iter(self.describe([name], {key + ATIME_SUFFIX})), None)

    def _read_statuses(self, root: int, names: list[str]) -> list[Entry | None]:
        """The inner loop of every listing. It gives None for each name that is not an entry's."""
        entries: list[Entry | None] = []
        own_reads = self._own_reads.load()
        for name in names:
            try:
                status = os.lstat(name, dir_fd=root) if (key := entry_key(name)) else None
            except OSError:
                status = None
            if not key or status is None or not stat.S_ISREG(status.st_mode):
                entries.append(None)
                continue
            entries.append(entry := Entry(key, name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
            accessed_ns = status.st_atime_ns
            if own_reads and (noted := own_reads.get(name)) and noted[1] == accessed_ns:
                accessed_ns = noted[0]
            # An uncapped stock JAX leaves no other trace of a hit.
            if accessed_ns > entry.modified_ns + _COPY_SLACK_NS:
                entry.last_used_ns, entry.is_use_known = accessed_ns, True
        return entries

    def _record_sizes(self) -> dict[str, int]:
        sizes = {}
        if names := self.folder.names(RECORDS):
            with contextlib.suppress(FileNotFoundError), self._opened(RECORDS) as records:
                for name in names:
                    try:
                        sizes[name] = os.lstat(name, dir_fd=records).st_size
                    except FileNotFoundError:
                        continue
        return sizes

    def _is_abandoned(self, record: Item) -> bool:
        """A put publishes its record and its entry within microseconds, and a hit rewrites a lost record."""
        return True

    def load(self, key: str) -> bytes | None:
        """Read an entry in order to use it. Takes no lock, and follows a link as stock JAX does."""
        for name in entry_names(key):
            try:
                descriptor = os.open(self.folder.path(name), os.O_RDONLY | os.O_NONBLOCK)
            except (FileNotFoundError, NotADirectoryError):
                continue
            try:
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    with open(descriptor, "rb", buffering=0, closefd=False) as file:
                        return file.read()
            finally:
                os.close(descriptor)
        return None

    def note_use(self, key: str, used_ns: int | None = None) -> None:
        name, content = key + ATIME_SUFFIX, (time.time_ns() if used_ns is None else used_ns).to_bytes(8, "little")
        try:
            try:
                descriptor = os.open(self.folder.path(name), os.O_WRONLY | SAFE_OPEN)
            except FileNotFoundError:
                descriptor = self.folder.create(name, os.O_WRONLY)
        except OSError:
            # Another user's file, or a link: take its place.
            self.folder.write(name, content)
            return
        try:
            # In place and without truncating, so that a reader never finds it empty.
            os.pwrite(descriptor, content, 0)
        finally:
            os.close(descriptor)

    def put(self, key: str, data: bytes | Iterable[bytes], record: Record | None = None) -> None:
        with self.staging(key, data, record) as staged:
            staged.publish()

    @contextlib.contextmanager
    def staging(
        self,
        key: str,
        data: bytes | Iterable[bytes],
        record: Record | None,
        *,
        name: str | None = None,
        used_ns: int | None = None,
    ) -> Iterator[Staged]:
        """Do the slow writing now, and leave a quick step that makes it visible."""
        encoded = record.encode() if record else b""
        with contextlib.ExitStack() as stack:
            staged_entry = stack.enter_context(self.folder.staged(data))
            staged_record = stack.enter_context(self.folder.staged(encoded)) if record else None

            def publish() -> None:
                if staged_record:
                    self.folder.publish(staged_record, f"{RECORDS}/{key}")
                else:
                    self.remove_record(key)  # It would describe another compilation.
                # A capped stock JAX fails on an entry with no `-atime`.
                self.note_use(key, used_ns)
                self.folder.publish(staged_entry, name or key + ENTRY_SUFFIX)
                if self.folder.status(key + ATIME_SUFFIX) is None:
                    self.note_use(key, used_ns)  # Somebody removed the key's last entry just now.

            yield Staged(os.stat(staged_entry).st_size + len(encoded) + ATIME_BYTES, publish)

    def remove(
        self,
        entries: Sequence[Entry],
        cause: str,
        *,
        spare: Callable[[Entry], bool] | None = None,
        patience: float = LOCK_PATIENCE_SECONDS,
    ) -> Removal:
        from .history import History

        removed: list[Entry] = []
        freed, blocked, pending = 0, None, list(reversed(entries))
        try:
            while pending:
                with stock_lock(self.folder, patience) as held:
                    if not held:
                        return Removal(removed, freed, f"another process holds {self.folder.path(STOCK_LOCK)}")
                    deadline = time.monotonic() + _BATCH_SECONDS
                    while pending and time.monotonic() < deadline:
                        entry = pending.pop()
                        try:
                            if not (spare and spare(entry)) and (size := self._remove_entry(entry)) is not None:
                                removed.append(entry)
                                freed += size
                        except OSError as error:
                            blocked = str(from_os_error(error, f"remove {self.folder.path(entry.name)}"))
                if pending and self.has_stock_cap():
                    time.sleep(_PAUSE_BETWEEN_BATCHES)
        finally:
            History(self.folder).note_removed([entry.key for entry in removed], cause)
        return Removal(removed, freed, blocked)

    def _remove_entry(self, entry: Entry) -> int | None:
        item = self.folder.stat(entry.name)
        if item is None or not self.folder.delete(entry.name):
            return None
        if self.has(entry.key):
            return item.size  # It has both spellings, or was written again just now.
        freed = item.size + self._remove(entry.key + ATIME_SUFFIX) + self.remove_record(entry.key)
        if self.has(entry.key):
            self.note_use(entry.key)
        return freed

    def was_used_or_pinned_since(self, listed: Entry) -> bool:
        now = self.find(listed.key)
        return now is not None and (bool(now.pinned) or now.last_used_ns > listed.last_used_ns)

    def orphan_atimes(self, names: Iterable[str], atime_names: set[str]) -> Iterator[Item]:
        """An entry that is a link is not ours to list, but stock JAX still needs its `-atime`."""
        for name in atime_names.difference([name.removesuffix(ENTRY_SUFFIX) + ATIME_SUFFIX for name in names]):
            key = name.removesuffix(ATIME_SUFFIX)
            if is_key(key) and not any(os.path.lexists(self.folder.path(entry)) for entry in entry_names(key)):
                yield from filter(None, [self.folder.stat(name)])

    def atime_content(self, key: str) -> bytes | None:
        try:
            return self.folder.read(key + ATIME_SUFFIX, 64)
        except MissingError:
            return None


def _apply_atimes(entries: list[Entry | None], contents: list[bytes]) -> None:
    now_ns = time.time_ns()
    for entry, content in zip(entries, contents, strict=True):
        if entry and content:
            entry.companion_bytes = len(content)
            # It outranks the time of writing, which a copy of the directory resets, but not a later read.
            if (used_ns := parse_atime(content, now_ns)) is not None:
                if not entry.is_use_known or used_ns > entry.last_used_ns:
                    entry.last_used_ns = used_ns
                entry.is_use_known = entry.has_sound_atime = True


def _read_atime(root: int, name: str) -> bytes:
    try:
        descriptor = os.open(name, os.O_RDONLY | SAFE_OPEN, dir_fd=root)
    except OSError:
        return b""
    try:
        return os.read(descriptor, 64)
    except OSError:
        return b""
    finally:
        os.close(descriptor)
