"""Counts a program's operations, by the Python stack that made each.

XLA inlines every call, so a function's operations count once for each call of it.
"""

from __future__ import annotations

import graphlib
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from ...keys.record import Record
from .stablehlo import Frame, RecordedProgram

Stack = tuple[Frame, ...]
"""The innermost frame first."""

# Most constants and broadcasts are scalars that an operator was given, and nobody would count those.
_UNCOUNTED = frozenset(("constant", "broadcast_in_dim", "return"))
_NAME = re.compile(r'(?:%[^=]*= )?"?(?:func\.)?(?:call (@[^(]+)|(?:\w+\.)?([\w.]+))')
_FUNCTION = re.compile(r"\n  func\.func \w+ (@[^(]+)\(")
_SPARE_CALLERS = 1000
"""Calls within calls multiply. Past this many more than the text has, a function's rarest are not told apart."""


class Statement(NamedTuple):
    """An operation as the text has it."""

    name: str
    """For a call, the function's, which starts with @."""
    type: str
    location: str
    text: str
    """Its line, with those of its regions if it is at the top of its function."""
    is_at_top: bool


class Kind(NamedTuple):
    """Operations that are alike. Turns of a loop that differ in shape cannot be scanned, and so are no repeats."""

    name: str
    type: str
    stack: Stack
    is_called: bool = False
    """Whether it is in a jitted function of the program's or a library's, which is traced once for all its calls."""


def _statements(body: str) -> Iterator[Statement]:
    opened: dict[int, str] = {}
    pending: list[str] = []
    for line in body.split("\n")[1:]:
        if (depth := len(line) - len(text := line.lstrip())) < 4:
            return
        head, _, location = text.rpartition(" loc(")
        if not (location.startswith("#loc") and location[4:].strip("0123456789") == ")"):
            opened.setdefault(depth, text)  # Its location follows its regions.
            pending.append(text)
            continue
        first = opened.pop(depth, text) if text[0] == "}" else text
        opened.pop(depth + 1, None)  # A reducer's first line, or an old release's `cond {`.
        if depth > 4:
            pending.append(head)
        elif pending:
            head, pending = "\n".join([*pending, head]), []
        if name := _NAME.match(first):
            yield Statement(name[1] or name[2], head[head.rfind(" ") + 1 :], location[:-1], head, depth == 4)


class OperationCounts:
    def __init__(self, note: Record) -> None:
        self.note = note
        _, *parts = _FUNCTION.split(note.text)
        self._bodies = dict(zip(parts[::2], parts[1::2], strict=True))
        self._written = {
            function: Counter(each[:3] for each in _statements(body) if each.name not in _UNCOUNTED)
            for function, body in self._bodies.items()
        }

    @cached_property
    def program(self) -> RecordedProgram:
        return RecordedProgram(self.note, only_locations=True)

    def statements(self) -> Iterator[list[Statement]]:
        """Those at the top of each function, the main one first."""
        return ([each for each in _statements(body) if each.is_at_top] for body in self._bodies.values())

    @cached_property
    def _callees_first(self) -> list[str]:
        calls = {
            function: {name for name, _, _ in own} & self._written.keys() for function, own in self._written.items()
        }
        return list(graphlib.TopologicalSorter(calls).static_order())

    @cached_property
    def total(self) -> int:
        totals: dict[str, int] = {}
        for function in self._callees_first:
            totals[function] = sum(totals.get(name, 1) * n for (name, _, _), n in self._written[function].items())
        return totals.get("@main", 0)

    @property
    def total_written(self) -> int:
        return sum(own.total() for own in self._written.values())

    def written(self) -> Counter[Kind]:
        """The operations as JAX traced and lowered them, where a call is one, and its function is there once."""
        counts = Counter[Kind]()
        for own in self._written.values():
            for (name, kind, location), number in own.items():
                counts[Kind(name, kind, self.inside(self.program.frames(location)))] += number
        return counts

    @cached_property
    def inlined(self) -> Counter[Kind]:
        """The operations as XLA will see them."""
        counts = Counter[Kind]()
        callers = {function: Counter[tuple[Stack, bool]]() for function in self._written}
        callers.get("@main", Counter())[(), False] = 1
        calls = sum(n for own in self._written.values() for (name, _, _), n in own.items() if name in callers)
        for function in reversed(self._callees_first):
            own = Counter[tuple[str, str, Stack]]()
            for (name, kind, location), number in self._written[function].items():
                own[name, kind, self.program.frames(location)] += number
            is_helper = function != "@main" and _is_helper(function, {frames[0] for _, _, frames in own if frames})
            for (outer, is_called), times in _most_common(callers.pop(function), calls + _SPARE_CALLERS):
                is_called |= function != "@main" and not is_helper
                stacks: dict[Stack, Stack] = {}
                for (name, kind, frames), number in own.items():
                    if frames not in stacks:
                        stacks[frames] = outer if is_helper else self._joined(frames, function, outer)
                    if name in callers:
                        callers[name][stacks[frames], is_called] += number * times
                    else:
                        counts[Kind(name, kind, stacks[frames], is_called)] += number * times
        return counts

    def _joined(self, frames: Stack, function: str, outer: Stack) -> Stack:
        """An operation's whole stack. Older releases give it the callers that its function had the first time."""
        if function == "@main":
            return self.inside(frames)
        if frames and frames[-1].function == "<module>":
            around = {(each.file, each.function) for each in outer}
            frames = self.inside(frames)
            frames = frames[: next((i for i, each in enumerate(frames) if (each.file, each.function) in around), None)]
        return frames + outer

    def inside(self, frames: Stack) -> Stack:
        """The stack without the function's callers, which call the program and are no part of it."""
        function = self.note.header["function"]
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


def _is_helper(function: str, places: set[Frame]) -> bool:
    """Whether it is JAX's, like `jnp.where`. That has no frames of its own, and keeps those of its first caller."""
    name = re.sub(r"^_lambda_?$", "<lambda>", re.sub(r"_\d+$", "", function.strip('@"')))
    return len(places) < 2 and not any(each.function.rpartition(".")[2] == name for each in places)


def _most_common(callers: Counter[tuple[Stack, bool]], limit: int) -> list[tuple[tuple[Stack, bool], int]]:
    kept = callers.most_common(limit)
    rest = callers.total() - sum(times for _, times in kept)
    return [*kept, (((), True), rest)] if rest else kept
