"""Chooses entries by selectors."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..clock import time
from ..errors import JaxCacheError
from ..keys.names import lambda_spellings
from ..store.entries import EntryStore
from ..store.listing import Entry
from ..store.parallel import Progress, no_progress
from ..units import SECOND_NS
from ..words import count
from .entry_details import fill_platforms

if TYPE_CHECKING:
    from .catalog import Catalog

_PLATFORMS = {"cpu": {"cpu"}, "cuda": {"cuda"}, "rocm": {"rocm"}, "tpu": {"tpu"}, "gpu": {"cuda", "rocm", "gpu"}}


class Selector(NamedTuple):
    """What an entry must match. None matches any."""

    module: str | None = None
    platform: str | None = None
    jaxlib: str | None = None
    older_than: float | None = None
    """Seconds since last use."""
    larger_than: int | None = None
    project: str | None = None
    """A path or a name."""
    reclaimable: bool | None = None

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in self)

    def check(self) -> None:
        if self.platform is not None and self.platform.lower() not in _PLATFORMS:
            raise JaxCacheError(f"{self.platform!r} is not a platform. Choose from {', '.join(_PLATFORMS)}.")
        if self.jaxlib is not None and not re.match(r"[0-9]+(\.|$)", self.jaxlib):
            raise JaxCacheError(f"{self.jaxlib!r} is not a version. Write one like 0.6.2, or 0.6 for all of those.")


class Selection(NamedTuple):
    """The entries that a selector matched."""

    entries: list[Entry]
    unjudged: int = 0
    """How many were left out because their jaxlib or their platform is not known."""
    note: str | None = None

    @property
    def size(self) -> int:
        return sum([entry.size for entry in self.entries])


def matches_module(module: str, pattern: str) -> bool:
    name = module.partition("_")[2]
    if spellings := lambda_spellings(pattern):
        return name in spellings
    return fnmatch.fnmatchcase(module, pattern) or fnmatch.fnmatchcase(name, pattern)


def catalog_of(cache: EntryStore, everything: Sequence[Entry] | None, progress: Progress = no_progress) -> Catalog:
    from .catalog import Catalog  # Only now, since a plain `ls` does without it.

    return Catalog(cache, everything, progress)


def select(
    cache: EntryStore, entries: Sequence[Entry], selector: Selector, catalog: Catalog | None = None
) -> Selection:
    """The entries that match. Without a catalog, `entries` must be all that the cache has."""
    selector.check()
    chosen = list(entries)
    if selector.module is not None:
        modules = {module for module in {entry.module for entry in chosen} if matches_module(module, selector.module)}
        chosen = [entry for entry in chosen if entry.module in modules]
    if selector.older_than is not None:
        cutoff_ns = time.time_ns() - selector.older_than * SECOND_NS
        chosen = [entry for entry in chosen if entry.last_used_ns < cutoff_ns]
    if selector.larger_than is not None:
        chosen = [entry for entry in chosen if entry.size > selector.larger_than]
    if selector._replace(module=None, older_than=None, larger_than=None).is_empty:
        return Selection(chosen)
    catalog = catalog or catalog_of(cache, entries)
    unjudged, notes = 0, []
    if selector.project is not None:
        project, owned = catalog.find(selector.project), list(zip(chosen, catalog.owners(chosen), strict=True))
        if unknown := sum(not owners.ids for _, owners in owned):
            unjudged += unknown
            notes.append(f"--project could not judge {count(unknown, 'entry')} of no known project.")
        chosen = [entry for entry, owners in owned if project in owners.ids]
    if selector.reclaimable:
        reclaimable = catalog.reclaimable(chosen)
        chosen = [entry for entry in chosen if entry.key in reclaimable]
    recorded = catalog.records.of(chosen)
    if selector.platform is not None:
        fill_platforms(cache, chosen, recorded)
        if unknown := sum(not entry.platform for entry in chosen):
            unjudged += unknown
            notes.append(f"--platform could not judge {count(unknown, 'entry')} that it cannot read.")
        if selector.platform.lower() in ("cuda", "rocm") and (unknown := sum(e.platform == "gpu" for e in chosen)):
            unjudged += unknown
            notes.append(f"--platform could not tell the vendor of {count(unknown, 'GPU entry')}; `gpu` selects those.")
        chosen = [entry for entry in chosen if entry.platform in _PLATFORMS[selector.platform.lower()]]
    if selector.jaxlib is not None:
        if unknown := sum(entry.key not in recorded for entry in chosen):
            unjudged += unknown
            notes.append(f"--jaxlib could not judge {count(unknown, 'entry')} with no record.")
        versions = {entry.key: f"{recorded[entry.key].jaxlib}." for entry in chosen if entry.key in recorded}
        chosen = [entry for entry in chosen if versions.get(entry.key, "").startswith(f"{selector.jaxlib}.")]
    return Selection(chosen, unjudged, " ".join(notes) or None)


def select_and_count(
    cache: EntryStore, selector: Selector, progress: Progress = no_progress
) -> tuple[Selection, int, Catalog]:
    """The selection from the whole cache, its counted size, and the catalog, which is then quicker."""
    survey = cache.survey()
    catalog = catalog_of(cache, survey.entries, progress)
    selection = select(cache, survey.entries, selector, catalog)
    # A record whose entry is gone counts until the cap or a prune next looks, and is then the first thing to go.
    orphans = cache.removable_records(survey) if selector.is_empty else []
    return selection, sum(entry.footprint for entry in selection.entries) + sum(each.size for each in orphans), catalog
