"""On a terminal, colours what went and what came in a sentence that says what changed."""

import re
from collections.abc import Iterable

from ..explainer.phrases import Change, Mark
from ..words import printable, wrapped
from . import output


def _loosely(text: str) -> str:
    """A pattern for it, wherever its lines were broken."""
    return r"\s+".join(map(re.escape, printable(text).split()))


def _pattern(mark: Mark) -> str:
    """Rich takes the name of a group for its style. A name may read like a value, so the last match counts."""
    lead, after, rest = mark.phrase.rpartition(mark.after) if mark.after else (mark.phrase, "", "")
    lead, before, middle = lead.rpartition(mark.before) if mark.before else (lead, "", "")
    parts = _loosely(lead), f"(?P<red>{_loosely(before)})", _loosely(middle), f"(?P<green>{_loosely(after)})"
    return r"\s*".join([*parts, _loosely(rest)])


def line(text: str, changes: Iterable[Change], *, indent: int = 0, hang: int = 0) -> None:
    if not output.is_coloured():
        output.line(text, indent=indent, hang=hang)
        return
    from rich.console import Console
    from rich.text import Text

    shown = Text(wrapped(text, " " * indent, " " * (indent + hang), output.width()))
    for mark in (mark for change in changes for mark in change.marks if mark.phrase in text):
        shown.highlight_regex(_pattern(mark))
    console = Console(force_terminal=True, color_system="standard", soft_wrap=True)
    with console.capture() as captured:
        console.print(shown)
    output.write(captured.get())
