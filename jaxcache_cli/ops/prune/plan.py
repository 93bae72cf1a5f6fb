"""Decides what a prune is to remove. It changes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...clock import time
from ...errors import JaxCacheError
from ...store.backends.base import FileInfo
from ...store.entries import EntryStore
from ...store.eviction import choose_victims, footprint, least_recently_used_first
from ...store.listing import Entry
from ...units import SECOND_NS
from ..details import Recorded, best_seconds, fill_details, read_recorded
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

    @property
    def names_entries(self) -> bool:
        """Those that are named go even if they have just been used."""
        return bool(self.keys or self.everything)


@dataclass(frozen=True)
class Plan:
    criteria: Criteria
    victims: list[Entry]
    orphan_records: list[FileInfo]
    recorded: dict[str, Recorded]
    """Of the victims, unless they are too many."""
    scope: list[Entry]
    """The entries that the limit applies to."""
    scope_bytes: int
    total_entries: int
    counted_bytes: int
    xla_cache_bytes: int
    pinned_matches: int
    aged_by_write_time: int
    """Victims that were chosen by age, with no last use known."""
    selection_note: str | None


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
        from .unused import unused_entries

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


def make_plan(cache: EntryStore, criteria: Criteria) -> Plan:
    _check(criteria)
    cache.require_known_format()
    survey = cache.survey()
    entries = survey.entries
    scope, _, note = select(cache, entries, criteria.selector._replace(older_than=None, larger_than=None))
    scope_bytes, matched = footprint(scope), _matches(cache, scope, criteria)
    victims = [entry for entry in matched if not entry.pinned]
    pinned_matches = len(matched) - len(victims)
    if criteria.max_size is not None:
        going, excess = set(victims), scope_bytes - footprint(victims) - criteria.max_size
        victims += _over_limit(cache, [entry for entry in scope if entry not in going], excess, criteria.policy)
    fill_details(cache, victims)
    is_by_age = criteria.max_size is not None or criteria.selector.older_than is not None
    return Plan(
        criteria=criteria,
        victims=victims,
        orphan_records=cache.removable_records(survey),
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
