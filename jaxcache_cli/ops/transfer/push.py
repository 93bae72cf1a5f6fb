"""`push`."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import FormatError, MissingError
from ...formats.entry import measure
from ...store.backends.base import RECORDS
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.load_lists import LoadLists
from ...store.local import LocalEntryStore
from ...store.parallel import Progress, each, no_progress, over_connections
from ...store.remote import Remote, alias_id
from . import shortcuts
from .load_lists import lists_for
from .sync import Copy, SyncResult, copy_all


def _is_damaged(cache: EntryStore, entry: Entry) -> bool:
    try:
        measure(cache.reader(entry))
    except (FormatError, MissingError):
        return True
    return False


def push(cache: LocalEntryStore, entries: Sequence[Entry], place: str, progress: Progress) -> SyncResult:
    remote = Remote(place)
    remote.check()
    theirs = {entry.key: entry for entry in remote.entries.scan()}
    remote.listed.keys.update(theirs)
    remote.list_aliases()
    recorded = set(remote.entries.store.names(RECORDS))

    def copy(entry: Entry) -> Copy:
        record = cache.usable_record(entry.key)
        if (
            entry.key in theirs
            and theirs[entry.key].size != entry.size
            and _is_damaged(remote.entries, theirs[entry.key])
        ):
            is_added = remote.upload(entry.key, cache.reader(entry), record, over_damage=True)
            return Copy(is_copied=is_added, is_present=not is_added)
        if entry.key in theirs:
            # An interrupted push may have got no further than the entry.
            if record and entry.key not in recorded:
                remote.entries.add_record(record.unvouched())
            if record and not remote.has_alias(record):
                remote.add_alias(record)
        elif not (record and remote.listed.equivalents(alias_id(record), [])):
            is_added = remote.upload(entry.key, cache.reader(entry), record)
            return Copy(is_copied=is_added, is_present=not is_added)
        return Copy(is_present=True)

    result = copy_all(entries, copy, progress, remote.entries.store.abandon_writes)
    if lists := lists_for(cache, {entry.key for entry in entries}):
        new = lists.keys() - LoadLists(remote.entries.store).every_name()
        over_connections(each(lambda name: remote.add_load_list(name, lists[name])), list(new), no_progress)
    shortcuts.send(cache, (entry.key for entry in entries), remote)
    return result
