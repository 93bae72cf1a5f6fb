"""Small pieces of wording that messages share."""

from __future__ import annotations

from collections.abc import Sequence

_LISTED = 3


def count(number: int, singular: str, plural: str | None = None) -> str:
    if number == 1:
        return f"1 {singular}"
    return f"{number:,} {plural or (singular[:-1] + 'ies' if singular.endswith('ry') else singular + 's')}"


def printable(text: str) -> str:
    """Text from a file or a file name must not steer the terminal that shows it."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listing(items: Sequence[str], separator: str = "; ", limit: int = _LISTED) -> str:
    shown = separator.join(items[:limit])
    return shown if len(items) <= limit else f"{shown}{separator}and {len(items) - limit} more"


def clipped(text: str, limit: int = 100) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."
