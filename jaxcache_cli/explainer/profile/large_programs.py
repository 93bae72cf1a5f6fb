"""What makes one program large: arrays that are baked in, or a Python loop that was unrolled."""

from __future__ import annotations

import functools
import math
import os
import re
from collections import Counter
from typing import NamedTuple

from ...hooks.capture.origin import source_digest
from ...hooks.jax.mlir import ELIDED
from ...hooks.jax.spellings import is_library
from ...keys.record import Record
from ...keys.signature import dtype_of, shape_of
from ..programs.stablehlo import TENSOR, Frame, RecordedProgram, short_type
from .source import enclosing_blocks
from .work import CodeLine

_MANY_OPERATIONS = 500
_MANY_REPEATS = 10
_BYTES_PER_OPERATION = 30_000
"""A constant of this size takes about as long to lower and load as an operation does."""

# Most constants and broadcasts are scalars that an operator was given, and nobody would count those.
_OPERATION = re.compile(
    r'^ *%\S+ = "?(?!\w+\.(?:constant|broadcast_in_dim)\b)([\w.]+)[^\n]*?(\S+) loc\((#loc\d*)\)$', re.M
)
_LARGE_CONSTANT = re.compile(re.escape(ELIDED) + f" : ({TENSOR.pattern})")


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


def _size(kind: str) -> int:
    bits = re.search(r"\d+", dtype_of(kind))
    return math.prod(shape_of(kind)) * max(int(bits[0]) // 8 if bits else 1, 1)


class ProgramContents:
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
