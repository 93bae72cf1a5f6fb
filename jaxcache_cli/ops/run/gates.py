"""The gates of `run` and of the plugin: which misses and findings count, and when a lack of them proves nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...errors import JaxCacheError
from ...explainer.profile.findings import count_variants, jitted_functions, variants
from ...explainer.profile.wording import Finding, as_finding
from ...explainer.reasons import REASONS
from ...explainer.wording import ExplainedMiss
from ...runs.journal import THE_REST
from ...runs.run import Run
from ...words import count
from ..select import matches_module
from ..why import RunReport, count_misses, describe_group, group_misses, typical_miss


class GateFailure(NamedTuple):
    """Why a gate fails: one line, and a line for each cause."""

    headline: str
    causes: list[str]


def check_allowed_reasons(reasons: Sequence[str]) -> None:
    for reason in reasons:
        if reason not in REASONS:
            raise JaxCacheError(f"{reason!r} is not a reason. Choose from {', '.join(REASONS)}.")


def describe_misses(misses: list[ExplainedMiss]) -> GateFailure:
    causes = [f"[{typical_miss(group).reason}] {describe_group(group)}" for group in group_misses(misses)]
    return GateFailure(f"{count(count_misses(misses), 'compilation')} missed the cache", causes)


def _is_excused(miss: ExplainedMiss, reasons: set[str]) -> bool:
    """Whether all that changed is allowed. A new shape must not let an edit through beside it."""
    changed = {change.reason for change in miss.changes if not change.side_effect}
    is_by_change = miss.reason in changed
    return miss.not_stored in reasons or (miss.reason in reasons and (changed <= reasons or not is_by_change))


def judge_misses(report: RunReport, modules: Sequence[str], reasons: Sequence[str]) -> GateFailure | None:
    unexcused = (miss for miss in report.misses if not _is_excused(miss, set(reasons)))
    misses = [miss for miss in unexcused if not is_allowed([miss.module], modules)]
    return describe_misses(misses) if misses else None


def judge_retraces(report: RunReport, modules: Sequence[str]) -> GateFailure | None:
    retraces = (finding for finding in report.findings if finding.kind == "retrace")
    return _judge_findings(retraces, modules, "traced again to the same program")


def judge_variants(report: RunReport, modules: Sequence[str], most: int) -> GateFailure | None:
    # These count whatever they cost and however few they are, so the report's findings may lack them.
    found = (as_finding(variants(work)) for work in jitted_functions(report.work) if count_variants(work) > most)
    costliest = sorted(found, key=lambda finding: -finding.seconds)
    return _judge_findings(costliest, modules, f"with more than {count(most, 'variant')}")


def judge_shortcuts(report: RunReport) -> GateFailure | None:
    stale = [each.describe() for each in report.direct if each.state == "stale"]
    return GateFailure(count(len(stale), "stale shortcut"), stale) if stale else None


def _judge_findings(findings: Iterable[Finding], allowed: Sequence[str], what: str) -> GateFailure | None:
    causes = [f"[{each.kind}] {each.message}" for each in findings if not is_allowed(each.modules, allowed)]
    return GateFailure(f"{count(len(causes), 'function')} {what}", causes) if causes else None


def is_allowed(modules: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(matches_module(module, pattern) for module in modules for pattern in patterns)


def is_direct_off(run: Run) -> bool:
    return any(notice["kind"] == "direct-off" for notice in run.notices)


def direct_gap(run: Run, report: RunReport, patterns: Sequence[str]) -> str | None:
    """Why no shortcut was checked, if none was."""
    if any(each["state"] == "hit" for process in run.processes for each in process.direct):
        return None
    if is_direct_off(run):
        return "direct mode is off"
    if report.direct:
        return "no call had a confirmed shortcut. Run the program twice with --direct first"
    return "no function that --direct names was called" if patterns else "no function was named with --direct"


def timing_gap(run: Run, report: RunReport) -> str | None:
    """Why the run may have retraces or variants that its profile does not show."""
    if any(notice["kind"] == "degraded" and "timing" in notice["lost"] for notice in run.notices):
        return "the hooks could not time functions on this JAX"
    is_summed = any(each.event["function"] == THE_REST for each in report.work)
    return "a process did too many kinds of work to list" if is_summed else None


def counting_gap(run: Run) -> str | None:
    """Why the run may have made requests that its journals do not show."""
    for notice in run.notices:
        if notice["kind"] == "fell-back" or (notice["kind"] == "degraded" and "counting" in notice["lost"]):
            return "the hooks could not count requests on this JAX"
        if notice["kind"] == "uncounted":
            return "some requests could not be counted"
    return "a journal is damaged" if run.is_damaged else None


def blind_spot(run: Run, report: RunReport) -> str | None:
    """Why a lack of misses proves nothing."""
    if not report.processes:
        return "no process reported"
    if gap := counting_gap(run):
        return gap
    if any(notice["kind"] == "cache-off" for notice in run.notices):
        return "the cache was off"
    if uncacheable := [notice["message"] for notice in run.notices if notice["kind"] == "uncacheable"]:
        return uncacheable[0].rstrip(".")
    return None if report.requests else "nothing was compiled or looked up"
