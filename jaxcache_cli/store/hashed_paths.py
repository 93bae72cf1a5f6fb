"""The spellings of its path under which a cache's keys were hashed, which is where equivalent keys are found."""

from __future__ import annotations

import contextlib
import itertools
import json
import os

from ..debug import swallowing
from ..errors import JaxCacheError
from ..formats import entry, options
from ..keys.names import entry_key, module_of
from ..schema import from_json
from .backends.base import OURS, RECORDS, read_or_empty
from .local import LocalEntryStore

_FILE = f"{OURS}/paths"
_KEPT_PATHS = 32
_MAX_BYTES = 1 << 20
_NAMES_SEEN = 2000
_SAMPLES = 3


class HashedPaths:
    def __init__(self, cache: LocalEntryStore) -> None:
        self._cache = cache
        self._paths: list[str] | None = None
        self._unsampled: dict[str, list[str]] | None = None

    def _stored(self) -> list[str]:
        return from_json(read_or_empty(self._cache.folder, _FILE, _MAX_BYTES), list[str]) or []

    def known(self) -> list[str]:
        if self._paths is None:
            self._paths = self._stored()
        return self._paths

    def add(self, path: str | None, *, persist: bool = True) -> None:
        if path is None or path in self.known():
            return
        self._paths = list(dict.fromkeys([path, *self.known(), *self._stored()]))[:_KEPT_PATHS]
        if persist:
            # Two writers can lose each other's path. The loser's next process adds it again.
            self._cache.folder.write(_FILE, json.dumps(self._paths).encode())

    def learn_from_entries(self, module: str, *, persist: bool) -> None:
        """Add the paths in entries that have no record: a few at first, then a few of each module that misses."""
        if self._unsampled is None:
            self._unsampled = self._some_names()
            self._sample([names[0] for names in self._unsampled.values()], persist)
        self._sample(self._unsampled.pop(module, []), persist)

    def _some_names(self) -> dict[str, list[str]]:
        by_module: dict[str, list[str]] = {}
        with swallowing(OSError), contextlib.suppress(FileNotFoundError), os.scandir(self._cache.place) as found:
            for item in itertools.islice(found, _NAMES_SEEN):
                if key := entry_key(item.name):
                    by_module.setdefault(module_of(key), []).append(item.name)
        return by_module

    def _sample(self, names: list[str], persist: bool) -> None:
        folder = self._cache.folder
        unrecorded = (name for name in names[:64] if folder.status(f"{RECORDS}/{entry_key(name)}") is None)
        for item in sorted(filter(None, map(folder.stat, unrecorded)), key=lambda item: item.size)[:_SAMPLES]:
            from ..formats.container import compile_options

            with swallowing(JaxCacheError, OSError):
                plain = memoryview(entry.decompress(folder.read(item.name)))
                self.add(options.cache_path(compile_options(plain[entry.HEADER_BYTES :])), persist=persist)
