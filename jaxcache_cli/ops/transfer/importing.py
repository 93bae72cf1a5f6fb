"""Brings entries and their sidecars into a local cache, under the keys that stock JAX will look for there."""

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
from ...store.remote import alias_id
from ...store.sidecars import Sidecars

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
    if destination.is_elsewhere or rekeyed.header.get("made_for"):
        rekeyed = rekeyed.with_header(made_for=destination.directory if destination.is_elsewhere else None)
    return Rekeying(rekeyed.key, rekeyed, None)


class EntryImporter:
    """What `unpack`, `pull` and `relocate` share."""

    def __init__(self, cache: LocalEntryStore, destination: Destination, sidecars: Sidecars) -> None:
        self._cache, self._destination, self._sidecars = cache, destination, sidecars
        self._history, self._paths = History(cache.folder), HashedPaths(cache)
        self._needs_new_keys = any(kind.holds_keys and files for kind, files in sidecars.items())
        self._needs_portable_ids = any(kind.holds_portable_ids and files for kind, files in sidecars.items())
        self._new_keys: dict[str, str] = {}
        """The entries' keys here, by old key and by portable id: a remote may have one under another machine's key."""

    def codec_here(self, key: str) -> str | None:
        """The codec of the sound entry that the cache has for this key, if it has one."""
        try:
            if entry := self._cache.find(key):
                entry_format.measure(self._cache.reader(entry))
                return entry_format.codec_of(self._cache.store.read(entry.name, 32))
        except (FormatError, MissingError):
            pass
        return None

    def is_present(self, planned: Rekeying) -> bool:
        """Whether the cache has as good an entry already."""
        codec = self.codec_here(planned.key)
        return bool(codec and (planned.obstacle or codec == self._destination.codec))

    def add(self, planned: Rekeying, name: str, reader: Reader, used_ns: int | None = None) -> None:
        """Write an entry whose file was called `name`. Raises FormatError, and writes nothing, if it is damaged."""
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

    def note_new_key(self, key: str, planned: Rekeying) -> None:
        if self._needs_new_keys:
            self._new_keys[key] = planned.key
            if planned.record and self._needs_portable_ids:
                self._new_keys[alias_id(planned.record)] = planned.key

    def add_sidecars(self) -> None:
        """Add the sidecars, once the entries are in place."""
        for kind, files in self._sidecars.items():
            here = kind(self._cache.store)
            here.add_imported(files, self._new_keys, self._destination)
            here.trim()

    def close(self) -> None:
        self._history.trim()


def describe_destination(destination: Destination) -> str:
    return f"the path {as_hashed(destination.directory)} and {destination.codec}"
