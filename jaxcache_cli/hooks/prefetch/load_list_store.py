"""Which load list is this program's, where it is kept, and the mark that shows if a run died while loading it."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...clock import time
from ...debug import log, swallowing
from ...encoding import digest, short_digest, to_json
from ...runs.commands import MAIN_PROCESS, worker_names
from ...runs.journal import is_alive, this_process
from ...store.backends.folder import FolderStore
from ...store.sidecars.load_lists import LoadList, LoadListName, LoadLists, most_apt
from ...store.user import PerCacheStore
from ..cache import FolderCache
from ..jax import executables, versions
from ..launcher import LAUNCHER

# Of Python's own options, these take a value.
_OPTION_WITH_VALUE = re.compile(r"-[a-zA-Z]*?([cmWX])(.*)|--(check-hash-based-pycs)()", re.DOTALL)
_MARK = re.compile(r"\w+\.(\w+)-(\w+)-(\d{1,9})-(\d*)-\d+\.loading")

_forks = [0]
"""Which child this process is of each ancestor, and then how many it has had itself."""


def _count_fork() -> None:
    _forks[-1] += 1


os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))


class ProgramId(NamedTuple):
    """What tells one program from another, without a word of its arguments."""

    id: str
    """A digest that is the same on any machine that could use the same executables."""
    home: str
    """A digest of its folder, which tells two projects' `train.py` apart."""


def started_with(arguments: list[str]) -> tuple[str, str]:
    """What Python runs: `m` and a module, `c` and code, or `script` and its path, which is empty at a prompt."""
    words = iter(arguments[1:])
    for word in words:
        if option := _OPTION_WITH_VALUE.fullmatch(word):
            value = option[2] or next(words, "")
            if option[1] in ("c", "m"):
                return option[1], value
        elif word == "-" or not word.startswith("-"):
            return "script", word
    return "script", ""


def is_our_worker() -> bool:
    """Whether this process is a command's worker, which must load only what it is asked to."""
    return started_with(sys.orig_argv) == ("script", LAUNCHER)


def _name_and_home() -> tuple[list[object], str]:
    kind, subject = started_with(sys.orig_argv)
    home = os.getcwd()
    if kind == "script":
        home, subject = os.path.split(getattr(sys.modules["__main__"], "__file__", None) or subject)
    worker, child = worker_names()
    if child is not None and kind == "c":
        subject = os.path.basename(sys.argv[0])  # The code that starts a child differs each time.
    notebook = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
    return [kind, subject, MAIN_PROCESS if child is None else child, worker, notebook, _forks[:-1]], home


def identify_program(backend: Any) -> ProgramId:
    name, home = _name_and_home()
    installed = versions.installed()
    software = [installed.jaxlib, installed.build, backend.platform, backend.platform_version]
    hardware = [executables.hardware_digest(backend), backend.device_count(), os.environ.get("XLA_FLAGS", "").split()]
    return ProgramId(digest(to_json([name, software, hardware]))[:32], short_digest(home))


class LoadListStore:
    def __init__(self, cache: FolderCache, program: ProgramId) -> None:
        self._program, self._run = program, short_digest(cache.run.shared_id)
        self.is_keeper = cache.claims_task_for_all(f"load-list/{program.id}")
        """Whether this rank writes the list. Of those that share one, only one does."""
        users = PerCacheStore(cache.location.place, cache.run.user_place)
        self._own: FolderStore = users if cache.is_read_only else cache.entries.folder
        stores = [self._own, *([cache.entries.folder] if cache.is_read_only and not cache.entries.newer_format else [])]
        files = {store: store.names_starting(LoadLists.folder, program.id) for store in stores}
        self._suspect_marks = list(filter(self._is_suspect, files[self._own]))
        self._places = {name: store for store in stores for name in LoadLists.parse_names(files[store])}
        self._latest_ns = max((name.time_ns for name in self._places), default=0)

    def _is_suspect(self, name: str) -> bool:
        """Whether this is a dead process's mark. One on another machine counts as dead, unless it is of this job."""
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

    def save(self, load_list: LoadList) -> LoadListName:
        # Later than any that is here, though another machine's clock may be ahead.
        self._latest_ns = max(time.time_ns(), self._latest_ns + 1)
        name, lists = LoadListName(self._program.id, self._latest_ns, self._program.home), LoadLists(self._own)
        lists.add(name, load_list)
        lists.trim()
        while self._suspect_marks:
            self._own.delete(f"{LoadLists.folder}/{self._suspect_marks.pop()}")
        return name

    @contextlib.contextmanager
    def marked(self) -> Iterator[None]:
        """Keep a mark on disk around loads, which may kill the process. A job's ranks load the same, and share one."""
        if not self.is_keeper:
            yield
            return
        process = this_process()
        owner = f"{self._run}-{process['host']}-{process['pid']}-{process['birth']}"
        name = f"{LoadLists.folder}/{self._program.id}.{owner}-{threading.get_native_id()}.loading"
        os.close(self._own.create(name, os.O_WRONLY))
        try:
            yield
        finally:
            with swallowing(OSError):
                self._own.delete(name)
