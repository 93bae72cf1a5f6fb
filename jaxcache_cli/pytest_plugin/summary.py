"""What the plugin says at the end of a session."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from typing import NamedTuple

from ..explainer.profile.ahead import describe_hidden
from ..explainer.profile.sums import TestSums, by_test
from ..explainer.profile.times import PHASE_NAMES
from ..ops.run import gate, remarks
from ..ops.run.hosting import Hosted
from ..ops.why.parts import Part
from ..ops.why.report import (
    RunReport,
    build_report,
    describe_group,
    describe_saving,
    describe_split,
    group_misses,
    typical_miss,
)
from ..runs.process import Logged
from ..runs.run import Run
from ..words import count, printable, wrapped

_FLAG = "--jaxcache-fail-on-miss"
_SHOWN_FINDINGS = 5
_SHOWN_FAILURES = 10
_SHOWN_CAUSES = 3


class Summary(NamedTuple):
    lines: list[str]
    failure: list[str]
    """Why the gate fails, if it does."""

    @staticmethod
    def fitted(lines: list[str]) -> Iterator[str]:
        """A table's row starts with a space, and stays whole so that its test can be copied."""
        columns = shutil.get_terminal_size().columns
        for line in lines:
            indent = "  " * line.startswith("\t")
            text = line.removeprefix("\t")
            yield printable(line) if line.startswith(" ") else wrapped(text, indent, indent + "  ", columns)


def summarise(hosted: Hosted, shown: int | None, *, is_gate: bool) -> Summary:
    run, part = hosted.so_far()
    # To explain each miss of a large suite would take long, and only a few are shown.
    report = build_report(run, hosted.reports, part, explains=False)
    failure = _failure(run, part, report, hosted.reports) if is_gate else []
    if not report.work:
        return Summary(["Nothing was traced, compiled or loaded.", *report.notices], failure)
    misses = report.requests - report.hits
    lines = [
        f"{count(report.hits, 'hit')}, {count(misses, 'miss', 'misses')}; {describe_saving(report)}",
        f"Waited {describe_split(report)}",
        *([f"Hid {hidden}"] if (hidden := describe_hidden(report)) else []),
        *(remark[0].upper() + remark[1:] for remark in remarks.on_the_cache(report, part.requests)),
        *(f"Note: {notice}" for notice in report.notices),
        *_table(by_test(report.work), shown),
    ]
    if report.findings:
        lines += ["", *(f"[{finding.kind}] {finding.message}" for finding in report.findings[:_SHOWN_FINDINGS])]
    if more := len(report.findings[_SHOWN_FINDINGS:]):
        lines.append(f"`jaxcache profile` has {count(more, 'more finding')}.")
    return Summary(lines, failure)


def _table(tests: list[TestSums], shown: int | None) -> list[str]:
    rows = [
        [*(f"{seconds:.2f}" if seconds else "-" for seconds in row.by_phase.values()), f"{row.hits:,}/{row.requests:,}"]
        for row in tests[:shown]
    ]
    cells = [[*map(str.upper, PHASE_NAMES), "HITS"], *rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [
        f" {'  '.join(map(str.rjust, row, widths))}  {test}"
        for row, test in zip(cells, ["TEST", *(row.test for row in tests)], strict=False)
    ]
    return ["", *lines] if rows else []


def _failure(run: Run, part: Part, report: RunReport, reports: str) -> list[str]:
    missed: dict[str | None, list[Logged]] = {}
    for request in part.requests:
        if request.event["event"] == "miss":
            missed.setdefault(request.event.get("test"), []).append(request)
    if not missed:
        gap = gate.blind_spot(run, report)
        return [f"{_FLAG} has nothing to judge by, because {gap}."] if gap else []
    tests = sorted(missed, key=lambda test: -sum(each.event["seconds"] for each in missed[test]))[:_SHOWN_FAILURES]
    chosen = Part([request for test in tests for request in missed[test]], [], [])
    misses = build_report(run, reports, chosen).misses
    lines = [f"{_FLAG}: {count(report.requests - report.hits, 'compilation')} missed the cache"]
    for test in tests:
        groups = group_misses([miss for miss in misses if miss.test == test])
        lines.append(test or "(outside any test)")
        lines += [f"\t[{typical_miss(group).reason}] {describe_group(group)}" for group in groups[:_SHOWN_CAUSES]]
        lines += [f"\tAnd {len(groups) - _SHOWN_CAUSES:,} more."] * (len(groups) > _SHOWN_CAUSES)
    if rest := len(missed) - len(tests):
        lines.append(f"And {count(rest, 'more test')}. `jaxcache why --all` has every miss.")
    return lines
