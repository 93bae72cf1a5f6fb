"""The four times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from ...runs.events import PHASES, Phase
from .timed import Timed

PHASE_NAMES: dict[Phase, str] = {"trace": "tracing", "lower": "lowering", "compile": "compiling", "load": "loading"}


@dataclass(frozen=True)
class Times:
    """Time that the program waited. Nothing is counted twice."""

    trace_seconds: float
    lower_seconds: float
    compile_seconds: float
    load_seconds: float

    @property
    def by_phase(self) -> dict[Phase, float]:
        return {phase: getattr(self, f"{phase}_seconds") for phase in PHASES}

    @property
    def seconds(self) -> float:
        return sum(self.by_phase.values())


class TimeFields(TypedDict):
    trace_seconds: float
    lower_seconds: float
    compile_seconds: float
    load_seconds: float


def times_of(work: Sequence[Timed]) -> TimeFields:
    trace, lower, compiling, load = (round(sum(each.seconds[phase] for each in work), 4) for phase in PHASES)
    return TimeFields(trace_seconds=trace, lower_seconds=lower, compile_seconds=compiling, load_seconds=load)
