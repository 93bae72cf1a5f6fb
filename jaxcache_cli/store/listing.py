"""What can be known of a store's entries without opening them."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..keys.names import entry_key, module_of
from ..units import SECOND_NS
from .backends.base import RECORDS, SETTLE_SECONDS, FileInfo, Store
from .parallel import Progress, R, Work, over_connections

AtimeFault = Literal["missing-atime", "malformed-atime"]


@dataclass(slots=True, eq=False)
class Entry:
    key: str
    name: str
    size: int
    modified_ns: int
    changed_ns: int
    """0 where the store has no such time."""
    last_used_ns: int
    is_use_known: bool = False
    """False where `last_used_ns` is only the time of writing."""
    has_sound_atime: bool = False
    companion_bytes: int = 0
    """Its `-atime` file and, where they were asked for, its record."""
    pinned: bool | None = False
    compile_seconds: int | None = None
    codec: str | None = None
    platform: str | None = None

    @property
    def module(self) -> str:
        return module_of(self.key)

    @property
    def footprint(self) -> int:
        return self.size + self.companion_bytes


def entry_of(key: str, file: FileInfo) -> Entry:
    return Entry(key, file.name, file.size, file.modified_ns, 0, file.modified_ns)


def is_settled(modified_ns: int) -> bool:
    return abs(time.time_ns() - modified_ns) > SETTLE_SECONDS * SECOND_NS


class Listing:
    """One look at a store that keeps nothing beside its entries. `scanning` has a folder's."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def names(self) -> list[str]:
        """Those that may be entries'."""
        return self._store.names()

    def entries(self) -> list[Entry]:
        """Without their pins."""
        return [entry_of(key, file) for file in self._store.items() if (key := entry_key(file.name))]

    def map_entries(self, work: Work[Entry, R], progress: Progress) -> list[R]:
        return over_connections(work, self.entries(), progress)

    def record_sizes(self) -> dict[str, int]:
        return {file.name: file.size for file in self._store.items(RECORDS)}

    def has_atimes(self) -> bool:
        return False

    def atime_fault(self, entry: Entry) -> AtimeFault | None:
        return None

    def orphan_atimes(self) -> Iterator[FileInfo]:
        return iter(())

    def abandoned_temporaries(self) -> Iterator[FileInfo]:
        return iter(())
