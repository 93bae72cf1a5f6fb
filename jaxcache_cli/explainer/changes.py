"""One difference between two keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..words import listing


@dataclass(frozen=True)
class Change:
    component: str
    reason: str
    message: str
    remedy: str | None = None
    side_effect: bool = False
    """It may well follow from an earlier change in the list."""
    weight: float = field(default=1, repr=False)
    """How many things differ, for finding the nearest relative."""


def program_change(reason: str, items: Sequence[str], remedy: str | None = None) -> list[Change]:
    # Each constant takes a whole clause, with its place and both values.
    message = listing(items, limit=2) if reason == "constant" else listing(items)
    return [Change("computation", reason, message, remedy, weight=len(items))] if items else []
