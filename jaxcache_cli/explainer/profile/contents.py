"""What makes one program large or slow to compile: baked-in arrays, repeated code, or arrays that XLA works out."""

from __future__ import annotations

import functools
import math
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from ...formats.executable import Executable
from ...formats.hlo import Constant
from ...hooks.jax.jax_patterns import is_library
from ...hooks.jax.mlir import ELIDED
from ...keys.record import Record
from ...keys.signature import dtype_of, shape_of
from ..programs.counts import Kind, OperationCounts, Stack, Statement
from ..programs.stablehlo import TENSOR, VALUE_NAME, short_type
from .lines import ProgramSource
from .source import enclosing_blocks
from .work import CodeLine, grouped

_MANY_OPERATIONS = 500
_MANY_REPEATS = 10
_BYTES_PER_OPERATION = 30_000
"""A constant of this size takes about as long to lower and load as an operation does."""
_LARGE_CONSTANT = re.compile(re.escape(ELIDED) + f" : ({TENSOR.pattern})")

_FEW_CAUSES = 3
_LEAST_SHARE, _LEAST_LEADING_SHARE = 0.1, 0.2
_KINDS_FOLLOWED = 16

_FOLDED_ELEMENTS = 25_000
_ARRANGING = ("constant", "broadcast_in_dim", "reshape", "iota")
_SLOW_TO_FOLD = ("@", "scatter", "gather", "sort", "reduce", "convolution", "dot_general", "while", "select_and")
_NEVER_REWRITTEN = ("scatter", "sort")
"""Those that an executable still has, by name or as a loop, unless they were folded."""
_SLOW_SECONDS, _QUICK_SECONDS = 5e-6, 2e-7
"""The most that XLA's evaluator takes for an element."""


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


class Repeat(NamedTuple):
    """Code of the user's that made the same operations again and again."""

    how: Literal["loop", "line", "calls"]
    """A line may be run by a library, as by `tree.map`. Calls are of one function, from many lines."""
    place: CodeLine
    function: str
    times: int
    operations: int


Cure = Literal["scan", "vmap", "either", "jit"]


class LargeProgram(NamedTuple):
    operations: int
    repeats: list[Repeat]
    """The largest first, which the cure is for."""
    cure: Cure
    follower: tuple[CodeLine, int] | None
    """A line whose library does the same for each turn's arrays, as an optimizer does, and its operations."""

    @property
    def share(self) -> float:
        """The part of the program that the cure would spare."""
        spared = sum(each.operations * (1 - 1 / each.times) for each in self.repeats)
        return (spared + (self.follower[1] * (1 - 1 / self.repeats[0].times) if self.follower else 0)) / self.operations


class FoldedConstants(NamedTuple):
    size: int
    types: list[str]
    place: CodeLine | None
    most_seconds: float


def _elements(kind: str) -> int:
    return math.prod(shape_of(kind))


def _likeness(kind: str) -> tuple[str, int]:
    """What stays of a type when XLA reshapes or transposes it."""
    return dtype_of(kind), _elements(kind)


def _size(kind: str) -> int:
    bits = re.search(r"\d+", dtype_of(kind))
    return _elements(kind) * max(int(bits[0]) // 8 if bits else 1, 1)


def _turns(counts: list[int]) -> int:
    """A loop's turns, from how often it made each operation. A turn may make one twice, and the first a few more."""
    tally = Counter(counts)
    fitting = (each for each in tally if sum(tally[n] for n in tally if n % each == 0) * 3 >= len(counts) * 2)
    return max(fitting, default=1)


def _values(statement: Statement) -> tuple[list[str], list[str]]:
    """Its results and its operands, with those of its regions."""
    results, _, rest = statement.text.partition(" = ") if statement.text[0] == "%" else ("", "", statement.text)
    return VALUE_NAME.findall(results), VALUE_NAME.findall(rest)


class ProgramContents:
    def __init__(self, note: Record) -> None:
        self._note, self._counts, self._source = note, OperationCounts(note), ProgramSource(note)
        self._loop_of = functools.cache(self._find_loop)

    @property
    def operations(self) -> int:
        return self._counts.total

    def _constant_types(self) -> list[str]:
        return sorted(map(short_type, _LARGE_CONSTANT.findall(self._note.text)), key=_size, reverse=True)

    def constants(self) -> LargeConstants | None:
        size = sum(map(_size, types := self._constant_types()))
        share = size and size / (size + self._counts.total_written * _BYTES_PER_OPERATION)
        return LargeConstants(size, types, share) if size else None

    # A loop that JAX traced and lowered turn by turn.

    def _find_loop(self, place: CodeLine) -> CodeLine | None:
        """The loop around a line. One that is outside the line's own function did not run while that was traced."""
        blocks = enclosing_blocks(place, math.inf) if self._source.is_current(place.file) else None
        return blocks[0].place if blocks and blocks[0].function is None else None

    def _in_loop(self, stack: Stack) -> tuple[CodeLine, CodeLine] | None:
        """The loop that an operation is in, and its line there."""
        places = (self._source.place(frame) for frame in stack if self._source.is_users(frame.file))
        return next(((loop, place) for place in places if (loop := self._loop_of(place))), None)

    def _repeating(self, stack: Stack) -> tuple[CodeLine, CodeLine] | None:
        # With no source to go by, only an operation that the program itself wrote shows that its line ran again.
        is_unread = stack and not is_library(stack[0].file) and not self._source.is_current(stack[0].file)
        return self._in_loop(stack) or ((place := self._source.place(stack[0]), place) if is_unread else None)

    def loop(self) -> UnrolledLoop | None:
        if (size := self._counts.total_written) < _MANY_OPERATIONS:
            return None
        loops: dict[CodeLine, list[tuple[CodeLine, int]]] = {}
        repeating = functools.cache(self._repeating)
        for kind, number in self._counts.written().items():
            if found := repeating(kind.stack):
                loops.setdefault(found[0], []).append((found[1], number))
        largest = max(loops.values(), key=lambda parts: sum(number for _, number in parts), default=[])
        lines = Counter[CodeLine]()
        for line, number in largest:
            lines[line] += number
        if lines.total() * 2 <= size or (turns := _turns([number for _, number in largest])) < _MANY_REPEATS:
            return None
        [(line, _)] = lines.most_common(1)
        return UnrolledLoop(line, self._source.is_current(line.file), turns, size, lines.total() / size)

    # Any repeats, as XLA sees them.

    def _repeats(self, fewest: int) -> Iterator[tuple[Repeat, list[Kind], set[CodeLine]]]:
        """Each cause, with its operations and the lines that run it. An operation has one cause at most."""
        made, source = self._counts.inlined, self._source
        in_loop, left = functools.cache(self._in_loop), dict.fromkeys(made)

        def take(kinds: list[Kind]) -> int:
            for kind in kinds:
                del left[kind]
            return sum(made[kind] for kind in kinds)

        for loop, kinds in grouped(made, lambda kind: (found := in_loop(kind.stack)) and found[0]).items():
            if (turns := _turns([made[kind] for kind in kinds])) >= fewest:
                lines = {found[1] for kind in kinds if (found := in_loop(kind.stack))}
                yield Repeat("loop", loop, "", turns, take(kinds)), kinds, lines
        own = [kind for kind in left if source.users_depth(kind.stack) == 0 and kind.stack[1:]]
        for every in grouped(own, lambda kind: (kind.stack[0].file, kind.stack[0].function, kind.stack[1:])).values():
            # One call of JAX's can make many like operations, but not as many of every other. Nor do unlike shapes.
            named = grouped(every, lambda kind: (kind.name, kind.stack[0])).values()
            is_rerun = len(named) > 1 and all(max(map(made.__getitem__, each)) >= fewest * 2 for each in named)
            if is_rerun and (kinds := [kind for kind in every if made[kind] >= fewest * 2]):
                counts, frame = [made[kind] for kind in kinds], min(kind.stack[0] for kind in kinds)
                lines, times = {source.place(kind.stack[0]) for kind in kinds}, max(_turns(counts), min(counts))
                yield Repeat("line", source.place(frame), frame.function, times, take(kinds)), kinds, lines
        callers = self._callers(list(left))
        often = {function for function, stacks in callers.items() if len(stacks) >= fewest}
        for function, kinds in grouped(list(left), lambda kind: self._outermost(kind.stack, often)).items():
            lines = {source.place(stack[0]) for stack in callers[function]}
            alike = Counter((kind.name, kind.type, self._within(kind.stack, function)) for kind in kinds)
            if (times := min(_turns(list(alike.values())), len(callers[function]))) >= fewest:
                first = min(self._within(kind.stack, function)[-1] for kind in kinds)
                yield Repeat("calls", source.place(first), function[1], times, take(kinds)), kinds, lines

    def _callers(self, kinds: list[Kind]) -> dict[tuple[str, str], set[Stack]]:
        """For each function of the user's, the stacks from which it is called."""
        callers: dict[tuple[str, str], set[Stack]] = {}
        for stack in {kind.stack for kind in kinds}:
            for depth, frame in enumerate(stack[:-1]):
                if self._source.is_users(frame.file) and frame != stack[depth + 1]:
                    callers.setdefault((frame.file, frame.function), set()).add(stack[depth + 1 :])
        return callers

    @staticmethod
    def _outermost(stack: Stack, among: set[tuple[str, str]]) -> tuple[str, str] | None:
        return next((name for frame in stack[::-1] if (name := (frame.file, frame.function)) in among), None)

    @staticmethod
    def _within(stack: Stack, function: tuple[str, str]) -> Stack:
        return stack[: [(frame.file, frame.function) for frame in stack].index(function) + 1]

    def _is_chained(self, lines: set[CodeLine], times: int) -> bool | None:
        """Whether each repeat needs the last one's results, by the operations that each makes once. None if unknown."""
        program, places = self._counts.program, {line[:2] for line in lines}

        def kind_of(statement: Statement) -> object:
            frames = program.frames(statement.location)
            depth = next((depth for depth, frame in enumerate(frames) if frame[:2] in places), None)
            return None if depth is None else (statement.name, statement.type, frames[:depth] or frames[0].columns)

        votes: list[bool] = []
        for statements in self._counts.statements():
            kinds = [None if each.name in _ARRANGING else kind_of(each) for each in statements]
            once = [kind for kind, number in Counter(filter(None, kinds)).items() if number == times]
            bits = {kind: 1 << place for place, kind in enumerate(once[:: len(once) // _KINDS_FOLLOWED + 1])}
            behind: dict[str, int] = {}
            chained = 0
            for statement, kind in zip(statements, kinds, strict=True) if bits else ():
                (results, operands), own = _values(statement), bits.get(kind, 0)
                earlier = functools.reduce(int.__or__, (behind.get(name, 0) for name in operands), 0)
                chained |= earlier & own
                behind |= dict.fromkeys(results, earlier | own)
            votes += [bool(chained & bit) for bit in bits.values()]
        return sum(votes) * 2 >= len(votes) if votes else None

    def _has_work_between(self, kinds: list[Kind], lines: set[CodeLine]) -> bool:
        """Whether the program does anything else from the first of those lines to the last."""
        first, last, own = min(lines, key=lambda line: line[:2]), max(lines, key=lambda line: line[:2]), set(kinds)
        others = {frame for kind in self._counts.inlined if kind not in own for frame in kind.stack}
        return first.file != last.file or any(first[:2] <= frame[:2] <= last[:2] for frame in others)

    def _cure(self, repeat: Repeat, kinds: list[Kind], lines: set[CodeLine]) -> Cure | None:
        if repeat.how == "calls" and self._has_work_between(kinds, lines):
            return None if all(kind.is_called for kind in kinds) else "jit"
        is_chained = self._is_chained(lines, repeat.times)
        return "either" if is_chained is None else "scan" if is_chained else "vmap"

    def _follower(self, loop: Repeat, taken: set[Kind]) -> tuple[CodeLine, int] | None:
        lines = Counter[CodeLine]()
        for kind, number in self._counts.inlined.items():
            if number >= loop.times and kind not in taken and (depth := self._source.users_depth(kind.stack)):
                lines[self._source.place(kind.stack[depth])] += number
        return next(iter(lines.most_common(1)), None)

    def large_program(self, fewest: int) -> LargeProgram | None:
        """The few causes that made most of it, each by so many repeats or more, if the user can cure them."""
        found = [each for each in self._repeats(fewest) if each[0].operations >= self.operations * _LEAST_SHARE]
        found = sorted(found, key=lambda each: -each[0].operations)[:_FEW_CAUSES]
        cured = [(repeat, cure) for repeat, kinds, lines in found if (cure := self._cure(repeat, kinds, lines))]
        if not cured:
            return None
        first, cure = cured[0]
        cures = {repeat: own for repeat, own in cured if (own == "jit") == (cure == "jit")}
        follower, made = None, sum(each.operations for each in cures)
        if (
            made * 2 <= self.operations
            and cure == "scan"
            and first.operations >= self.operations * _LEAST_LEADING_SHARE
        ):
            follower = self._follower(first, {kind for _, kinds, _ in found for kind in kinds})
        if (made + (follower[1] if follower else 0)) * 2 <= self.operations:
            return None
        return LargeProgram(self.operations, list(cures), cure if len({*cures.values()}) == 1 else "either", follower)

    # Arrays that XLA worked out.

    def _foldable(self) -> Iterator[tuple[Statement, int]]:
        """The operations on large arrays that need no argument, each with the elements of its largest."""
        for statements in self._counts.statements():
            known: set[str] = set()
            defined = {name for each in statements for name in _values(each)[0]}
            for statement in statements:
                (results, operands), first = _values(statement), statement.text.partition("\n")[0]
                # A name that is not defined at the top is a region's own, or else an argument of the function.
                if "%arg" not in first and known.issuperset(defined.intersection(operands)):
                    known.update(results)
                    types = map(short_type, TENSOR.findall(statement.text.rpartition("\n")[2]))
                    elements = max(map(_elements, types), default=0)
                    if statement.name not in _ARRANGING and elements >= _FOLDED_ELEMENTS:
                        yield statement, elements

    def _is_own_constant(self, constant: Constant, own: set[tuple[str, int]]) -> bool:
        """Whether the program had it too. Only floats are stored as they are in memory, so that their values tell."""
        if _likeness(constant.type) in own and dtype_of(constant.type) in ("f32", "f64"):
            return f"{zlib.crc32(constant.values):08x}" in self._note.facts["large_constants"]
        return _likeness(constant.type) in own

    def folded(self, read_executable: Callable[[], Executable | None]) -> FoldedConstants | None:
        """What XLA worked out, and the line that took most of that."""
        foldable, seconds = list(self._foldable()), dict[CodeLine | None, float]()
        for statement, elements in foldable:
            stack = self._counts.inside(self._counts.program.frames(statement.location))
            depth = self._source.users_depth(stack)
            place = self._source.home if depth is None else self._source.place(stack[depth])
            rate = _SLOW_SECONDS if statement.name.startswith(_SLOW_TO_FOLD) else _QUICK_SECONDS
            seconds[place] = seconds.get(place, 0) + elements * rate
        if not foldable or not (executable := read_executable()) or executable.constants is None:
            return None
        own = {_likeness(each) for each in self._constant_types() if _elements(each) >= _FOLDED_ELEMENTS}
        kept = [each for each in executable.constants if _elements(each.type) >= _FOLDED_ELEMENTS]
        types = [each.type for each in kept if not self._is_own_constant(each, own)]
        # A result whose elements are all alike is kept as one. Then all that shows is what the executable lacks.
        left = {name.replace("-", "_") for name in executable.operations or ()}
        is_gone = any(each.name in _NEVER_REWRITTEN and not left & {each.name, "while"} for each, _ in foldable)
        if not types and (is_gone or own - {_likeness(each.type) for each in kept}):
            slowest = max(foldable, key=lambda each: (each[0].name.startswith(_SLOW_TO_FOLD), each[1]))[0]
            types = [short_type(slowest.type)]
        place = max(seconds, key=seconds.__getitem__)
        return FoldedConstants(sum(map(_size, types)), types, place, sum(seconds.values())) if types else None
