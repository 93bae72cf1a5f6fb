"""Tells, far sooner than another sweep could, that nothing which a sweep looked at has been replaced."""

from __future__ import annotations

import gc
from collections.abc import Mapping
from itertools import chain
from operator import attrgetter, is_, methodcaller
from types import FunctionType
from typing import Any


class Snapshot:
    def __init__(self) -> None:
        self.mappings: list[Mapping[Any, Any]] = []
        self.functions: list[FunctionType] = []
        self.holders: list[object] = []
        """Cells, and whatever else only the collector can see into."""
        self._taken: list[object] = []

    def _contents(self) -> list[object]:
        return [
            *chain.from_iterable(map(methodcaller("values"), self.mappings)),
            *chain.from_iterable(map(attrgetter("__code__", "__defaults__", "__kwdefaults__"), self.functions)),
            *gc.get_referents(*self.holders),
        ]

    def take(self) -> None:
        self._taken = self._contents()

    def is_current(self) -> bool:
        now = self._contents()
        return len(now) == len(self._taken) and all(map(is_, now, self._taken))
