"""Shows a prune's plan, or carries it out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ...keys.names import hash_of
from ...store.backends.base import ALIASES
from ...store.direct.shortcuts import Shortcuts
from ...store.entries import EntryStore
from ...store.eviction import footprint
from ...store.listing import Entry
from ...store.load_lists import LoadLists
from ...units import format_size
from ...words import count
from ..details import best_seconds
from .plan import Plan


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
    entries: Sequence[Entry] = field(repr=False)


def preview(plan: Plan) -> PruneResult:
    freed = footprint(plan.victims) + sum(record.size for record in plan.orphan_records)
    return _result(plan, plan.victims, plan.victims, freed, dry_run=True)


def execute(cache: EntryStore, plan: Plan) -> PruneResult:
    """The plan is already out of date: a running program may have used an entry since, or somebody pinned it."""
    freed = sum(cache.remove_record(record.name) for record in plan.orphan_records if not cache.has(record.name))
    is_wanted_again = partial(cache.is_wanted_again, is_use_enough=not plan.criteria.names_entries)
    removed, entry_bytes, blocked = cache.remove(plan.victims, "prune", spare=is_wanted_again)
    cache.remove_leftovers()
    _remove_useless_lists(cache)
    _remove_useless_shortcuts(cache)
    gone = removed if len(removed) == len(plan.victims) else [e for e in plan.scope if not cache.has(e.key)]
    return _result(plan, removed, gone, freed + entry_bytes, dry_run=False, error=blocked)


def _remove_useless_lists(cache: EntryStore) -> None:
    """On a remote, a list's entry may be there under another machine's key."""
    if (lists := LoadLists(cache.store)).every_name():
        there = {*cache.keys(), *(name.partition(".")[0] for name in cache.store.names(ALIASES))}
        lists.remove_useless(lambda item: item.entry in there or item.portable in there)


def _remove_useless_shortcuts(cache: EntryStore) -> None:
    if (shortcuts := Shortcuts(cache.store)).every_name():
        shortcuts.remove_useless(set(map(hash_of, cache.keys())).__contains__)


def _result(
    plan: Plan, removed: Sequence[Entry], gone: Sequence[Entry], freed: int, *, dry_run: bool, error: str | None = None
) -> PruneResult:
    """`gone` also has what somebody else removed meanwhile."""
    gone_bytes, limit = footprint(gone), plan.criteria.max_size
    limit_met = limit is None or plan.scope_bytes - gone_bytes <= limit
    return PruneResult(
        removed=[entry.key for entry in removed],
        freed_bytes=freed,
        remaining_bytes=plan.counted_bytes - gone_bytes,
        remaining_entries=plan.total_entries - len(gone),
        compile_seconds=round(sum(best_seconds(entry, plan.recorded) or 0 for entry in removed), 3),
        dry_run=dry_run,
        limit_met=limit_met,
        xla_cache_bytes=plan.xla_cache_bytes,
        notes=list(_notes(plan, None if limit_met or error else plan.scope_bytes - gone_bytes)),
        error=error,
        entries=removed,
    )


def _notes(plan: Plan, stuck_bytes: int | None) -> Iterator[str]:
    if plan.selection_note:
        yield plan.selection_note
    if plan.pinned_matches:
        yield f"{count(plan.pinned_matches, 'pinned entry')} stayed. `jaxcache unpin` releases them."
    if plan.aged_by_write_time:
        yield f"For {plan.aged_by_write_time:,} of them only the write time is known, so that stood in for last use."
    if stuck_bytes is not None:
        yield f"The limit was not met: {format_size(stuck_bytes)} counted is pinned, or was used meanwhile."
    if plan.xla_cache_bytes:
        yield f"XLA's own caches take {format_size(plan.xla_cache_bytes)} of the total, and were left alone."
