"""Notes where our own reading moved an entry's access time, so that it does not pass for a use.

Only a file's owner may read it unseen, and only on Linux.
"""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

from ...debug import swallowing
from ...errors import MissingError, OversizeError
from .folder import CompanionStore

_FILE = "reads"
_MAX_BYTES = 48_000_000


class OwnRead(NamedTuple):
    before_ns: int
    """The access time that others gave the file."""
    after_ns: int


class OwnReads:
    def __init__(self, cache_place: str) -> None:
        self._store = CompanionStore(cache_place)
        self._loaded: tuple[object, dict[str, OwnRead]] = None, {}

    def note(self, name: str, before_ns: int, after_ns: int) -> None:
        with swallowing(OSError):
            if self._store.append(_FILE, _line(name, before_ns, after_ns)) > _MAX_BYTES:
                lines = [_line(name, *times) for name, times in self.load().items()]
                self._store.write(_FILE, lines[-_MAX_BYTES // 2 // len(lines[0]) :] if lines else [])

    def load(self) -> dict[str, OwnRead]:
        """By file name."""
        with swallowing(OSError, OversizeError), contextlib.suppress(MissingError):
            if (item := self._store.stat(_FILE)) and item != self._loaded[0]:
                self._loaded = item, _parse(self._store.read_within(_FILE, 2 * _MAX_BYTES))
        return self._loaded[1]


def _line(name: str, before_ns: int, after_ns: int) -> bytes:
    return b"%d %d %s\n" % (before_ns, after_ns, os.fsencode(name))


def _parse(log: bytes) -> dict[str, OwnRead]:
    reads: dict[str, OwnRead] = {}
    for line in os.fsdecode(log).split("\n"):
        with contextlib.suppress(ValueError):
            before, after, name = line.split(" ", 2)
            earlier = reads.get(name)
            is_continued = earlier is not None and earlier.after_ns == int(before)
            reads[name] = OwnRead(earlier.before_ns if earlier and is_continued else int(before), int(after))
    return reads
