"""`prune`: makes a plan, then carries it out."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from ...errors import JaxCacheError
from ...formats.options import AUTOTUNE_FOLDER, KERNEL_CACHE_FILE
from ...store.entries import Entry, EntryStore, is_settled
from ...store.local import LocalEntryStore
from ...units import SECOND_NS, format_size
from ...words import count
from ..details import best_seconds, fill_details, read_recorded
from ..resolve import resolve_all
from ..select import Selector, select

POLICIES = ("lru", "value")
VALUE_HALF_LIFE_SECONDS = 7 * 86400

# The header rounds down, so an entry with no record took half a second more on average.
_ROUNDED_AWAY_SECONDS = 0.5
_PRECISE_UP_TO_ENTRIES = 2000


@dataclass(frozen=True)
class Criteria:
    max_size: int | None = None
    policy: str = "lru"
    selector: Selector = field(default_factory=Selector)
    keys: Sequence[str] = ()
    unused: bool = False
    everything: bool = False
    force: bool = False


@dataclass(frozen=True)
class PruneResult:
    removed: list[str]
    freed_bytes: int
    remaining_bytes: int
    remaining_entries: int
    compile_seconds: float
    """What it took to compile the entries that were removed, where that is known."""
    dry_run: bool
    limit_met: bool
    xla_cache_bytes: int
    notes: list[str]
    error: str | None
    entries: list[Entry] = field(repr=False)


def _by_value(cache: EntryStore, entries: list[Entry]) -> list[Entry]:
    """The least compile time saved per byte first. An entry's worth halves for each week without use."""
    fill_details(cache, entries)
    recorded, now_ns = read_recorded(cache, entries), time.time_ns()

    def value(entry: Entry) -> tuple[float, int]:
        seconds = best_seconds(entry, recorded)
        seconds = 0 if seconds is None else seconds + _ROUNDED_AWAY_SECONDS * isinstance(seconds, int)
        idle_seconds = max(now_ns - entry.last_used_ns, 0) / SECOND_NS
        return seconds / max(entry.footprint, 1) * 0.5 ** (idle_seconds / VALUE_HALF_LIFE_SECONDS), entry.last_used_ns

    return sorted(entries, key=value)


def _over_limit(cache: EntryStore, entries: list[Entry], limit: int, policy: str) -> list[Entry]:
    excess = sum(entry.footprint for entry in entries) - limit
    if excess <= 0:
        return []
    candidates = [entry for entry in entries if not entry.pinned]
    ordered = _by_value(cache, candidates) if policy == "value" else sorted(candidates, key=attrgetter("last_used_ns"))
    victims = []
    for entry in ordered:
        if excess <= 0:
            break
        victims.append(entry)
        excess -= entry.footprint
    if policy == "lru":
        return victims
    # One large victim may have made room for smaller ones that were chosen before it.
    spared = set()
    for entry in reversed(victims):
        if excess + entry.footprint <= 0:
            excess += entry.footprint
            spared.add(entry.name)
    return [entry for entry in victims if entry.name not in spared]


def _plan(
    cache: EntryStore, entries: list[Entry], criteria: Criteria, notes: list[str]
) -> tuple[list[Entry], list[Entry]]:
    """Return what is to go, and the entries that the limit applies to."""
    selector = criteria.selector
    scope = select(cache, entries, selector._replace(older_than=None, larger_than=None))
    notes += filter(None, [scope.note])
    matched = select(
        cache, scope.entries, Selector(older_than=selector.older_than, larger_than=selector.larger_than)
    ).entries
    if criteria.keys:
        named = {entry.key for entry in resolve_all(cache, criteria.keys)}
        matched = [entry for entry in matched if entry.key in named]
    if criteria.unused:
        from .unused import unused_entries

        matched = unused_entries(cache, matched, force=criteria.force)
    is_direct = (
        criteria.keys
        or criteria.unused
        or criteria.everything
        or (selector.older_than, selector.larger_than) != (None, None)
    )
    if criteria.max_size is not None and not is_direct:
        matched = []
    if pinned := sum(bool(entry.pinned) for entry in matched):
        notes.append(f"{count(pinned, 'pinned entry')} stayed. `jaxcache unpin` releases them.")
    victims = [entry for entry in matched if not entry.pinned]
    if criteria.max_size is not None:
        going = {entry.name for entry in victims}
        staying = [entry for entry in scope.entries if entry.name not in going] if going else scope.entries
        victims += _over_limit(cache, staying, criteria.max_size, criteria.policy)
    is_by_age = criteria.max_size is not None or selector.older_than is not None
    if is_by_age and (blind := sum(not entry.is_use_known for entry in victims)):
        notes.append(f"For {blind:,} of them only the write time is known, so that stood in for last use.")
    return victims, scope.entries


def _collect_orphans(cache: EntryStore, entries: list[Entry], dry_run: bool) -> int:
    keys, freed = {entry.key for entry in entries}, 0
    for record in cache.orphan_records(keys):
        if not cache.has_newer_record(record.name):
            freed += record.size if dry_run else cache.remove_record(record.name)
    return freed


def _xla_cache_bytes(cache: EntryStore) -> int:
    total = item.size if (item := cache.store.stat(KERNEL_CACHE_FILE)) else 0
    if not isinstance(cache, LocalEntryStore):
        return total + sum(item.size for item in cache.store.items(AUTOTUNE_FOLDER))
    root = cache.folder.path(AUTOTUNE_FOLDER)
    for folder, _, names in () if os.path.islink(root) else os.walk(root):
        with contextlib.suppress(OSError):
            total += sum(os.lstat(os.path.join(folder, name)).st_size for name in names)
    return total


def _check(criteria: Criteria) -> None:
    if criteria.policy not in POLICIES:
        raise JaxCacheError(f"{criteria.policy!r} is not a policy. Choose lru or value.")
    if (
        criteria.max_size is None
        and criteria.selector.is_empty
        and not (criteria.keys or criteria.unused or criteria.everything)
    ):
        raise JaxCacheError("say what to prune: --max-size, a selector such as --older-than, a KEY, --unused or --all.")


def prune(cache: EntryStore, criteria: Criteria, *, dry_run: bool = False) -> PruneResult:
    _check(criteria)
    cache.require_known_format()
    entries, notes = cache.scan(with_records=True), list[str]()
    victims, scope = _plan(cache, entries, criteria, notes)
    fill_details(cache, victims)
    recorded = read_recorded(cache, victims) if len(victims) <= _PRECISE_UP_TO_ENTRIES else {}
    freed, error = _collect_orphans(cache, entries, dry_run), None
    planned = len(victims)
    if dry_run:
        freed += sum(entry.footprint for entry in victims)
        gone = victims
    else:
        victims, entry_bytes, error = _remove(cache, victims, is_named=bool(criteria.keys or criteria.everything))
        freed += entry_bytes
        gone = victims if len(victims) == planned else [entry for entry in scope if not cache.has(entry.key)]
    gone_bytes = sum(entry.footprint for entry in gone)
    scope_bytes = sum(entry.footprint for entry in scope)
    total_bytes = scope_bytes if len(scope) == len(entries) else sum(entry.footprint for entry in entries)
    limit_met = criteria.max_size is None or scope_bytes - gone_bytes <= criteria.max_size
    if not limit_met and not error:
        notes.append(
            f"The limit was not met: {format_size(scope_bytes - gone_bytes)} is pinned, or was used meanwhile."
        )
    if xla_bytes := _xla_cache_bytes(cache):
        notes.append(f"XLA's own caches take {format_size(xla_bytes)} more, and were left alone.")
    return PruneResult(
        removed=[entry.key for entry in victims],
        freed_bytes=freed,
        remaining_bytes=total_bytes - gone_bytes,
        remaining_entries=len(entries) - len(gone),
        compile_seconds=round(sum(best_seconds(entry, recorded) or 0 for entry in victims), 3),
        dry_run=dry_run,
        limit_met=limit_met,
        xla_cache_bytes=xla_bytes,
        notes=notes,
        error=error,
        entries=victims,
    )


def _remove(cache: EntryStore, victims: list[Entry], *, is_named: bool) -> tuple[list[Entry], int, str | None]:
    """The plan is already out of date: a running program may have used an entry since, or somebody pinned it."""
    if not isinstance(cache, LocalEntryStore):
        removal = cache.remove(victims, "prune")
    else:
        removal = cache.remove(
            victims, "prune", spare=(lambda e: cache.is_pinned(e.key)) if is_named else cache.was_used_or_pinned_since
        )
        for item in cache.scanner.orphan_atimes(*cache.scanner.split_names()):
            if is_settled(item.modified_ns):
                with contextlib.suppress(OSError):
                    cache.folder.delete(item.name)
    cache.remove_dangling_aliases()
    return removal
