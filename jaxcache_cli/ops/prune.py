"""`prune`: a plan is made, which changes nothing, and is then shown or carried out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..clock import time
from ..errors import JaxCacheError
from ..store.backends.base import FileInfo
from ..store.cap import choose_victims, footprint, least_recently_used_first
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.sidecars import KINDS
from ..units import SECOND_NS, format_size
from ..words import count
from .entry_details import RecordFacts, best_seconds, fill_details, read_recorded
from .resolve import resolve_all
from .select import Selector, select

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

    @property
    def names_entries(self) -> bool:
        """Whether entries are named, and so go even if they have just been used."""
        return bool(self.keys or self.everything)


@dataclass(frozen=True)
class PrunePlan:
    criteria: Criteria
    victims: list[Entry]
    orphan_records: list[FileInfo]
    recorded: dict[str, RecordFacts]
    """What the victims' records say, unless they are too many."""
    scope: list[Entry]
    """The entries that the limit applies to."""
    scope_bytes: int
    total_entries: int
    counted_bytes: int
    xla_cache_bytes: int
    pinned_matches: int
    aged_by_write_time: int
    """How many victims were chosen by age, with no last use known."""
    selection_note: str | None


def _by_value(cache: EntryStore, entries: list[Entry]) -> list[Entry]:
    """Order entries by compile time saved per byte, the least first. Their worth halves for each week without use."""
    fill_details(cache, entries)
    recorded, now_ns = read_recorded(cache, entries), time.time_ns()

    def value(entry: Entry) -> tuple[float, int]:
        seconds = best_seconds(entry, recorded)
        seconds = 0 if seconds is None else seconds + _ROUNDED_AWAY_SECONDS * isinstance(seconds, int)
        idle_seconds = max(now_ns - entry.last_used_ns, 0) / SECOND_NS
        return seconds / max(entry.footprint, 1) * 0.5 ** (idle_seconds / VALUE_HALF_LIFE_SECONDS), entry.last_used_ns

    return sorted(entries, key=value)


def _over_limit(cache: EntryStore, entries: list[Entry], excess: int, policy: str) -> list[Entry]:
    if excess <= 0:
        return []
    if policy == "lru":
        return choose_victims(least_recently_used_first(entries), excess)
    victims = choose_victims(_by_value(cache, [entry for entry in entries if not entry.pinned]), excess)
    excess -= footprint(victims)
    # One large victim may have made room for smaller ones that were chosen before it.
    spared = set()
    for entry in reversed(victims):
        if excess + entry.footprint <= 0:
            excess += entry.footprint
            spared.add(entry.name)
    return [entry for entry in victims if entry.name not in spared]


def _matches(cache: EntryStore, scope: list[Entry], criteria: Criteria) -> list[Entry]:
    """What goes whatever the limit."""
    narrowing = Selector(older_than=criteria.selector.older_than, larger_than=criteria.selector.larger_than)
    if criteria.max_size is not None and narrowing.is_empty and not (criteria.names_entries or criteria.unused):
        return []
    matched = select(cache, scope, narrowing).entries
    if criteria.keys:
        named = {entry.key for entry in resolve_all(cache, criteria.keys)}
        matched = [entry for entry in matched if entry.key in named]
    if criteria.unused:
        from .prune_unused import unused_entries

        matched = unused_entries(cache, matched, force=criteria.force)
    return matched


def _check(criteria: Criteria) -> None:
    if criteria.policy not in POLICIES:
        raise JaxCacheError(f"{criteria.policy!r} is not a policy. Choose lru or value.")
    if (
        criteria.max_size is None
        and criteria.selector.is_empty
        and not (criteria.keys or criteria.unused or criteria.everything)
    ):
        raise JaxCacheError("say what to prune: --max-size, a selector such as --older-than, a KEY, --unused or --all.")


def make_plan(cache: EntryStore, criteria: Criteria) -> PrunePlan:
    _check(criteria)
    cache.require_known_format()
    scan = cache.survey()
    entries = scan.entries
    scope, _, note = select(cache, entries, criteria.selector._replace(older_than=None, larger_than=None))
    scope_bytes, matched = footprint(scope), _matches(cache, scope, criteria)
    victims = [entry for entry in matched if not entry.pinned]
    pinned_matches = len(matched) - len(victims)
    if criteria.max_size is not None:
        going, excess = set(victims), scope_bytes - footprint(victims) - criteria.max_size
        victims += _over_limit(cache, [entry for entry in scope if entry not in going], excess, criteria.policy)
    fill_details(cache, victims)
    is_by_age = criteria.max_size is not None or criteria.selector.older_than is not None
    return PrunePlan(
        criteria=criteria,
        victims=victims,
        orphan_records=cache.removable_records(scan),
        recorded=read_recorded(cache, victims) if len(victims) <= _PRECISE_UP_TO_ENTRIES else {},
        scope=scope,
        scope_bytes=scope_bytes,
        total_entries=len(entries),
        counted_bytes=scope_bytes if len(scope) == len(entries) else footprint(entries),
        xla_cache_bytes=cache.xla_cache_bytes(),
        pinned_matches=pinned_matches,
        aged_by_write_time=sum(not entry.is_use_known for entry in victims) if is_by_age else 0,
        selection_note=note,
    )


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


def preview(plan: PrunePlan) -> PruneResult:
    freed = footprint(plan.victims) + sum(record.size for record in plan.orphan_records)
    return _result(plan, plan.victims, plan.victims, freed, dry_run=True)


def execute(cache: EntryStore, plan: PrunePlan) -> PruneResult:
    """Carry out a plan, but spare an entry that a program has used since, or that somebody has pinned."""
    freed = sum(cache.remove_record(record.name) for record in plan.orphan_records if not cache.has(record.name))
    is_wanted_again = partial(cache.is_wanted_again, is_use_enough=not plan.criteria.names_entries)
    removed, entry_bytes, blocked = cache.remove(plan.victims, "prune", spare=is_wanted_again)
    cache.remove_leftovers()
    if kept := [sidecars for kind in KINDS if (sidecars := kind(cache.store)).every_name()]:
        keys = cache.keys()
        for sidecars in kept:
            sidecars.remove_useless(keys)
    gone = removed if len(removed) == len(plan.victims) else [e for e in plan.scope if not cache.has(e.key)]
    return _result(plan, removed, gone, freed + entry_bytes, dry_run=False, error=blocked)


def _result(
    plan: PrunePlan,
    removed: Sequence[Entry],
    gone: Sequence[Entry],
    freed: int,
    *,
    dry_run: bool,
    error: str | None = None,
) -> PruneResult:
    """Sum up a prune. `gone` also has what somebody else removed meanwhile."""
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


def _notes(plan: PrunePlan, stuck_bytes: int | None) -> Iterator[str]:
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
