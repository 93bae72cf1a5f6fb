"""`run --fail-on-miss`: which misses count, and when a lack of them proves nothing."""

from __future__ import annotations

from collections.abc import Sequence

from ...errors import JaxCacheError
from ...explainer.changes import REASONS
from ...explainer.wording import Miss
from ...runs.reader import Run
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
    return None if report.requests else "nothing was compiled or looked up"
