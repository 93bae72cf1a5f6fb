"""A cache in a folder, which stock JAX and other users may be using at the same time."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..clock import time
from ..debug import log_swallowed
from ..errors import from_os_error
from ..keys.names import ATIME_SUFFIX, ENTRY_SUFFIX, entry_names
from .backends.base import RECORDS, FileInfo
from .backends.folder import SAFE_OPEN, FolderStore
from .entries import EntryStore, Removal, RemovalCause
from .listing import ATIME_BYTES, Entry, FolderListing, is_settled
from .locks import STOCK_LOCK, stock_lock
from .parallel import Progress, R, T, Work, no_progress, over_cores
from .user import OwnReads

if TYPE_CHECKING:
    from ..keys.record import Record

LOCK_TIMEOUT_SECONDS = 15.0

_PUT_TIMEOUT_SECONDS = 0.5
_BATCH_SECONDS = 0.1
# filelock polls every 50 ms, so a shorter pause would let us take the lock back before JAX sees it free.
_PAUSE_BETWEEN_BATCHES = 0.06


class Staged(NamedTuple):
    size: int
    """The bytes that it will add."""
    publish: Callable[[], None]


class LocalEntryStore(EntryStore):
    indexed_from_entries = 64

    def __init__(self, place: str) -> None:
        self.folder = FolderStore(place)
        super().__init__(self.folder)
        self.own_reads = OwnReads(place)
        self.folder.on_access_time_moved = self.own_reads.note

    def own_folder(self) -> FolderStore:
        return self.folder

    def mark_format(self) -> None:
        """Do nothing: the folder writes the mark as it makes `.jaxcache/`."""

    def is_writable(self) -> bool:
        return os.access(self.place, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids)

    def has_stock_cap(self) -> bool:
        return self.folder.status(STOCK_LOCK) is not None

    def spread(
        self, work: Work[T, R], items: Sequence[T], progress: Progress = no_progress, *, is_slow: bool = False
    ) -> list[R]:
        return over_cores(work, items, progress, is_slow=is_slow)

    def read_heads(self, names: Sequence[str], limit: int) -> Iterable[bytes]:
        return self.folder.read_each(names, limit)

    def listing(self) -> FolderListing:
        return FolderListing(self.folder, self.own_reads)

    def _stat(self, key: str, name: str) -> Entry | None:
        return next(iter(self.listing().describe([name], {key})), None)

    def is_finished(self, entry: Entry) -> bool:
        """Whether it is too old to be still being written, which stock JAX does in place."""
        return is_settled(entry.modified_ns)

    def _is_abandoned(self, record: FileInfo) -> bool:
        """True: a put publishes its record and its entry within microseconds, and a hit rewrites a lost record."""
        return True

    def note_shared_use(self, key: str, *, is_read_only: bool) -> None:
        if is_read_only or not self.is_writable():
            self.load(key, 1)  # All that a reader may do is move the file's access time.
        else:
            self.note_use(key)

    def load(self, key: str, limit: int = -1) -> bytes | None:
        """Read an entry in order to use it. Takes no lock, and follows a link as stock JAX does."""
        for name in entry_names(key):
            try:
                descriptor = os.open(self.folder.path(name), os.O_RDONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                    continue
                raise
            try:
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    with open(descriptor, "rb", buffering=0, closefd=False) as file:
                        return file.read(limit)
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
        except OSError as error:
            log_swallowed(error)
            # Another user's file, or a link: take its place.
            self.folder.write(name, content)
            return
        try:
            # In place and without truncating, so that a reader never finds it empty.
            os.pwrite(descriptor, content, 0)
        finally:
            os.close(descriptor)

    def add(self, key: str, data: bytes | Iterable[bytes], record: Record | None) -> bool:
        if self.folder.status(key + ENTRY_SUFFIX):
            return False
        self.put(key, data, record)
        return True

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
                # An `-atime` that is here already may be about to go, with the entry that is being removed.
                is_contested = self.folder.status(key + ATIME_SUFFIX) is not None
                with stock_lock(self.folder, _PUT_TIMEOUT_SECONDS) if is_contested else contextlib.nullcontext():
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
        cause: RemovalCause,
        *,
        spare: Callable[[Entry], bool] | None = None,
        timeout: float = LOCK_TIMEOUT_SECONDS,
    ) -> Removal:
        from .history import History

        removed: list[Entry] = []
        freed, blocked, pending = 0, None, list(reversed(entries))
        try:
            while pending:
                with stock_lock(self.folder, timeout) as held:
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

    def is_wanted_again(self, listed: Entry, *, is_use_enough: bool) -> bool:
        if not is_use_enough:
            return self.is_pinned(listed.key)
        now = self.find(listed.key)
        return now is not None and (bool(now.pinned) or now.last_used_ns > listed.last_used_ns)
