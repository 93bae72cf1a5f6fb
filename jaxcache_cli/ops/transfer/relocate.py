"""`relocate`: gives a cache's entries the keys for another path or codec."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from ...errors import FormatError, JaxCacheError, MissingError, UnsupportedError
from ...keys.rekey import Destination
from ...store.listing import Entry
from ...store.local import LocalEntryStore
from ...store.parallel import Progress
from ...store.sidecars import KINDS
from .importing import EntryImporter, Rekeying, Skipped, plan_rekeying


@dataclass
class RelocateResult:
    rekeyed: int = 0
    unchanged: int = 0
    """How many have the right key already, or a new key that is there already."""
    removed: int = 0
    skipped: list[Skipped] = field(default_factory=list)


def _carry_over(cache: LocalEntryStore, old: Entry, key: str) -> None:
    if old.pinned:
        cache.set_pinned(key, True)
    if (new := cache.find(key)) and new.last_used_ns < old.last_used_ns:
        cache.note_use(key, old.last_used_ns)


def _is_other_build(cache: LocalEntryStore, planned: Rekeying) -> bool:
    there = cache.record_header(planned.key)
    builds = there and there["build"], planned.record and planned.record.header["build"]
    return all(builds) and builds[0] != builds[1]


def relocate(
    cache: LocalEntryStore, destination: Destination, *, move: bool, dry_run: bool, progress: Progress
) -> RelocateResult:
    """Rekey every entry. Old keys go only after all the new ones are in place, so an interruption loses nothing."""
    result, made = RelocateResult(), set[str]()
    superseded: list[Entry] = []
    # Where several old keys lead to one new key, it gets the latest use among them.
    entries = sorted(cache.scan(), key=lambda entry: -entry.last_used_ns)
    keys = {entry.key for entry in entries}
    sidecars = {kind: kind(cache.store).to_import(keys) for kind in KINDS if kind.holds_keys}
    with contextlib.closing(EntryImporter(cache, destination, sidecars)) as importer:
        for done, entry in enumerate(entries, 1):
            progress(done, len(entries))
            planned = plan_rekeying(entry.key, cache.usable_record(entry.key), destination)
            try:
                if planned.obstacle:
                    raise UnsupportedError(planned.obstacle)
                codec = destination.codec if planned.key in made else importer.codec_here(planned.key)
                if codec not in (None, destination.codec) and not move:
                    raise UnsupportedError(f"its key holds {codec} bytes, which only --move replaces")
                if codec and move and _is_other_build(cache, planned):
                    raise UnsupportedError("its new key holds the entry of another build of jaxlib")
                if codec != destination.codec and not dry_run:
                    importer.add(planned, entry.name, cache.reader(entry), entry.last_used_ns)
            except (FormatError, UnsupportedError, MissingError) as error:
                result.skipped.append(Skipped(entry.key, str(error)))
                continue
            made.add(planned.key)
            importer.note_new_key(entry.key, planned)
            result.rekeyed += codec != destination.codec
            result.unchanged += codec == destination.codec
            if not dry_run and planned.key != entry.key:
                _carry_over(cache, entry, planned.key)
            superseded += [entry] if move and planned.key != entry.key else []
    result.removed = len(superseded)
    if not dry_run:
        importer.add_sidecars()
        removal = cache.remove(superseded, "moved")
        for entry in (entry for entry in removal.removed if entry.pinned):
            cache.set_pinned(entry.key, False)
        if removal.blocked:
            raise JaxCacheError(
                f"the new keys are in place, but some old ones stayed: {removal.blocked}. Run it again."
            )
    return result
