"""`verify --seal`: gives entries the checksum that stock JAX leaves out."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ...errors import FormatError, MissingError, UnsupportedError
from ...formats import entry as entry_format
from ...store.backends.folder import FolderStore
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.local import LOCK_PATIENCE_SECONDS
from ...store.locks import stock_lock
from ...store.parallel import Progress, each


def _seal(cache: EntryStore, folder: FolderStore, entry: Entry) -> bool:
    try:
        sealed = entry_format.transcode(cache.reader(entry), entry_format.ZSTD)
        with folder.staged(sealed) as staged, stock_lock(folder, LOCK_PATIENCE_SECONDS) as held:
            # Under the lock, so that an entry which JAX has just evicted does not come back without its -atime.
            status = folder.status(entry.name)
            if not held or status is None or (status.st_size, status.st_mtime_ns) != (entry.size, entry.modified_ns):
                return False
            os.utime(staged, ns=(status.st_atime_ns, status.st_mtime_ns))
            folder.publish(staged, entry.name)
    except (MissingError, FormatError, UnsupportedError):
        return False
    return True


def seal(cache: EntryStore, entries: Sequence[Entry], progress: Progress) -> int:
    """Only for entries that passed a deep check: a checksum over damage would make it look sound for good."""
    cache.require_known_format()
    folder = cache.require_folder("--seal")
    return sum(cache.spread(each(lambda entry: _seal(cache, folder, entry)), entries, progress, is_slow=True))
