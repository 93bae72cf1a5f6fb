"""`ls --long` and `ls --by function`, which plain `ls` does not wait to import."""

import time
from collections.abc import Sequence

from ..keys.names import hash_of
from ..ops.functions.contrast import contrast
from ..ops.functions.describe import Described
from ..ops.functions.listings import FunctionRow, by_function
from ..ops.functions.signature import Signature
from ..store.listing import Entry
from ..units import SECOND_NS, format_age, format_seconds, format_size, format_whole_seconds, iso_time
from . import output


def _age(used_ns: int) -> str:
    return format_age((time.time_ns() - used_ns) / SECOND_NS)


def long_fields(row: Described) -> dict[str, object]:
    entry, said = row
    return {
        "key": entry.key,
        "module": entry.module,
        "size_bytes": entry.size,
        "compile_seconds": entry.compile_seconds,
        "codec": entry.codec,
        "last_used": iso_time(entry.last_used_ns),
        "pinned": entry.pinned,
        "function": said.function,
        "source": said.source,
        "signature": str(said.signature) if said.signature else None,
        "precise_compile_seconds": said.precise_seconds,
    }


def function_fields(row: FunctionRow) -> dict[str, object]:
    fields = {name: getattr(row, name) for name in ("function", "source", "entries", "size_bytes", "compile_seconds")}
    return fields | {"last_used": iso_time(row.last_used_ns)}


def _signatures(rows: Sequence[Described], digits: int) -> tuple[dict[Entry, str], list[str]]:
    """Return each entry's, and the keys of the first two that they do not tell apart."""
    texts: dict[Entry, str] = {}
    twins: list[str] = []
    for group in by_function(rows):
        known = {row.entry: row.description.signature for row in group if row.description.signature}
        shortened, first = contrast(known.values()), dict[Signature, str]()
        for entry, signature in known.items():
            texts[entry], own = shortened[signature], hash_of(entry.key)[:digits]
            if (earlier := first.setdefault(signature, own)) != own:
                # Without a record, the static arguments may be what differs.
                texts[entry] += f" (same {'parameters' if signature.statics is None else 'signature'} as {earlier})"
                twins = twins or [earlier, own]
    return texts, twins


def show_long(rows: Sequence[Described], digits: int) -> str | None:
    """Return advice, if there are rows that the table does not tell apart."""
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
    return f"`jaxcache diff {' '.join(twins)}` looks for what else differs." if twins else None


def _time_of(row: FunctionRow) -> str:
    if not (row.rounded_times or row.unknown_times):
        return format_seconds(row.compile_seconds or 0)
    if row.compile_seconds:
        return f">={format_seconds(row.compile_seconds)}"
    return "?" if row.unknown_times else f"<{row.rounded_times:,} s"


def show_functions(rows: Sequence[FunctionRow]) -> None:
    cells = [
        (
            row.function,
            row.source or "unknown",
            f"{row.entries:,}",
            format_size(row.size_bytes),
            _time_of(row),
            _age(row.last_used_ns),
        )
        for row in rows
    ]
    if cells:
        output.table(cells, "ffrrrl", header=("FUNCTION", "SOURCE", "ENTRIES", "SIZE", "COMPILE", "LAST USED"))
