"""What `why` compares: a note for each key that was compiled here, which outlives its entry.

A note is a record without its bytecode. Its header says when it was made and whether the entry was stored, and its
file's time is when the key was last asked for.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..clock import time
from ..debug import log_swallowed, swallowing
from ..encoding import digest
from ..errors import JaxCacheError, MissingError
from ..keys.fields import Header
from ..keys.names import function_of, hash_of, module_of
from ..keys.record import HEADER_READ_BYTES, MAX_NOTE_BYTES, Record, read_header
from .backends.base import OURS, read_or_empty
from .backends.folder import FolderStore

MAX_BYTES = 128_000_000
MAX_NOTES_PER_FUNCTION = 512
MAX_REMOVED_BYTES = 4_000_000

_HISTORY = f"{OURS}/history"
_FUNCTIONS = f"{_HISTORY}/functions"
_REMOVED = f"{_HISTORY}/removed"
# One byte stands for a block written since the last trim, so that deciding to trim takes no scan.
_WRITTEN = f"{_HISTORY}/written"
_MAX_REMOVED_FILE_BYTES = 128_000_000
"""One prune appends all its lines before the file is trimmed."""
_BLOCK = 4096
_MOST_AHEAD = 0.01
_TRIM_TO = 0.75
_SPARING_TRIM_TO = 0.9
_NOTE_NAME = re.compile(r"[0-9a-f]{64}")


class HistoryEntry(NamedTuple):
    header: Header
    last_seen_ns: int


class Removed(NamedTuple):
    cause: str
    """A RemovalCause, or one that a later release added."""
    time: float


class NoteFile(NamedTuple):
    asked_ns: int
    size: int
    name: str


def _folder(key: str) -> str:
    return _folder_of_module(module_of(key))


@functools.lru_cache(maxsize=1024)
def _folder_of_module(module: str) -> str:
    return f"{_FUNCTIONS}/{digest(function_of(module).encode(errors='replace'))[:16]}"


def _name(key: str) -> str:
    return f"{_folder(key)}/{hash_of(key)}"


class History:
    def __init__(self, folder: FolderStore) -> None:
        self._folder = folder
        self._counts: dict[str, int] = {}
        """How many notes each folder that we have written to may hold by now."""
        self._written = self._counted = 0
        self._removed: bytes | None = None

    def add(self, record: Record) -> None:
        note = record.without("module").encode()
        self._folder.write(_name(record.key), note)
        folder = _folder(record.key)
        self._counts[folder] = self._counts[folder] + 1 if folder in self._counts else len(self._folder.names(folder))
        if self._counts[folder] > MAX_NOTES_PER_FUNCTION:
            # Now, since a program that is killed trims nothing. With room to spare, so that it is not done each time.
            self._counts[folder] = len(self._keep_latest(folder, int(MAX_NOTES_PER_FUNCTION * _SPARING_TRIM_TO)))
        self._count_written(len(note) // _BLOCK + 1)

    def is_full(self, key: str) -> bool:
        """Whether another note for that function would push one out."""
        if (folder := _folder(key)) not in self._counts:
            self._counts[folder] = len(self._folder.names(folder))
        return self._counts[folder] >= MAX_NOTES_PER_FUNCTION

    def _count_written(self, blocks: int) -> None:
        """Count blocks towards a trim, further ahead each time: on a mounted bucket an append uploads the file."""
        self._written += blocks
        if (uncounted := self._written - self._counted) > 0:
            ahead = uncounted + min(self._counted, int(MAX_BYTES * _MOST_AHEAD) // _BLOCK)
            self._counted += ahead
            if self._folder.append(_WRITTEN, b"." * ahead) * _BLOCK > MAX_BYTES * (1 - _TRIM_TO):
                self._trim_to_size()

    def touch(self, key: str) -> bool:
        """Note that the key has been asked for. False if it has no note."""
        try:
            os.utime(self._folder.path(_name(key)), follow_symlinks=False)
        except FileNotFoundError:
            return False
        except OSError as error:
            log_swallowed(error)
        return True

    def header(self, key: str) -> Header | None:
        return self._header(_name(key))

    def _header(self, name: str) -> Header | None:
        with swallowing(JaxCacheError, OSError), contextlib.suppress(MissingError):
            return read_header(self._folder.read(name, HEADER_READ_BYTES))
        return None

    def note(self, key: str) -> Record | None:
        with swallowing(JaxCacheError, OSError), contextlib.suppress(MissingError):
            return Record.decode(self._folder.read_within(_name(key), MAX_NOTE_BYTES))
        return None

    def namesakes(self, key: str) -> Iterator[HistoryEntry]:
        """The notes of every function that has this key's name."""
        folder = _folder(key)
        with swallowing(OSError):
            for item in self._folder.items(folder):
                if header := self._header(f"{folder}/{item.name}"):
                    yield HistoryEntry(header, item.modified_ns)

    def note_removed(self, keys: Sequence[str], cause: str) -> None:
        """Log why these entries went, if that can be done: pruning has to work on a full disk."""
        if not keys:
            return
        lines = "".join(f"{hash_of(key)[:16]} {cause} {time.time():.3f}\n" for key in keys)
        with swallowing(OSError):
            if self._folder.append(_REMOVED, lines.encode()) > MAX_REMOVED_BYTES:
                newest = self._read_removed()[-int(MAX_REMOVED_BYTES * _TRIM_TO) :]
                self._folder.write(_REMOVED, newest.partition(b"\n")[2])

    def trim_removals(self, most: int, keys: Iterable[str]) -> None:
        """Cut the log of removals to its latest `most` bytes, and the lines about these keys."""
        if len(log := self._read_removed()) > most:
            start, wanted = log.find(b"\n", len(log) - most) + 1, {hash_of(key)[:16].encode() for key in keys}
            older = [line for line in log[:start].splitlines(keepends=True) if line[:16] in wanted]
            with swallowing(OSError):
                self._folder.write(_REMOVED, b"".join([*older, log[start:]]))

    def _read_removed(self) -> bytes:
        return read_or_empty(self._folder, _REMOVED, _MAX_REMOVED_FILE_BYTES)

    def removal(self, key: str, before: float) -> Removed | None:
        """The last time before `before` that we removed this key's entry."""
        if self._removed is None:
            self._removed = self._read_removed()
        prefix, end = hash_of(key)[:16].encode(), len(self._removed)
        while (end := self._removed.rfind(prefix, 0, end)) >= 0:
            line = re.match(rb"\w+ (\w+) (\d+\.\d+)\n", self._removed[end : end + 80])
            if line and float(line[2]) <= before:
                return Removed(line[1].decode(), float(line[2]))
        return None

    def size(self) -> int:
        return self._folder.bytes_under(_HISTORY)

    def _notes(self, folder: str) -> Iterator[NoteFile]:
        items = (item for item in self._folder.items(folder) if _NOTE_NAME.fullmatch(item.name))
        return (NoteFile(item.modified_ns, item.size, f"{folder}/{item.name}") for item in items)

    def notes_but(self, keys: Iterable[str]) -> list[NoteFile]:
        kept = set(map(_name, keys))
        return [
            note for each in self._folder.folders(_FUNCTIONS) for note in self._notes(each) if note.name not in kept
        ]

    def remove(self, name: str) -> None:
        self._folder.delete(name)
        self._folder.remove_if_empty(name.rpartition("/")[0])

    def _keep_latest(self, folder: str, number: int) -> list[NoteFile]:
        """Drop the notes that were asked for longest ago. Return those that are left."""
        notes = sorted(self._notes(folder), reverse=True)
        for _, _, name in notes[number:]:
            self._folder.delete(name)
        return notes[:number]

    def _trim_to_size(self) -> None:
        self._folder.delete(_WRITTEN)
        folders, total = self._folder.folders(_FUNCTIONS), 0
        notes = [note for folder in folders for note in self._keep_latest(folder, MAX_NOTES_PER_FUNCTION)]
        for _, size, name in sorted(notes, reverse=True):
            total += (size // _BLOCK + 1) * _BLOCK
            if total > MAX_BYTES * _TRIM_TO:
                self.remove(name)

    def trim(self) -> None:
        """Bound the notes of each function that was added to. Call it when done, as others may have added too."""
        for folder in list(self._counts):
            if len(self._folder.names(folder)) > MAX_NOTES_PER_FUNCTION:
                self._keep_latest(folder, MAX_NOTES_PER_FUNCTION)
