"""What can be known of a store's entries without opening them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ..clock import time
from ..keys.names import ATIME_SUFFIX, entry_key, module_of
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
        """Its counted size."""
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
        files = self._store.items()
        entries = [entry_of(key, file) for file in files if (key := entry_key(file.name))]
        # A capped stock JAX writes these in a bucket too.
        atimes = {file.name: file.size for file in files if file.name.endswith(ATIME_SUFFIX)}
        for entry in entries if atimes else ():
            entry.companion_bytes = atimes.get(entry.key + ATIME_SUFFIX, 0)
        return entries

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
