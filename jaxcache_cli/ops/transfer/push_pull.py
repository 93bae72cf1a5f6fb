"""`push` and `pull`: copy many entries at once, to and from another store."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import BlockedError, FormatError, MissingError, UnsupportedError
from ...formats.entry import ZLIB, Reader, codec_of, measure
from ...keys.record import Record
from ...keys.rekey import Destination
from ...store.backends.base import CHUNK_BYTES, RECORDS
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.local import LocalEntryStore
from ...store.parallel import Progress, each, over_connections
from ...store.remote import Remote, alias_id
from ...store.sidecars import KINDS, Kind
from .importing import EntryImporter, Skipped, plan_rekeying


@dataclass
class SyncResult:
    copied: int = 0
    copied_bytes: int = 0
    skipped: int = 0
    """How many were there already, or are damaged."""
    already_present: int = 0
    rekeyed: int = 0
    problems: list[Skipped] = field(default_factory=list)


class _Outcome(NamedTuple):
    """How copying one entry went."""

    is_copied: bool = False
    is_present: bool = False
    is_rekeyed: bool = False
    problem: str | None = None


def _copy_all(
    entries: Sequence[Entry],
    copy: Callable[[Entry], _Outcome],
    progress: Progress,
    abandon: Callable[[], None] = lambda: None,
) -> SyncResult:
    failures: list[Exception] = []

    def attempt(entry: Entry) -> _Outcome:
        try:
            return copy(entry)
        except (BlockedError, FormatError, UnsupportedError, MissingError) as error:
            return _Outcome(problem=f"not copied: {error}")
        except Exception as error:
            failures.append(error)
            abandon()
            raise failures[0] from failures[0].__cause__  # The others come of abandoning.

    result = SyncResult()
    outcomes = over_connections(each(attempt), entries, progress, abandon)
    for entry, outcome in zip(entries, outcomes, strict=True):
        result.copied += outcome.is_copied
        result.copied_bytes += entry.size * outcome.is_copied
        result.skipped += not outcome.is_copied
        result.already_present += outcome.is_present
        result.rekeyed += outcome.is_rekeyed
        result.problems += [Skipped(entry.key, outcome.problem)] if outcome.problem else []
    return result


def _is_damaged(cache: EntryStore, entry: Entry) -> bool:
    try:
        measure(cache.reader(entry))
    except (FormatError, MissingError):
        return True
    return False


def _stands_in(remote: EntryStore, theirs: Entry, cache: EntryStore, ours: Entry, record: Record) -> bool:
    """Whether the remote's entry under an equivalent key serves every program that ours would."""
    header = remote.record_header(theirs.key)
    if not header or any(header.get(field) != record.header.get(field) for field in ("build", "inputs")):
        return False
    if theirs.size == ours.size:
        return True
    # Every Python reads zlib, but not zstd.
    codecs = ZLIB, codec_of(cache.store.read(ours.name, 32))
    return not _is_damaged(remote, theirs) and codec_of(remote.store.read(theirs.name, 32)) in codecs


def _push_sidecars(kind: Kind, cache: EntryStore, keys: set[str], remote: Remote) -> None:
    files, theirs = kind(cache.store).to_export(keys), kind(remote.entries.store)
    if files and (new := files.keys() - theirs.every_name()):
        remote.mark_format()
        over_connections(each(lambda name: theirs.add(name, files[name])), list(new))


def push(cache: LocalEntryStore, entries: Sequence[Entry], place: str, progress: Progress) -> SyncResult:
    remote = Remote(place)
    remote.check()
    theirs = {entry.key: entry for entry in remote.entries.scan()}
    remote.listed.keys.update(theirs)
    remote.list_aliases()
    recorded = set(remote.entries.store.names(RECORDS))

    def has_equivalent(entry: Entry, record: Record) -> bool:
        # Only among those that were there before, or the order of the uploads would decide what is sent.
        others = filter(None, map(theirs.get, remote.listed.equivalents(alias_id(record), [])))
        return any(_stands_in(remote.entries, other, cache, entry, record) for other in others)

    def copy(entry: Entry) -> _Outcome:
        record = cache.usable_record(entry.key)
        old = theirs.get(entry.key)
        is_damaged = old is not None and old.size != entry.size and _is_damaged(remote.entries, old)
        if old and not is_damaged:
            # An interrupted push may have got no further than the entry.
            if record and entry.key not in recorded:
                remote.entries.add_record(record.unvouched())
            if record and not remote.has_alias(record):
                remote.add_alias(record)
        elif is_damaged or not (record and has_equivalent(entry, record)):
            is_added = remote.upload(entry.key, cache.reader(entry), record, over_damage=is_damaged)
            return _Outcome(is_copied=is_added, is_present=not is_added)
        return _Outcome(is_present=True)

    result = _copy_all(entries, copy, progress, remote.entries.store.abandon_writes)
    for kind in KINDS:
        _push_sidecars(kind, cache, {entry.key for entry in entries}, remote)
    return result


@contextlib.contextmanager
def _downloaded(remote: EntryStore, entry: Entry) -> Iterator[Reader]:
    """Yield a reader of a local copy, since importing reads an entry more than once."""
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
    keys = {entry.key for entry in entries}
    sidecars = {kind: kind(remote.store).to_import(keys) for kind in KINDS}
    cache.folder.make_folder()
    with contextlib.closing(EntryImporter(cache, destination, sidecars)) as importer:

        def copy(entry: Entry) -> _Outcome:
            record = remote.usable_record(entry.key) if entry.key in recorded else None
            planned = plan_rekeying(entry.key, record, destination)
            importer.note_new_key(entry.key, planned)
            problem = planned.obstacle and f"not rekeyed: {planned.obstacle}"
            if importer.is_present(planned):
                return _Outcome(is_present=True, problem=problem)
            with _downloaded(remote, entry) as reader:
                importer.add(planned, entry.name, reader)
            return _Outcome(is_copied=True, is_rekeyed=planned.key != entry.key, problem=problem)

        result = _copy_all(entries, copy, progress)
    importer.add_sidecars()
    return result
