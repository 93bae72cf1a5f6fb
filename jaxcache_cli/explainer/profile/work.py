"""A run's timed work, which the sums and the findings start from, and what tells a function's variants apart."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from ...clock import time
from ...keys.fields import LibraryEntry
from ...keys.names import function_of, module_of
from ...keys.record import Record
from ...keys.signature import Argument, types_by_name
from ...runs.events import (
    LISTED_CHANGES,
    PHASES,
    BegunStep,
    FunctionKind,
    HitEvent,
    InputKind,
    MissEvent,
    Phase,
    TimedFunction,
    Work,
)
from ...runs.journal import THE_REST
from ...runs.run import Process, Run
from ..function_identity import short_source

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")


class CodeLine(NamedTuple):
    file: str
    line: int
    cell: str | None = None

    def __str__(self) -> str:
        return short_source(*self)


class FunctionId(NamedTuple):
    """A function. One that is not the program's own counts separately for each line that calls it."""

    name: str
    place: CodeLine | None

    @property
    def source(self) -> str | None:
        return str(self.place) if self.place else None

    def __str__(self) -> str:
        return f"{self.name} ({self.place})" if self.place else self.name


def function_id(function: TimedFunction) -> FunctionId:
    file, line = function["file"], function["line"]
    return FunctionId(function["name"], CodeLine(file, line, function.get("cell")) if file and line else None)


@dataclass(eq=False)
class TimedWork:
    """One `work` line of a journal, with its seconds by phase."""

    event: Work
    process: int
    """Its index among the run's processes."""
    function: FunctionId
    seconds: dict[Phase, float]
    rank: int | None = None
    """None outside a multi-process job."""
    repeats: int = 0
    """How many of its requests were for a key that the process already had."""
    prepared: HitEvent | None = None
    """Its request, if another thread had loaded or read that ahead."""
    direct_hits: int = 0

    @property
    def kind(self) -> FunctionKind:
        return self.event["function"]["kind"]

    @property
    def entry(self) -> LibraryEntry | None:
        """The user's call of a library that led to it."""
        return self.event["function"].get("entry")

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


def total(work: Iterable[TimedWork]) -> float:
    return sum(each.total for each in work)


def grouped(items: Iterable[T], by: Callable[[T], K | None]) -> dict[K, list[T]]:
    """The items, grouped by what `by` gives. Those for which it gives None are left out."""
    groups: dict[K, list[T]] = {}
    for each in items:
        if (name := by(each)) is not None:
            groups.setdefault(name, []).append(each)
    return groups


def _untimed(request: HitEvent | MissEvent, process: Process) -> Work:
    """The work that a request's own line shows. Older journals have no more, and nor has `warm --from`."""
    function = TimedFunction(name=function_of(module_of(request["key"])), kind="unknown", file=None, line=None)
    work = Work(event="work", function=function, time=process.start["time"], thread=0, spans=[], key=request["key"])
    work["outcome"], work["count"] = request["event"], request.get("count", 1)
    if request["event"] == "miss":
        work["time"], work["spans"] = request["time"], [("compile", 0.0, request["seconds"])]
    return work


def open_steps(process: Process) -> list[tuple[BegunStep, float]]:
    """Each thread's innermost step that had not ended, with its seconds until now, or until it was last seen."""
    if process.end or not (found := process.steps):
        return []
    until = time.time() if process.is_going else found["time"]
    return [(step, max(until - step["time"], 0.0)) for step in {s["thread"]: s for s in found["steps"]}.values()]


def _unended(step: BegunStep, seconds: float) -> Work:
    spans = [(step["phase"], 0.0, seconds)]
    work = Work(event="work", function=step["function"], time=step["time"], thread=step["thread"], spans=spans)
    return {**work, "test": step["test"]} if "test" in step else work


def _work_of(process: Process) -> list[Work]:
    work = process.work() + [_unended(*each) for each in open_steps(process)]
    if any(each["function"] == THE_REST for each in work):
        return work
    keys = {each.get("key") for each in work}
    return work + [_untimed(event, process) for event, *_ in process.requests if event["key"] not in keys]


def timed_work(run: Run) -> list[TimedWork]:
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
            found.append(each := TimedWork(event, index, function_id(event["function"]), seconds, rank))
            if each.key:
                each.repeats = each.count - (each.key not in asked)
                each.prepared = prepared.pop(each.key, None) if each.hits else None
                each.direct_hits = min(direct[each.key], each.hits)
                direct[each.key] -= each.direct_hits
                asked.add(each.key)
    return found


_OF_THE_FUNCTION = ("function", "given")
InputValues = dict[tuple[InputKind, str], str | None]
"""One variant's inputs, by kind and name. None is for an input that this variant lacks."""


class VaryingInput(NamedTuple):
    """An input that differs between a function's variants."""

    kind: InputKind
    name: str
    values: list[str | None]
    """The distinct ones, in order. One alone means that it read the same each time, but was not equal."""


def known_inputs(work: Sequence[TimedWork]) -> dict[str, InputValues]:
    """The inputs of each key of one function. A journal gives only a few, and what differs from the first variant."""
    known: dict[str, InputValues] = {}
    for lines in grouped(work, lambda each: each.process if "inputs" in each.event else None).values():
        changes = [
            change for each in lines for change in each.event.get("changes", ()) if change[0] not in _OF_THE_FUNCTION
        ]
        first: InputValues = {(kind, name): before for kind, name, before, _ in changes}
        for each in lines:
            own = each.event.get("changes", [])
            values = dict(first) if len(own) < LISTED_CHANGES else {}
            values |= {(kind, name): value for kind, name, value in each.event["inputs"]}
            values |= {(kind, name): after for kind, name, _, after in own if kind not in _OF_THE_FUNCTION}
            known.setdefault(each.key or "", values)
    return known


def lacks_inputs(work: Sequence[TimedWork]) -> bool:
    """Whether the journal may leave out something in which a function's variants differ."""
    firsts = [each for each in work if "inputs" in each.event]
    is_cut = any(len(each.event.get("changes", ())) >= LISTED_CHANGES for each in firsts)
    return is_cut or (
        len({each.process for each in firsts}) > 1 and any("more_inputs" in each.event for each in firsts)
    )


def recorded_inputs(note: Record) -> InputValues:
    """All the arguments in a key's record, under the names that a journal has for them."""
    arguments = [Argument(name or "a closed-over array", kind) for name, kind, _ in note.facts["arguments"] or ()]
    statics: InputValues = {("static", name): text for name, text in (note.facts["statics"] or {}).items()}
    return statics | {("argument", name): kind for name, kind in types_by_name(arguments).items()}


def varying(work: Sequence[TimedWork], known: dict[str, InputValues]) -> list[VaryingInput]:
    """The inputs that differ between variants, those with the most values first."""
    values: dict[tuple[InputKind, str], dict[str | None, None]] = {}
    for inputs in known.values():
        for name, value in inputs.items():
            values.setdefault(name, {})[value] = None
    found = [VaryingInput(*name, list(seen)) for name, seen in values.items() if len(seen) > 1]
    changes = (change for each in work if "inputs" in each.event for change in each.event.get("changes", ()))
    unequal = {
        (kind, name): after
        for kind, name, _, after in changes
        if len(values.get((kind, name), ())) < 2 and kind != "given"
    }
    found += [VaryingInput(*name, [value]) for name, value in unequal.items()]
    return sorted(found, key=lambda each: -len(each.values))
