"""`verify`: finds damage, and with --fix removes or mends it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ...errors import FormatError, MissingError, UnsupportedError
from ...formats import entry as entry_format
from ...keys.names import ATIME_SUFFIX
from ...store.backends.base import RECORDS, TEMPORARY
from ...store.backends.folder import FolderStore
from ...store.entries import EntryStore
from ...store.layout import partial_copies
from ...store.listing import ATIME_BYTES, AtimeFault, Entry, Listing, is_settled
from ...store.local import LOCK_TIMEOUT_SECONDS
from ...store.locks import stock_lock
from ...store.parallel import Progress, each, no_progress
from .checks import EntryCheck, Fault, ProblemKind, check

# These may be the fault of the machine, not of the entry, so --fix leaves them.
_UNPROVEN: tuple[ProblemKind, ...] = ("unreadable", "load-hang", "load-killed")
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
    """The interpreter to load entries in, for --load."""
    load_seconds: float = 120


@dataclass
class Problem:
    key: str | None
    path: str
    kind: ProblemKind
    message: str
    fixed: bool = False


@dataclass
class VerifyResult:
    checked: int = 0
    without_checksum: int = 0
    problems: list[Problem] = field(default_factory=list)
    not_checked: dict[str, int] = field(default_factory=dict)
    """How many entries could not be checked in full, by reason."""
    sealed: int | None = None
    loaded: int | None = None
    not_loaded: dict[str, int] | None = None
    restored_atimes: int = 0


class _ProblemLog:
    """The problems found so far. With --fix it mends each as it is added."""

    def __init__(self, cache: EntryStore, *, fix: bool) -> None:
        self.found: list[Problem] = []
        self._cache, self._fix = cache, fix
        self._damaged: list[tuple[Entry, Problem]] = []

    def _add(self, key: str | None, name: str, fault: Fault) -> Problem:
        self.found.append(problem := Problem(key, f"{self._cache.place}/{name}", fault.kind, fault.message))
        return problem

    def _may_fix(self, name: str, problem: Problem) -> bool:
        if self._fix and (file := self._cache.store.stat(name)) and not is_settled(file.modified_ns):
            problem.message += "; left alone, since it may still be being written"
            return False
        return self._fix

    def add(self, key: str | None, name: str, fault: Fault, mend: Callable[[], object] | None = None) -> None:
        """Note a problem with a file, which is mended by deleting it unless `mend` is given."""
        problem = self._add(key, name, fault)
        if self._may_fix(name, problem):
            try:
                problem.fixed = (mend() if mend else self._cache.store.delete(name)) is not False
            except OSError as error:
                problem.message += f"; cannot fix it: {error.strerror}"

    def add_damaged(self, entry: Entry, fault: Fault) -> None:
        """Note a damaged entry. They are removed together, in `remove_damaged`, since that takes JAX's lock."""
        problem = self._add(entry.key, entry.name, fault)
        if fault.kind not in _UNPROVEN and self._may_fix(entry.name, problem):
            self._damaged.append((entry, problem))

    def remove_damaged(self) -> None:
        def was_replaced(entry: Entry) -> bool:
            return self._cache.store.stat(entry.name) != (entry.name, entry.size, entry.modified_ns)

        removal = self._cache.remove([entry for entry, _ in self._damaged], "corrupt", spare=was_replaced)
        removed = {entry.name for entry in removal.removed}
        for entry, problem in self._damaged:
            problem.fixed = entry.name in removed
            problem.message += f"; {removal.blocked}" if removal.blocked and not problem.fixed else ""
        self._damaged = []


class _Batch(NamedTuple):
    checked: int
    without_checksum: int
    notable: list[tuple[Entry, EntryCheck]]
    """The entries that need more to be done. Most do not, and need not come back from another process."""


def verify(
    cache: EntryStore, chosen: Sequence[Entry] | None, options: VerifyOptions, progress: Progress = no_progress
) -> VerifyResult:
    """Check the `chosen` entries or, for None, the whole cache and also what belongs to no entry."""
    if options.load_with or options.seal:
        cache.require_folder("--load" if options.load_with else "--seal")
    if options.fix:
        cache.require_known_format()
    problems, listing = _ProblemLog(cache, fix=options.fix), cache.listing()
    result = VerifyResult(problems=problems.found)
    needs_atimes = options.is_capped or cache.has_stock_cap()
    do_atimes_matter = needs_atimes or listing.has_atimes()
    sound = []
    for batch in _check_all(cache, listing, chosen, options, progress, do_atimes_matter=do_atimes_matter):
        result.checked += batch.checked
        result.without_checksum += batch.without_checksum
        for entry, checked in batch.notable:
            if checked.damage:
                problems.add_damaged(entry, checked.damage)
            else:
                sound.append((entry, checked))
            if checked.not_checked:
                result.not_checked[checked.not_checked] = result.not_checked.get(checked.not_checked, 0) + 1
            if checked.record_damage:
                problems.add(entry.key, f"{RECORDS}/{entry.key}", checked.record_damage)
    if options.load_with:
        from .load import load_entries

        loads = load_entries(cache, [entry for entry, _ in sound], options.load_with, options.load_seconds, progress)
        result.loaded, result.not_loaded = loads.loaded, dict(loads.skipped)
        for entry, fault in loads.failed.items():
            problems.add_damaged(entry, fault)
        sound = [(entry, checked) for entry, checked in sound if entry not in loads.failed]
    problems.remove_damaged()
    for entry, _ in sound if do_atimes_matter else ():
        atime_fault = listing.atime_fault(entry)
        if atime_fault == "malformed-atime" or (atime_fault and needs_atimes):
            fault = Fault(atime_fault, _ATIME_MESSAGES[atime_fault])
            problems.add(entry.key, entry.key + ATIME_SUFFIX, fault, partial(_restore_atime, cache, entry))
        elif atime_fault and options.fix:
            _restore_atime(cache, entry)
            result.restored_atimes += 1
    if chosen is None:
        _check_strays(cache, listing, problems)
    if options.seal:
        cache.require_known_format()
        # Only those that passed a deep check: a checksum over damage would make it look sound for good.
        unsealed = [entry for entry, checked in sound if not checked.has_checksum]
        seal = partial(_seal, cache, cache.require_folder("--seal"))
        result.sealed = sum(cache.spread(each(seal), unsealed, progress, is_slow=True))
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


def _restore_atime(cache: EntryStore, entry: Entry) -> None:
    cache.store.write(entry.key + ATIME_SUFFIX, entry.last_used_ns.to_bytes(ATIME_BYTES, "little"))


def _check_strays(cache: EntryStore, listing: Listing, problems: _ProblemLog) -> None:
    for file in listing.orphan_atimes():
        fault = Fault("orphan-atime", "this -atime file has no entry")
        problems.add(file.name.removesuffix(ATIME_SUFFIX), file.name, fault)
    for file in () if cache.newer_format else listing.abandoned_temporaries():
        problems.add(None, f"{TEMPORARY}/{file.name}", Fault("abandoned-temporary", "a writer died and left this file"))
    folder = cache.own_folder()
    for name in partial_copies(folder, listing.names(), with_ours=not cache.newer_format) if folder else ():
        problems.add(None, name, Fault("partial-copy", "rsync or gsutil began to copy this file, and has not finished"))


def _seal(cache: EntryStore, folder: FolderStore, entry: Entry) -> bool:
    """Give an entry the checksum that stock JAX leaves out. Return whether that was done."""
    try:
        sealed = entry_format.transcode(cache.reader(entry), entry_format.ZSTD)
        with folder.staged(sealed) as staged, stock_lock(folder, LOCK_TIMEOUT_SECONDS) as held:
            # Under the lock, so that an entry which JAX has just evicted does not come back without its -atime.
            status = folder.status(entry.name)
            if not held or status is None or (status.st_size, status.st_mtime_ns) != (entry.size, entry.modified_ns):
                return False
            os.utime(staged, ns=(status.st_atime_ns, status.st_mtime_ns))
            folder.publish(staged, entry.name)
    except (MissingError, FormatError, UnsupportedError):
        return False
    return True
