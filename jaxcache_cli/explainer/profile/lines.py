"""A program's operations by the user's source line, and by the library's calls under each line."""

from __future__ import annotations

import functools
import os
from collections import Counter
from dataclasses import dataclass, field

from ...encoding import short_digest
from ...hooks.capture.origin import source_digest
from ...hooks.jax.jax_patterns import RELAYS, installed_path, is_generated, is_library
from ...keys.record import Record
from ..programs.counts import OperationCounts, Stack
from ..programs.stablehlo import Frame
from .work import CodeLine, grouped

_SHOWN_CALLS = 3
_SMALLEST_CALL = 0.05


@functools.lru_cache(maxsize=1024)
def _package(file: str) -> str | None:
    return None if RELAYS.search(file) else (installed_path(file) or "").partition("/")[0]


@dataclass(frozen=True)
class CalledFunction:
    """A library's function, with the operations that were made inside it."""

    function: str
    source: str
    operations: int


@dataclass
class CallTree:
    """Operations, by the library's functions that made them, from the outside in."""

    operations: int = 0
    calls: dict[tuple[str, str], CallTree] = field(default_factory=dict)
    """By name and file."""
    lines: Counter[int] = field(default_factory=Counter)
    """The operations by this function's own line."""

    def add(self, frames: Stack, number: int) -> None:
        self.operations += number
        node = self
        called = next(filter(None, (_package(frame.file) for frame in reversed(frames))), None)
        # Its author knows the library that the line calls, and not those that it is built on.
        for frame in (frame for frame in reversed(frames) if called and _package(frame.file) == called):
            if (inner := node.calls.get(name := (frame.function, frame.file))) is None:
                inner = node.calls[name] = CallTree()
            node = inner
            node.operations += number
            node.lines[frame.line] += number

    def children(self) -> list[tuple[CalledFunction, CallTree]]:
        """The functions that it calls, the largest first, each at its line that made the most."""
        return [
            (
                CalledFunction(
                    name.replace(".<locals>", ""), str(CodeLine(file, node.lines.most_common(1)[0][0])), node.operations
                ),
                node,
            )
            for (name, file), node in sorted(self.calls.items(), key=lambda each: -each[1].operations)
        ]

    def largest(self) -> list[CalledFunction]:
        """Where the operations part ways. The outermost calls have them all, and so say nothing."""
        found = self.children()
        while found and found[0][0].operations * 2 > self.operations and (inner := found[0][1].children()):
            if inner[0][0].operations < self.operations * _SMALLEST_CALL:
                break
            found = sorted([*inner, *found[1:]], key=lambda each: -each[0].operations)
        alike = grouped((call for call, _ in found), lambda call: (call.function, call.source))
        calls = (CalledFunction(*name, sum(each.operations for each in own)) for name, own in alike.items())
        shown = (call for call in calls if call.operations >= self.operations * _SMALLEST_CALL)
        return sorted(shown, key=lambda call: -call.operations)[:_SHOWN_CALLS]


@dataclass(frozen=True)
class Line:
    """One line of the user's, with the operations that it made, or had a library make."""

    source: str | None
    operations: int
    function: str
    """The one that the line is in."""
    calls: list[CalledFunction]
    fingerprint: str
    """A digest of which operations it makes, though not how many. It tells the line after it has moved."""
    place: CodeLine | None = field(repr=False)
    tree: CallTree = field(repr=False)


class ProgramSource:
    """How a record's frames relate to the user's files."""

    def __init__(self, note: Record) -> None:
        self._note, function = note, note.header["function"]
        file, line = (function["caller"] or (function["file"], function["line"])) if function else ("", 0)
        self.home = CodeLine(file, line, function.get("cell")) if function and file and line else None
        """Where the function is defined or, for a library's, called."""
        self.is_users = functools.cache(lambda path: not is_library(path) and (path == file or not is_generated(path)))
        self.is_current = functools.cache(self._is_current)

    def _is_current(self, file: str) -> bool:
        """Whether the file is as it was when the program was compiled."""
        recorded = self._note.facts["sources"].get(os.path.basename(file))
        is_plain = os.path.isfile(file) or not os.path.exists(file)
        return recorded is not None and is_plain and source_digest(file) == recorded

    def has_changed(self, file: str) -> bool:
        return os.path.basename(file) in self._note.facts["sources"] and not self.is_current(file)

    def place(self, frame: Frame) -> CodeLine:
        return CodeLine(frame.file, frame.line, self._note.facts.get("cells", {}).get(frame.file))

    def users_depth(self, stack: Stack) -> int | None:
        """How many frames of libraries lie inside the user's innermost."""
        return next((depth for depth, frame in enumerate(stack) if self.is_users(frame.file)), None)


def lines_of_program(counts: OperationCounts, home: CodeLine | None = None) -> list[Line]:
    """The lines, the largest first. What has none of its own counts for `home`, or else for the record's."""
    source, function = ProgramSource(counts.note), counts.note.header["function"]
    stacks: dict[Stack, Counter[str]] = {}
    for kind, number in counts.inlined.items():
        stacks.setdefault(kind.stack, Counter())[kind.name] += number
    trees: dict[CodeLine | None, tuple[str, CallTree, set[str]]] = {}
    for stack, names in stacks.items():
        depth = source.users_depth(stack)
        place, name = home or source.home, function["name"] if function else ""
        if depth is not None:
            place, name = source.place(stack[depth]), stack[depth].function.replace(".<locals>", "")
        _, tree, made = trees.setdefault(place, (name, CallTree(), set()))
        tree.add(stack[:depth], names.total())
        made.update(names)
    lines = (
        Line(place and str(place), tree.operations, name, tree.largest(), short_digest(str(sorted(made))), place, tree)
        for place, (name, tree, made) in trees.items()
    )
    return sorted(lines, key=lambda line: (-line.operations, line.source or ""))
