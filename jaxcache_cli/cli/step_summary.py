"""The Markdown summary that GitHub Actions shows for a step."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..explainer.profile.times import PHASE_NAMES
from ..ops.why.report import RunReport, describe_group, describe_split, group_misses, tally, typical_miss
from ..settings import STEP_SUMMARY_VARIABLE
from ..units import format_seconds
from ..words import printable
from . import output

if TYPE_CHECKING:
    from ..ops.warm.jobs import WarmResult

_SHOWN_ROWS = 50
_SHOWN_FUNCTIONS = 10


def _text(text: str) -> str:
    """Entities stay text in Markdown, in HTML and in a table's cell. An underscore inside a word means nothing."""
    special = r"[\\`*\[\]<>&|~#!$@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\."
    return re.sub(special, lambda found: f"&#{ord(found[0])};", printable(text))


def _table(header: Sequence[str], rows: Sequence[Sequence[str]], limit: int = _SHOWN_ROWS) -> list[str]:
    lines = ["| " + " | ".join(map(_text, row)) + " |" for row in [header, ["---"] * len(header), *rows[:limit]]]
    return (["", *lines] if rows else []) + (["", f"And {len(rows) - limit} more."] if len(rows) > limit else [])


def _section(title: str, summary: str, *tables: list[str]) -> list[str]:
    return ["", f"### {_text(title)}", "", _text(summary), *(line for table in tables for line in table)]


def _append(lines: list[str]) -> None:
    if not (path := os.environ.get(STEP_SUMMARY_VARIABLE)):
        return
    try:
        with open(path, "a", encoding="utf-8") as file:
            file.write("\n".join(lines) + "\n")
    except OSError as error:
        output.note(f"jaxcache: warning: cannot write GITHUB_STEP_SUMMARY: {error.strerror}.")


def add_run(report: RunReport) -> None:
    misses = [(typical_miss(group).reason, describe_group(group)) for group in group_misses(report.misses)]
    summary = tally(report) if report.processes else "No process reported."
    lines = _section(f"jaxcache run: {report.program}", summary, _table(("Reason", "Misses"), misses))
    if report.work and os.environ.get(STEP_SUMMARY_VARIABLE):
        from ..explainer.profile.sums import by_function  # Only now, since every run waits for its imports.

        functions = [
            (str(row.named), f"{row.hits:,}/{row.requests:,}", *map(format_seconds, row.by_phase.values()))
            for row in by_function(report.work)
        ]
        lines += _section(
            f"jaxcache profile: {report.program}",
            f"Waited {describe_split(report)}.",
            _table(("Function", "Hits", *map(str.capitalize, PHASE_NAMES.values())), functions, _SHOWN_FUNCTIONS),
            _table(("Kind", "Finding"), [(finding.kind, finding.message) for finding in report.findings]),
        )
    _append(lines)


def add_warm(result: WarmResult, summary: str) -> None:
    rows = [
        (state, item.item, item.reason) for state in ("failed", "missing", "skipped") for item in getattr(result, state)
    ]
    _append(_section("jaxcache warm", summary, _table(("Outcome", "Item", "Reason"), rows)))
