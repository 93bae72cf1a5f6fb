"""Finds the waste in a run's work. docs/profile.md gives each rule, and how its saving is worked out."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple

from ...formats.executable import Executable
from ...hooks.jax.jax_patterns import UNPREPARED_CALL
from ...keys.names import module_of
from ...keys.record import Record
from ...keys.signature import is_weak, shape_of, shared_differences
from ...runs.events import PHASES, InputChange
from ...runs.run import Run
from ...settings import is_url
from .contents import FoldedConstants, LargeConstants, LargeProgram, ProgramContents, UnrolledLoop
from .memory import HeldExecutables, running_out
from .source import EnclosingBlock, enclosing_blocks
from .work import (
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
    "retrace",
    "variants",
    "double-compile",
    "large-constant",
    "unrolled-loop",
    "large-program",
    "constant-folding",
    "executables-held",
    "slow-trace",
    "eager-operations",
]
ExecutableOf = Callable[[str | None], Executable | None]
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
_SLOW_COMPILE_SECONDS, _VERY_SLOW_COMPILE_SECONDS = 1.0, 20.0
_LARGE_PROGRAM, _SOME_REPEATS = 1000, 5
_LEAST_COMPILE_SECONDS, _COMPILE_SECONDS_PER_OPERATION = 0.05, 0.001
_FOLDING_SECONDS = 0.2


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


class SlowTrace(NamedTuple):
    processes: int
    has_callbacks: bool
    direct_name: str | None
    """The name to give direct mode, if that is offered and nothing that is known rules it out."""


class EagerOperations(NamedTuple):
    names: list[str]
    """The one with the most programs first."""


Detail = (Retraced | Varied | DoubleCompile | SlowTrace | EagerOperations | HeldExecutables) | (
    LargeConstants | UnrolledLoop | LargeProgram | FoldedConstants
)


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


def _large_programs(work: Sequence[TimedWork], note_of: NoteOf, executable_of: ExecutableOf) -> Iterator[Waste]:
    # Reading a program takes a while, so only the costliest functions' are read, and one of each.
    firsts = grouped(_firsts(work), lambda each: each.function if each.kind != "eager" else None).values()
    for lines in sorted(firsts, key=total, reverse=True)[:_PROGRAMS_READ]:
        key = max(lines, key=lambda each: each.total).key
        same = [each for each in lines if each.key == key]
        if total(same) < _NOISE_SECONDS or (note := note_of(key)) is None:
            continue
        contents = ProgramContents(note)
        if (constants := contents.constants()) and constants.size >= _LARGE_CONSTANTS:
            after_tracing = total(same) - sum(each.seconds["trace"] for each in same)
            yield Waste("large-constant", same, constants.size, after_tracing * constants.share, constants)
        if loop := contents.loop():
            share = loop.share * (1 - 1 / loop.repeats) * (1 - constants.share if constants else 1)
            yield Waste("unrolled-loop", same, loop.repeats, total(same) * share, loop)
        else:
            yield from _large_program(same, contents)
        yield from _constant_folding(same, contents, executable_of)


def _large_program(work: list[TimedWork], contents: ProgramContents) -> Iterator[Waste]:
    longest = max(each.seconds["compile"] / each.count for each in work)
    is_slow = longest >= _SLOW_COMPILE_SECONDS and contents.operations >= _LARGE_PROGRAM
    if is_slow and (found := contents.large_program(2 if longest >= _VERY_SLOW_COMPILE_SECONDS else _SOME_REPEATS)):
        # XLA inlines a jitted function, so that spares no compiling.
        phases = ("trace", "lower") if found.cure == "jit" else PHASES
        seconds = sum(each.seconds[phase] for each in work for phase in phases)
        yield Waste("large-program", work, found.operations, seconds * found.share, found)


def _constant_folding(work: list[TimedWork], contents: ProgramContents, executable_of: ExecutableOf) -> Iterator[Waste]:
    usual = _LEAST_COMPILE_SECONDS + contents.operations * _COMPILE_SECONDS_PER_OPERATION
    excess = [each.seconds["compile"] / each.count - usual for each in work]
    found = contents.folded(lambda: executable_of(work[0].key)) if max(excess) >= _FOLDING_SECONDS else None
    if found and found.most_seconds >= _FOLDING_SECONDS:
        seconds = sum(min(max(each, 0), found.most_seconds) for each in excess)
        yield Waste("constant-folding", work, found.size, seconds, found)


def _executables_held(by_process: dict[int, list[TimedWork]], run: Run) -> Iterator[Waste]:
    """The worst of each function's processes, since workers that do the same need one finding."""
    found = [(held, lines) for at, lines in by_process.items() if (held := running_out(run.processes[at], lines))]
    for function, own in grouped(found, lambda each: each[0].holders[0].function).items():
        held, lines = max(own, key=lambda each: each[0].used / each[0].room)
        yield Waste(
            "executables-held", [each for each in lines if each.function == function], held.executables, 0, held
        )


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
    if slow and (not states or states & {"refused", "not-worth-it"}):  # Otherwise direct mode is about to skip it.
        slowest = max(slow, key=lambda each: each.total)
        note, own = note_of(slowest.key), run.processes[slowest.process]
        is_out = states or slowest.entry or own.job or any(is_url(cache["directory"]) for cache in own.caches)
        is_known = note and note.text and not note.facts["callbacks"] and not re.search(UNPREPARED_CALL, note.text)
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
    work: Sequence[TimedWork],
    run: Run,
    note_of: NoteOf,
    was_refused: WasRefused = lambda name, file: False,
    executable_of: ExecutableOf = lambda key: None,
) -> list[Waste]:
    """All the waste that is worth telling of, the costliest first, after any that may end the program."""
    functions = jitted_functions(work)
    found = [*_retraces(work, run), *_large_programs(work, note_of, executable_of), *_eager_operations(work)]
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
    return [*_executables_held(by_process, run), *sorted(found, key=lambda each: -each.seconds)]
