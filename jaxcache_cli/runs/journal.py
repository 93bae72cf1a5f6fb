"""One process's account of a run, a line of JSON for each event. Each file has a single writer."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable

from ..debug import swallowing
from ..encoding import short_digest, to_json
from ..store.backends.base import OURS
from ..store.backends.folder import SAFE_OPEN, FolderStore
from .events import VERSION, CacheChosen, Event, Hit, Miss, Notice, ProcessId, Role, Work
from .repeats import Repeats

RUNS = f"{OURS}/runs"
JOURNAL_NAME = re.compile(r"(\d+)-\d+\.jsonl")

_OPENING_LINES = 1000
_ORDER_NAME = re.compile(r"(\d+)(?:-\d+\.jsonl|\.order\.marker)")


def order_of(names: Iterable[str]) -> int:
    """A run's place among others, from the names in its folder: when its latest process started, or later.

    File times would not survive a copy.
    """
    return max((int(match[1]) for match in map(_ORDER_NAME.fullmatch, names) if match), default=0)


def new_run_id() -> str:
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + os.urandom(3).hex()


def run_folder(run_id: str) -> str:
    """An id can be anything that a CI job sets, so one that is not a safe file name is replaced by one that is."""
    if re.fullmatch(r"\w[\w.-]{0,99}", run_id, re.ASCII):
        return f"{RUNS}/{run_id}"
    readable = re.sub(r"[^\w.-]", "_", run_id, flags=re.ASCII)[:80]
    return f"{RUNS}/_{readable}-{short_digest(run_id)}"


def _birth(pid: int) -> str | None:
    """Tells a process from a later one with its pid. None if it is gone."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
        return None if fields[0] == b"Z" else fields[19].decode()
    except (OSError, IndexError):
        pass
    try:
        os.kill(pid, 0)
    except OSError as error:
        return None if isinstance(error, ProcessLookupError) else ""
    return ""


def _host() -> str:
    return short_digest(os.uname().nodename)


def this_process() -> ProcessId:
    return {"host": _host(), "pid": os.getpid(), "birth": _birth(os.getpid())}


def is_alive(process: ProcessId) -> bool | None:
    """None for a process on another machine."""
    return _birth(process["pid"]) in (process["birth"], "") if process["host"] == _host() else None


class Journal:
    """Goes to the user's own folder, and to each cache that the process may write. Failing to write is never fatal."""

    def __init__(self, run_id: str, role: Role) -> None:
        now_ns = time.time_ns()
        self.id = f"{now_ns}-{os.getpid()}"
        self._name = f"{run_folder(run_id)}/{self.id}.jsonl"
        self._opening: list[Event] = [
            {
                "event": "start",
                "version": VERSION,
                "run": run_id,
                "time": now_ns / 1e9,
                "user": os.geteuid(),
                "process": this_process(),
                **role,
            }
        ]
        self._copies: dict[str, FolderStore] = {}
        self._places: tuple[str, ...] | None = None
        """The copies that get requests, once a cache has been chosen."""
        self._repeats = Repeats()

    def keep_in(self, folder: FolderStore) -> None:
        if folder.place not in self._copies:
            folder.append(self._name, b"".join(to_json(event) + b"\n" for event in self._opening))
            self._copies[folder.place] = folder
            self._follow_the_latest(folder)

    def _follow_the_latest(self, folder: FolderStore) -> None:
        """A run that is here already came before this one, though its machine's clock may put it in the future."""
        with swallowing(OSError):
            latest = max(order_of(folder.names(run)) for run in folder.folders(RUNS) or [RUNS])
            if latest > time.time_ns():
                folder.append(f"{self._name.rpartition('/')[0]}/{latest + 1}.order.marker", b"")

    def write(self, event: Event, *, only: tuple[str, ...] | None = None) -> None:
        line = to_json(event) + b"\n"
        for place, folder in list(self._copies.items()):
            if only is None or place in only:
                # Opened for each line: a program may close or reuse any descriptor that we hold.
                with swallowing(OSError):
                    descriptor = os.open(folder.path(self._name), os.O_WRONLY | os.O_APPEND | SAFE_OPEN)
                    try:
                        os.write(descriptor, line)
                    finally:
                        os.close(descriptor)

    def turn_to(self, cache: CacheChosen, places: tuple[str, ...]) -> None:
        """The requests that follow are to this cache, and only the copies in `places` get them."""
        self.flush()
        self._places = places
        self.write(cache, only=places)

    def add_request(self, request: Hit | Miss) -> None:
        for event in self._repeats.add_request(request):
            self._write_counted(event)

    def add_work(self, work: Work) -> None:
        for event in self._repeats.add_work(work):
            self._write_counted(event)

    def flush(self) -> None:
        for event in self._repeats.held():
            self._write_counted(event)

    def _write_counted(self, event: Event) -> None:
        if event["event"] == "work" and self._places is None and len(self._opening) < _OPENING_LINES:
            self._opening.append(event)  # A cache gets its copy only at the first request.
        self.write(event, only=self._places if event["event"] in ("hit", "miss") else None)

    def note(self, notice: Notice) -> None:
        """A notice is about the whole process, so a copy that is begun later gets it too."""
        self._opening.append(notice)
        self.write(notice)

    @property
    def folders(self) -> list[FolderStore]:
        return list(self._copies.values())
