"""One process's account of a run, a line of JSON for each event."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..clock import time
from ..debug import swallowing
from ..encoding import short_digest, to_json
from ..store.backends.base import OURS
from ..store.backends.folder import SAFE_OPEN, FolderStore
from .copies import Copies
from .events import VERSION, CacheChosen, End, Event, Hit, Joined, Miss, ProcessId, Role, Start, Work
from .repeats import Repeats

RUNS = f"{OURS}/runs"
JOURNAL_NAME = re.compile(r"(\d+)-\d+\.jsonl")

_PART_SUFFIX = ".job.marker"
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


def mark_as_part(folder: FolderStore, run_id: str, job_run_id: str) -> None:
    """Each rank's command starts a run of its own, before it can know of the others."""
    if run_id != job_run_id:
        with swallowing(OSError):
            folder.append(f"{run_folder(run_id)}/{run_folder(job_run_id).rpartition('/')[2]}{_PART_SUFFIX}", b"")


def job_folder(names: Iterable[str]) -> str | None:
    """That of the run which this one is a part of, from the names in its own folder."""
    return max((f"{RUNS}/{n.removesuffix(_PART_SUFFIX)}" for n in names if n.endswith(_PART_SUFFIX)), default=None)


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
    """Goes line by line to the user's own folder, and now and then to each cache that the process may write.

    Failing to write is never fatal.
    """

    def __init__(self, run_id: str, role: Role) -> None:
        now_ns = time.time_ns()
        self.id = f"{now_ns}-{os.getpid()}"
        self.start = Start(
            event="start",
            version=VERSION,
            run=run_id,
            time=now_ns / 1e9,
            user=os.geteuid(),
            process=this_process(),
            **role,
        )
        self.folders: list[FolderStore] = []
        """Those in which this process sees to it that old runs go."""
        self._name = f"{run_folder(run_id)}/{self.id}.jsonl"
        self._own: FolderStore | None = None
        self._lines = bytearray(to_json(self.start) + b"\n")
        self._copies = Copies(lambda: bytes(self._lines))
        self._repeats = Repeats()

    def keep_in(self, own: FolderStore) -> None:
        own.append(self._name, bytes(self._lines))
        self._own = own
        self._tidy(own, self.start["run"])

    def copy_to(self, cache: FolderStore, run_id: str, *, tidies: bool) -> None:
        """The ranks of a job all keep theirs under its run. Tidying lists every run, so one of them does that."""
        if self._copies.add(cache, f"{run_folder(run_id)}/{self.id}.jsonl") and tidies:
            self._tidy(cache, run_id)

    def _tidy(self, folder: FolderStore, run_id: str) -> None:
        """A run that is here already came before this one, though its machine's clock may put it in the future."""
        self.folders.append(folder)
        with swallowing(OSError):
            latest = max(order_of(folder.names(run)) for run in folder.folders(RUNS) or [RUNS])
            if latest > time.time_ns():
                folder.append(f"{run_folder(run_id)}/{latest + 1}.order.marker", b"")

    def join(self, job: Joined) -> None:
        self.write(job)
        if self._own:
            mark_as_part(self._own, self.start["run"], job["run"])

    def write(self, event: Event) -> None:
        line = to_json(event) + b"\n"
        self._lines += line
        if self._own:
            # Opened for each line: a program may close or reuse any descriptor that we hold.
            with swallowing(OSError):
                descriptor = os.open(self._own.path(self._name), os.O_WRONLY | os.O_APPEND | SAFE_OPEN)
                try:
                    os.write(descriptor, line)
                finally:
                    os.close(descriptor)
        self._copies.fell_behind()

    def turn_to(self, cache: CacheChosen) -> None:
        """The requests that follow are to this cache."""
        self.flush()
        self.write(cache)

    def add_request(self, request: Hit | Miss) -> None:
        for event in self._repeats.add_request(request):
            self.write(event)

    def add_work(self, work: Work) -> None:
        for event in self._repeats.add_work(work):
            self.write(event)

    def flush(self) -> None:
        for event in self._repeats.held():
            self.write(event)

    def close(self, end: End) -> None:
        self.flush()
        self.write(end)
        self._copies.close()
