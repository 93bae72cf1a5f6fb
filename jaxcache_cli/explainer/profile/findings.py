"""Finds the waste in a run's work. docs/profile.md gives each rule, and how its saving is worked out."""

from __future__ import annotations

import functools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from ...hooks.capture.origin import source_digest
from ...hooks.jax.jax_patterns import has_only_jaxs_own_calls, is_library
from ...hooks.jax.mlir import ELIDED
from ...keys.names import module_of
from ...keys.record import Record
from ...keys.signature import dtype_of, is_weak, shape_of, shared_differences
from ...runs.events import InputChange
from ...runs.run import Run
from ...settings import is_url
from ..programs.stablehlo import TENSOR, Frame, RecordedProgram, short_type
from .source import EnclosingBlock, enclosing_blocks
from .work import (
    CodeLine,
    FunctionId,
    InputValues,
    TimedWork,
    VaryingInput,
    grouped,
    known_inputs,
    lacks_inputs,
    total,
    varying,
)

Kind = Literal[
    "retrace", "variants", "double-compile", "large-constant", "unrolled-loop", "slow-trace", "eager-operations"
]
NoteOf = Callable[[str | None], Record | None]
WasRefused = Callable[[str, str], bool]
"""Whether an earlier run has had direct mode refuse the function of that name and file."""

_MANY_VARIANTS = 10
_FEW_LENGTHS, _MOST_BUCKETS, _ROUND_LENGTH, _BUCKET_RATIO = 4, 32, 8, 1.25
_MANY_PROGRAMS = 20
_LARGE_CONSTANTS = 1_000_000
_NOISE_SECONDS = 0.05
_LIBRARY_NOISE_SECONDS = 0.5
"""What happens inside a library is harder to change."""
_SLOW_TRACE_SECONDS = 1.0
_SLOW_TRACE_SHARE = 0.25
_PROGRAMS_READ = 20
_MANY_OPERATIONS = 500
_MANY_REPEATS = 10
_BYTES_PER_OPERATION = 30_000
"""A constant of this size takes about as long to lower and load as an operation does."""

# Most constants and broadcasts are scalars that an operator was given, and nobody would count those.
_OPERATION = re.compile(
    r'^ *%\S+ = "?(?!\w+\.(?:constant|broadcast_in_dim)\b)([\w.]+)[^\n]*?(\S+) loc\((#loc\d*)\)$', re.M
)
_LARGE_CONSTANT = re.compile(re.escape(ELIDED) + f" : ({TENSOR.pattern})")


class Retraced(NamedTuple):
    programs: int
    changes: list[InputChange]
    """What most often made JAX's memory cache miss."""
    around: EnclosingBlock | None
    twin: FunctionId | None
    """Another definition, which made the same program first."""
    more_changes: int = 0


class Varied(NamedTuple):
    inputs: list[VaryingInput]
    is_complete: bool = True


class DoubleCompile(NamedTuple):
    changes: list[InputChange]


class LargeConstants(NamedTuple):
    size: int
    types: list[str]
    """The largest first."""
    share: float


class UnrolledLoop(NamedTuple):
    place: CodeLine
    """The line in it that made the most."""
    is_current: bool
    """False if the file has changed since this program was recorded, or cannot be read."""
    repeats: int
    operations: int
    """Of the whole program."""
    share: float


class SlowTrace(NamedTuple):
    processes: int
    has_callbacks: bool
    direct_name: str | None
    """The name to give direct mode, if that is offered and nothing that is known rules it out."""


class EagerOperations(NamedTuple):
    names: list[str]
    """The one with the most programs first."""


Detail = Retraced | Varied | DoubleCompile | LargeConstants | UnrolledLoop | SlowTrace | EagerOperations


@dataclass(frozen=True)
class Waste:
    """A finding, as values. `wording` puts it into words."""

    kind: Kind
    work: Sequence[TimedWork]
    """What it was found in. The first is of the function that it names."""
    count: int
    seconds: float
    detail: Detail

    @property
    def function(self) -> FunctionId:
        return self.work[0].function

    @property
    def is_own(self) -> bool:
        return _is_own(self.work)

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(module_of(each.key) for each in self.work if each.key))


def _is_own(work: Sequence[TimedWork]) -> bool:
    return any(each.kind in ("own", "control-flow") for each in work)


def _is_worth_telling(found: Waste) -> bool:
    if found.kind in ("retrace", "variants", "double-compile"):
        return found.is_own or found.seconds >= _LIBRARY_NOISE_SECONDS
    return found.seconds >= _NOISE_SECONDS


def _firsts(work: Sequence[TimedWork]) -> list[TimedWork]:
    """Each process's first request for each key."""
    return [each for each in work if each.key and each.repeats < each.count]


def _causes(repeat: TimedWork) -> list[InputChange]:
    """What made JAX trace again. A line with inputs does not say: the hooks compared it with another key."""
    return [] if "inputs" in repeat.event else repeat.event.get("changes", [])


def _is_renewed(work: TimedWork) -> bool:
    return any(change[0] == "function" for change in work.event.get("changes", ()))


def _types(work: TimedWork) -> list[str]:
    return [value for _, _, value in work.event.get("inputs", ())]


def _series(work: Sequence[TimedWork]) -> Iterator[list[TimedWork]]:
    """A first request for a key, and those that traced their way to it again."""
    for lines in grouped(work, lambda each: each.key and (each.process, each.event.get("test"), each.key)).values():
        # Each line that calls a library's function has its own, and need not know of the others.
        for first, *later in grouped(lines, lambda each: "own" if each.kind == "own" else each.function).values():
            # Two definitions cannot share one unless they take the same.
            alike = (each for each in later if each.function == first.function or _types(each) in ([], _types(first)))
            if retraced := [each for each in alike if each.traces]:
                yield [first, *retraced]


def _retraces(work: Sequence[TimedWork], run: Run) -> Iterator[Waste]:
    for function, groups in grouped(_series(work), lambda lines: lines[-1].function).items():
        repeats = [each for group in groups for each in group[1:]][::-1]
        by_cause = grouped(repeats, lambda each: tuple((kind, name) for kind, name, _, _ in _causes(each)))
        typical = max(by_cause.values(), key=len)[0]
        is_twin = all(sum(each.count for each in group if each.function == function) == 1 for group in groups)
        detail = Retraced(
            programs=len({group[0].key for group in groups}),
            changes=_causes(typical),
            more_changes=typical.event.get("more_changes", 0),
            around=_around_definition(typical, run),
            twin=groups[0][0].function if is_twin else None,
        )
        yield Waste("retrace", repeats, sum(each.count for group in groups for each in group), total(repeats), detail)


def _around_definition(work: TimedWork, run: Run) -> EnclosingBlock | None:
    if work.kind != "own" or (place := work.function.place) is None:
        return None
    blocks = enclosing_blocks(place, run.processes[work.process].start["time"]) or []
    return next((block for block in blocks if block.function is None or block.place != place), None)


def _count_keys(work: Sequence[TimedWork]) -> int:
    """The most keys on one rank. On some releases each rank of a job has keys of its own, which are no variants."""
    ranks = grouped(work, lambda each: each.event.get("rank", 0) if each.key else None)
    return max((len({each.key for each in lines}) for lines in ranks.values()), default=0)


def _as_one_function(work: Sequence[TimedWork]) -> Sequence[TimedWork]:
    """The work to count. A function that tests define is another in each, so it is the test's with the most keys."""
    if not any(_is_renewed(each) for each in work if "test" in each.event):
        return work
    tests = grouped(work, lambda each: each.event.get("test", "")).values()
    return max(tests, key=lambda lines: (_count_keys(lines), total(_firsts(lines))))


def count_variants(work: Sequence[TimedWork]) -> int:
    return _count_keys(_as_one_function(work))


def variants(work: Sequence[TimedWork]) -> Waste:
    """What one function's variants cost, beyond the one that each process would still need."""
    known, work = known_inputs(work), _as_one_function(work)
    known = {key: known[key] for each in work if (key := each.key or "") in known}
    processes = grouped(_firsts(work), lambda each: each.process).values()
    seconds = sum(total(lines) - max(each.total for each in lines) for lines in processes)
    return Waste("variants", work, _count_keys(work), seconds, Varied(varying(work, known), not lacks_inputs(work)))


def are_buckets(types: Sequence[str | None]) -> bool:
    """Whether an argument's lengths look chosen: on each axis a few, round ones, or each well above the last."""
    shapes = [shape_of(kind) for kind in types if kind]
    if len(shapes) < len(types) or len({len(shape) for shape in shapes}) > 1:
        return False

    def is_chosen(lengths: list[int]) -> bool:
        steps = lengths[:-1]  # The last may be a limit.
        is_round = all(length % _ROUND_LENGTH == 0 or length in (1, 2, 4) for length in steps)
        is_sparse = all(later >= _BUCKET_RATIO * length for length, later in pairwise(steps))
        return (
            len(lengths) <= _FEW_LENGTHS
            or is_sparse
            or (len(lengths) <= _MOST_BUCKETS and (is_round or math.gcd(*steps) >= _ROUND_LENGTH))
        )

    axes = [sorted(set(lengths)) for lengths in zip(*shapes, strict=True)]
    return len(set(shapes)) > 1 and all(map(is_chosen, axes))


def _is_padded(found: Waste) -> bool:
    """Whether the variants are only the cure at work."""
    inputs = found.detail.inputs if isinstance(found.detail, Varied) else []
    return bool(inputs) and all(each.kind == "argument" and are_buckets(each.values) for each in inputs)


def _slight_changes(before: InputValues, after: InputValues) -> list[InputChange]:
    """What differs, if that is no more than a weak type, or whether an argument is committed."""
    changes = [(*name, was, now) for name, was, now in shared_differences(before, after)]
    is_slight = all(
        None in (old, new) if kind == "placement" else kind == "argument" and (is_weak(old) or is_weak(new))
        for kind, _, old, new in changes
    )
    return changes if is_slight else []


def _double_compile(work: Sequence[TimedWork]) -> Iterator[Waste]:
    # A new function object may close over other values, so the keys must come from one.
    alike = (each for each in _firsts(work) if "likeness" in each.event and not _is_renewed(each))
    groups = grouped(alike, lambda each: (each.process, each.event.get("test"), each.event["likeness"]))
    if not (groups := {name: lines for name, lines in groups.items() if len(lines) > 1}):
        return
    known, seconds, keys = known_inputs(work), 0.0, set[str | None]()
    changes: list[InputChange] = []
    for first, *later in groups.values():
        for each in later:
            if slight := _slight_changes(known.get(first.key or "", {}), known.get(each.key or "", {})):
                changes, seconds = changes or slight, seconds + each.total
                keys |= {first.key, each.key}
    if changes:
        yield Waste("double-compile", work, len(keys), seconds, DoubleCompile(changes))


def _size(kind: str) -> int:
    bits = re.search(r"\d+", dtype_of(kind))
    return math.prod(shape_of(kind)) * max(int(bits[0]) // 8 if bits else 1, 1)


class _ProgramContents:
    """What makes one program large: arrays that are baked in, or a Python loop that was unrolled."""

    def __init__(self, note: Record) -> None:
        self._note = note
        self._operations = Counter[tuple[str, str, str]](_OPERATION.findall(note.text))
        """By name, type and location. Turns that differ in shape cannot be scanned, and so are no repeats."""
        self._loop_of = functools.cache(self._find_loop)
        self._is_current = functools.cache(self._check_current)

    def constants(self) -> LargeConstants | None:
        types = sorted(map(short_type, _LARGE_CONSTANT.findall(self._note.text)), key=_size, reverse=True)
        size = sum(map(_size, types))
        return (
            LargeConstants(size, types, size / (size + self._operations.total() * _BYTES_PER_OPERATION))
            if size
            else None
        )

    def _check_current(self, file: str) -> bool:
        recorded = self._note.facts["sources"].get(os.path.basename(file))
        return (
            recorded is not None
            and (os.path.isfile(file) or not os.path.exists(file))
            and source_digest(file) == recorded
        )

    def _place(self, file: str, line: int) -> CodeLine:
        return CodeLine(file, line, self._note.facts.get("cells", {}).get(file))

    def _find_loop(self, file: str, line: int) -> CodeLine | None:
        """The loop around a line. One that is outside the line's own function did not run while that was traced."""
        blocks = enclosing_blocks(self._place(file, line), math.inf) if self._is_current(file) else None
        return blocks[0].place if blocks and blocks[0].function is None else None

    def _inside(self, frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """The stack without the function's callers, whose loops call the program and are no part of it."""
        function = self._note.header["function"]
        name, file = (function["name"], os.path.basename(function["file"])) if function else ("", "")
        own = [
            i for i, each in enumerate(frames) if each.function.rpartition(".")[2] == name and each.file.endswith(file)
        ]
        if own:
            return frames[: own[-1] + 1]
        places = [(each.file, each.line) for each in frames]
        if function and function["caller"] and (caller := tuple(function["caller"])) in places:
            return frames[: places.index(caller)]
        # JAX keeps ten frames, and new releases only those inside an inner `jit` or a body. A whole stack that lacks
        # the function is of a trace that JAX kept from another call.
        return () if any(each.function == "<module>" for each in frames) else frames

    def _repeating(self, frames: tuple[Frame, ...]) -> tuple[CodeLine, CodeLine] | None:
        """The loop that an operation is in, and its line there."""
        for frame in frames:
            if loop := self._loop_of(frame.file, frame.line):
                return loop, self._place(frame.file, frame.line)
        # With no source to go by, only an operation that the program itself wrote shows that its line ran again.
        if frames and not is_library(frames[0].file) and not self._is_current(frames[0].file):
            return (place := self._place(frames[0].file, frames[0].line)), place
        return None

    def loop(self) -> UnrolledLoop | None:
        if (size := self._operations.total()) < _MANY_OPERATIONS:
            return None
        program, made = RecordedProgram(self._note), Counter[tuple[str, str, tuple[Frame, ...]]]()
        for (name, kind, location), number in self._operations.items():
            made[name, kind, program.frames(location)] += number
        loops: dict[CodeLine, list[tuple[CodeLine, int]]] = {}
        for (_, _, frames), number in made.items():
            if found := self._repeating(self._inside(frames)):
                loops.setdefault(found[0], []).append((found[1], number))
        largest = max(loops.values(), key=lambda parts: sum(number for _, number in parts), default=[])
        lines = Counter[CodeLine]()
        for line, number in largest:
            lines[line] += number
        if lines.total() * 2 <= size or (turns := _turns([number for _, number in largest])) < _MANY_REPEATS:
            return None
        [(line, _)] = lines.most_common(1)
        return UnrolledLoop(line, self._is_current(line.file), turns, size, lines.total() / size)


def _turns(counts: list[int]) -> int:
    """A loop's turns, from how often it made each operation. A turn may make one twice, and the first a few more."""
    fitting = (each for each in set(counts) if sum(number % each == 0 for number in counts) * 3 >= len(counts) * 2)
    return max(fitting, default=1)


def _large_programs(work: Sequence[TimedWork], note_of: NoteOf) -> Iterator[Waste]:
    # Reading a program takes a while, so only the costliest functions' are read, and one of each.
    firsts = grouped(_firsts(work), lambda each: each.function if each.kind != "eager" else None).values()
    for lines in sorted(firsts, key=total, reverse=True)[:_PROGRAMS_READ]:
        key = max(lines, key=lambda each: each.total).key
        same = [each for each in lines if each.key == key]
        if total(same) < _NOISE_SECONDS or (note := note_of(key)) is None:
            continue
        contents = _ProgramContents(note)
        if (constants := contents.constants()) and constants.size >= _LARGE_CONSTANTS:
            after_tracing = total(same) - sum(each.seconds["trace"] for each in same)
            yield Waste("large-constant", same, constants.size, after_tracing * constants.share, constants)
        if loop := contents.loop():
            share = loop.share * (1 - 1 / loop.repeats) * (1 - constants.share if constants else 1)
            yield Waste("unrolled-loop", same, loop.repeats, total(same) * share, loop)


def _slow_trace(
    work: Sequence[TimedWork],
    by_process: dict[int, list[TimedWork]],
    run: Run,
    note_of: NoteOf,
    was_refused: WasRefused,
) -> Iterator[Waste]:
    slow, seconds, name = list[TimedWork](), 0.0, work[0].function.name
    for process, lines in grouped(work, lambda each: None if each.repeats else each.process).items():
        spent = sum(each.seconds["trace"] + each.seconds["lower"] - each.event.get("importing", 0) for each in lines)
        if spent >= _SLOW_TRACE_SECONDS:
            ready = max(lines, key=lambda each: each.total - each.seconds["compile"]).end
            compiling = sum(each.seconds["compile"] for each in by_process[process] if each.end <= ready)
            if spent >= _SLOW_TRACE_SHARE * (ready - run.processes[process].start["time"] - compiling):
                slow, seconds = slow + lines, seconds + spent
    states = {each["state"] for process in run.processes for each in process.direct if each["function"] == name}
    if slow and (not states or "refused" in states):  # Otherwise direct mode is about to skip it.
        slowest = max(slow, key=lambda each: each.total)
        note, own = note_of(slowest.key), run.processes[slowest.process]
        is_out = states or slowest.entry or own.job or any(is_url(cache["directory"]) for cache in own.caches)
        is_known = note and note.text and not note.facts["callbacks"] and has_only_jaxs_own_calls(note.text)
        direct_name = slowest.event.get("direct_name") if is_known and not is_out else None
        if direct_name and slowest.function.place and was_refused(direct_name, slowest.function.place.file):
            direct_name = None
        detail = SlowTrace(len({each.process for each in slow}), bool(note and note.facts["callbacks"]), direct_name)
        yield Waste("slow-trace", slow, sum(each.traces for each in slow), seconds, detail)


def _eager_operations(work: Sequence[TimedWork]) -> Iterator[Waste]:
    for lines in grouped(_firsts(work), lambda each: each.function.place if each.kind == "eager" else None).values():
        if (programs := _count_keys(lines)) >= _MANY_PROGRAMS:
            # Not by time, so that a cold run and a warm one name the same.
            numbers = Counter(each.function.name for each in lines)
            names = sorted(numbers, key=lambda name: (-numbers[name], name))
            lines.sort(key=lambda each: each.function.name != names[0])
            yield Waste("eager-operations", lines, programs, total(lines), EagerOperations(names))


def jitted_functions(work: Sequence[TimedWork]) -> list[list[TimedWork]]:
    """The work of each function that is not one of JAX's own operations."""
    functions = grouped(work, lambda each: each.function).values()
    return [lines for lines in functions if any(each.kind not in ("eager", "unknown") for each in lines)]


def find_waste(
    work: Sequence[TimedWork], run: Run, note_of: NoteOf, was_refused: WasRefused = lambda name, file: False
) -> list[Waste]:
    """All the waste that is worth telling of, the costliest first."""
    functions = jitted_functions(work)
    found = [*_retraces(work, run), *_large_programs(work, note_of), *_eager_operations(work)]
    for lines in functions:
        if count_variants(lines) >= _MANY_VARIANTS and not _is_padded(varied := variants(lines)):
            found.append(varied)
        found += _double_compile(lines)
    found = list(filter(_is_worth_telling, found))
    # These say why the tracing is slow.
    explained = {each.function for each in found if each.kind in ("variants", "unrolled-loop", "large-constant")}
    by_process = grouped(work, lambda each: each.process)
    for lines in functions:
        found += () if lines[0].function in explained else _slow_trace(lines, by_process, run, note_of, was_refused)
    return sorted(found, key=lambda each: -each.seconds)
