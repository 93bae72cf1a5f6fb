"""The summary of a run, and its layout in each place that shows one."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from ...debug import swallowing
from ...encoding import digest, to_json
from ...explainer.profile.sums import PHASE_NAMES, by_function, by_test, describe_hidden, describe_overlap
from ...explainer.profile.wording import Finding
from ...keys.fields import Facts, Header
from ...runs.direct import unmatched
from ...runs.events import BY_NAME, Work
from ...runs.run import LoggedRequest, Run
from ...schema import fits
from ...settings import FROM_INSTALL, FROM_PROGRAM
from ...store.backends.base import read_or_empty
from ...store.user import PerCacheStore
from ...tables import Table, markdown_section, seconds_cell
from ...units import format_seconds
from ...words import count, wrapped
from ..steps import describe_steps
from ..why import (
    DirectFunction,
    RunReport,
    describe_group,
    describe_net,
    describe_run,
    describe_split,
    group_misses,
    tally,
    typical_miss,
    unlisted_misses,
)
from .gates import is_direct_off

_SHOWN_FUNCTIONS = 10
_SHOWN_FINDINGS = 5
_SEEN_FILE, _REMEMBERED_FINDINGS = "findings.v1", 2000
# The hooks have warned of the rest themselves.
_SHOWN_NOTICES = (
    "cache-off",
    "uncacheable",
    "off-ignored",
    "late-variable",
    "dump",
    "custom-pass",
    "uncounted",
    "overridden",
)


def prepare() -> None:
    """Do what a first summary would have to, while the program still runs."""
    kind: Any
    for kind in (*BY_NAME.values(), Work, Header, Facts):
        fits(None, kind)


def _take_unseen(findings: list[Finding], cache: str | None, limit: int) -> list[Finding]:
    """The first findings that this user has not been given for that cache, which from now on they have."""
    if not findings:
        return []
    own = PerCacheStore(cache or "")
    seen = read_or_empty(own, _SEEN_FILE, 32 * _REMEMBERED_FINDINGS).split()

    def mark(finding: Finding) -> bytes:
        # Its seconds differ in each run, and its line with each edit above it.
        file = finding.place and finding.place.file
        return digest(to_json([finding.kind, finding.function, file, finding.count, finding.remedy]))[:16].encode()

    if news := [each for each in findings if mark(each) not in seen][:limit]:
        with swallowing(OSError):
            own.write(_SEEN_FILE, b"\n".join([*seen, *map(mark, news)][-_REMEMBERED_FINDINGS:]))
    return news


class RunSummary:
    """A run's report in a few lines, for `run`, `why`, the pytest plugin and a step of GitHub Actions."""

    def __init__(self, report: RunReport) -> None:
        self._report = report
        self._result, self._waited, self._hidden = tally(report), describe_split(report), describe_hidden(report)
        self._waited += describe_overlap(report.work)

    def _cache_lines(self, requests: list[LoggedRequest]) -> Iterator[str]:
        """What loading ahead hid, which cache was used, and what was kept out of it."""
        report = self._report
        if self._hidden:
            yield f"hid {self._hidden}"
        if report.directory:
            origin = ", set by the program" if report.directory_origin in (FROM_PROGRAM, FROM_INSTALL) else ""
            yield f"cache {', '.join(report.directories)}{origin}"
        if lost := [event for event, *_ in requests if event.get("not_stored") == "below-threshold"]:
            seconds = format_seconds(sum(miss["seconds"] for miss in lost))
            number = count(sum(miss.get("count", 1) for miss in lost), "compilation")
            yield f"JAX's thresholds kept out {number}, {seconds} lost on each run"

    def _more_findings(self, shown: int) -> str | None:
        more = len(self._report.findings[shown:])
        return f"`jaxcache profile` has {count(more, 'more finding')}" if more else None

    def for_run(self, run: Run, direct_patterns: Sequence[str], *, is_verbose: bool) -> list[str | None]:
        """The lines that `run` prints after its program. None stands for one that has nothing to say."""
        report = self._report
        direct = [each for each in report.direct if is_verbose or _is_news(each, direct_patterns)]
        if is_verbose:
            first, findings = self._result, [*(each.message for each in report.findings[:1]), self._more_findings(1)]
        else:
            has_unlisted_hits = any(each.state == "hit" and each not in direct for each in report.direct)
            first, findings = self._with_news(counts_direct=has_unlisted_hits)
        lines: list[str | None] = [first, *(each.message for each in report.interrupted[:_SHOWN_FUNCTIONS])]
        if is_verbose or report.hits < report.requests:
            lines += [f"waited {self._waited}" if report.seconds else None, *self._cache_lines(run.requests)]
        if left := [notice for notice in run.notices if notice["kind"] == "uploads-left"]:
            number = count(sum(notice["count"] for notice in left), "entry")
            lines.append(f"{number} not uploaded; `jaxcache push {shlex.quote(left[0]['remote'])}` finishes the job")
        lines += dict.fromkeys(notice["message"] for notice in run.notices if notice["kind"] in _SHOWN_NOTICES)
        if unlisted_misses(report) or any(miss.reason != "new" or miss.not_stored for miss in report.misses):
            lines.append("`jaxcache why` explains the misses")
        lines += [*findings, *(f"direct {each.describe()}" for each in direct[:_SHOWN_FUNCTIONS])]
        if more := len(direct[_SHOWN_FUNCTIONS:]):
            lines.append(f"`jaxcache why` has {count(more, 'more direct function')}")
        return lines

    def _with_news(self, *, counts_direct: bool) -> tuple[str, list[str | None]]:
        """The first line, which counts what needs no line of its own, and the findings that were not given before."""
        report = self._report
        news = _take_unseen(report.findings, report.directory, _SHOWN_FINDINGS)
        saved = sum(each.seconds_saved for each in report.direct)
        skipped = f"{count(report.direct_hits, 'trace')} skipped, {describe_net(saved)}"
        parts = [self._result, *[skipped] * counts_direct]
        if rest := len(report.findings) - len(news):
            parts.append(f"`jaxcache profile` has {count(rest, 'more finding' if news else 'finding')}")
        return "; ".join(parts), [each.message for each in news]

    def warning(self, run: Run, direct_patterns: Sequence[str]) -> str | None:
        message = unmatched(direct_patterns, [each.function for each in self._report.direct])
        return f"warning: {message}" if message and self._report.processes and not is_direct_off(run) else None

    def for_why(self) -> list[tuple[str, str | None]]:
        """The labels and values that `why` begins with."""
        report = self._report
        return [
            ("Run", describe_run(report.run, report.program, report.state, report.ranks)),
            ("Project", report.project),
            ("Started", report.started),
            ("Cache", ", ".join(report.directories) or "none was used"),
            ("Result", self._result),
            ("Waited", self._waited if report.seconds else None),
            ("Hidden", self._hidden),
            *describe_steps(report.interrupted, report.under_way),
            *(("Direct", each.describe()) for each in report.direct),
            *(("Note", notice) for notice in report.notices),
        ]

    def for_pytest(self, requests: list[LoggedRequest], shown_tests: int | None, columns: int) -> list[str]:
        """The lines of the plugin's section. The table's rows stay whole, so that a test's name can be copied."""
        report = self._report

        def fitted(*lines: str) -> list[str]:
            return [wrapped(line, "", "  ", columns) for line in lines]

        if not report.work:
            return fitted("Nothing was traced, compiled or loaded.", *report.notices)
        lines = fitted(
            self._result,
            f"Waited {self._waited}",
            *(line[0].upper() + line[1:] for line in self._cache_lines(requests)),
            *(f"Note: {notice}" for notice in [*report.notices, *(each.message for each in report.interrupted)]),
        )
        if tests := by_test(report.work)[:shown_tests]:
            rows = [(*map(seconds_cell, t.by_phase.values()), f"{t.hits:,}/{t.requests:,}", t.test) for t in tests]
            header = *map(str.upper, PHASE_NAMES), "HITS", "TEST"
            lines += ["", *Table(rows, "rrrrrl", header=header, indent=1).lines()]
        if report.findings:
            lines += fitted("", *(f"[{each.kind}] {each.message}" for each in report.findings[:_SHOWN_FINDINGS]))
        return lines + (fitted(f"{more}.") if (more := self._more_findings(_SHOWN_FINDINGS)) else [])

    def for_step(self) -> str:
        """The Markdown that GitHub Actions shows for the step."""
        report = self._report
        misses = [(typical_miss(group).reason, describe_group(group)) for group in group_misses(report.misses)]
        result = self._result if report.processes else "No process reported."
        text = markdown_section(f"jaxcache run: {report.program}", result)
        text += Table([(each.message,) for each in report.interrupted], header=("Interrupted",)).markdown()
        text += Table(misses, header=("Reason", "Misses")).markdown()
        if report.work:
            functions = [
                (str(row.named), f"{row.hits:,}/{row.requests:,}", *map(format_seconds, row.by_phase.values()))
                for row in by_function(report.work)
            ]
            header = "Function", "Hits", *map(str.capitalize, PHASE_NAMES.values())
            text += markdown_section(f"jaxcache profile: {report.program}", f"Waited {self._waited}.")
            text += Table(functions, header=header).markdown(_SHOWN_FUNCTIONS)
            text += Table(
                [(each.kind, each.message) for each in report.findings], header=("Kind", "Finding")
            ).markdown()
        return text


def _is_news(function: DirectFunction, patterns: Sequence[str]) -> bool:
    """A project's own direct functions hit day after day, and a wildcard takes in many that are not worth it."""
    if function.state == "not-worth-it":
        return function.function in patterns
    return function.state != "hit" or bool(patterns)
