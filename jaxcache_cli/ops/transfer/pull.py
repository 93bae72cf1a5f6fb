"""`pull`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Sequence

from ...formats.entry import Reader
from ...keys.rekey import Destination
from ...store.backends.base import CHUNK_BYTES, RECORDS
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.load_lists import LoadLists
from ...store.local import LocalEntryStore
from ...store.parallel import Progress
from . import shortcuts
from .adopt import Adopter, plan_rekeying
from .load_lists import ListAdopter
from .sync import Copy, SyncResult, copy_all


@contextlib.contextmanager
def _downloaded(remote: EntryStore, entry: Entry) -> Iterator[Reader]:
    """Adopting reads an entry more than once, and the network should be asked only once."""
    with tempfile.SpooledTemporaryFile(2 * CHUNK_BYTES) as spool:
        for chunk in remote.store.stream(entry.name):
            spool.write(chunk)

        def reader() -> Iterator[bytes]:
            spool.seek(0)
            while chunk := spool.read(CHUNK_BYTES):
                yield chunk

        yield reader


def pull(
    remote: EntryStore, entries: Sequence[Entry], cache: LocalEntryStore, destination: Destination, progress: Progress
) -> SyncResult:
    remote.require_known_format()
    recorded = set(remote.store.names(RECORDS))
    lists = ListAdopter(LoadLists(remote.store).every(), destination)
    cache.folder.make_folder()
    with contextlib.closing(Adopter(cache, destination)) as adopter:

        def copy(entry: Entry) -> Copy:
            planned = plan_rekeying(
                entry.key, remote.usable_record(entry.key) if entry.key in recorded else None, destination
            )
            lists.note(entry.key, planned)
            problem = planned.obstacle and f"not rekeyed: {planned.obstacle}"
            codec = adopter.codec_here(planned.key)
            if codec and (planned.obstacle or codec == destination.codec):
                return Copy(is_present=True, problem=problem)
            with _downloaded(remote, entry) as reader:
                adopter.adopt(planned, entry.name, reader)
            return Copy(is_copied=True, is_rekeyed=planned.key != entry.key, problem=problem)

        result = copy_all(entries, copy, progress)
    lists.deliver(cache)
    shortcuts.deliver(shortcuts.shortcuts_for(remote, (entry.key for entry in entries)), cache)
    return result
