"""`verify`: finds damage, and with --fix removes or mends it."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

from ...keys.names import ATIME_SUFFIX, ENTRY_SUFFIX
from ...settings import is_url
from ...store.backends.base import RECORDS, TEMPORARY, Item
from ...store.entries import Entry, EntryStore, is_settled
from ...store.local import LocalEntryStore
from ...store.parallel import Progress, map_batches, map_items, no_progress
from ...store.scanning import parse_atime
from ..open import local_only
from .checks import Checked, check, sift

# These may be the fault of the machine, not of the entry, so --fix leaves them.
_UNPROVEN = ("unreadable", "load-hang", "load-killed")
_TEMPORARY_NAME = re.compile(r"\d+-[0-9a-f]{16}\.tmp")


@dataclass
class Problem:
    key: str | None
    path: str
    kind: str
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


class Verification:
    def __init__(self, cache: EntryStore, *, fix: bool = False) -> None:
        if fix:
            cache.require_known_format()
        self.result = VerifyResult()
        self.sound: list[tuple[Entry, Checked]] = []
        self._cache, self._fix = cache, fix
        self._damaged: list[tuple[Entry, Problem]] = []
        self._sifted = 0

    def _report(
        self, key: str | None, name: str, kind: str, message: str, mend: Callable[[], object] | None
    ) -> Problem:
        problem = Problem(key, f"{self._cache.place}/{name}", kind, message)
        self.result.problems.append(problem)
        if self._fix and mend:
            item = self._cache.store.stat(name)
            if item and not is_settled(item.modified_ns):
                problem.message += "; left alone, since it may still be being written"
                return problem
            try:
                problem.fixed = mend() is not False
            except OSError as error:
                problem.message += f"; cannot fix it: {error.strerror}"
        return problem

    def report_damage(self, entry: Entry, kind: str, message: str) -> None:
        def queue() -> bool:
            self._damaged.append((entry, self.result.problems[-1]))
            return False

        self._report(entry.key, entry.name, kind, message, None if kind in _UNPROVEN else queue)

    def remove_damaged(self) -> None:
        def was_replaced(entry: Entry) -> bool:
            return self._cache.store.stat(entry.name) != (entry.name, entry.size, entry.modified_ns)

        removal = self._cache.remove([entry for entry, _ in self._damaged], "corrupt", spare=was_replaced)
        removed = {entry.name for entry in removal.removed}
        for entry, problem in self._damaged:
            problem.fixed = entry.name in removed
            problem.message += f"; {removal.blocked}" if removal.blocked and not problem.fixed else ""
        self._damaged = []

    def check_entries(self, entries: Sequence[Entry], *, deep: bool = False, progress: Progress = no_progress) -> None:
        """Afterwards, `sound` holds those that passed."""
        cache, is_remote = self._cache, is_url(self._cache.place)
        recorded = set() if cache.newer_format else set(cache.store.names(RECORDS))

        def check_one(entry: Entry) -> Checked | None:
            return check(cache, entry, has_record=entry.key in recorded, deep=deep)

        found = map_items(check_one, entries, is_remote=is_remote, is_slow=True, progress=progress)
        self._take((entry, checked) for entry, checked in zip(entries, found, strict=True) if checked)

    def check_everything(self, *, deep: bool = False, is_capped: bool, progress: Progress = no_progress) -> None:
        """Faster for a whole folder: the workers list it too, and report only the entries that need attention."""
        cache = self._cache
        if not isinstance(cache, LocalEntryStore):
            self.check_entries(cache.scan(), deep=deep, progress=progress)
            return
        names, atimes = self._names
        do_atimes_matter = is_capped or bool(atimes) or cache.has_stock_cap()

        def check_batch(batch: Sequence[str]) -> list[tuple[list[bool], int, list[tuple[Entry, Checked]]]]:
            checksums, doubtful = ([], list(batch)) if deep else sift(cache, batch, needs_atime=do_atimes_matter)
            sifted, notable = len(checksums), []
            for entry in cache.scanner.describe(doubtful, atimes):
                has_record = not cache.newer_format and cache.folder.status(f"{RECORDS}/{entry.key}") is not None
                if checked := check(cache, entry, has_record=has_record, deep=deep):
                    if any(checked[1:]) or (do_atimes_matter and not entry.has_sound_atime):
                        notable.append((entry, checked))
                    else:
                        checksums.append(checked.has_checksum)
            return [(checksums, sifted, notable)]

        for checksums, sifted, notable in map_batches(
            check_batch, [name for name in names if name[0] != "."], is_slow=True, progress=progress
        ):
            self._sifted += sifted
            self.result.checked += len(checksums)
            self.result.without_checksum += checksums.count(False)
            self._take(notable)

    @cached_property
    def _names(self) -> tuple[list[str], set[str]]:
        return local_only(self._cache, "this").scanner.split_names()

    def _take(self, found: Iterable[tuple[Entry, Checked]]) -> None:
        cache, not_checked = self._cache, self.result.not_checked
        for entry, checked in found:
            self.result.checked += 1
            if checked.damage:
                self.report_damage(entry, *checked.damage)
            else:
                self.sound.append((entry, checked))
                self.result.without_checksum += not checked.has_checksum
            if checked.not_checked:
                not_checked[checked.not_checked] = not_checked.get(checked.not_checked, 0) + 1
            if checked.record_damage:
                name = f"{RECORDS}/{entry.key}"
                self._report(entry.key, name, *checked.record_damage, partial(cache.store.delete, name))

    def check_surroundings(self, *, is_capped: bool, is_whole_cache: bool) -> None:
        """The `-atime` files of the sound entries and, for a whole cache, what belongs to no entry."""
        cache = self._cache
        if not isinstance(cache, LocalEntryStore):
            return
        names, atimes = self._names
        is_needed = is_capped or cache.has_stock_cap()
        for entry, _ in self.sound if atimes or is_needed else ():
            self._check_atime(cache, entry, entry.key + ATIME_SUFFIX in atimes, is_needed)
        if not is_whole_cache:
            return
        # Each sifted entry had its `-atime` file read, so if they are as many, none is left over.
        may_have_orphans = bool(atimes) and self._sifted != len(atimes)
        orphans = cache.scanner.orphan_atimes(names, atimes) if may_have_orphans else ()
        for name, kind, message in _strays(cache, orphans):
            key = name.removesuffix(ATIME_SUFFIX) if kind == "orphan-atime" else None
            self._report(key, name, kind, message, partial(cache.folder.delete, name))

    def _check_atime(self, cache: LocalEntryStore, entry: Entry, is_present: bool, is_needed: bool) -> None:
        name = entry.key + ATIME_SUFFIX

        def restore() -> None:
            cache.folder.write(name, entry.last_used_ns.to_bytes(8, "little"))

        if is_present:
            if not entry.has_sound_atime and parse_atime(cache.atime_content(entry.key) or b"", time.time_ns()) is None:
                self._report(entry.key, name, "malformed-atime", "its -atime file does not hold a time", restore)
        elif entry.name.endswith(ENTRY_SUFFIX) and (is_needed or self._fix) and cache.has(entry.key):
            if is_needed:
                message = "it has no -atime file, which makes every write of a capped JAX fail"
                self._report(entry.key, name, "missing-atime", message, restore)
            else:
                restore()
                self.result.restored_atimes += 1


def _strays(cache: LocalEntryStore, orphan_atimes: Iterable[Item]) -> Iterator[tuple[str, str, str]]:
    for item in orphan_atimes:
        yield item.name, "orphan-atime", "this -atime file has no entry"
    for item in () if cache.newer_format else cache.folder.items(TEMPORARY):
        if _TEMPORARY_NAME.fullmatch(item.name) and is_settled(item.modified_ns):
            yield f"{TEMPORARY}/{item.name}", "abandoned-temporary", "a writer died and left this file"
