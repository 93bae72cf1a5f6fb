"""The gate `--baseline`, which fails if a function has grown. It goes by counts, since times would make it flake."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from ...errors import JaxCacheError
from ...explainer.profile.comparison import FunctionChange, SavedRow, compare
from ...explainer.profile.findings import jitted_functions
from ...keys.names import module_of
from ...runs.run import Run
from ...tables import Table, markdown_section
from ...words import count, listing
from ..profile.saved import describe_grown_lines, read_saved_profile
from ..why import RunReport, counted_functions
from .gates import GateFailure, is_allowed

_USUAL_PERCENT = "10"


class Growth(NamedTuple):
    """The gate's verdict."""

    headline: str
    grown: list[tuple[str, str, str]]
    """Each function that has grown too much, how, and its lines that have."""
    gap: str | None
    """Why a lack of those proves nothing."""

    @property
    def failure(self) -> GateFailure | None:
        causes = [f"{name}: {how}." + (f" Grown: {lines}." if lines else "") for name, how, lines in self.grown]
        return GateFailure(self.headline, causes) if causes else None

    def for_step(self) -> str:
        result = f"Nothing to judge by, because {self.gap}" if self.gap and not self.grown else self.headline
        table = Table(self.grown, header=("Function", "Growth", "Lines that grew"))
        return markdown_section("jaxcache run --baseline", f"{result}.") + table.markdown()


def _is_uncounted(row: SavedRow) -> bool:
    """Whether it was compiled, and yet has no count. With the cache off it has no variants either."""
    return row.get("operations") is None and bool(row["variants"] or row.get("compile_seconds"))


class BaselineGate:
    def __init__(self, path: str, percent: str | None) -> None:
        given = re.fullmatch(
            r"\s*([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*%?\s*", _USUAL_PERCENT if percent is None else percent
        )
        if not given:
            raise JaxCacheError(f"--max-growth {percent!r} is not a percentage. Write one like 10 or 2.5.")
        self._path, self._percent, self._rows = path, given[1], read_saved_profile(path)
        if self._rows and not any("operations" in row for row in self._rows):
            raise JaxCacheError(
                f"{path} has no operations, since an earlier jaxcache saved it. Save the profile again."
            )

    def _excesses(self, change: FunctionChange) -> Iterator[str]:
        if (was := change.was) and (now := change.now) and (was["variants"] or not _is_uncounted(was)):
            counts = {"operations": (was.get("operations"), now.get("operations"))}
            for name, (before, after) in (counts | {"variants": (was["variants"], now["variants"])}).items():
                if before is not None and after is not None and after > before * (1 + Fraction(self._percent) / 100):
                    yield f"{before:,} to {after:,} {name}" + (f" (+{after / before - 1:.0%})" if before else "")

    def judge(self, run: Run, report: RunReport, allowed: Sequence[str], user_place: str) -> Growth:
        # Which line an operation outside `jit` is listed at depends on which was first to use its shape.
        jitted = {work[0].function for work in jitted_functions(report.work)}
        changes = compare(self._rows, counted_functions(run, report.work, user_place))
        shared = [(each, each.after) for each in changes if each.was and each.after and each.after.named in jitted]
        judged = [each for each, row in shared if not is_allowed((module_of(key.key) for key in row.keys), allowed)]
        grown = [
            (each.name, ", ".join(excesses), describe_grown_lines(each))
            for each in judged
            if (excesses := list(self._excesses(each)))
        ]
        gap = None
        if unknown := [each.name for each in judged if each.now and _is_uncounted(each.now)]:
            gap = f"no record has the program of {listing(unknown, ', ')}"
        elif unknown := [each.name for each in judged if each.was and _is_uncounted(each.was)]:
            gap = (
                f"{self._path} lacks the operations of {listing(unknown, ', ')}. Save it right after a run with a cache"
            )
        number = count(len(grown), "function") if grown else f"None of {count(len(judged), 'function')}"
        headline = f"{number} grew by more than {self._percent}% since {self._path}"
        return Growth(headline, grown, gap if shared else f"{self._path} shares no jitted function with the run")
