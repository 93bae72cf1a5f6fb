"""Brings an entry into a local cache under the key that stock JAX will look for there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...errors import FormatError, MissingError, UnsupportedError
from ...formats import entry as entry_format
from ...formats.entry import Reader
from ...formats.options import as_hashed, cache_path
from ...keys.names import entry_name
from ...keys.record import Record
from ...keys.rekey import Destination, rekey
from ...store.hashed_paths import HashedPaths
from ...store.history import History
from ...store.local import LocalEntryStore

NO_RECORD = "it has no record: run the program once under the hooks first"


@dataclass(frozen=True)
class Skipped:
    key: str
    reason: str


class Rekeying(NamedTuple):
    key: str
    record: Record | None
    obstacle: str | None
    """Why it keeps its old key."""


def plan_rekeying(key: str, record: Record | None, destination: Destination) -> Rekeying:
    if record is None:
        return Rekeying(key, None, NO_RECORD)
    try:
        rekeyed = rekey(record, destination)
    except (UnsupportedError, FormatError) as error:
        return Rekeying(key, record, str(error))
    return Rekeying(rekeyed.key, rekeyed, None)


class Adopter:
    def __init__(self, cache: LocalEntryStore, destination: Destination) -> None:
        self._cache, self._destination = cache, destination
        self._history, self._paths = History(cache.folder), HashedPaths(cache)

    def codec_here(self, key: str) -> str | None:
        """The codec of the sound entry that the cache has for this key, if it has one."""
        try:
            if entry := self._cache.find(key):
                entry_format.measure(self._cache.reader(entry))
                return entry_format.codec_of(self._cache.store.read(entry.name, 32))
        except (FormatError, MissingError):
            pass
        return None

    def adopt(self, planned: Rekeying, name: str, reader: Reader, used_ns: int | None = None) -> None:
        """`name` is its file name where it comes from. Raises FormatError, and writes nothing, if it is damaged."""
        key, record, obstacle = planned
        is_fit = obstacle or entry_format.codec_of(next(iter(reader()), b"")) == self._destination.codec
        if is_fit:
            entry_format.measure(reader)
        data = reader() if is_fit else entry_format.transcode(reader, self._destination.codec)
        name = entry_name(key, record.facts["jax"]) if record else name
        with self._cache.staging(key, data, record, name=name, used_ns=used_ns) as staged:
            staged.publish()
        if record:
            self._history.add(record.with_header(seen={**record.header["seen"], "outcome": "stored"}))
            self._paths.add(cache_path(record.components["compile_options"]))

    def close(self) -> None:
        self._history.trim()


def describe_destination(destination: Destination) -> str:
    return f"the path {as_hashed(destination.directory)} and {destination.codec}"
