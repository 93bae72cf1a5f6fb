"""The Markdown summary that GitHub Actions shows for a step."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..ops.why.report import RunReport, describe_group, group_misses, tally
from ..words import printable
from . import output

if TYPE_CHECKING:
    from ..ops.warm.jobs import WarmResult

_SHOWN_ROWS = 50


def _text(text: str) -> str:
    """Entities stay text in Markdown, in HTML and in a table's cell. An underscore inside a word means nothing."""
    special = r"[\\`*\[\]<>&|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(text))


def _append(title: str, summary: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    path = os.environ.get("GITHUB_STEP_SUMMARY")
    if not path:
        return
    lines = ["", f"### {_text(title)}", "", _text(summary), ""]
    if rows:
        lines += [
            "| " + " | ".join(map(_text, row)) + " |" for row in [header, ["---"] * len(header), *rows[:_SHOWN_ROWS]]
        ]
        lines += ["", f"And {len(rows) - _SHOWN_ROWS} more."] if len(rows) > _SHOWN_ROWS else []
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
    except OSError as error:
        output.note(f"jaxcache: warning: cannot write GITHUB_STEP_SUMMARY: {error.strerror}.")


def add_run(report: RunReport) -> None:
    rows = [(group[0].reason, describe_group(group)) for group in group_misses(report.misses)]
    summary = tally(report) if report.processes else "No process reported."
    _append(f"jaxcache run: {report.program}", summary, ("Reason", "Misses"), rows)


def add_warm(result: WarmResult, summary: str) -> None:
    rows = [
        (state, item.item, item.reason) for state in ("failed", "missing", "skipped") for item in getattr(result, state)
    ]
    _append("jaxcache warm", summary, ("Outcome", "Item", "Reason"), rows)
