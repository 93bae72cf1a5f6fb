"""Pairs the functions of two profiles, and their lines, though either may have moved since."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypedDict, TypeVar

from .sums import FunctionSums
from .work import grouped

T = TypeVar("T")


class _RequiredLine(TypedDict):
    source: str | None
    operations: int


class SavedLine(_RequiredLine, total=False):
    function: str
    fingerprint: str


class _SavedKey(TypedDict):
    key: str


class _RequiredRow(TypedDict):
    function: str
    source: str | None
    variants: int


class SavedRow(_RequiredRow, total=False):
    """What we read of a function's row in `profile --json`. An earlier release's has no operations and no memory."""

    trace_seconds: float
    lower_seconds: float
    compile_seconds: float
    load_seconds: float
    keys: list[_SavedKey]
    operations: int | None
    lines: list[SavedLine]
    held_bytes: int | None
    peak_compile_bytes: int | None


class SavedProfile(TypedDict):
    functions: list[SavedRow]


@dataclass(frozen=True)
class GrownLine:
    source: str | None
    before: int
    after: int


@dataclass(frozen=True)
class FunctionChange:
    """One function in two runs. Each side is its row there, or None."""

    function: str
    source: str | None
    before: SavedRow | FunctionSums | None
    after: FunctionSums | None
    grown_lines: list[GrownLine]
    """By their operations, the most grown first."""
    was: SavedRow | None = field(repr=False)
    now: SavedRow | None = field(repr=False)

    @property
    def name(self) -> str:
        return f"{self.function} ({self.source})" if self.source else self.function


def seconds_of(row: SavedRow) -> float:
    phases = row.get("trace_seconds"), row.get("lower_seconds"), row.get("compile_seconds"), row.get("load_seconds")
    return sum(filter(None, phases))


def _as_saved(row: SavedRow | FunctionSums) -> SavedRow:
    if isinstance(row, dict):
        return row
    return SavedRow(
        function=row.function,
        source=row.source,
        variants=row.variants,
        trace_seconds=row.trace_seconds,
        lower_seconds=row.lower_seconds,
        compile_seconds=row.compile_seconds,
        load_seconds=row.load_seconds,
        keys=[{"key": each.key} for each in row.keys],
        operations=row.operations,
        lines=[
            SavedLine(
                source=each.source, operations=each.operations, function=each.function, fingerprint=each.fingerprint
            )
            for each in row.lines
        ],
        held_bytes=row.held_bytes,
        peak_compile_bytes=row.peak_compile_bytes,
    )


def _place(each: SavedRow | SavedLine) -> tuple[str, int]:
    """Its file and its line. All cells are one file, since a cell has another number each time that it is run."""
    found = re.fullmatch(r"(.*):(\d{1,9})", each["source"] or "", re.S)
    return (found[1], int(found[2])) if found else ("", 0)


def _paired(before: Sequence[T], after: Sequence[T], marks: Sequence[Callable[[T], Hashable | None]]) -> dict[int, int]:
    """By position in `after`, the one in `before`. Each mark in turn pairs those that have it, if they are as many."""
    pairs: dict[int, int] = {}
    for mark in marks:
        taken = set(pairs.values())
        old = grouped((i for i in range(len(before)) if i not in taken), lambda i: mark(before[i]))  # noqa: B023
        new = grouped((i for i in range(len(after)) if i not in pairs), lambda i: mark(after[i]))  # noqa: B023
        for name in old.keys() & new.keys():
            pairs.update(zip(new[name], old[name], strict=True) if len(new[name]) == len(old[name]) else ())
    return pairs


def _in_file(each: SavedRow | SavedLine) -> tuple[str | None, str]:
    return each.get("function"), _place(each)[0]


def _makeup(row: SavedRow) -> frozenset[str | None]:
    return frozenset(line.get("fingerprint") for line in row.get("lines", ()))


def _scoped_names(row: SavedRow) -> frozenset[str]:
    """Its name with its class or its outer function, as its own lines have it."""
    names = (line.get("function", "") for line in row.get("lines", ()))
    return frozenset(name for name in names if name.rpartition(".")[2] == row["function"])


def _if_named(mark: Callable[[SavedRow], Hashable | None]) -> Callable[[SavedRow], Hashable | None]:
    """The mark, but none for a lambda. One that has come where another has gone need not be the same."""
    return lambda row: None if row["function"] == "<lambda>" else mark(row)


_SAME_FUNCTION: list[Callable[[SavedRow], Hashable | None]] = [
    lambda row: (_in_file(row), keys) if (keys := frozenset(each["key"] for each in row.get("keys", ()))) else None,
    lambda row: (_in_file(row), _scoped_names(row), _makeup(row), row.get("operations"), row["variants"]),
    lambda row: (_in_file(row), _scoped_names(row), _makeup(row)),
    _if_named(lambda row: (_in_file(row), _scoped_names(row))),
    _if_named(_in_file),
    lambda row: (row["function"], row["source"]),
    # It has gone to another file.
    lambda row: (row["function"], _makeup(row)) if _makeup(row) else None,
    _if_named(lambda row: _scoped_names(row) or None),
    _if_named(lambda row: row["function"]),
]
_SAME_LINE: list[Callable[[SavedLine], Hashable | None]] = [
    lambda line: (line.get("function"), line.get("fingerprint"), line["operations"]),
    lambda line: (line.get("function"), line.get("fingerprint")),
    lambda line: (line.get("fingerprint"), line["operations"]),
    _in_file,
    lambda line: line["source"],
]


def _pair_the_rest(before: Sequence[SavedRow], after: Sequence[SavedRow], pairs: dict[int, int]) -> None:
    """Pair the namesakes in a file that no mark could, by the lines that they share, and then by how near they are."""
    left = grouped(sorted({*range(len(before))} - {*pairs.values()}), lambda index: _in_file(before[index]))
    likely = [
        (-shared, abs(_place(row)[1] - _place(before[old])[1]), new, old)
        for new, row in enumerate(after)
        for old in ([] if new in pairs else left.get(_in_file(row), []))
        if (shared := len(_makeup(row) & _makeup(before[old]))) or row["function"] != "<lambda>"
    ]
    taken: set[int] = set()
    for _, _, new, old in sorted(likely):
        if new not in pairs and old not in taken:
            pairs[new] = old
            taken.add(old)


def _grown_lines(was: SavedRow | None, now: SavedRow | None) -> list[GrownLine]:
    if not (was and now and was.get("lines")):
        return []
    before, after = (sorted(row.get("lines", ()), key=_place) for row in (was, now))
    pairs = _paired(before, after, _SAME_LINE)
    lines = (
        GrownLine(line["source"], before[pairs[i]]["operations"] if i in pairs else 0, line["operations"])
        for i, line in enumerate(after)
    )
    return sorted((line for line in lines if line.after > line.before), key=lambda line: line.before - line.after)


def _size(change: FunctionChange) -> tuple[int, float]:
    """How much has changed: first in what there is to compile, since times also differ between cold and warm."""
    sides = change.was, change.now
    is_counted = all(row.get("operations") is not None for row in sides if row)
    before, after = (
        (row["variants"] * ((row.get("operations") or 1) if is_counted else 1) if row else 0) for row in sides
    )
    earlier, later = (seconds_of(row) if row else 0.0 for row in sides)
    return abs(after - before), abs(later - earlier)


def compare(before: Sequence[SavedRow | FunctionSums], after: Sequence[FunctionSums]) -> list[FunctionChange]:
    """Each function of either profile, the most changed first."""
    old = sorted(((_as_saved(row), row) for row in before), key=lambda each: _place(each[0]))
    new = sorted(((_as_saved(row), row) for row in after), key=lambda each: _place(each[0]))
    sides = [saved for saved, _ in old], [saved for saved, _ in new]
    _pair_the_rest(*sides, pairs := _paired(*sides, _SAME_FUNCTION))
    changes = []
    for index, (now, row) in enumerate(new):
        was, earlier = old[pairs[index]] if index in pairs else (None, None)
        changes.append(FunctionChange(row.function, row.source, earlier, row, _grown_lines(was, now), was, now))
    gone = (old[index] for index in sorted({*range(len(old))} - {*pairs.values()}))
    changes += [FunctionChange(was["function"], was["source"], row, None, [], was, None) for was, row in gone]
    return sorted(changes, key=_size, reverse=True)
