"""`ls`."""

import enum
import time
from collections.abc import Sequence
from typing import Annotated

import typer

from ..keys.names import SHORT_HASH, hash_of
from ..ops.ls import list_entries
from ..ops.open import open_cache
from ..store.listing import Entry
from ..units import SECOND_NS, format_age, format_seconds, format_size
from ..words import count, printable
from . import options, output


class Order(str, enum.Enum):
    size = "size"
    compile_time = "compile-time"
    last_used = "last-used"
    module = "module"


def ls(
    context: typer.Context,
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
    selector = options.selector_of(context)
    cache = open_cache(options.location_of(context))
    with output.progress("Reading") as progress:
        shown, selection = list_entries(
            cache,
            selector,
            sort=sort.value,
            reverse=reverse,
            limit=limit,
            with_details=as_json or not quiet,
            progress=progress,
        )
    output.note(selection.note)
    output.note(cache.newer_format)
    size = sum([entry.size for entry in selection.entries])
    if as_json:
        from .ls_json import encode_listing

        output.write(encode_listing(shown, selection, size))
    elif quiet:
        output.write("".join([f"{printable(entry.key)}\n" for entry in shown]))
    else:
        show_entries(shown)
        totals = f"{count(len(selection.entries), 'entry')}, {format_size(size)}"
        if len(shown) < len(selection.entries):
            totals = f"{len(shown):,} of {totals}"
        elif seconds := sum(entry.compile_seconds or 0 for entry in shown):
            totals += f", at least {format_seconds(seconds)} of compile time"
        output.line(totals)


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
            "?" if entry.compile_seconds is None else f"{entry.compile_seconds} s" if entry.compile_seconds else "<1 s",
            format_age((now_ns - entry.last_used_ns) / SECOND_NS),
            "pinned" if entry.pinned else "",
        )
        for entry in entries
    ]
    if rows:
        output.table(rows, "lfrrll", header=("KEY", "MODULE", "SIZE", "COMPILE", "LAST USED", ""))
