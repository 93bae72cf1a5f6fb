"""The rows of `ls --long` and of `ls --by function`, in order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.parallel import Progress
from ..details import best_seconds, fill_details, read_recorded
from ..ls import ORDERS, Ordering
from .describe import Described, describe


class FunctionRow(NamedTuple):
    function: str
    source: str | None
    entries: int
    size_bytes: int
    compile_seconds: float | None
    last_used_ns: int
    rounded_times: int
    """How many entries have only whole seconds, rounded down."""
    unknown_times: int


_FUNCTION_ORDERS: dict[str, Callable[[FunctionRow], Any]] = {
    "last-used": attrgetter("last_used_ns"),
    "size": attrgetter("size_bytes"),
    "compile-time": lambda row: -1 if row.compile_seconds is None else row.compile_seconds,
    "module": lambda row: (row.function, row.source or ""),
}


def _by_precise_time(cache: EntryStore, entries: Sequence[Entry], progress: Progress) -> Callable[[Entry], float]:
    fill_details(cache, entries, progress=progress)
    recorded = read_recorded(cache, entries)
    return lambda entry: -1 if (seconds := best_seconds(entry, recorded)) is None else seconds


def list_long(cache: EntryStore, entries: Sequence[Entry], ordering: Ordering, progress: Progress) -> list[Described]:
    """Only those within the limit are read in full."""
    is_by_time = ordering.sort == "compile-time"
    key = _by_precise_time(cache, entries, progress) if is_by_time else ORDERS[ordering.sort]
    shown = sorted(entries, key=key, reverse=ordering.is_descending)[: ordering.limit]
    if not is_by_time:
        fill_details(cache, shown, progress=progress)
    return describe(cache, shown, progress, with_signatures=True)


def by_function(rows: Iterable[Described]) -> list[list[Described]]:
    groups: dict[Hashable, list[Described]] = {}
    for row in rows:
        groups.setdefault(row.identity, []).append(row)
    return list(groups.values())


def _summed(name: str, source: str | None, rows: Sequence[Described]) -> FunctionRow:
    times = [row.seconds for row in rows if row.seconds is not None]
    return FunctionRow(
        function=name,
        source=source,
        entries=len(rows),
        size_bytes=sum(row.entry.size for row in rows),
        compile_seconds=round(sum(times), 3) if times else None,
        last_used_ns=max(row.entry.last_used_ns for row in rows),
        rounded_times=sum(row.description.precise_seconds is None and row.seconds is not None for row in rows),
        unknown_times=len(rows) - len(times),
    )


def list_functions(
    cache: EntryStore, entries: Sequence[Entry], ordering: Ordering, progress: Progress
) -> list[FunctionRow]:
    """All of them, whatever the limit."""
    fill_details(cache, entries, progress=progress)
    # Two checkouts of one project give the same name and source, and so one row.
    named: dict[tuple[str, str | None], list[Described]] = {}
    for rows in by_function(describe(cache, entries, progress, with_signatures=False)):
        latest = max(rows, key=lambda row: (row.description.is_recorded, row.entry.last_used_ns)).description
        named.setdefault((latest.function, latest.source), []).extend(rows)
    functions = [_summed(*name, rows) for name, rows in named.items()]
    return sorted(functions, key=_FUNCTION_ORDERS[ordering.sort], reverse=ordering.is_descending)
