"""A run's profile as one web page, which needs no other file."""

from __future__ import annotations

import base64
import hashlib
import re
from collections.abc import Iterable, Iterator
from itertools import starmap
from typing import NamedTuple

from ...explainer.profile.lines import CallTree, Line
from ...explainer.profile.source import lines_of
from ...explainer.profile.sums import FunctionSums, ProcessSums, Variant
from ...explainer.profile.work import CodeLine, TimedWork, grouped
from ...explainer.wording import ExplainedMiss
from ...keys.names import SHORT_HASH, hash_of
from ...runs.events import PHASES, Phase
from ...runs.run import Run
from ...units import SECOND_NS
from ...words import clipped, printable
from ..why import RunReport, count_misses, on_ranks
from .profile import TEMPLATES, Profile, render
from .timeline import SUMMED, Span, timeline

_LINES_BEFORE, _LINES_AFTER = 2, 3
_LINE_LENGTH = 200
_HEADLINES = 5
_FLAMES, _NARROWEST_CALL, _DEEPEST_CALL = 30, 0.002, 40


class _MissCell(NamedTuple):
    miss: ExplainedMiss
    times: int
    ranks: str


class _VariantRow(NamedTuple):
    variant: Variant
    short_key: str
    missed: list[_MissCell]


class _Headline(NamedTuple):
    function: FunctionSums
    phase: Phase
    """The one that took longest."""
    miss: ExplainedMiss | None
    """The costliest, of those with the reason that cost most."""
    other_misses: int


class _Lane(NamedTuple):
    label: str
    spans: list[Span]


def _short(key: str) -> str:
    return hash_of(key)[:SHORT_HASH]


def _miss_cells(misses: list[ExplainedMiss]) -> list[_MissCell]:
    """One cell for each cause, since many processes can miss a key in the same way."""
    groups = grouped(misses, lambda miss: miss.cause).values()
    return [_MissCell(group[0], count_misses(group), on_ranks(group)) for group in groups]


def _rows(profile: Profile, report: RunReport) -> Iterator[FunctionSums | _VariantRow]:
    missed = grouped(report.misses, lambda miss: miss.key)
    for function in profile.functions:
        yield function
        for variant in function.keys:
            # Two functions can share a key, which only one of them missed.
            misses = missed.get(variant.key, []) if variant.misses else []
            yield _VariantRow(variant, _short(variant.key), _miss_cells(misses))


def _costliest(profile: Profile, report: RunReport) -> Iterator[_Headline]:
    missed = grouped(report.misses, lambda miss: miss.key)
    for function in profile.functions[:_HEADLINES]:
        misses = [miss for each in function.keys if each.misses for miss in missed.get(each.key, ())]
        by_reason = grouped(misses, lambda miss: miss.reason).values()
        main = max(by_reason, key=lambda group: sum(miss.seconds for miss in group), default=[])
        phase = max(function.by_phase, key=function.by_phase.__getitem__)
        yield _Headline(function, phase, main[0] if main else None, count_misses(misses) - count_misses(main[:1]))


def _excerpt(place: CodeLine, as_of: float) -> list[tuple[int, str]]:
    """The numbered lines around one. Empty if the file cannot be trusted to be what ran."""
    lines = lines_of(place.file, as_of)
    if not 0 < place.line <= len(lines):
        return []
    numbers = range(max(place.line - _LINES_BEFORE, 1), min(place.line + _LINES_AFTER, len(lines)) + 1)
    return [(number, clipped(lines[number - 1].rstrip().expandtabs(), _LINE_LENGTH)) for number in numbers]


def _lanes(spans: list[Span]) -> list[_Lane]:
    threads = grouped(spans, lambda span: span.thread)
    summed = threads.pop(SUMMED, [])
    names = {thread: own[0].work.event.get("thread_name", f"thread {thread}") for thread, own in threads.items()}
    lanes = [_Lane(names[thread], threads[thread]) for thread in sorted(threads)]
    # An older release noted no threads, so its work is in that lane too.
    label = "repeats, summed" if any(span.work.count > 1 for span in summed) else "any thread"
    return [*lanes, _Lane(label, summed)] if summed else lanes


def _caption(work: TimedWork) -> list[str]:
    """The function's name, and then the lines of its tooltip."""
    request = " ".join(filter(None, [work.event.get("outcome"), work.key and _short(work.key)]))
    summed = f"the sum of {work.count:,} repeats" if work.count > 1 else None
    details = filter(None, [work.function.source, request, summed, work.event.get("test")])
    return list(map(printable, [work.function.name, *details]))


def _drawing(processes: list[tuple[ProcessSums, list[_Lane]]]) -> dict[str, object]:
    """What page.js draws, with the lanes in the order of their canvases."""
    works: dict[TimedWork, int] = {}
    lanes = [
        [(s.start_us, s.length_us, PHASES.index(s.phase), works.setdefault(s.work, len(works))) for s in lane.spans]
        for _, own in processes
        for lane in own
    ]
    return {"lanes": lanes, "captions": list(map(_caption, works))}


_Box = tuple[str, int, list["_Box"]]
"""One box of a flame graph: its label, its operations, and the boxes on it."""


def _calls(tree: CallTree, least: float, depth: int = 0) -> list[_Box]:
    inner = (each for each in tree.children() if each[0].operations >= least and depth < _DEEPEST_CALL)
    return [
        (printable(f"{call.function} ({call.source})"), call.operations, _calls(node, least, depth + 1))
        for call, node in inner
    ]


def _box(label: str, boxes: Iterable[_Box]) -> _Box:
    inner = sorted(boxes, key=lambda box: -box[1])
    return printable(label), sum(box[1] for box in inner), inner


def _flame(row: FunctionSums) -> _Box:
    """A function's operations by file, function and line, and then by the library's calls."""
    least = (row.operations or 0) * _NARROWEST_CALL

    def function(name: str, lines: list[Line]) -> _Box:
        return _box(
            name, ((printable(each.source or "unknown"), each.operations, _calls(each.tree, least)) for each in lines)
        )

    def file(name: str, lines: list[Line]) -> _Box:
        return _box(name, starmap(function, grouped(lines, lambda line: line.function).items()))

    files = grouped(row.lines, lambda line: re.sub(r"(:|, line )\d+$", "", line.source or "unknown"))
    return _box(str(row.named), starmap(file, files.items()))


def render_page(profile: Profile, run: Run, report: RunReport) -> bytes:
    spans = timeline(profile, run)
    in_order = sorted(profile.processes, key=lambda process: process.index)
    processes = [(process, _lanes(spans[process.index])) for process in in_order]
    places = {finding.place for finding in profile.findings if finding.place}
    largest = sorted(profile.functions, key=lambda row: -(row.operations or 0))
    script = (TEMPLATES / "page.js").read_text(encoding="utf-8")
    return render(
        "page.html",
        profile=profile,
        seconds_saved=report.seconds_saved,
        is_narrowed=len(profile.work) < len(report.work),
        excerpts={place: _excerpt(place, run.started_ns / SECOND_NS) for place in places},
        costliest=list(_costliest(profile, report)),
        processes=processes,
        drawing=_drawing(processes),
        flames=[_flame(row) for row in largest[:_FLAMES] if row.operations],
        rows=_rows(profile, report),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    ).encode()
