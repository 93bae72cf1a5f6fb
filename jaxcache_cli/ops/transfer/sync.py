"""`push` and `pull`."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import FormatError, MissingError, UnsupportedError
from ...formats.entry import Source, measure
from ...keys.rekey import Target
from ...store.backends.base import CHUNK_BYTES, RECORDS
from ...store.entries import Entry, EntryStore
from ...store.local import LocalEntryStore
from ...store.parallel import Progress, map_items
from ...store.remote import Remote, alias_id
from .adopt import Adopter, Skipped, plan


@dataclass
class SyncResult:
    copied: int = 0
    copied_bytes: int = 0
    skipped: int = 0
    """Those that were there already, or are damaged."""
    already_present: int = 0
    rekeyed: int = 0
    problems: list[Skipped] = field(default_factory=list)


class _Copy(NamedTuple):
    is_copied: bool = False
    is_present: bool = False
    is_rekeyed: bool = False
    problem: str | None = None


def _copy_all(entries: Sequence[Entry], copy: Callable[[Entry], _Copy], progress: Progress) -> SyncResult:
    def attempt(entry: Entry) -> _Copy:
        try:
            return copy(entry)
        except (FormatError, UnsupportedError, MissingError) as error:
            return _Copy(problem=f"not copied: {error}")

    result = SyncResult()
    outcomes = map_items(attempt, entries, is_remote=True, progress=progress)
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
        measure(cache.source(entry))
    except (FormatError, MissingError):
        return True
    return False


def push(cache: LocalEntryStore, entries: Sequence[Entry], place: str, progress: Progress) -> SyncResult:
    remote = Remote(place)
    remote.check()
    theirs = {entry.key: entry for entry in remote.entries.scan()}
    remote.keys.update(theirs)
    remote.list_aliases()
    recorded = set(remote.entries.store.names(RECORDS))

    def copy(entry: Entry) -> _Copy:
        record = cache.usable_record(entry.key)
        if (
            entry.key in theirs
            and theirs[entry.key].size != entry.size
            and _is_damaged(remote.entries, theirs[entry.key])
        ):
            remote.upload(entry.key, cache.source(entry), record)
            return _Copy(is_copied=True)
        if entry.key in theirs:
            # An interrupted push may have got no further than the entry.
            if record and not remote.has_alias(record):
                if entry.key not in recorded:
                    remote.entries.put_record(record.with_header(build=None))
                remote.add_alias(record)
        elif not (record and remote.listed_equivalents(alias_id(record), [])):
            remote.upload(entry.key, cache.source(entry), record)
            return _Copy(is_copied=True)
        return _Copy(is_present=True)

    return _copy_all(entries, copy, progress)


@contextlib.contextmanager
def _downloaded(remote: EntryStore, entry: Entry) -> Iterator[Source]:
    """Adopting reads an entry more than once, and the network should be asked only once."""
    with tempfile.SpooledTemporaryFile(2 * CHUNK_BYTES) as spool:
        for chunk in remote.store.stream(entry.name):
            spool.write(chunk)

        def source() -> Iterator[bytes]:
            spool.seek(0)
            while chunk := spool.read(CHUNK_BYTES):
                yield chunk

        yield source


def pull(
    remote: EntryStore, entries: Sequence[Entry], cache: LocalEntryStore, target: Target, progress: Progress
) -> SyncResult:
    remote.require_known_format()
    recorded = set(remote.store.names(RECORDS))
    cache.folder.make_folder()
    with contextlib.closing(Adopter(cache, target)) as adopter:

        def copy(entry: Entry) -> _Copy:
            planned = plan(entry.key, remote.usable_record(entry.key) if entry.key in recorded else None, target)
            problem = planned.obstacle and f"not rekeyed: {planned.obstacle}"
            codec = adopter.codec_here(planned.key)
            if codec and (planned.obstacle or codec == target.codec):
                return _Copy(is_present=True, problem=problem)
            with _downloaded(remote, entry) as source:
                adopter.adopt(planned, entry.name, source)
            return _Copy(is_copied=True, is_rekeyed=planned.key != entry.key, problem=problem)

        return _copy_all(entries, copy, progress)
