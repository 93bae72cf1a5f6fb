"""`ls`, which lists a cache's entries, alone or summed by function or by project."""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import JaxCacheError
from ..keys.names import SHORT_HASH, function_of, hash_of
from ..ops.ls import Ordering, list_entries
from ..ops.select import Selection, Selector, select_and_count
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..units import SECOND_NS, format_age, format_seconds, format_size, format_whole_seconds, iso_time
from ..words import count, printable
from . import options, output

if TYPE_CHECKING:
    from ..keys.signature import Signature
    from ..ops.catalog import Catalog, ProjectRow
    from ..ops.ls_functions import DescribedEntry, FunctionRow

_ENTRY_FIELDS = ("key", "module", "size_bytes", "compile_seconds", "codec", "last_used", "pinned")


class SortKey(str, enum.Enum):
    size = "size"
    compile_time = "compile-time"
    last_used = "last-used"
    module = "module"


class ListGrouping(str, enum.Enum):
    function = "function"
    project = "project"


def ls(
    context: typer.Context,
    pattern: Annotated[
        str | None, typer.Argument(metavar="PATTERN", help="Only modules that match this glob, as with --module.")
    ] = None,
    long: Annotated[
        bool,
        typer.Option("--long", "-l", help="Add the project, the source line, the signature and what is reclaimable."),
    ] = False,
    by: Annotated[
        ListGrouping | None, typer.Option(help="Sum the entries of each function, or each project, in one row.")
    ] = None,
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
        with output.progress("Reading", after_seconds=output.SOON_SECONDS) as progress:
            selection, counted, catalog = select_and_count(cache, selector, progress)
            catalog.records.of(selection.entries if ordering.limit is None or by else [])
        output.note(selection.note)
        lister = _list_long if long else _list_projects if by is ListGrouping.project else _list_functions
        lister(catalog, selection, counted, ordering, as_json)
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
        _show_entries(shown)
        some = _share(shown, selection.entries)
        seconds = 0 if some else sum(entry.compile_seconds or 0 for entry in shown)
        held = f", at least {format_seconds(seconds)} of compile time" if seconds else ""
        output.line(f"{some}{_totals(selection)}{held}")
    return selection


def _show_entries(entries: Sequence[Entry]) -> None:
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


def entry_table(catalog: Catalog, entries: Sequence[Entry]) -> Callable[[Sequence[Entry]], int]:
    """A function that shows whose some of these entries were, even once they are gone, and returns how many."""
    recorded, owners, digits = catalog.records.of(entries), catalog.owners(entries), _hash_length(entries)
    cells = {
        entry: (
            hash_of(entry.key)[:digits],
            facts.origin.function if facts else function_of(entry.module),
            (facts and facts.origin.source) or "unknown",
            catalog.describe(projects),
            format_size(entry.size),
            _compile_time(entry, facts.seconds if facts else None),
            _age(entry.last_used_ns),
        )
        for entry, projects in zip(entries, owners, strict=True)
        for facts in [recorded.get(entry.key)]
    }

    def show(chosen: Sequence[Entry]) -> int:
        if rows := [cells[entry] for entry in chosen if entry in cells]:
            output.table(
                rows, "lfffrrl", header=("KEY", "FUNCTION", "SOURCE", "PROJECT", "SIZE", "COMPILE", "LAST USED")
            )
        return len(rows)

    return show


def _compile_time(entry: Entry, precise: float | None) -> str:
    return format_whole_seconds(entry.compile_seconds) if precise is None else format_seconds(precise)


def _project_column(cells: Sequence[str]) -> list[str]:
    """A header and its cells, which are left out if they would all say the same."""
    return ["PROJECT", *cells] if len(set(cells)) > 1 else [""] * (len(cells) + 1)


def _list_long(catalog: Catalog, selection: Selection, counted: int, ordering: Ordering, as_json: bool) -> None:
    from ..ops.ls_functions import list_long

    with output.progress("Reading", after_seconds=output.SOON_SECONDS) as progress:
        rows = list_long(catalog, selection.entries, ordering, progress)
    entries = [row.entry for row in rows]
    owners, reclaimable = catalog.owners(entries), catalog.reclaimable(entries)
    if as_json:
        fields = [
            _long_fields(row)
            | {"projects": list(map(catalog.name, each.ids)), "reclaimable": reclaimable.get(row.entry.key)}
            for row, each in zip(rows, owners, strict=True)
        ]
        output.emit(**_total_fields(selection), entries=fields)
        return
    digits = _hash_length(entries)
    signatures, twins = _signatures(rows, digits)
    title, *projects = _project_column(list(map(catalog.describe, owners)))
    cells = [
        (
            hash_of(entry.key)[:digits],
            said.function,
            said.source or "unknown",
            project,
            format_size(entry.size),
            _compile_time(entry, said.precise_seconds),
            _age(entry.last_used_ns),
            "pinned" if entry.pinned else reclaimable.get(entry.key, ""),
            signatures.get(entry, "unknown"),
        )
        for (entry, said), project in zip(rows, projects, strict=True)
    ]
    if cells:
        header = ("KEY", "FUNCTION", "SOURCE", title, "SIZE", "COMPILE", "LAST USED", "", "SIGNATURE")
        output.table(cells, "lfffrrllb", header=header)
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


def _list_functions(catalog: Catalog, selection: Selection, counted: int, ordering: Ordering, as_json: bool) -> None:
    from ..ops.ls_functions import list_functions

    with output.progress("Reading", after_seconds=output.SOON_SECONDS) as progress:
        rows = list_functions(catalog, selection.entries, ordering, progress)
    shown, labels = rows[: ordering.limit], catalog.labels()
    if as_json:
        fields = [_function_fields(row) | {"project": row.project and catalog.name(row.project)} for row in shown]
        output.emit(**_total_fields(selection), functions=fields)
        return
    title, *projects = _project_column([labels.get(row.project or "", "unknown") for row in shown])
    cells = [
        (
            r.function,
            r.source or "unknown",
            project,
            f"{r.entries:,}",
            format_size(r.size_bytes),
            _time(r),
            _age(r.last_used_ns),
        )
        for r, project in zip(shown, projects, strict=True)
    ]
    if cells:
        output.table(cells, "fffrrrl", header=("FUNCTION", "SOURCE", title, "ENTRIES", "SIZE", "COMPILE", "LAST USED"))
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


def _list_projects(catalog: Catalog, selection: Selection, counted: int, ordering: Ordering, as_json: bool) -> None:
    from ..ops.ls_functions import list_projects

    rows = list_projects(catalog, selection.entries, ordering)
    shown = rows[: ordering.limit]
    if as_json:
        output.emit(**_total_fields(selection), projects=list(map(project_fields, shown)))
        return
    show_projects(shown, catalog.labels())
    known = [row for row in rows if row.id]
    share = _share([row for row in shown if row.id], known)
    output.line(f"{share}{count(len(known), 'project')} with {_totals(selection, counted)}")
    if sum(row.entries for row in rows) > len(selection.entries):
        output.note("An entry counts for each project that has used it.")


def project_fields(row: ProjectRow) -> dict[str, object]:
    fields = {name: getattr(row, name) for name in ("project", "path", "entries", "size_bytes", "reclaimable_bytes")}
    return fields | {"last_used": iso_time(row.last_used_ns)}


def show_projects(rows: Sequence[ProjectRow], labels: Mapping[str, str], indent: int = 0) -> None:
    cells = [
        (
            labels.get(row.id or "", "unknown"),
            f"{row.entries:,}",
            format_size(row.size_bytes),
            format_size(row.reclaimable_bytes) if row.reclaimable_bytes else "-",
            _age(row.last_used_ns),
            row.path or "",
        )
        for row in rows
    ]
    if cells:
        header = ("PROJECT", "ENTRIES", "SIZE", "RECLAIMABLE", "LAST USED", "PATH")
        output.table(cells, "frrrlf", header=header, indent=indent)
