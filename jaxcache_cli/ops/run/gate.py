"""The gates of `run`: which misses and findings count, and when a lack of them proves nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from ...errors import JaxCacheError
from ...explainer.changes import REASONS
from ...explainer.profile.findings import count_variants, jitted_functions, variants
from ...explainer.profile.wording import Finding, as_finding
from ...explainer.wording import Miss
from ...runs.repeats import THE_REST
from ...runs.run import Run
from ..select import matches_module
from ..why.report import RunReport


def check_allowed_reasons(reasons: Sequence[str]) -> None:
    for reason in reasons:
        if reason not in REASONS:
            raise JaxCacheError(f"{reason!r} is not a reason. Choose from {', '.join(REASONS)}.")


def unaccepted_misses(report: RunReport, modules: Sequence[str], reasons: Sequence[str]) -> list[Miss]:
    return [
        miss
        for miss in report.misses
        if not {miss.reason, miss.not_stored} & set(reasons)
        and not any(matches_module(miss.module, m) for m in modules)
    ]


def _unaccepted(findings: Iterable[Finding], modules: Sequence[str]) -> list[Finding]:
    return [
        each for each in findings if not any(matches_module(m, allowed) for m in each.modules for allowed in modules)
    ]


def unaccepted_retraces(report: RunReport, modules: Sequence[str]) -> list[Finding]:
    return _unaccepted((finding for finding in report.findings if finding.kind == "retrace"), modules)


def unaccepted_variants(report: RunReport, most: int, modules: Sequence[str]) -> list[Finding]:
    """Whatever they cost, and however few they are."""
    found = (variants(work) for work in jitted_functions(report.work) if count_variants(work) > most)
    return _unaccepted(sorted(map(as_finding, found), key=lambda finding: -finding.seconds), modules)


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
