"""`verify`: finds damage, and with --fix removes or mends it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...keys.names import ATIME_SUFFIX
from ...store.backends.base import RECORDS, TEMPORARY
from ...store.entries import EntryStore
from ...store.listing import AtimeFault, Entry, Listing
from ...store.parallel import Progress, no_progress
from ...store.scanning import ATIME_BYTES
from .checks import Checked, check
from .problems import Fault, Problems, VerifyResult
from .seal import seal

_ATIME_MESSAGES: dict[AtimeFault, str] = {
    "malformed-atime": "its -atime file does not hold a time",
    "missing-atime": "it has no -atime file, which makes every write of a capped JAX fail",
}


class VerifyOptions(NamedTuple):
    deep: bool = False
    fix: bool = False
    seal: bool = False
    is_capped: bool = False
    load_with: str | None = None
    """An interpreter."""
    load_seconds: float = 120


class _Batch(NamedTuple):
    checked: int
    without_checksum: int
    notable: list[tuple[Entry, Checked]]
    """Only these come back from another process, since most entries need nothing more."""


def verify(
    cache: EntryStore, chosen: Sequence[Entry] | None, options: VerifyOptions, progress: Progress = no_progress
) -> VerifyResult:
    """With none `chosen` it takes the whole cache, and also what belongs to no entry."""
    if options.load_with or options.seal:
        cache.require_folder("--load" if options.load_with else "--seal")
    if options.fix:
        cache.require_known_format()
    problems, listing = Problems(cache, fix=options.fix), cache.listing()
    result = VerifyResult(problems=problems.found)
    needs_atimes = options.is_capped or cache.has_stock_cap()
    do_atimes_matter = needs_atimes or listing.has_atimes()
    sound = []
    for batch in _check_all(cache, listing, chosen, options, progress, do_atimes_matter=do_atimes_matter):
        result.checked += batch.checked
        result.without_checksum += batch.without_checksum
        for entry, checked in batch.notable:
            _report(cache, entry, checked, problems, result)
            sound += [] if checked.damage else [(entry, checked)]
    if options.load_with:
        from .load import load_entries

        loads = load_entries(cache, [entry for entry, _ in sound], options.load_with, options.load_seconds, progress)
        result.loaded, result.not_loaded = loads.loaded, dict(loads.skipped)
        for entry, fault in loads.failed.items():
            problems.add_damaged(entry, fault)
        sound = [(entry, checked) for entry, checked in sound if entry not in loads.failed]
    problems.remove_damaged()
    for entry, _ in sound if do_atimes_matter else ():
        _check_atime(cache, entry, listing.atime_fault(entry), problems, result, needs_atimes, options.fix)
    if chosen is None:
        _check_strays(cache, listing, problems)
    if options.seal:
        result.sealed = seal(cache, [entry for entry, checked in sound if not checked.has_checksum], progress)
        result.without_checksum -= result.sealed
    return result


def _check_all(
    cache: EntryStore,
    listing: Listing,
    chosen: Sequence[Entry] | None,
    options: VerifyOptions,
    progress: Progress,
    *,
    do_atimes_matter: bool,
) -> list[_Batch]:
    recorded = set() if cache.newer_format else set(cache.store.names(RECORDS))
    deep, is_each_notable = options.deep or options.seal, options.seal or options.load_with is not None

    def check_batch(entries: Sequence[Entry]) -> list[_Batch]:
        total, without_checksum, notable = 0, 0, []
        for entry in entries:
            if checked := check(cache, entry, has_record=entry.key in recorded, deep=deep):
                total += 1
                without_checksum += not (checked.has_checksum or checked.damage)
                has_remark = checked.damage or checked.not_checked or checked.record_damage
                if is_each_notable or has_remark or (do_atimes_matter and not entry.has_sound_atime):
                    notable.append((entry, checked))
        return [_Batch(total, without_checksum, notable)]

    if chosen is None:
        return listing.map_entries(check_batch, progress)
    return cache.spread(check_batch, chosen, progress, is_slow=True)


def _report(cache: EntryStore, entry: Entry, checked: Checked, problems: Problems, result: VerifyResult) -> None:
    if checked.damage:
        problems.add_damaged(entry, checked.damage)
    if checked.not_checked:
        result.not_checked[checked.not_checked] = result.not_checked.get(checked.not_checked, 0) + 1
    if checked.record_damage:
        name = f"{RECORDS}/{entry.key}"
        problems.add(entry.key, name, checked.record_damage, partial(cache.store.delete, name))


def _check_atime(
    cache: EntryStore,
    entry: Entry,
    fault: AtimeFault | None,
    problems: Problems,
    result: VerifyResult,
    is_needed: bool,
    fix: bool,
) -> None:
    name = entry.key + ATIME_SUFFIX
    restore = partial(cache.store.write, name, entry.last_used_ns.to_bytes(ATIME_BYTES, "little"))
    if fault == "malformed-atime" or (fault and is_needed):
        problems.add(entry.key, name, Fault(fault, _ATIME_MESSAGES[fault]), restore)
    elif fault and fix:
        restore()
        result.restored_atimes += 1


def _check_strays(cache: EntryStore, listing: Listing, problems: Problems) -> None:
    for file in listing.orphan_atimes():
        fault = Fault("orphan-atime", "this -atime file has no entry")
        problems.add(file.name.removesuffix(ATIME_SUFFIX), file.name, fault, partial(cache.store.delete, file.name))
    for file in () if cache.newer_format else listing.abandoned_temporaries():
        name, fault = f"{TEMPORARY}/{file.name}", Fault("abandoned-temporary", "a writer died and left this file")
        problems.add(None, name, fault, partial(cache.store.delete, name))
