"""Says what differs between two fingerprints, from their notes."""

from __future__ import annotations

from ....words import listing

_EDITED = "edited:"


def differing(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """A label that only one has follows from some other change, and so does that of whatever holds a changed part."""
    changed = [label for label in after if before.get(label, after[label]) != after[label]]
    changed = changed or sorted(before.keys() ^ after.keys())
    if outer := [label for label in changed if label.startswith((_EDITED, "the package "))]:
        return outer
    return changed


def describe(before: dict[str, str], after: dict[str, str]) -> str:
    phrases = [
        f"{label.removeprefix(_EDITED)} was edited" if label.startswith(_EDITED) else f"{label} changed"
        for label in differing(before, after)
    ]
    return listing(phrases) or "something that it reads changed"
