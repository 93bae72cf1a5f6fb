"""`pack`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from ...errors import FormatError, MissingError, UnsupportedError
from ...formats import entry as entry_format
from ...store.bundle import ENTRIES, RECORDS, BundleWriter
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.parallel import Progress
from ..files import replacing
from .adopt import NO_RECORD, Skipped
from .load_lists import lists_for
from .shortcuts import shortcuts_for


@dataclass
class BundleResult:
    entries: int = 0
    rekeyed: int = 0
    already_present: int = 0
    problems: list[Skipped] = field(default_factory=list)
    """What was left out, or kept its old key."""


def pack(
    cache: EntryStore, entries: Sequence[Entry], path: str, *, recipes_only: bool, progress: Progress
) -> BundleResult:
    cache.require_known_format()
    result, ordered = BundleResult(), sorted({e.key: e for e in entries}.values(), key=attrgetter("key"))
    with replacing(path) as file:
        pinned = [entry.key for entry in ordered if entry.pinned]
        lists = {} if recipes_only else lists_for(cache, {entry.key for entry in ordered})
        shortcuts = {} if recipes_only else shortcuts_for(cache, (entry.key for entry in ordered))
        writer = BundleWriter(file, recipes_only=recipes_only, pinned=pinned, lists=lists, shortcuts=shortcuts)
        for done, entry in enumerate(ordered, 1):
            record = cache.usable_record(entry.key)
            try:
                if not recipes_only:
                    entry_format.measure(cache.reader(entry))
                elif record is None or not record.has_module:
                    raise UnsupportedError("its module was too large to record" if record else NO_RECORD)
            except (FormatError, UnsupportedError, MissingError) as error:
                result.problems.append(Skipped(entry.key, str(error)))
                continue
            if record:
                writer.add_bytes(RECORDS + entry.key, record.encode())
            if not recipes_only:
                writer.add(ENTRIES + entry.name, entry.size, cache.reader(entry)())
            result.entries += 1
            progress(done, len(ordered))
        writer.finish()
    return result
