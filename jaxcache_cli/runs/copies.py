"""The copies of a journal that caches hold.

A cache may be a mounted bucket, where each write uploads the whole file. So a copy is brought up to date seldom, and
always to the same bytes: the process that it belongs to and the one that started the command may both do so.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from ..debug import log_swallowed, swallowing
from ..errors import MissingError, OversizeError
from ..schema import from_json
from ..store.backends.folder import SAFE_OPEN, FolderStore
from .events import CacheChosen

FIRST_DELAY_SECONDS = 2.0
LONGEST_DELAY_SECONDS = 60.0

_CHOICE = b'{"event":"cache"'
_OF_ONE_CACHE = (_CHOICE, b'{"event":"hit"', b'{"event":"miss"')


def part_for(place: str, journal: bytes) -> bytes:
    """Its whole lines, less the requests to other caches."""
    kept, is_here = [], False
    for line in journal.split(b"\n")[:-1]:
        if line.startswith(_CHOICE) and (cache := from_json(line, CacheChosen)):
            is_here = cache["directory"] == place and not cache["read_only"]
        if is_here or not line.startswith(_OF_ONE_CACHE):
            kept.append(line + b"\n")
    return b"".join(kept)


def catch_up(folder: FolderStore, name: str, journal: bytes) -> None:
    """A copy that is not there, or is not the start of this journal, is left alone."""
    with swallowing(OSError), contextlib.suppress(MissingError, OversizeError):
        whole = part_for(folder.place, journal)
        written = folder.read_within(name, len(whole))
        if len(whole) > len(written) and whole.startswith(written):
            with open(os.open(folder.path(name), os.O_WRONLY | SAFE_OPEN), "wb") as file:
                file.seek(len(written))
                file.write(whole[len(written) :])


class Copies:
    def __init__(self, journal: Callable[[], bytes]) -> None:
        self._journal = journal
        self._copies: dict[str, tuple[FolderStore, str]] = {}
        self._timer: threading.Timer | None = None
        self._delay = FIRST_DELAY_SECONDS
        self._is_closed = False

    def add(self, folder: FolderStore, name: str) -> bool:
        """False if that cache has one already."""
        if folder.place in self._copies:
            return False
        folder.append(name, part_for(folder.place, self._journal()))
        self._copies[folder.place] = folder, name
        return True

    def fell_behind(self) -> None:
        if self._is_closed:
            self._catch_up()
        elif self._copies and self._timer is None:
            self._timer = timer = threading.Timer(self._delay, self._catch_up)
            timer.name, timer.daemon = "jaxcache-journal", True
            self._delay = min(2 * self._delay, LONGEST_DELAY_SECONDS)
            try:
                timer.start()
            except RuntimeError as error:  # No thread can start while the interpreter shuts down.
                log_swallowed(error)
                self._catch_up()

    def _catch_up(self) -> None:
        self._timer = None
        for folder, name in list(self._copies.values()):
            catch_up(folder, name, self._journal())

    def close(self) -> None:
        """Any later line is copied at once."""
        self._is_closed = True
        if timer := self._timer:
            timer.cancel()
        self._catch_up()
