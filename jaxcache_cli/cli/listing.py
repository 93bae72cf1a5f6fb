"""`ls` and `stats`, which list and sum a cache's entries."""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Sequence
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..errors import JaxCacheError
from ..keys.names import SHORT_HASH, hash_of
from ..ops.ls import Ordering, list_entries
from ..ops.select import Selection, Selector, select_and_count
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..units import SECOND_NS, format_age, format_seconds, format_size, format_whole_seconds, iso_time
from ..words import count, printable
from . import options, output

if TYPE_CHECKING:
    from ..keys.signature import Signature
    from ..ops.ls_functions import DescribedEntry, FunctionRow
    from ..ops.stats import Group, Stats
    from ..runs.run import Counters

_PROGRESS_AFTER_SECONDS = 0.3
_SHOWN_GROUPS = 8
_SHOWN_RUNS = 5
_ENTRY_FIELDS = ("key", "module", "size_bytes", "compile_seconds", "codec", "last_used", "pinned")


class SortKey(str, enum.Enum):
    size = "size"
    compile_time = "compile-time"
    last_used = "last-used"
    module = "module"


class ListGrouping(str, enum.Enum):
    function = "function"


def ls(
    context: typer.Context,
    pattern: Annotated[
        str | None, typer.Argument(metavar="PATTERN", help="Only modules that match this glob, as with --module.")
    ] = None,
    long: Annotated[
        bool, typer.Option("--long", "-l", help="Add the source line, the signature and the precise compile time.")
    ] = False,
    by: Annotated[ListGrouping | None, typer.Option(help="Sum the entries of each function in one row.")] = None,
    sort: Annotated[SortKey, typer.Option(help="The largest, slowest or latest comes first.")] = SortKey.last_used,
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="Reverse the order.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Show only the first N.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print keys only.")] = False,
    selector: Selector = options.SELECTORS,
    as_json: options.Json = False,
) -> None:
    """List the entries (alias: list)."""
    flags = {"--long": long, "--by": by, "--quiet": quiet}
    if len(given := [flag for flag, value in flags.items() if value]) > 1:
        raise JaxCacheError(f"{given[0]} and {given[1]} each choose what a row shows. Give only one.")
    selector, ordering = _with_pattern(selector, pattern), Ordering(sort.value, reverse, limit)
    cache = options.cache_of(context)
    output.note(cache.newer_format)
    if long or by:
        selection, counted = select_and_count(cache, selector)
        output.note(selection.note)
        (_list_long if long else _list_functions)(cache, selection, counted, ordering, as_json)
    else:
        selection = _list_plain(cache, selector, ordering, as_json, quiet)
    if pattern and not selection.entries and selector == Selector(pattern):
        output.note(_hint(pattern))


def _with_pattern(selector: Selector, pattern: str | None) -> Selector:
    if pattern is None:
        return selector
    if selector.module is not None:
        raise JaxCacheError("PATTERN and --module do the same. Give only one.")
    if "/" in pattern:
        raise JaxCacheError(f"PATTERN is a module's name, and {pattern} is a path. To list a cache, pass --dir.")
    return selector._replace(module=pattern)


def _hint(pattern: str) -> str | None:
    if os.path.isdir(pattern):
        return f"PATTERN is a module's name. To list the cache in {pattern}, pass --dir."
    return None if "*" in pattern else f"PATTERN must match a whole name. For part of one, give '*{pattern}*'."


def _totals(selection: Selection, counted: int | None = None) -> str:
    totals = f"{count(len(selection.entries), 'entry')}, {format_size(selection.size)}"
    return totals if counted is None else f"{totals} ({format_size(counted)} counted)"


def _total_fields(selection: Selection) -> dict[str, int]:
    return {"total_entries": len(selection.entries), "size_bytes": selection.size, "unjudged": selection.unjudged}


def _share(shown: Sequence[object], whole: Sequence[object]) -> str:
    return f"{len(shown):,} of " if len(shown) < len(whole) else ""


def _age(used_ns: int) -> str:
    return format_age((time.time_ns() - used_ns) / SECOND_NS)


def _hash_length(entries: Sequence[Entry]) -> int:
    """How many digits of its hash each entry needs, to work as a KEY."""
    hashes = {hash_of(entry.key) for entry in entries}
    return next(n for n in (SHORT_HASH, 12, 16, 64) if len({digits[:n] for digits in hashes}) == len(hashes))


def _list_plain(cache: EntryStore, selector: Selector, ordering: Ordering, as_json: bool, quiet: bool) -> Selection:
    with output.progress("Reading") as progress:
        shown, selection = list_entries(cache, selector, ordering, with_details=as_json or not quiet, progress=progress)
    output.note(selection.note)
    if as_json:
        output.write(_encode_listing(shown, selection))
    elif quiet:
        output.write("".join([f"{printable(entry.key)}\n" for entry in shown]))
    else:
        show_entries(shown)
        some = _share(shown, selection.entries)
        seconds = 0 if some else sum(entry.compile_seconds or 0 for entry in shown)
        held = f", at least {format_seconds(seconds)} of compile time" if seconds else ""
        output.line(f"{some}{_totals(selection)}{held}")
    return selection


def show_entries(entries: Sequence[Entry]) -> None:
    digits = _hash_length(entries)
    rows = [
        (
            hash_of(entry.key)[:digits],
            entry.module,
            format_size(entry.size),
            format_whole_seconds(entry.compile_seconds),
            _age(entry.last_used_ns),
            "pinned" if entry.pinned else "",
        )
        for entry in entries
    ]
    if rows:
        output.table(rows, "lfrrll", header=("KEY", "MODULE", "SIZE", "COMPILE", "LAST USED", ""))


def _encode_listing(shown: Sequence[Entry], selection: Selection) -> bytes:
    """The output of `ls --json`. The json module would take longer over 100,000 rows than all the rest of `ls`."""
    import json

    import msgspec

    def in_ascii(name: str) -> str | msgspec.Raw:
        # msgspec would pass on what can steer a terminal, and refuse a file's name that is not UTF-8.
        return name if name.isascii() and name.isprintable() else msgspec.Raw(json.dumps(name))

    row = msgspec.defstruct("Row", _ENTRY_FIELDS, gc=False)
    rows = [
        row(in_ascii(e.key), in_ascii(e.module), e.size, e.compile_seconds, e.codec, used, e.pinned)
        for e in shown
        for used in [datetime.fromtimestamp(e.last_used_ns // SECOND_NS, timezone.utc)]
    ]
    return msgspec.json.encode({"schema": output.SCHEMA, **_total_fields(selection), "entries": rows}) + b"\n"


def _list_long(cache: EntryStore, selection: Selection, counted: int, ordering: Ordering, as_json: bool) -> None:
    from ..ops.ls_functions import list_long

    with output.progress("Reading", after_seconds=_PROGRESS_AFTER_SECONDS) as progress:
        rows = list_long(cache, selection.entries, ordering, progress)
    if as_json:
        output.emit(**_total_fields(selection), entries=list(map(_long_fields, rows)))
        return
    digits = _hash_length([row.entry for row in rows])
    signatures, twins = _signatures(rows, digits)
    cells = [
        (
            hash_of(entry.key)[:digits],
            said.function,
            said.source or "unknown",
            format_size(entry.size),
            format_whole_seconds(entry.compile_seconds)
            if said.precise_seconds is None
            else format_seconds(said.precise_seconds),
            _age(entry.last_used_ns),
            "pinned" if entry.pinned else "",
            signatures.get(entry, "unknown"),
        )
        for entry, said in rows
    ]
    if cells:
        header = ("KEY", "FUNCTION", "SOURCE", "SIZE", "COMPILE", "LAST USED", "", "SIGNATURE")
        output.table(cells, "lffrrllb", header=header)
    output.line(_share(rows, selection.entries) + _totals(selection, counted))
    if twins:
        output.note(f"`jaxcache diff {' '.join(twins)}` looks for what else differs.")


def _long_fields(row: DescribedEntry) -> dict[str, object]:
    entry, said = row
    used = iso_time(entry.last_used_ns)
    plain = entry.key, entry.module, entry.size, entry.compile_seconds, entry.codec, used, entry.pinned
    return dict(zip(_ENTRY_FIELDS, plain, strict=True)) | {
        "function": said.function,
        "source": said.source,
        "signature": str(said.signature) if said.signature else None,
        "precise_compile_seconds": said.precise_seconds,
    }


def _signatures(rows: Sequence[DescribedEntry], digits: int) -> tuple[dict[Entry, str], list[str]]:
    """Each entry's signature as shown, and the keys of the first two entries that those do not tell apart."""
    from ..ops.ls_functions import by_function, shorten_signatures

    texts: dict[Entry, str] = {}
    twins: list[str] = []
    for group in by_function(rows):
        known = {row.entry: row.description.signature for row in group if row.description.signature}
        shortened = shorten_signatures(known.values())
        first: dict[Signature, str] = {}
        for entry, signature in known.items():
            texts[entry], own = shortened[signature], hash_of(entry.key)[:digits]
            if (earlier := first.setdefault(signature, own)) != own:
                # Without a record, the static arguments may be what differs.
                texts[entry] += f" (same {'parameters' if signature.statics is None else 'signature'} as {earlier})"
                twins = twins or [earlier, own]
    return texts, twins


def _list_functions(cache: EntryStore, selection: Selection, counted: int, ordering: Ordering, as_json: bool) -> None:
    from ..ops.ls_functions import list_functions

    with output.progress("Reading", after_seconds=_PROGRESS_AFTER_SECONDS) as progress:
        rows = list_functions(cache, selection.entries, ordering, progress)
    shown = rows[: ordering.limit]
    if as_json:
        output.emit(**_total_fields(selection), functions=list(map(_function_fields, shown)))
        return
    cells = [
        (r.function, r.source or "unknown", f"{r.entries:,}", format_size(r.size_bytes), _time(r), _age(r.last_used_ns))
        for r in shown
    ]
    if cells:
        output.table(cells, "ffrrrl", header=("FUNCTION", "SOURCE", "ENTRIES", "SIZE", "COMPILE", "LAST USED"))
    output.line(f"{_share(shown, rows)}{count(len(rows), 'function')} with {_totals(selection, counted)}")


def _function_fields(row: FunctionRow) -> dict[str, object]:
    fields = {name: getattr(row, name) for name in ("function", "source", "entries", "size_bytes", "compile_seconds")}
    return fields | {"last_used": iso_time(row.last_used_ns)}


def _time(row: FunctionRow) -> str:
    if not (row.rounded_times or row.unknown_times):
        return format_seconds(row.compile_seconds or 0)
    if row.compile_seconds:
        return f">={format_seconds(row.compile_seconds)}"
    return "?" if row.unknown_times else f"<{row.rounded_times:,} s"


def stats(context: typer.Context, selector: Selector = options.SELECTORS, as_json: options.Json = False) -> None:
    """Show the cache's sizes, its hit rate and the time saved."""
    from ..ops.stats import gather_stats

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
        runs=[
            {"run": r.run, "started": r.started, "program": r.program, **_counter_data(r.counters)} for r in found.runs
        ],
    )


def _group_data(group: Group, name: str | None) -> dict[str, Any]:
    data = output.plain_data(group)
    label = data.pop("name")
    return {name: label, **data} if name else data


def _counter_data(counters: Counters | None) -> dict[str, Any]:
    """The counters for JSON. They are null where the hooks have never run, since stock JAX counts nothing."""
    from ..runs.run import Counters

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
        bars = [
            (str(group.name), f"{group.entries:,}", output.bar(group.entries / varied[0].entries)) for group in varied
        ]
        output.table(bars, "frl", indent=2)
    if found.runs:
        output.heading("Latest runs")
        rows = [
            (run.run, str(c.hits), str(c.misses), format_seconds(c.seconds_saved), format_seconds(c.seconds_compiling))
            for run in found.runs[:_SHOWN_RUNS]
            for c in [run.counters]
        ]
        output.table(rows, "frrrr", header=("RUN", "HITS", "MISSES", "SAVED", "COMPILING"), indent=2)
