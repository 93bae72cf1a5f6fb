"""Lines up two lists, so that one item more or less does not make all that follow seem changed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import Generic, TypeVar

T = TypeVar("T")

_SEARCHED = 1_000_000
"""The product of the two lengths, beyond which a search takes seconds."""


def _alike(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    return next(
        (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), min(len(first), len(second))
    )


def _runs(before: list[Hashable], after: list[Hashable]) -> Iterator[tuple[bool, int, int]]:
    """Whether each run is equal, and its length on each side. Of items that repeat, the last are taken to be extra."""
    head = _alike(before, after)
    tail = _alike(before[head:][::-1], after[head:][::-1])
    first, second = before[head : len(before) - tail], after[head : len(after) - tail]
    yield True, head, head
    if len(first) * len(second) <= _SEARCHED:
        for tag, start, end, other_start, other_end in SequenceMatcher(None, first, second, False).get_opcodes():
            yield tag == "equal", end - start, other_end - other_start
    elif len(first) == len(second):
        for is_equal, run in groupby(a == b for a, b in zip(first, second, strict=True)):
            yield is_equal, (length := len(list(run))), length
    else:
        yield False, len(first), len(second)
    yield True, tail, tail


class Alignment(Generic[T]):
    """The items of two lists, paired. What the first key leaves unpaired is tried with the next."""

    def __init__(self, before: Sequence[T], after: Sequence[T], *keys: Callable[[T], Hashable]) -> None:
        self.pairs: list[tuple[T, T]] = []
        self.gaps: list[tuple[Sequence[T], Sequence[T]]] = []
        """What stood there before, and what does now."""
        self._add(before, after, keys)

    def _add(self, before: Sequence[T], after: Sequence[T], keys: Sequence[Callable[[T], Hashable]]) -> None:
        if not (keys and before and after):
            self.gaps += [(before, after)] if before or after else []
            return
        start = other_start = 0
        for is_equal, length, other_length in _runs(list(map(keys[0], before)), list(map(keys[0], after))):
            first, second = before[start : start + length], after[other_start : other_start + other_length]
            if is_equal:
                self.pairs += zip(first, second, strict=True)
            else:
                self._add(first, second, keys[1:])
            start, other_start = start + length, other_start + other_length
