"""Chooses the entries that make room, for `prune` and for the cap alike."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import attrgetter

from .listing import Entry


def footprint(entries: Iterable[Entry]) -> int:
    return sum(entry.footprint for entry in entries)


def least_recently_used_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=attrgetter("last_used_ns"))


def choose_victims(ordered: Sequence[Entry], excess: int) -> list[Entry]:
    """The first that are not pinned, until they free `excess` bytes or there are no more."""
    victims = []
    for entry in ordered:
        if excess <= 0:
            break
        if not entry.pinned:
            victims.append(entry)
            excess -= entry.footprint
    return victims
