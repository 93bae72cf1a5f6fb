"""`prune`: a plan is made, which changes nothing, and is then shown or carried out."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from ..clock import time
from ..errors import JaxCacheError
from ..store.backends.base import FileInfo
from ..store.cap import choose_victims, footprint, least_recently_used_first
from ..store.entries import EntryStore
from ..store.index import RecordFacts
from ..store.listing import Entry
from ..store.parallel import Progress, no_progress
from ..store.reclaimable import taken_first
from ..store.sidecars import KINDS
from ..units import SECOND_NS, Share, format_size
from ..words import count
from .catalog import Catalog
from .entry_details import best_seconds, fill_details
from .resolve import resolve_all
from .select import Selector, select

POLICIES = ("lru", "value")
VALUE_HALF_LIFE_SECONDS = 7 * 86400

# The header rounds down, so an entry with no record took half a second more on average.
_ROUNDED_AWAY_SECONDS = 0.5
_PRECISE_UP_TO_ENTRIES = 2000


@dataclass(frozen=True)
class Criteria:
    max_size: int | Share | None = None
    policy: str = "lru"
    selector: Selector = field(default_factory=Selector)
    keys: Sequence[str] = ()
    unused: bool = False
    everything: bool = False
    force: bool = False
    all_projects: bool = False
    among: Collection[str] | None = None
    """The full keys to which `everything` applies."""

    @property
    def names_entries(self) -> bool:
        """Whether entries are named, and so go even if they have just been used."""
        return bool(self.keys or self.everything)


@dataclass(frozen=True)
class PrunePlan:
    criteria: Criteria
    limit: int | None
    """The size in bytes."""
    catalog: Catalog
    victims: list[Entry]
    orphan_records: list[FileInfo]
    recorded: Mapping[str, RecordFacts]
    """What the victims' records say, unless they are too many."""
    scope: list[Entry]
    """The entries that the limit applies to."""
    scope_bytes: int
    total_entries: int
    counted_bytes: int
    xla_cache_bytes: int
    pinned_matches: int
    shared_matches: int
    """How many stay because another project has used them."""
    aged_by_write_time: int
    """How many victims were chosen by age, with no last use known."""
    selection_note: str | None


def _by_value(catalog: Catalog, entries: list[Entry]) -> list[Entry]:
    """Order entries by compile time saved per byte, the least first. Their worth halves for each week without use."""
    fill_details(catalog.cache, entries)
    recorded, now_ns = catalog.records.of(entries), time.time_ns()

    def value(entry: Entry) -> tuple[float, int]:
        seconds = best_seconds(entry, recorded)
        seconds = 0 if seconds is None else seconds + _ROUNDED_AWAY_SECONDS * isinstance(seconds, int)
        idle_seconds = max(now_ns - entry.last_used_ns, 0) / SECOND_NS
        return seconds / max(entry.footprint, 1) * 0.5 ** (idle_seconds / VALUE_HALF_LIFE_SECONDS), entry.last_used_ns

    return sorted(entries, key=value)


def _over_limit(catalog: Catalog, entries: list[Entry], excess: int, policy: str) -> list[Entry]:
    if excess <= 0:
        return []
    if policy == "lru":
        return choose_victims(least_recently_used_first(entries), excess)
    ordered = _by_value(catalog, [entry for entry in entries if not entry.pinned])
    first = taken_first(catalog.reclaimable(ordered))
    victims = choose_victims(sorted(ordered, key=lambda entry: entry.key not in first), excess)
    excess -= footprint(victims)
    # One large victim may have made room for smaller ones that were chosen before it.
    spared = set()
    for entry in reversed(victims):
        if excess + entry.footprint <= 0 and entry.key not in first:
            excess += entry.footprint
            spared.add(entry.name)
    return [entry for entry in victims if entry.name not in spared]


def _matches(cache: EntryStore, selected: list[Entry], criteria: Criteria) -> list[Entry] | None:
    """What goes whatever the limit. None if the limit is all that is asked."""
    narrowing = Selector(older_than=criteria.selector.older_than, larger_than=criteria.selector.larger_than)
    if criteria.max_size is not None and narrowing.is_empty and not (criteria.names_entries or criteria.unused):
        return None
    matched = select(cache, selected, narrowing).entries
    named = {entry.key for entry in resolve_all(cache, criteria.keys)} if criteria.keys else criteria.among
    return matched if named is None else [entry for entry in matched if entry.key in named]


def _unshared(catalog: Catalog, entries: list[Entry], project: str | None) -> list[Entry]:
    owned = zip(entries, catalog.owners(entries), strict=True) if project else ()
    return [entry for entry, owners in owned if owners.is_only(project)] if project else entries


def _check(criteria: Criteria) -> None:
    if criteria.policy not in POLICIES:
        raise JaxCacheError(f"{criteria.policy!r} is not a policy. Choose lru or value.")
    if criteria.all_projects and not criteria.unused:
        raise JaxCacheError("--all-projects goes with --unused. To remove every project's entries, give --all.")
    if (
        criteria.max_size is None
        and criteria.selector.is_empty
        and not (criteria.keys or criteria.unused or criteria.everything)
    ):
        raise JaxCacheError("say what to prune: --max-size, a selector such as --older-than, a KEY, --unused or --all.")


def make_plan(cache: EntryStore, criteria: Criteria, progress: Progress = no_progress) -> PrunePlan:
    _check(criteria)
    cache.require_known_format()
    scan = cache.survey()
    entries, catalog = scan.entries, Catalog(cache, scan.entries, progress)
    selected, _, note = select(cache, entries, criteria.selector._replace(older_than=None, larger_than=None), catalog)
    project = None if criteria.selector.project is None else catalog.find(criteria.selector.project)
    scope, asked = _unshared(catalog, selected, project), _matches(cache, selected, criteria)
    scope_bytes, matched = footprint(scope), _unshared(catalog, asked or [], project)
    shared = len(selected) - len(scope) if asked is None else len(asked) - len(matched)
    if criteria.unused:
        from .prune_unused import unused_entries

        matched, shared = unused_entries(
            catalog, matched, project, all_projects=criteria.all_projects, force=criteria.force
        )
    victims = [entry for entry in matched if not entry.pinned]
    pinned_matches = len(matched) - len(victims)
    limit = criteria.max_size.of(scope_bytes) if isinstance(criteria.max_size, Share) else criteria.max_size
    if limit is not None:
        going, excess = set(victims), scope_bytes - footprint(victims) - limit
        victims += _over_limit(catalog, [entry for entry in scope if entry not in going], excess, criteria.policy)
    fill_details(cache, victims)
    is_by_age = limit is not None or criteria.selector.older_than is not None
    is_precise = len(victims) <= _PRECISE_UP_TO_ENTRIES or catalog.records.is_indexed or criteria.among is not None
    return PrunePlan(
        criteria=criteria,
        limit=limit,
        catalog=catalog,
        victims=victims,
        orphan_records=cache.removable_records(scan),
        recorded=catalog.records.of(victims) if is_precise else {},
        scope=scope,
        scope_bytes=scope_bytes,
        total_entries=len(entries),
        counted_bytes=scope_bytes if len(scope) == len(entries) else footprint(entries),
        xla_cache_bytes=cache.xla_cache_bytes(),
        pinned_matches=pinned_matches,
        shared_matches=shared,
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
    if plan.limit is not None and (folder := cache.own_folder()):
        from .prune_history import trim_uncounted

        # A limit on some of the entries leaves the others their history.
        trim_uncounted(folder, plan.limit + plan.counted_bytes - plan.scope_bytes)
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
    gone_bytes, limit = footprint(gone), plan.limit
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
    if plan.shared_matches:
        way_out = " --all-projects takes those too." * (plan.criteria.unused and plan.criteria.selector.project is None)
        yield f"{count(plan.shared_matches, 'entry')} that another project has used stayed.{way_out}"
    if plan.aged_by_write_time:
        yield f"For {plan.aged_by_write_time:,} of them only the write time is known, so that stood in for last use."
    if stuck_bytes is not None:
        yield f"The limit was not met: {format_size(stuck_bytes)} counted is pinned, or was used meanwhile."
    if plan.xla_cache_bytes:
        yield f"XLA's own caches take {format_size(plan.xla_cache_bytes)} of the total, and were left alone."
