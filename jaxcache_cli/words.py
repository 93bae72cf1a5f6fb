"""Small pieces of wording that messages share."""

from __future__ import annotations

import re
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


def wrapped(text: str, first: str, later: str, columns: int | None) -> str:
    text = printable(text)
    if columns is None or len(first) + len(text) <= columns:
        return first + text
    import textwrap

    # A path or a key stays in one piece, so that it can be copied. So does a number with its unit.
    wrapper = textwrap.TextWrapper(columns, first, later, break_long_words=False, break_on_hyphens=False)
    return wrapper.fill(re.sub(r"(?<=\d) (?=(?:[kMGT]?B|s|min|h|x|more)\b)|(?<=\d x) ", "\0", text)).replace("\0", " ")
