"""Brings an entry into a local cache under the key that stock JAX will look for there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ...errors import FormatError, MissingError, UnsupportedError
from ...formats import entry as entry_format
from ...formats.entry import Source
from ...formats.options import as_hashed, cache_path
from ...keys.names import entry_name
from ...keys.record import Record
from ...keys.rekey import Target, rekey
from ...store.hashed_paths import HashedPaths
from ...store.history import History
from ...store.local import LocalEntryStore

NO_RECORD = "it has no record: run the program once under the hooks first"


@dataclass(frozen=True)
class Skipped:
    key: str
    reason: str


class Plan(NamedTuple):
    key: str
    record: Record | None
    obstacle: str | None
    """Why it keeps its old key."""


def plan(key: str, record: Record | None, target: Target) -> Plan:
    if record is None:
        return Plan(key, None, NO_RECORD)
    try:
        rekeyed = rekey(record, target)
    except (UnsupportedError, FormatError) as error:
        return Plan(key, record, str(error))
    return Plan(rekeyed.key, rekeyed, None)


class Adopter:
    def __init__(self, cache: LocalEntryStore, target: Target) -> None:
        self._cache, self._target = cache, target
        self._history, self._paths = History(cache.folder), HashedPaths(cache)

    def codec_here(self, key: str) -> str | None:
        """The codec of the sound entry that the cache has for this key, if it has one."""
        try:
            if entry := self._cache.find(key):
                entry_format.measure(self._cache.source(entry))
                return entry_format.codec_of(self._cache.store.read(entry.name, 32))
        except (FormatError, MissingError):
            pass
        return None

    def adopt(self, planned: Plan, name: str, source: Source, used_ns: int | None = None) -> None:
        """`name` is its file name where it comes from. Raises FormatError, and writes nothing, if it is damaged."""
        key, record, obstacle = planned
        is_fit = obstacle or entry_format.codec_of(next(iter(source()), b"")) == self._target.codec
        if is_fit:
            entry_format.measure(source)
        data = source() if is_fit else entry_format.transcode(source, self._target.codec)
        name = entry_name(key, record.facts["jax"]) if record else name
        with self._cache.staging(key, data, record, name=name, used_ns=used_ns) as staged:
            staged.publish()
        if record:
            self._history.add(record.with_header(seen={**record.header["seen"], "outcome": "stored"}))
            self._paths.add(cache_path(record.components["compile_options"]))

    def close(self) -> None:
        self._history.trim()


def describe_target(target: Target) -> str:
    return f"the path {as_hashed(target.directory)} and {target.codec}"
