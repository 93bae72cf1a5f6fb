"""`verify --seal`: gives entries the checksum that stock JAX leaves out."""

from __future__ import annotations

import os

from ...errors import FormatError, MissingError, UnsupportedError
from ...formats import entry as entry_format
from ...store.entries import Entry
from ...store.local import LOCK_PATIENCE_SECONDS, LocalEntryStore
from ...store.locks import stock_lock
from ...store.parallel import Progress, map_items
from .verify import Verification


def _seal(cache: LocalEntryStore, entry: Entry) -> bool:
    try:
        sealed = entry_format.transcode(cache.source(entry), entry_format.ZSTD)
        with cache.folder.staged(sealed) as staged, stock_lock(cache.folder, LOCK_PATIENCE_SECONDS) as held:
            # Under the lock, so that an entry which JAX has just evicted does not come back without its -atime.
            status = cache.folder.status(entry.name)
            if not held or status is None or (status.st_size, status.st_mtime_ns) != (entry.size, entry.modified_ns):
                return False
            os.utime(staged, ns=(status.st_atime_ns, status.st_mtime_ns))
            cache.folder.publish(staged, entry.name)
    except (MissingError, FormatError, UnsupportedError):
        return False
    return True


def seal(cache: LocalEntryStore, verification: Verification, progress: Progress) -> None:
    """Call this after a deep check: a checksum over damage would make it look sound for good."""
    cache.require_known_format()
    unsealed = [entry for entry, checked in verification.sound if not checked.has_checksum]
    sealed = sum(map_items(lambda entry: _seal(cache, entry), unsealed, is_slow=True, progress=progress))
    verification.result.sealed = sealed
    verification.result.without_checksum -= sealed
