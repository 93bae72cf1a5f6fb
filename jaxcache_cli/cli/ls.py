"""`ls`."""

import enum
import os
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from ..errors import JaxCacheError
from ..keys.names import SHORT_HASH, hash_of
from ..ops.ls import Ordering, list_entries
from ..ops.open import open_cache
from ..ops.select import Selection, Selector, select_and_count
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..units import SECOND_NS, format_age, format_seconds, format_size, format_whole_seconds
from ..words import count, printable
from . import options, output

_PATIENCE_SECONDS = 0.3


class Order(str, enum.Enum):
    size = "size"
    compile_time = "compile-time"
    last_used = "last-used"
    module = "module"


class Grouping(str, enum.Enum):
    function = "function"


def ls(
    context: typer.Context,
    pattern: Annotated[
        str | None, typer.Argument(metavar="PATTERN", help="Only modules that match this glob, as with --module.")
    ] = None,
    long: Annotated[
        bool, typer.Option("--long", "-l", help="Add the source line, the signature and the precise compile time.")
    ] = False,
    by: Annotated[Grouping | None, typer.Option(help="Sum the entries of each function in one row.")] = None,
    sort: Annotated[Order, typer.Option(help="The largest, slowest or latest comes first.")] = Order.last_used,
    reverse: Annotated[bool, typer.Option("--reverse", "-r", help="Reverse the order.")] = False,
    limit: Annotated[int | None, typer.Option(min=0, metavar="N", help="Show only the first N.")] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print keys only.")] = False,
    module: options.Module = None,
    platform: options.Platform = None,
    jaxlib: options.Jaxlib = None,
    older_than: options.OlderThan = None,
    larger_than: options.LargerThan = None,
    as_json: options.ForScripts = False,
    directory: options.Directory = None,
    debug: options.Debug = False,
) -> None:
    """List the entries (alias: list)."""
    flags = {"--long": long, "--by": by, "--quiet": quiet}
    if len(given := [flag for flag, value in flags.items() if value]) > 1:
        raise JaxCacheError(f"{given[0]} and {given[1]} each choose what a row shows. Give only one.")
    selector, ordering = _with_pattern(options.selector_of(context), pattern), Ordering(sort.value, reverse, limit)
    cache = open_cache(options.location_of(context))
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


def _size(selection: Selection) -> int:
    return sum([entry.size for entry in selection.entries])


def _totals(selection: Selection, counted: int | None = None) -> str:
    totals = f"{count(len(selection.entries), 'entry')}, {format_size(_size(selection))}"
    return totals if counted is None else f"{totals} ({format_size(counted)} counted)"


def _list_plain(cache: EntryStore, selector: Selector, ordering: Ordering, as_json: bool, quiet: bool) -> Selection:
    with output.progress("Reading") as progress:
        shown, selection = list_entries(cache, selector, ordering, with_details=as_json or not quiet, progress=progress)
    output.note(selection.note)
    if as_json:
        from .ls_json import encode_listing

        output.write(encode_listing(shown, selection, _size(selection)))
    elif quiet:
        output.write("".join([f"{printable(entry.key)}\n" for entry in shown]))
    else:
        show_entries(shown)
        totals = _totals(selection)
        if len(shown) < len(selection.entries):
            totals = f"{len(shown):,} of {totals}"
        elif seconds := sum(entry.compile_seconds or 0 for entry in shown):
            totals += f", at least {format_seconds(seconds)} of compile time"
        output.line(totals)
    return selection


def _emit(selection: Selection, **rows: object) -> None:
    output.emit(total_entries=len(selection.entries), size_bytes=_size(selection), unjudged=selection.unjudged, **rows)


def _list_long(cache: EntryStore, selection: Selection, counted: int, ordering: Ordering, as_json: bool) -> None:
    from ..ops.functions.listings import list_long
    from .ls_functions import long_fields, show_long

    with output.progress("Reading", after_seconds=_PATIENCE_SECONDS) as progress:
        rows = list_long(cache, selection.entries, ordering, progress)
    if as_json:
        _emit(selection, entries=list(map(long_fields, rows)))
        return
    advice = show_long(rows, _hash_length([row.entry for row in rows]))
    output.line((f"{len(rows):,} of " if len(rows) < len(selection.entries) else "") + _totals(selection, counted))
    output.note(advice)


def _list_functions(cache: EntryStore, selection: Selection, counted: int, ordering: Ordering, as_json: bool) -> None:
    from ..ops.functions.listings import list_functions
    from .ls_functions import function_fields, show_functions

    with output.progress("Reading", after_seconds=_PATIENCE_SECONDS) as progress:
        rows = list_functions(cache, selection.entries, ordering, progress)
    shown = rows[: ordering.limit]
    if as_json:
        _emit(selection, functions=list(map(function_fields, shown)))
        return
    show_functions(shown)
    some = f"{len(shown):,} of " if len(shown) < len(rows) else ""
    output.line(f"{some}{count(len(rows), 'function')} with {_totals(selection, counted)}")


def _hash_length(entries: Sequence[Entry]) -> int:
    """Enough digits that each works as a KEY."""
    hashes = {hash_of(entry.key) for entry in entries}
    return next(n for n in (SHORT_HASH, 12, 16, 64) if len({digits[:n] for digits in hashes}) == len(hashes))


def show_entries(entries: Sequence[Entry]) -> None:
    now_ns, digits = time.time_ns(), _hash_length(entries)
    rows = [
        (
            hash_of(entry.key)[:digits],
            entry.module,
            format_size(entry.size),
            format_whole_seconds(entry.compile_seconds),
            format_age((now_ns - entry.last_used_ns) / SECOND_NS),
            "pinned" if entry.pinned else "",
        )
        for entry in entries
    ]
    if rows:
        output.table(rows, "lfrrll", header=("KEY", "MODULE", "SIZE", "COMPILE", "LAST USED", ""))
