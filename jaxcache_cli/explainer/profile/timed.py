"""A run's work, line by line of its journals, in the form that the sums and the findings start from."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ...keys.names import function_of, module_of
from ...runs.events import PHASES, Function, FunctionKind, Hit, Miss, Phase, Work
from ...runs.process import Process
from ...runs.repeats import THE_REST
from ...runs.run import Run
from ..stablehlo import short_source

K = TypeVar("K", bound=Hashable)


class Place(NamedTuple):
    file: str
    line: int
    cell: str | None = None

    def __str__(self) -> str:
        return short_source(*self)


class Named(NamedTuple):
    """A function. One that is not the program's own counts separately for each line that calls it."""

    name: str
    place: Place | None

    @property
    def source(self) -> str | None:
        return str(self.place) if self.place else None

    def __str__(self) -> str:
        return f"{self.name} ({self.place})" if self.place else self.name


def named(function: Function) -> Named:
    file, line = function["file"], function["line"]
    return Named(function["name"], Place(file, line, function.get("cell")) if file and line else None)


@dataclass(eq=False)
class Timed:
    event: Work
    process: int
    """Its place among the run's."""
    function: Named
    seconds: dict[Phase, float]
    rank: int | None = None
    """None outside a multi-process job."""
    repeats: int = 0
    """How many of its requests were for a key that the process already had."""
    prepared: Hit | None = None
    """Its request, if another thread had loaded or read that ahead."""
    direct_hits: int = 0

    @property
    def kind(self) -> FunctionKind:
        return self.event["function"]["kind"]

    @property
    def key(self) -> str | None:
        return self.event.get("key")

    @property
    def count(self) -> int:
        return self.event.get("count", 1)

    @property
    def requests(self) -> int:
        return self.count if "outcome" in self.event else 0

    @property
    def hits(self) -> int:
        return self.count if self.event.get("outcome") == "hit" else 0

    @property
    def traces(self) -> int:
        return self.count - self.direct_hits if self.seconds["trace"] else 0

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    @property
    def end(self) -> float:
        return self.event["time"] + max((start + length for _, start, length in self.event["spans"]), default=0.0)


def total(work: Iterable[Timed]) -> float:
    return sum(each.total for each in work)


def grouped(work: Iterable[Timed], by: Callable[[Timed], K | None]) -> dict[K, list[Timed]]:
    """Those for which `by` gives None are left out."""
    groups: dict[K, list[Timed]] = {}
    for each in work:
        if (name := by(each)) is not None:
            groups.setdefault(name, []).append(each)
    return groups


def _untimed(request: Hit | Miss, process: Process) -> Work:
    """All that a request's own line says. That is all there is where the first release ran, or `warm --from`."""
    function = Function(name=function_of(module_of(request["key"])), kind="unknown", file=None, line=None)
    work = Work(event="work", function=function, time=process.start["time"], thread=0, spans=[], key=request["key"])
    work["outcome"], work["count"] = request["event"], request.get("count", 1)
    if request["event"] == "miss":
        work["time"], work["spans"] = request["time"], [("compile", 0.0, request["seconds"])]
    return work


def _work_of(process: Process) -> list[Work]:
    work = process.work()
    if any(each["function"] == THE_REST for each in work):
        return work
    keys = {each.get("key") for each in work}
    return work + [_untimed(event, process) for event, *_ in process.requests if event["key"] not in keys]


def timed_work(run: Run) -> list[Timed]:
    found = []
    for index, process in enumerate(run.processes):
        asked: set[str] = set()
        prepared = {hit["key"]: hit for hit, *_ in process.requests if hit["event"] == "hit" and "ahead" in hit}
        direct = Counter(hit["key"] for hit, *_ in process.requests if hit.get("direct"))
        rank = process.job["rank"] if process.job else None
        for event in _work_of(process):
            seconds = dict.fromkeys(PHASES, 0.0)
            for phase, _, length in event["spans"]:
                if phase in seconds:
                    seconds[phase] += length
            found.append(each := Timed(event, index, named(event["function"]), seconds, rank))
            if each.key:
                each.repeats = each.count - (each.key not in asked)
                each.prepared = prepared.pop(each.key, None) if each.hits else None
                each.direct_hits = min(direct[each.key], each.hits)
                direct[each.key] -= each.direct_hits
                asked.add(each.key)
    return found
