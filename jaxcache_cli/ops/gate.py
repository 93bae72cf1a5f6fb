"""`run --fail-on-miss`: which misses count, and when a lack of them proves nothing."""

from __future__ import annotations

from collections.abc import Sequence

from ..errors import JaxCacheError
from ..store.runs import Run
from .diagnosis import REASONS, Miss
from .report import RunReport
from .selection import matches_module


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


def blind_spot(run: Run, report: RunReport) -> str | None:
    """Why a lack of misses proves nothing."""
    if not report.processes:
        return "no process reported"
    for notice in run.notices:
        if notice["kind"] in ("fell-back", "cache-off"):
            return "the hooks fell back to stock JAX" if notice["kind"] == "fell-back" else "the cache was off"
    return None if report.requests else "nothing was compiled or looked up"
