"""Finds the waste in a run's work. docs/profile.md gives each rule, and how its saving is worked out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...keys.fields import WEAK
from ...keys.names import module_of
from ...keys.record import Record
from ...runs.events import InputChange
from ...runs.run import Run
from .contents import Constants, Contents, Loop
from .source import Around, around
from .timed import Named, Timed, grouped, total
from .variation import Values, Varying, known_inputs, varying

Kind = Literal[
    "retrace", "variants", "double-compile", "large-constant", "unrolled-loop", "slow-trace", "eager-operations"
]
NoteOf = Callable[[str | None], Record | None]

MANY_VARIANTS = 10
_MANY_PROGRAMS = 20
_LARGE_CONSTANTS = 1_000_000
_NOISE_SECONDS = 0.05
_LIBRARY_NOISE_SECONDS = 0.5
"""What happens inside a library is harder to change."""
_SLOW_TRACE_SECONDS = 1.0
_SLOW_TRACE_SHARE = 0.25
_PROGRAMS_READ = 20


class Retraced(NamedTuple):
    programs: int
    changes: list[InputChange]
    """What most often made JAX's memory cache miss."""
    around: Around | None
    twin: Named | None
    """Another definition, which made the same program first."""


class Varied(NamedTuple):
    inputs: list[Varying]


class Doubled(NamedTuple):
    changes: list[InputChange]


class SlowTrace(NamedTuple):
    processes: int
    has_callbacks: bool
    may_go_direct: bool
    """It is a jitted function that direct mode has not been given."""


class Eager(NamedTuple):
    names: list[str]
    """The one with the most programs first."""


Detail = Retraced | Varied | Doubled | Constants | Loop | SlowTrace | Eager


@dataclass(frozen=True)
class Found:
    kind: Kind
    work: Sequence[Timed]
    """What it was found in. The first is of the function that it names."""
    count: int
    seconds: float
    detail: Detail

    @property
    def function(self) -> Named:
        return self.work[0].function

    @property
    def is_own(self) -> bool:
        return _is_own(self.work)

    @property
    def modules(self) -> list[str]:
        return list(dict.fromkeys(module_of(each.key) for each in self.work if each.key))


def _is_own(work: Sequence[Timed]) -> bool:
    return any(each.kind in ("own", "control-flow") for each in work)


def _is_worth_telling(found: Found) -> bool:
    if found.kind in ("retrace", "variants", "double-compile"):
        return found.is_own or found.seconds >= _LIBRARY_NOISE_SECONDS
    return found.seconds >= _NOISE_SECONDS


def _firsts(work: Sequence[Timed]) -> list[Timed]:
    """Each process's first request for each key."""
    return [each for each in work if each.key and each.repeats < each.count]


def _causes(repeat: Timed) -> list[InputChange]:
    """A line with inputs is compared with another key, because the hooks had forgotten this one's last request."""
    return [] if "inputs" in repeat.event else repeat.event.get("changes", [])


def _is_renewed(work: Timed) -> bool:
    return any(change[0] == "function" for change in work.event.get("changes", ()))


def _types(work: Timed) -> list[str]:
    return [value for _, _, value in work.event.get("inputs", ())]


def _series(work: Sequence[Timed]) -> Iterator[list[Timed]]:
    """A first request for a key, and those that traced their way to it again."""
    for lines in grouped(work, lambda each: each.key and (each.process, each.event.get("test"), each.key)).values():
        # Each line that calls a library's function has its own, and need not know of the others.
        for first, *later in grouped(lines, lambda each: "own" if each.kind == "own" else each.function).values():
            # Two definitions cannot share one unless they take the same.
            alike = (each for each in later if each.function == first.function or _types(each) in ([], _types(first)))
            if retraced := [each for each in alike if each.traces]:
                yield [first, *retraced]


def _retraces(work: Sequence[Timed], run: Run) -> Iterator[Found]:
    by_function: dict[Named, list[list[Timed]]] = {}
    for lines in _series(work):
        by_function.setdefault(lines[-1].function, []).append(lines)
    for function, groups in by_function.items():
        repeats = [each for group in groups for each in group[1:]][::-1]
        by_cause = grouped(repeats, lambda each: tuple((kind, name) for kind, name, _, _ in _causes(each)))
        typical = max(by_cause.values(), key=len)[0]
        is_twin = all(sum(each.count for each in group if each.function == function) == 1 for group in groups)
        detail = Retraced(
            programs=len({group[0].key for group in groups}),
            changes=_causes(typical),
            around=_around_definition(typical, run),
            twin=groups[0][0].function if is_twin else None,
        )
        yield Found("retrace", repeats, sum(each.count for group in groups for each in group), total(repeats), detail)


def _around_definition(work: Timed, run: Run) -> Around | None:
    if work.kind != "own" or (place := work.function.place) is None:
        return None
    blocks = around(place, run.processes[work.process].start["time"]) or []
    return next((block for block in blocks if block.function is None or block.place != place), None)


def _count_keys(work: Sequence[Timed]) -> int:
    """On some releases each rank of a job has keys of its own, which are no variants."""
    ranks = grouped(work, lambda each: each.event.get("rank", 0) if each.key else None)
    return max((len({each.key for each in lines}) for lines in ranks.values()), default=0)


def _as_one_function(work: Sequence[Timed]) -> Sequence[Timed]:
    """One that tests define for themselves is another function in each, so only the test with the most keys counts."""
    if not any(_is_renewed(each) for each in work if "test" in each.event):
        return work
    tests = grouped(work, lambda each: each.event.get("test", "")).values()
    return max(tests, key=lambda lines: (_count_keys(lines), total(_firsts(lines))))


def count_variants(work: Sequence[Timed]) -> int:
    return _count_keys(_as_one_function(work))


def variants(work: Sequence[Timed]) -> Found:
    """Of one function. Each process would still need one."""
    known, work = known_inputs(work), _as_one_function(work)
    known = {key: known[key] for each in work if (key := each.key or "") in known}
    processes = grouped(_firsts(work), lambda each: each.process).values()
    seconds = sum(total(lines) - max(each.total for each in lines) for lines in processes)
    return Found("variants", work, _count_keys(work), seconds, Varied(varying(work, known)))


def _slight_changes(before: Values, after: Values) -> list[InputChange]:
    """Empty unless all that differs is a weak type, or whether an argument is committed."""
    changes = [(*name, before[name], value) for name, value in after.items() if before.get(name, value) != value]
    is_slight = all(
        None in (old, new) if kind == "placement" else kind == "argument" and WEAK in f"{old}{new}"
        for kind, _, old, new in changes
    )
    return changes if is_slight else []


def _double_compile(work: Sequence[Timed]) -> Iterator[Found]:
    """A new function object may close over other values, so the keys must come from one."""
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
        yield Found("double-compile", work, len(keys), seconds, Doubled(changes))


def _large_programs(work: Sequence[Timed], note_of: NoteOf) -> Iterator[Found]:
    """Reading a program takes a while, so only the costliest functions' are read, and one of each."""
    firsts = grouped(_firsts(work), lambda each: each.function if each.kind != "eager" else None).values()
    for lines in sorted(firsts, key=total, reverse=True)[:_PROGRAMS_READ]:
        key = max(lines, key=lambda each: each.total).key
        same = [each for each in lines if each.key == key]
        if total(same) < _NOISE_SECONDS or (note := note_of(key)) is None:
            continue
        contents = Contents(note)
        if (constants := contents.constants()) and constants.size >= _LARGE_CONSTANTS:
            after_tracing = total(same) - sum(each.seconds["trace"] for each in same)
            yield Found("large-constant", same, constants.size, after_tracing * constants.share, constants)
        if loop := contents.loop():
            share = loop.share * (1 - 1 / loop.repeats) * (1 - constants.share if constants else 1)
            yield Found("unrolled-loop", same, loop.repeats, total(same) * share, loop)


def _slow_trace(
    work: Sequence[Timed], by_process: dict[int, list[Timed]], run: Run, note_of: NoteOf
) -> Iterator[Found]:
    slow, seconds, name = list[Timed](), 0.0, work[0].function.name
    for process, lines in grouped(work, lambda each: None if each.repeats else each.process).items():
        spent = sum(each.seconds["trace"] + each.seconds["lower"] for each in lines)
        if spent >= _SLOW_TRACE_SECONDS:
            ready = max(lines, key=lambda each: each.total - each.seconds["compile"]).end
            compiling = sum(each.seconds["compile"] for each in by_process[process] if each.end <= ready)
            if spent >= _SLOW_TRACE_SHARE * (ready - run.processes[process].start["time"] - compiling):
                slow, seconds = slow + lines, seconds + spent
    states = {each["state"] for process in run.processes for each in process.direct if each["function"] == name}
    if slow and (not states or "refused" in states):  # Otherwise direct mode is about to skip it.
        note = note_of(max(slow, key=lambda each: each.total).key)
        may_go_direct = slow[0].kind in ("own", "library") and not states
        detail = SlowTrace(len({each.process for each in slow}), bool(note and note.facts["callbacks"]), may_go_direct)
        yield Found("slow-trace", slow, sum(each.traces for each in slow), seconds, detail)


def _eager_operations(work: Sequence[Timed]) -> Iterator[Found]:
    for lines in grouped(_firsts(work), lambda each: each.function.place if each.kind == "eager" else None).values():
        if (programs := _count_keys(lines)) >= _MANY_PROGRAMS:
            # Not by time, so that a cold run and a warm one name the same.
            numbers = Counter(each.function.name for each in lines)
            names = sorted(numbers, key=lambda name: (-numbers[name], name))
            lines.sort(key=lambda each: each.function.name != names[0])
            yield Found("eager-operations", lines, programs, total(lines), Eager(names))


def jitted_functions(work: Sequence[Timed]) -> list[list[Timed]]:
    """The work of each function that is not one of JAX's own operations."""
    functions = grouped(work, lambda each: each.function).values()
    return [lines for lines in functions if any(each.kind not in ("eager", "unknown") for each in lines)]


def find(work: Sequence[Timed], run: Run, note_of: NoteOf) -> list[Found]:
    """The costliest first."""
    functions = jitted_functions(work)
    found = [*_retraces(work, run), *_large_programs(work, note_of), *_eager_operations(work)]
    for lines in functions:
        found += [variants(lines)] if count_variants(lines) >= MANY_VARIANTS else []
        found += _double_compile(lines)
    found = list(filter(_is_worth_telling, found))
    # These say why the tracing is slow.
    explained = {each.function for each in found if each.kind in ("variants", "unrolled-loop", "large-constant")}
    by_process = grouped(work, lambda each: each.process)
    for lines in functions:
        found += () if lines[0].function in explained else _slow_trace(lines, by_process, run, note_of)
    return sorted(found, key=lambda each: -each.seconds)
