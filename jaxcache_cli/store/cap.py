"""Keeps a folder under a size cap, at a cost per put that does not grow with the number of entries.

Writers share a running total. Only when it passes the cap does one of them scan, and it then evicts enough for many
more puts. Others change the directory without telling us, so a total that may have missed something is counted
again when the writer closes.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from ..clock import time
from ..configuration import Limit
from ..debug import log
from ..encoding import digest, to_json
from .backends.base import OURS
from .entries import SizedScan
from .listing import Entry
from .local import LocalEntryStore
from .locks import locked

if TYPE_CHECKING:
    from .backends.folder import FolderStore
    from .sidecars.usage_notes import UsageNote

LEDGER = f"{OURS}/size"
HEADROOM = 0.05
OVERSHOOT = 0.10
"""While it cannot evict, a process may add this share of the cap, or one entry if that is larger."""

_PUT_TIMEOUT_SECONDS = 1.0
_CLOSE_TIMEOUT_SECONDS = 3.0
_RECOUNT_AFTER_SECONDS = 86400

InUse = Callable[[], tuple[set[str], set[str]]]
"""A function that returns the keys that this run has used, and those that the last one did."""


def footprint(entries: Iterable[Entry]) -> int:
    return sum(entry.footprint for entry in entries)


def least_recently_used_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=attrgetter("last_used_ns"))


def choose_victims(ordered: Sequence[Entry], excess: int) -> list[Entry]:
    """The first unpinned entries that free `excess` bytes, for `prune` and the cap alike. All, if they free less."""
    victims = []
    for entry in ordered:
        if excess <= 0:
            break
        if not entry.pinned:
            victims.append(entry)
            excess -= entry.footprint
    return victims


class _Total(NamedTuple):
    """The running total, as the ledger file has it."""

    total: int
    directory_ns: int
    """The directory's own time after our last change. If it differs now, so might the total. 0 once it has."""
    counted_at: int


class Cap:
    def __init__(
        self,
        cache: LocalEntryStore,
        limit: Limit,
        in_use: InUse = lambda: (set(), set()),
        unnoted: Callable[[FolderStore], Iterable[UsageNote]] = lambda folder: (),
    ) -> None:
        """`unnoted` gives what live and killed processes have used, which only their journals say."""
        self.limit, self.project = limit
        self._ledger = f"{LEDGER}.{digest(to_json(self.project.id))[:16]}" if self.project else LEDGER
        self._cache = cache
        self._in_use, self._unnoted = in_use, unnoted
        self._timeout = _PUT_TIMEOUT_SECONDS
        self._overshoot = 0
        self._unscanned_bytes = 0.0
        """After a scan that made no room, this much more is decided the same way without another."""
        self._is_eviction_blocked = False

    def admit(
        self, size: int, publish: Callable[[], None], *, insisting: str | None = None, may_evict: bool = True
    ) -> bool:
        """Publish `size` more bytes if room can be made for them. `insisting` is their key, if it was once refused."""
        if size > self.limit:
            return False
        with locked(self._cache.folder, self._ledger, self._timeout) as ledger:
            if ledger is None:
                self._timeout = 0
                return self._overshoot_by(size, publish)
            self._timeout = _PUT_TIMEOUT_SECONDS
            count = self._read(ledger)
            if not may_evict:
                count = count or self._count()[1]
                if count.total + size > self.limit:
                    self._write(ledger, count)
                    return False
            if count is None or (count.total + size > self.limit and size > self._unscanned_bytes):
                count = self._make_room(size, 0 if self._is_eviction_blocked else _PUT_TIMEOUT_SECONDS, insisting)
                self._unscanned_bytes = self.limit * HEADROOM if count.total + size > self.limit else 0
            if count.total + size <= self.limit:
                self._overshoot = 0
                publish()
                admitted = True
            else:
                self._unscanned_bytes -= size
                admitted = self._is_eviction_blocked and self._overshoot_by(size, publish)
            self._write(ledger, count._replace(total=count.total + size * admitted))
            return admitted

    def _overshoot_by(self, size: int, publish: Callable[[], None]) -> bool:
        if self._overshoot and self._overshoot + size > self.limit * OVERSHOOT:
            return False
        self._overshoot += size
        publish()
        return True

    def settle(self) -> None:
        """Make the cap hold. Call this when done. A cap of 0 turns storing off, as in JAX, and evicts nothing."""
        if self.limit == 0:
            return
        with locked(self._cache.folder, self._ledger, _CLOSE_TIMEOUT_SECONDS) as ledger:
            if ledger is None and not self._overshoot:
                return  # Whoever holds it is counting.
            count = None if ledger is None else self._read(ledger)
            is_stale = (
                count is None or not count.directory_ns or time.time() - count.counted_at > _RECOUNT_AFTER_SECONDS
            )
            if count is None or is_stale or self._overshoot or count.total > self.limit:
                count = self._make_room(0, _CLOSE_TIMEOUT_SECONDS)
                self._overshoot = 0
                if ledger is not None:
                    self._write(ledger, count)

    def _read(self, ledger: int) -> _Total | None:
        try:
            count = _Total(*map(int, os.pread(ledger, 256, 0).split()))
        except (TypeError, ValueError):
            return None
        return count if count.directory_ns == self._directory_ns() else count._replace(directory_ns=0)

    def _write(self, ledger: int, count: _Total) -> None:
        directory_ns = count.directory_ns and self._directory_ns()
        os.pwrite(ledger, b"%20d %20d %20d\n" % (count.total, directory_ns, count.counted_at), 0)

    def _directory_ns(self) -> int:
        return os.stat(self._cache.place).st_mtime_ns

    def _counted(self, entries: list[Entry]) -> list[Entry]:
        """Those that the cap is on. What another project has used too, or no known one, is not a project's own."""
        if self.project is None:
            return entries
        from .usage import Usage

        usage = Usage(self._cache, self._unnoted(self._cache.folder))
        own = {usage.named(self.project).id}
        is_own = functools.cache(
            lambda mask: {each.project and each.project.id for each in usage.users_in(mask)} == own
        )
        return [entry for entry in entries if is_own(usage.mask_of(entry.key))]

    def _count(self) -> tuple[SizedScan, _Total, list[Entry]]:
        before_ns = self._directory_ns()
        scan = self._cache.survey()
        is_exact, counted = self._directory_ns() == before_ns, self._counted(scan.entries)
        return scan, _Total(footprint(counted), int(is_exact), int(time.time())), counted

    def _make_room(self, size: int, timeout: float, insisting: str | None = None) -> _Total:
        scan, count, counted = self._count()
        total = count.total
        for record in self._cache.orphan_records(scan):
            self._cache.remove_record(record.name)
        self._is_eviction_blocked = False
        if total + size > self.limit and (victims := self._choose(scan, counted, size, insisting)):
            pins = self._cache.is_pinned
            removal = self._cache.remove(victims, "cap", spare=lambda entry: pins(entry.key), timeout=timeout)
            log(f"the cap evicted {len(removal.removed)} of the {len(victims)} entries that it chose")
            self._is_eviction_blocked = removal.blocked is not None
            total -= removal.freed_bytes if removal.blocked else sum(v.footprint for v in victims if not pins(v.key))
        return count._replace(total=total)

    def _choose(self, scan: SizedScan, entries: list[Entry], size: int, insisting: str | None) -> list[Entry]:
        """The entries to evict: the reclaimable and then the least recently used, but nothing in use for something new.

        A program that loops over a little more than the cap would otherwise evict just what it needs next.
        """
        from .reclaimable import first_to_evict

        total, (this_run, last_run) = footprint(entries), self._in_use()
        reclaimable = first_to_evict(self._cache, scan.entries, self._unnoted(self._cache.folder)) - this_run
        last_run = last_run - reclaimable
        if insisting and insisting not in last_run:
            last_run = set()  # Of two programs that take turns, one would otherwise never get in.
        ordered = least_recently_used_first(entry for entry in entries if not entry.pinned)
        ordered.sort(key=lambda entry: (entry.key in this_run, entry.key in last_run, entry.key not in reclaimable))
        idle = [entry for entry in ordered if entry.key not in this_run and entry.key not in last_run]
        if total - footprint(idle) + size > self.limit:
            size = 0  # The newcomer stays out, and evicts nothing.
        if not (victims := choose_victims(ordered, total + size - self.limit)):
            return []
        # Idle ones also go for as long as that leaves no more than the headroom free.
        spare = total + size - footprint(victims) - int(self.limit * (1 - HEADROOM))
        more = choose_victims(idle[len(victims) :], spare)
        return victims + (more if footprint(more) <= spare else more[:-1])
