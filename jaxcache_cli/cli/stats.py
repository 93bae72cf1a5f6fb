"""`stats`."""

from collections.abc import Sequence
from typing import Any

import typer

from ..ops.open import open_cache
from ..ops.stats import Group, Stats, gather_stats
from ..runs.run import Counters
from ..units import format_seconds, format_size
from ..words import count
from . import options, output

_SHOWN_GROUPS = 8
_SHOWN_RUNS = 5


def stats(
    context: typer.Context,
    module: options.Module = None,
    platform: options.Platform = None,
    jaxlib: options.Jaxlib = None,
    older_than: options.OlderThan = None,
    larger_than: options.LargerThan = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """Show the cache's sizes, its hit rate and the time saved."""
    selector = options.selector_of(context)
    cache = open_cache(options.location_of(context))
    output.note(cache.newer_format)
    with output.progress("Reading") as progress:
        found = gather_stats(cache, selector, progress)
    for note in found.notes:
        output.note(note)
    if not as_json:
        _show(found, cache.place)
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
        runs=[
            {"run": r.run, "started": r.started, "program": r.program, **_counter_data(r.counters)} for r in found.runs
        ],
    )


def _group_data(group: Group, name: str | None) -> dict[str, Any]:
    data = output.plain_data(group)
    label = data.pop("name")
    return {name: label, **data} if name else data


def _counter_data(counters: Counters | None) -> dict[str, Any]:
    """Null where the hooks have never run: stock JAX counts nothing."""
    return {name: counters and round(value, 4) for name, value in output.plain_data(counters or Counters()).items()}


def _chart(title: str, groups: Sequence[Group]) -> None:
    if not groups:
        return
    output.heading(title)
    largest = max(group.size_bytes for group in groups) or 1
    rows = [
        (
            group.name or "unknown",
            f"{group.entries:,}",
            format_size(group.size_bytes),
            output.bar(group.size_bytes / largest),
        )
        for group in groups[:_SHOWN_GROUPS]
    ]
    if rest := groups[_SHOWN_GROUPS:]:
        rows.append(
            (
                f"{len(rest):,} more",
                f"{sum(g.entries for g in rest):,}",
                format_size(sum(g.size_bytes for g in rest)),
                "",
            )
        )
    output.table(rows, "frrl", indent=2)


def _counters(counters: Counters) -> str:
    requests = counters.hits + counters.misses
    rate = f" ({counters.hits / requests:.0%} hit rate)" if requests else ""
    return f"{count(counters.hits, 'hit')}, {count(counters.misses, 'miss', 'misses')}{rate}"


def _show(found: Stats, place: str) -> None:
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
            ("Holds", f"{bound}{format_seconds(total.precise_compile_seconds)} of compile time"),
            ("Requests", _counters(counters) if counters else "unknown: only the hooks count them"),
            ("Time", counters.describe_time() if counters else None),
        ]
    )
    _chart("By module", found.modules)
    _chart("By platform", found.platforms)
    _chart("By last use", found.ages)
    if varied := sorted((group for group in found.modules if group.entries > 1), key=lambda group: -group.entries)[:5]:
        output.heading("Most variants (many is the sign of a recompile storm)")
        output.table(
            [(str(g.name), f"{g.entries:,}", output.bar(g.entries / varied[0].entries)) for g in varied],
            "frl",
            indent=2,
        )
    if found.runs:
        output.heading("Latest runs")
        rows = [
            (run.run, str(c.hits), str(c.misses), format_seconds(c.seconds_saved), format_seconds(c.seconds_compiling))
            for run in found.runs[:_SHOWN_RUNS]
            for c in [run.counters]
        ]
        output.table(rows, "frrrr", header=("RUN", "HITS", "MISSES", "SAVED", "COMPILING"), indent=2)
