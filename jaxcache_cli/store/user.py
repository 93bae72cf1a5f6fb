"""The user's own folder, where we keep what belongs in no cache."""

from __future__ import annotations

import contextlib
import os
import zlib
from typing import NamedTuple

from ..debug import swallowing
from ..errors import MissingError, OversizeError
from ..settings import user_folder
from .backends.folder import FolderStore

_KEPT_CACHES = 32
_READS_FILE = "reads"
_MAX_READS_BYTES = 48_000_000


def user_store(place: str | None = None) -> FolderStore:
    return FolderStore(place or user_folder(), private=True)


class PerCacheStore(FolderStore):
    """This user's folder for one cache: its index, our own reads of it, and its history if it cannot be written."""

    def __init__(self, cache_place: str, user_place: str | None = None) -> None:
        self._user = user_store(user_place)
        path = os.fsencode(cache_place)
        # hashlib would add a tenth to the time of a small `ls`.
        super().__init__(self._user.path(f"caches/{zlib.crc32(path):08x}{zlib.adler32(path):08x}"), private=True)

    def make_folder(self, folder: str = "") -> None:
        if not folder and not os.path.isdir(self.place):
            _make_room(self._user)
        super().make_folder(folder)


def _make_room(user: FolderStore) -> None:
    import shutil

    user.make_folder()
    with swallowing(OSError):
        folders = sorted(map(user.path, user.folders("caches")), key=os.path.getmtime, reverse=True)
        for path in folders[_KEPT_CACHES - 1 :]:
            shutil.rmtree(path, ignore_errors=True)


class OwnRead(NamedTuple):
    before_ns: int
    """The access time that others gave the file."""
    after_ns: int


class OwnReads:
    """A log of where our own reading moved an entry's access time, so that it does not pass for a use.

    Only a file's owner may read it unseen, and only on Linux.
    """

    def __init__(self, cache_place: str) -> None:
        self._store = PerCacheStore(cache_place)
        self._loaded: tuple[object, dict[str, OwnRead]] = None, {}

    def note(self, name: str, before_ns: int, after_ns: int) -> None:
        with swallowing(OSError):
            if self._store.append(_READS_FILE, _line(name, before_ns, after_ns)) > _MAX_READS_BYTES:
                lines = [_line(name, *times) for name, times in self.load().items()]
                self._store.write(_READS_FILE, lines[-_MAX_READS_BYTES // 2 // len(lines[0]) :] if lines else [])

    def load(self) -> dict[str, OwnRead]:
        """The logged reads, by file name."""
        with swallowing(OSError, OversizeError), contextlib.suppress(MissingError):
            if (item := self._store.stat(_READS_FILE)) and item != self._loaded[0]:
                self._loaded = item, _parse(self._store.read_within(_READS_FILE, 2 * _MAX_READS_BYTES))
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
