"""Small pieces of wording that messages share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

_LISTED = 3
_LISTED_SPANS = 8


def count(number: int, singular: str, plural: str | None = None) -> str:
    if number == 1:
        return f"1 {singular}"
    return f"{number:,} {plural or (singular[:-1] + 'ies' if singular.endswith('ry') else singular + 's')}"


def printable(text: str) -> str:
    """The text with control characters escaped, so that a file or its name cannot steer the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listing(items: Sequence[str], separator: str = "; ", limit: int = _LISTED, *, more: int | None = 0) -> str:
    """The first items, and a count of the rest. `more` is how many are not among `items`, or None if unknown."""
    shown, rest = separator.join(items[:limit]), len(items[limit:]) + (more or 0)
    if more is None:
        return f"{shown}{separator}and {'more' if rest else 'perhaps more'}"
    return f"{shown}{separator}and {rest:,} more" if rest else shown


def ranks_named(ranks: Iterable[int]) -> str:
    """The ranks in words, like "ranks 0-2, 5"."""
    ordered = sorted(set(ranks))
    spans = ([rank for _, rank in span] for _, span in groupby(enumerate(ordered), lambda each: each[1] - each[0]))
    named = [f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans]
    shown = ", ".join(named[:_LISTED_SPANS]) + f", ... ({len(ordered):,} in all)" * (len(named) > _LISTED_SPANS)
    return f"rank {shown}" if len(ordered) == 1 else f"ranks {shown}"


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
