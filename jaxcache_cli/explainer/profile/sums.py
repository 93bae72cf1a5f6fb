"""A run's profile: its time, summed by function, file, test and process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...runs.run import Run
from .ahead import Ahead, AheadFields, ahead_of
from .timed import K, Named, Timed, grouped, total
from .times import TimeFields, Times, times_of
from .variation import known_inputs, varying
from .wording import signature


class _Sums(TimeFields, AheadFields):
    requests: int
    hits: int
    misses: int


def sums_of(work: Sequence[Timed]) -> _Sums:
    requests, hits = sum(each.requests for each in work), sum(each.hits for each in work)
    ahead = ahead_of(each.prepared for each in work)
    return {**times_of(work), **ahead, "requests": requests, "hits": hits, "misses": requests - hits}


@dataclass(frozen=True)
class Sums(Ahead, Times):
    requests: int
    hits: int
    misses: int


@dataclass(frozen=True)
class Variant(Sums):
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
    named: Named = field(repr=False)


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
    rank: int
    index: int = field(repr=False)
    """Its place among the run's."""


def _costliest_first(groups: dict[K, list[Timed]]) -> list[tuple[K, list[Timed]]]:
    return sorted(groups.items(), key=lambda group: -total(group[1]))


def _variants(work: list[Timed]) -> list[Variant]:
    known = known_inputs(work)
    varied = varying(work, known)
    return [
        Variant(**sums_of(lines), key=key, signature=signature(known.get(key, {}), varied))
        for key, lines in _costliest_first(grouped(work, lambda each: each.key))
    ]


def by_function(work: Sequence[Timed]) -> list[FunctionSums]:
    return [
        FunctionSums(
            **sums_of(lines),
            function=named.name,
            source=named.source,
            variants=len(keys),
            retraces=sum(each.repeats for each in lines),
            traces=sum(each.traces for each in lines),
            direct_hits=sum(each.direct_hits for each in lines),
            missed_on_ranks=sorted(grouped(lines, lambda each: each.rank if each.requests > each.hits else None)),
            keys=keys,
            named=named,
        )
        for named, lines in _costliest_first(grouped(work, lambda each: each.function))
        for keys in [_variants(lines)]
    ]


def by_file(work: Sequence[Timed]) -> list[FileSums]:
    files = grouped(work, lambda each: (place.cell or place.file) if (place := each.function.place) else "")
    return [FileSums(**sums_of(lines), file=file or None) for file, lines in _costliest_first(files)]


def by_test(work: Sequence[Timed]) -> list[TestSums]:
    tests = grouped(work, lambda each: each.event.get("test"))
    return [TestSums(**sums_of(lines), test=test) for test, lines in _costliest_first(tests)]


def by_process(work: Sequence[Timed], run: Run) -> list[ProcessSums]:
    return [
        ProcessSums(
            **sums_of(lines),
            pid=run.processes[index].start["process"]["pid"],
            program=run.processes[index].start["program"],
            rank=max(each.event.get("rank", 0) for each in lines),
            index=index,
        )
        for index, lines in _costliest_first(grouped(work, lambda each: each.process))
    ]
