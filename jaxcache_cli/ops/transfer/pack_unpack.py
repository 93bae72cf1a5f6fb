"""`pack` and `unpack`: from a cache to a bundle, and back."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from ...errors import FormatError, JaxCacheError, MissingError, UnsupportedError
from ...formats import entry as entry_format
from ...keys.rekey import Destination
from ...store.bundle import ENTRIES, RECORDS, Bundle, BundleWriter
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.local import LocalEntryStore
from ...store.parallel import Progress
from ...store.sidecars import KINDS
from ..output_files import replacing
from .importing import NO_RECORD, EntryImporter, Skipped, plan_rekeying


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
        keys = {entry.key for entry in ordered}
        sidecars = {} if recipes_only else {kind: kind(cache.store).to_export(keys) for kind in KINDS}
        writer = BundleWriter(file, recipes_only=recipes_only, pinned=pinned, sidecars=sidecars)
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


def check_unpackable(bundle: Bundle, path: str) -> None:
    if bundle.is_recipes_only:
        raise JaxCacheError(
            f"{path} holds recipes only, and no executables. Compile them with `jaxcache warm --from {path}`."
        )


def unpack(bundle: Bundle, cache: LocalEntryStore, destination: Destination, progress: Progress) -> BundleResult:
    result = BundleResult()
    cache.folder.make_folder()
    with contextlib.closing(EntryImporter(cache, destination, bundle.sidecars())) as importer:
        for done, (key, name) in enumerate(bundle.entry_names.items(), 1):
            try:
                planned = plan_rekeying(key, bundle.record(key), destination)
                if importer.is_present(planned):
                    result.already_present += 1
                else:
                    importer.add(planned, name, bundle.reader(key))
                    result.rekeyed += planned.key != key
            except (FormatError, UnsupportedError) as error:
                result.problems.append(Skipped(key, f"not unpacked: {error}"))
                continue
            importer.note_new_key(key, planned)
            if key in bundle.pinned:
                cache.set_pinned(planned.key, True)
            result.entries += 1
            result.problems += [Skipped(key, f"not rekeyed: {planned.obstacle}")] if planned.obstacle else []
            progress(done, len(bundle.entry_names))
    importer.add_sidecars()
    return result
