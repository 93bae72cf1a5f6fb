"""`ls`: the selected entries, in order."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.parallel import Progress, no_progress
from .entry_details import fill_details
from .select import Selection, Selector, select

ORDERS: dict[str, Callable[[Entry], Any]] = {
    "last-used": attrgetter("last_used_ns"),
    "size": attrgetter("size"),
    "compile-time": lambda entry: -1 if entry.compile_seconds is None else entry.compile_seconds,
    "module": lambda entry: (entry.module, entry.key),
}


class Ordering(NamedTuple):
    sort: str = "last-used"
    reverse: bool = False
    limit: int | None = None

    @property
    def is_descending(self) -> bool:
        return (self.sort != "module") != self.reverse


def list_entries(
    cache: EntryStore,
    selector: Selector = Selector(),  # noqa: B008 (immutable)
    ordering: Ordering = Ordering(),  # noqa: B008 (immutable)
    *,
    with_details: bool = True,
    progress: Progress = no_progress,
) -> tuple[list[Entry], Selection]:
    """Return the entries to show, the newest, largest or slowest first, and all that were selected."""
    selection = select(cache, cache.scan(), selector)
    is_sorted_by_details = ordering.sort == "compile-time"
    if is_sorted_by_details:
        fill_details(cache, selection.entries, is_everything=selector.is_empty, progress=progress)
    shown = sorted(selection.entries, key=ORDERS[ordering.sort], reverse=ordering.is_descending)[: ordering.limit]
    if with_details and not is_sorted_by_details:
        is_everything = selector.is_empty and len(shown) == len(selection.entries)
        fill_details(
            cache, selection.entries if is_everything else shown, is_everything=is_everything, progress=progress
        )
    return shown, selection
