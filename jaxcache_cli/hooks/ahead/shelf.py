"""Where one program's load list is kept on this machine, and the mark that shows if a run died while loading it."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections.abc import Iterator

from ...clock import time
from ...debug import log, swallowing
from ...encoding import short_digest
from ...runs.journal import is_alive, this_process
from ...store.backends.folder import FolderStore
from ...store.load_lists import FOLDER, ListName, LoadList, LoadLists, most_apt, parse_names
from ...store.user.folder import CompanionStore
from ..caches.folder import FolderCache
from .program import Program

_MARK = re.compile(r"\w+\.(\w+)-(\w+)-(\d{1,9})-(\d*)-\d+\.loading")


class Shelf:
    def __init__(self, cache: FolderCache, program: Program) -> None:
        self._program, self._run = program, short_digest(cache.run.shared_id)
        self.is_keeper = cache.takes_for_all(f"load-list/{program.id}")
        """Of the ranks that share a list, one writes it."""
        companion = CompanionStore(cache.location.place, cache.run.user_place)
        self._own: FolderStore = companion if cache.is_read_only else cache.entries.folder
        stores = [self._own, *([cache.entries.folder] if cache.is_read_only and not cache.entries.newer_format else [])]
        files = {store: store.names_starting(FOLDER, program.id) for store in stores}
        self._suspect_marks = list(filter(self._is_suspect, files[self._own]))
        self._places = {name: store for store in stores for name in parse_names(files[store])}
        self._latest_ns = max((name.time_ns for name in self._places), default=0)

    def _is_suspect(self, name: str) -> bool:
        """A process on another machine cannot be asked, so it is trusted only if it is a rank of this job."""
        if (mark := _MARK.fullmatch(name)) is None:
            return False
        is_going = is_alive({"host": mark[2], "pid": int(mark[3]), "birth": mark[4]})
        return mark[1] != self._run if is_going is None else not is_going

    @property
    def is_safe(self) -> bool:
        return not self._suspect_marks

    def find(self) -> tuple[LoadList | None, bool]:
        """The list to go by, and whether it is from this home."""
        if not self.is_safe:
            log("not loading ahead: an earlier run may have died of it")
            return None, False
        if (name := most_apt(self._places, self._program.home)) is None:
            return None, False
        return LoadLists(self._places[name]).read(name), name.home == self._program.home

    def save(self, load_list: LoadList) -> ListName:
        # Later than any that is here, though another machine's clock may be ahead.
        self._latest_ns = max(time.time_ns(), self._latest_ns + 1)
        name, lists = ListName(self._program.id, self._latest_ns, self._program.home), LoadLists(self._own)
        lists.add(name, load_list)
        lists.trim()
        while self._suspect_marks:
            self._own.delete(f"{FOLDER}/{self._suspect_marks.pop()}")
        return name

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        """Around loads, any of which may kill the process. A job's ranks load the same, so one mark will do."""
        if not self.is_keeper:
            yield
            return
        process = this_process()
        owner = f"{self._run}-{process['host']}-{process['pid']}-{process['birth']}"
        name = f"{FOLDER}/{self._program.id}.{owner}-{threading.get_native_id()}.loading"
        os.close(self._own.create(name, os.O_WRONLY))
        try:
            yield
        finally:
            with swallowing(OSError):
                self._own.delete(name)
