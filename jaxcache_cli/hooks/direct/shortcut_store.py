"""Where the shortcuts for one kind of call are kept: in the cache, in the user's own folder, and in the remote."""

from __future__ import annotations

from ...clock import time
from ...debug import swallowing
from ...encoding import to_json
from ...keys.names import hash_of
from ...schema import from_json
from ...store.sidecars.shortcuts import NO_ENTRY, VERSION, ShortcutName, Shortcuts, Stage, seal, unseal
from ...store.user import PerCacheStore
from ..cache import FolderCache
from .shortcut import FunctionDigests, Shortcut, ShortcutBody, manifest_in


def _opened(name: ShortcutName, data: bytes | None) -> Shortcut | None:
    body = from_json(unseal(data) or b"", ShortcutBody) if data else None
    return Shortcut(name, body, manifest_in(body)) if body else None


class ShortcutStore:
    """A function's shortcuts from any checkout, and those of its earlier versions in this one."""

    def __init__(self, cache: FolderCache, identity: FunctionDigests, call: str) -> None:
        self._cache, (self._function, self._home), self._call = cache, identity, call
        # A refusal holds this machine's paths, and must not keep another from trying.
        self._mine = Shortcuts(PerCacheStore(cache.location.place, cache.run.user_place))
        shared = [] if cache.entries.newer_format else [Shortcuts(cache.entries.folder)]
        self._writable = self._mine if cache.is_read_only else shared[0]
        self._places = {
            name: place for place in (self._mine, *shared) for name in filter(self._is_its, place.every_name())
        }
        self._fetched: dict[ShortcutName, bytes] = {}

    def _is_its(self, name: ShortcutName) -> bool:
        is_same_code = name.function == self._function and name.version == VERSION  # Version 1 may be wrong.
        is_same_home = name.home == self._home
        return is_same_code and is_same_home if name.stage == "refused" else is_same_code or is_same_home

    def has_others_from_before(self, time_ns: int) -> bool:
        return any(
            name.home == self._home and name.call != self._call and name.time_ns < time_ns for name in self._places
        )

    def here(self) -> list[Shortcut]:
        """The shortcuts on this machine: the newest first, and this checkout's before another's."""
        found, names = [], (name for name in self._places if name.call == self._call)
        for name in sorted(names, key=lambda name: (name.home != self._home, -name.time_ns)):
            if shortcut := _opened(name, self._places[name].read(name)):
                found.append(shortcut)
        return found

    def in_remote(self) -> list[Shortcut]:
        if remote := self._cache.remote():
            sound = [str(name) for name, place in self._places.items() if name.call == self._call and place.read(name)]
            self._fetched = remote.sidecars(Shortcuts, f"{self._function}.{self._call}", self._home, sound)
        return list(filter(None, (_opened(*each) for each in self._fetched.items() if self._is_its(each[0]))))

    def keep(self, shortcut: Shortcut) -> None:
        """Store a shortcut from the remote that has been of use."""
        if data := self._fetched.get(shortcut.name):
            self._writable.remove([shortcut.name])  # A damaged copy.
            self._write(self._writable, shortcut.name, data)

    def add(self, stage: Stage, body: ShortcutBody, replacing: list[ShortcutName]) -> ShortcutName:
        # Later than any that is here, though another machine's clock may be ahead.
        latest = max((name.time_ns for name in (*self._places, *self._fetched)), default=0)
        entry = hash_of(body["outcome"]["key"]) if body["outcome"] else NO_ENTRY
        name = ShortcutName(self._function, self._call, max(time.time_ns(), latest + 1), stage, entry, self._home)
        self._write(self._mine if stage == "refused" else self._writable, name, seal(name, to_json(body)))
        self.remove(replacing, None if stage == "refused" else name)
        return name

    def remove(self, old: list[ShortcutName], new: ShortcutName | None = None) -> None:
        for place in {self._mine, self._writable}:
            place.remove(old)
        is_news = new or any(each.stage != "refused" for each in old)
        if is_news and not self._cache.is_read_only and (remote := self._cache.remote()):
            remote.upload_sidecar(Shortcuts, new, old)

    def _write(self, place: Shortcuts, name: ShortcutName, data: bytes) -> None:
        with swallowing(OSError):  # On a full disk the function is only traced again.
            place.add(name, data)
            place.trim()
