"""`stats`: a cache's entries summed in groups, and its runs' counters."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from ..clock import time
from ..projects import Project
from ..runs.reader import Runs
from ..runs.run import Counters
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.parallel import Progress, meanwhile
from ..units import SECOND_NS, iso_time
from .catalog import Catalog, ProjectRow
from .entry_details import best_seconds, fill_platforms
from .ls_functions import is_jaxs_own
from .select import Selection, Selector, select_and_count

_AGES = {"under an hour": 3600, "under a day": 86400, "under a week": 604800, "under 30 days": 2592000}
_OLDER = "older"
_LISTED_RUNS = 10
_LISTED_FUNCTIONS, _TRIED_FUNCTIONS = 5, 100


@dataclass(frozen=True)
class Group:
    """The sums of the entries of one module, platform or age."""

    name: str | None
    entries: int
    size_bytes: int
    compile_seconds: int
    precise_compile_seconds: float


@dataclass(frozen=True)
class RunCounters:
    run: str
    started: str
    program: str
    project: Project | None
    counters: Counters


class VariedFunction(NamedTuple):
    name: str
    project: str | None
    variants: int


@dataclass(frozen=True)
class Stats:
    total: Group
    counted_bytes: int
    total_bytes: int | None
    """The size of the whole directory, whatever was selected."""
    unjudged: int
    pinned: int
    recorded: int
    counters: Counters | None
    modules: list[Group]
    platforms: list[Group]
    ages: list[Group]
    projects: list[ProjectRow]
    labels: dict[str, str]
    """What to call each project, by id."""
    reclaimable: list[Group]
    """By kind."""
    most_varied: list[VariedFunction]
    runs: list[RunCounters]
    notes: list[str | None]


def _most_varied(catalog: Catalog, entries: Sequence[Entry], reclaimable: Collection[str]) -> list[VariedFunction]:
    """The functions with most variants in use, but for JAX's small operations, which have one for each shape."""
    recorded = catalog.records.of(entries)
    groups: dict[tuple[str, Project | None], list[Entry]] = {}
    for entry in entries:
        facts = recorded.get(entry.key)
        if entry.key not in reclaimable and not (facts and facts.origin.is_jaxs_own):
            groups.setdefault((entry.module, catalog.compiler(facts.origin) if facts else None), []).append(entry)
    largest = sorted((each for each in groups.items() if len(each[1]) > 1), key=lambda each: -len(each[1]))
    varied = (
        VariedFunction(module, project.id if project else None, len(members))
        for (module, project), members in largest[:_TRIED_FUNCTIONS]
        if any(each.key in recorded for each in members)
        or not is_jaxs_own(catalog.cache, min(members, key=attrgetter("size")))
    )
    return list(islice(varied, _LISTED_FUNCTIONS))


def gather_stats(cache: EntryStore, selector: Selector, progress: Progress) -> Stats:
    selection, counted_bytes, catalog = select_and_count(cache, selector, progress)
    with meanwhile(cache.total_bytes, len(catalog.everything)) as total_bytes:
        return replace(_summed(catalog, selection, counted_bytes, progress), total_bytes=total_bytes())


def _summed(catalog: Catalog, selection: Selection, counted_bytes: int, progress: Progress) -> Stats:
    cache, (entries, unjudged, selection_note) = catalog.cache, selection
    recorded, reclaimable = catalog.records.of(entries), catalog.reclaimable(entries)
    fill_platforms(cache, entries, recorded, progress)
    now_ns, ages, limits = time.time_ns(), [*_AGES, _OLDER], [limit * SECOND_NS for limit in _AGES.values()]

    seconds = [best_seconds(entry, recorded) or 0 for entry in entries]

    def grouped(name_of: Callable[[Entry], str | None]) -> list[Group]:
        sums: dict[str | None, list[Any]] = defaultdict(lambda: [0, 0, 0, 0])
        for entry, precise in zip(entries, seconds, strict=True):
            group = sums[name_of(entry)]
            group[0] += 1
            group[1] += entry.size
            group[2] += entry.compile_seconds or 0
            group[3] += precise
        groups = (
            Group(name, number, size, whole, round(precise, 3)) for name, (number, size, whole, precise) in sums.items()
        )
        return sorted(groups, key=lambda group: -group.size_bytes)

    def age_of(entry: Entry) -> str:
        return ages[bisect_right(limits, now_ns - entry.last_used_ns)]

    counters, runs, note = None, [], None
    if (folder := cache.own_folder()) and not cache.newer_format:
        journals = Runs(folder)
        counters, note = journals.totals(), journals.note_on_newer()
        for run in islice(journals.recent(), _LISTED_RUNS):
            runs.append(RunCounters(run.id, iso_time(run.started_ns), run.program, run.project, run.counters))
    return Stats(
        total=next(iter(grouped(lambda entry: None)), Group(None, 0, 0, 0, 0)),
        counted_bytes=counted_bytes,
        total_bytes=None,
        unjudged=unjudged,
        pinned=sum(bool(entry.pinned) for entry in entries),
        recorded=len(recorded),
        counters=counters,
        modules=grouped(lambda entry: entry.module),
        platforms=grouped(lambda entry: entry.platform or None),
        ages=sorted(grouped(age_of), key=lambda group: ages.index(group.name or _OLDER)),
        projects=catalog.project_rows(entries),
        reclaimable=[group for group in grouped(lambda entry: reclaimable.get(entry.key)) if group.name],
        most_varied=_most_varied(catalog, entries, reclaimable),
        labels=catalog.labels(),
        runs=runs,
        notes=[selection_note, note],
    )
