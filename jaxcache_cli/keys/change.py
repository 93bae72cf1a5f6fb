"""One difference between two keys."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

_LISTED = 3


@dataclass(frozen=True)
class Change:
    component: str
    reason: str
    message: str
    remedy: str | None = None
    side_effect: bool = False
    """It may well follow from an earlier change in the list."""
    weight: int = field(default=1, repr=False)
    """How many things differ, for finding the nearest relative."""


def listing(items: Sequence[str], separator: str = "; ", limit: int = _LISTED) -> str:
    shown = separator.join(items[:limit])
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"


def clipped(text: str, limit: int = 100) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def program_change(reason: str, items: Sequence[str], remedy: str | None = None) -> list[Change]:
    return [Change("computation", reason, listing(items), remedy, weight=len(items))] if items else []
