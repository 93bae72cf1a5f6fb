"""A run's time, summed by function, file, test and process."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ...runs.events import PHASES, HitEvent, Phase
from ...runs.run import Run
from ...units import format_seconds
from ...words import count
from ..programs.counts import OperationCounts
from .findings import NoteOf
from .lines import Line, lines_of_program
from .memory import Sample, most_held, samples_of
from .wording import describe_variant
from .work import FunctionId, K, TimedWork, grouped, known_inputs, lacks_inputs, recorded_inputs, total, varying

_FUNCTIONS_READ, _NOTES_READ = 20, 64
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


@dataclass(frozen=True)
class Ahead:
    """The loading that the program did not wait for."""

    loaded_ahead: int
    read_ahead: int
    """Hits that were fetched or read, and decompressed, but that the program then loaded itself."""
    hidden_seconds: float


@dataclass(frozen=True)
class Sums(Ahead, Times):
    requests: int
    hits: int
    misses: int


@dataclass(frozen=True)
class Variant(Sums):
    """The sums for one key of a function."""

    key: str
    signature: str


@dataclass(frozen=True)
class FunctionSums(Sums):
    function: str
    source: str | None
    variants: int
    retraces: int
    traces: int
    direct_hits: int
    missed_on_ranks: list[int]
    """Empty outside a multi-process job."""
    keys: list[Variant]
    """The costliest first."""
    executables: int | None
    """The most that one process had alive."""
    held_bytes: int | None
    peak_compile_bytes: int | None
    named: FunctionId = field(repr=False)
    operations: int | None = None
    """Of its largest variant, as `lines` are. None if no record has its program."""
    lines: list[Line] = field(default_factory=list)


@dataclass(frozen=True)
class FileSums(Sums):
    file: str | None


@dataclass(frozen=True)
class TestSums(Sums):
    test: str


@dataclass(frozen=True)
class ProcessSums(Sums):
    pid: int
    program: str
    worker: str | None
    rank: int
    memory: list[Sample]
    most_mappings: int | None
    index: int = field(repr=False)
    """Its index among the run's processes."""

    @property
    def name(self) -> str:
        return f"{self.program} ({self.worker})" if self.worker else self.program


def times_of(work: Sequence[TimedWork]) -> Times:
    return Times(*(round(sum(each.seconds[phase] for each in work), 4) for phase in PHASES))


def ahead_of(hits: Iterable[HitEvent | None]) -> Ahead:
    prepared = [hit for hit in hits if hit and "ahead" in hit]
    loaded = sum(hit["ahead"] == "loaded" for hit in prepared)
    seconds = round(sum(hit.get("hidden", 0.0) for hit in prepared), 4)
    return Ahead(loaded_ahead=loaded, read_ahead=len(prepared) - loaded, hidden_seconds=seconds)


def describe_hidden(ahead: Ahead) -> str | None:
    ways = {"loaded": ahead.loaded_ahead, "read": ahead.read_ahead}
    listed = " and ".join(f"{count(number, 'hit')} {way}" for way, number in ways.items() if number)
    return f"{format_seconds(ahead.hidden_seconds)} of loading, for {listed} ahead" if listed else None


def describe_overlap(work: Sequence[TimedWork]) -> str:
    """Words to follow the work's time, if that is more than the clock showed."""
    latest = 0.0, (0, 0)
    for each in sorted((each for each in work if each.total), key=lambda each: each.event["time"]):
        lane = each.process, each.event["thread"]
        if latest[0] > each.event["time"] + 0.001 and latest[1] != lane:
            break
        latest = max(latest, (each.end, lane))
    else:
        return ""
    processes, threads = (
        len({each.process for each in work}),
        len({(each.process, each.event["thread"]) for each in work}),
    )
    return f", added up over {count(processes, 'process', 'processes') if processes > 1 else count(threads, 'thread')}"


def sums_of(work: Sequence[TimedWork]) -> Sums:
    requests, hits = sum(each.requests for each in work), sum(each.hits for each in work)
    ahead = ahead_of(each.prepared for each in work)
    return Sums(**vars(times_of(work)), **vars(ahead), requests=requests, hits=hits, misses=requests - hits)


def _costliest_first(groups: dict[K, list[TimedWork]]) -> list[tuple[K, list[TimedWork]]]:
    return sorted(groups.items(), key=lambda group: -total(group[1]))


def _variants(work: list[TimedWork], note_of: NoteOf | None) -> list[Variant]:
    known, is_complete = known_inputs(work), not lacks_inputs(work)
    if note_of and not is_complete and len(known) <= _NOTES_READ and all(notes := [*map(note_of, known)]):
        recorded = map(recorded_inputs, filter(None, notes))
        known, is_complete = {key: known[key] | each for key, each in zip(known, recorded, strict=True)}, True
    varied = varying(work, known)

    def label(key: str, lines: list[TimedWork]) -> str:
        first = lines[0].event
        whole = len(first.get("inputs", ())) + first.get("more_inputs", 0)
        return describe_variant(
            values := known.get(key, {}), varied, max(whole - len(values), 0), is_complete=is_complete
        )

    return [
        Variant(**vars(sums_of(lines)), key=key, signature=label(key, lines))
        for key, lines in _costliest_first(grouped(work, lambda each: each.key))
    ]


def by_function(work: Sequence[TimedWork], note_of: NoteOf | None = None) -> list[FunctionSums]:
    """`note_of` gives the inputs that a journal leaves out, for the costliest functions."""
    return [
        FunctionSums(
            **vars(sums_of(lines)),
            function=named.name,
            source=named.source,
            variants=len(keys),
            retraces=sum(each.repeats for each in lines),
            traces=sum(each.traces for each in lines),
            direct_hits=sum(each.direct_hits for each in lines),
            missed_on_ranks=sorted(grouped(lines, lambda each: each.rank if each.requests > each.hits else None)),
            keys=keys,
            executables=held[0],
            held_bytes=held[1],
            peak_compile_bytes=max((each.event["peak"] for each in lines if "peak" in each.event), default=None),
            named=named,
        )
        for place, (named, lines) in enumerate(_costliest_first(grouped(work, lambda each: each.function)))
        for keys, held in [(_variants(lines, note_of if place < _FUNCTIONS_READ else None), most_held(lines))]
    ]


def with_operations(row: FunctionSums, note_of: NoteOf) -> FunctionSums:
    """The row with its operations, which are unknown unless those of each variant are."""
    largest = None
    for variant in sorted(row.keys, key=lambda each: each.key):  # Not by time, so that a tie always goes one way.
        if (note := note_of(variant.key)) is None or not note.text:
            return row
        if (counts := OperationCounts(note)).total > (largest.total if largest else -1):
            largest = counts
    return replace(row, operations=largest.total, lines=lines_of_program(largest, row.named.place)) if largest else row


def by_file(work: Sequence[TimedWork]) -> list[FileSums]:
    files = grouped(work, lambda each: (place.cell or place.file) if (place := each.function.place) else "")
    return [FileSums(**vars(sums_of(lines)), file=file or None) for file, lines in _costliest_first(files)]


def by_test(work: Sequence[TimedWork]) -> list[TestSums]:
    tests = grouped(work, lambda each: each.event.get("test"))
    return [TestSums(**vars(sums_of(lines)), test=test) for test, lines in _costliest_first(tests)]


def by_process(work: Sequence[TimedWork], run: Run) -> list[ProcessSums]:
    return [
        ProcessSums(
            **vars(sums_of(lines)),
            pid=run.processes[index].start["process"]["pid"],
            program=run.processes[index].start["program"],
            worker=run.processes[index].start.get("worker"),
            rank=max(each.event.get("rank", 0) for each in lines),
            memory=samples_of(run.processes[index]),
            most_mappings=next((each["most_mappings"] for each in run.processes[index].memory), None),
            index=index,
        )
        for index, lines in _costliest_first(grouped(work, lambda each: each.process))
    ]
