"""`stats`, which sums a cache's entries and its runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import typer

from ..ops.select import Selector
from ..ops.stats import Group, Stats, gather_stats
from ..projects import distinct_labels
from ..runs.run import Counters
from ..units import format_seconds, format_size
from ..words import count
from . import options, output
from .listing import project_fields, show_projects

_SHOWN_GROUPS = 8
_SHOWN_RUNS = 5
_WHY_RECLAIMABLE = {
    "edited": "its code has been edited since",
    "upgraded": "its interpreter has a later jaxlib",
    "duplicate": "an equivalent key is used instead",
    "project-gone": "its project's folder is gone",
}


def stats(context: typer.Context, selector: Selector = options.SELECTORS, as_json: options.Json = False) -> None:
    """Show the cache's sizes, its hit rate and the time saved."""
    cache = options.cache_of(context)
    output.note(cache.newer_format)
    with output.progress("Reading") as progress:
        found = gather_stats(cache, selector, progress)
    for note in found.notes:
        output.note(note)
    if not as_json:
        _show_stats(found, cache.place)
        return
    output.emit(
        **_group_data(found.total, None),
        counted_bytes=found.counted_bytes,
        total_bytes=found.total_bytes,
        pinned=found.pinned,
        recorded=found.recorded,
        unjudged=found.unjudged,
        **_counter_data(found.counters),
        modules=[_group_data(group, "module") for group in found.modules],
        platforms=[_group_data(group, "platform") for group in found.platforms],
        ages=[_group_data(group, "age") for group in found.ages],
        projects=list(map(project_fields, found.projects)),
        reclaimable_bytes=sum(group.size_bytes for group in found.reclaimable),
        reclaimable=[_group_data(group, "kind") for group in found.reclaimable],
        runs=[
            {"run": r.run, "started": r.started, "program": r.program, "project": r.project and r.project.label}
            | _counter_data(r.counters)
            for r in found.runs
        ],
    )


def _group_data(group: Group, name: str | None) -> dict[str, Any]:
    data = output.plain_data(group)
    label = data.pop("name")
    return {name: label, **data} if name else data


def _counter_data(counters: Counters | None) -> dict[str, Any]:
    """The counters for JSON. They are null where the hooks have never run, since stock JAX counts nothing."""
    return {name: counters and round(value, 4) for name, value in output.plain_data(counters or Counters()).items()}


def _chart(title: str, groups: Sequence[Group]) -> None:
    if not groups:
        return
    output.heading(title)
    largest = max(group.size_bytes for group in groups) or 1
    rows = [
        (group.name or "unknown", f"{group.entries:,}", format_size(size), output.bar(size / largest))
        for group in groups[:_SHOWN_GROUPS]
        for size in [group.size_bytes]
    ]
    if rest := groups[_SHOWN_GROUPS:]:
        entries, size = sum(group.entries for group in rest), sum(group.size_bytes for group in rest)
        rows.append((f"{len(rest):,} more", f"{entries:,}", format_size(size), ""))
    output.table(rows, "frrl", indent=2)


def _counters(counters: Counters) -> str:
    requests = counters.hits + counters.misses
    rate = f" ({counters.hits / requests:.0%} hit rate)" if requests else ""
    return f"{count(counters.hits, 'hit')}, {count(counters.misses, 'miss', 'misses')}{rate}"


def _reclaimable(found: Stats) -> str:
    entries, size = sum(each.entries for each in found.reclaimable), sum(each.size_bytes for each in found.reclaimable)
    amount = f"{format_size(size)} in {count(entries, 'entry')}, which `jaxcache prune --reclaimable` frees"
    return amount if entries else "nothing that is known to be"


def _show_stats(found: Stats, place: str) -> None:
    total, counters = found.total, found.counters
    bound = "at least " if found.recorded < total.entries else ""
    whole = None if found.total_bytes is None else format_size(found.total_bytes)
    output.labelled(
        [
            ("Cache", place),
            ("Entries", f"{total.entries:,} ({found.recorded:,} with a record, {found.pinned:,} pinned)"),
            ("Size", f"{format_size(total.size_bytes)} (the entries alone)"),
            ("Counted", f"{format_size(found.counted_bytes)} (with records and -atime files: what a cap counts)"),
            ("Total", f"{whole} (every file in the directory)" if whole else "unknown: a folder cannot be read"),
            ("Reclaimable", _reclaimable(found)),
            ("Holds", f"{bound}{format_seconds(total.precise_compile_seconds)} of the compiler's own time"),
            ("Requests", _counters(counters) if counters else "unknown: only the hooks count them"),
            ("Time", counters.describe_time() if counters else None),
        ]
    )
    if found.reclaimable:
        output.heading("Reclaimable")
        kinds = [
            (str(group.name), f"{group.entries:,}", format_size(group.size_bytes), _WHY_RECLAIMABLE[str(group.name)])
            for group in found.reclaimable
        ]
        output.table(kinds, "lrrl", indent=2)
    if any(row.id for row in found.projects):
        output.heading("By project (an entry counts for each that has used it)")
        show_projects(found.projects[:_SHOWN_GROUPS], found.labels, indent=2)
        if more := len(found.projects[_SHOWN_GROUPS:]):
            output.line(f"and {more:,} more, which `jaxcache ls --by project` lists", indent=2)
    _chart("By module", found.modules)
    _chart("By platform", found.platforms)
    _chart("By last use", found.ages)
    if varied := found.most_varied:
        output.heading("Most variants (many is the sign of a recompile storm)")
        bars = [
            (name, found.labels.get(project or "", ""), f"{variants:,}", output.bar(variants / varied[0].variants))
            for name, project, variants in varied
        ]
        output.table(bars, "ffrl", indent=2)
    if runs := found.runs[:_SHOWN_RUNS]:
        output.heading("Latest runs")
        labels = distinct_labels(run.project for run in runs if run.project)
        rows = [
            (run.run, labels[run.project.id] if run.project else "unknown", str(c.hits), str(c.misses), *times)
            for run in runs
            for c in [run.counters]
            for times in [map(format_seconds, (c.seconds_saved, c.seconds_compiling))]
        ]
        output.table(rows, "lfrrrr", header=("RUN", "PROJECT", "HITS", "MISSES", "SAVED", "COMPILING"), indent=2)
