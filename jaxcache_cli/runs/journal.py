"""Writes one process's journal: a line of JSON for each event, bounded in size, with a copy in each cache."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable

from ..clock import time
from ..debug import log_swallowed, swallowing
from ..encoding import short_digest, to_json
from ..errors import MissingError, OversizeError
from ..keys.names import hash_of
from ..schema import from_json
from ..store.backends.base import OURS
from ..store.backends.folder import SAFE_OPEN, FolderStore
from ..units import SECOND_NS
from . import events
from .events import CacheChosen, Event, HitEvent, MissEvent, ProcessId, Work

RUNS = f"{OURS}/runs"
JOURNAL_NAME = re.compile(r"(\d+)-\d+\.jsonl")

_PART_SUFFIX = ".job.marker"
_ORDER_NAME = re.compile(r"(\d+)(?:-\d+\.jsonl|\.order\.marker)")

MAX_KEYS = 200_000
MAX_KINDS_OF_WORK = 50_000
THE_REST = events.TimedFunction(name="(the rest)", kind="unknown", file=None, line=None)
"""The function that takes all work of a new kind, once there are too many."""

_LAG = 100
_UNCOUNTED = f"a process asked for more than {MAX_KEYS:,} keys, and the rest were not counted."

FIRST_DELAY_SECONDS = 2.0
LONGEST_DELAY_SECONDS = 60.0

_CHOICE = b'{"event":"cache"'
_OF_ONE_CACHE = (_CHOICE, b'{"event":"hit"', b'{"event":"miss"')


def order_of(names: Iterable[str]) -> int:
    """A run's place among others, from the names in its folder: when its latest process started, or later.

    File times would not survive a copy.
    """
    return max((int(match[1]) for match in map(_ORDER_NAME.fullmatch, names) if match), default=0)


def new_run_id(started_ns: int, command: str) -> str:
    return time.strftime("%Y%m%d-%H%M%S-", time.gmtime(started_ns // SECOND_NS)) + command[:6]


def run_folder(run_id: str) -> str:
    """The folder of a run. An id can be anything that a CI job sets, so an unsafe one is made a safe file name."""
    if re.fullmatch(r"\w[\w.-]{0,99}", run_id, re.ASCII):
        return f"{RUNS}/{run_id}"
    readable = re.sub(r"[^\w.-]", "_", run_id, flags=re.ASCII)[:80]
    return f"{RUNS}/_{readable}-{short_digest(run_id)}"


def steps_beside(journal: str) -> str:
    """The file that has the steps which that journal's process is in."""
    return f"{journal.removesuffix('.jsonl')}.steps.marker"


def note_under_way(run_id: str, key: str) -> str:
    """The file that describes a key whose compile is taking a while. The history has none until that is over."""
    return f"{run_folder(run_id)}/{hash_of(key)}.note.marker"


def mark_as_part(folder: FolderStore, run_id: str, job_run_id: str) -> None:
    """Mark a run as a part of a job's. Each rank's command starts its own, before it can know of the others."""
    if run_id != job_run_id:
        with swallowing(OSError):
            folder.append(f"{run_folder(run_id)}/{run_folder(job_run_id).rpartition('/')[2]}{_PART_SUFFIX}", b"")


def job_folder(names: Iterable[str]) -> str | None:
    """The folder of the run which this one is a part of, from the names in its own folder."""
    return max((f"{RUNS}/{n.removesuffix(_PART_SUFFIX)}" for n in names if n.endswith(_PART_SUFFIX)), default=None)


def _birth(pid: int) -> str | None:
    """A process's start time, which tells it from a later one with its pid. None if it is gone."""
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


def process_id(pid: int) -> ProcessId:
    return {"host": _host(), "pid": pid, "birth": _birth(pid)}


def this_process() -> ProcessId:
    return process_id(os.getpid())


def is_alive(process: ProcessId) -> bool | None:
    """Whether the process is running. None for one on another machine."""
    return _birth(process["pid"]) in (process["birth"], "") if process["host"] == _host() else None


class Journal:
    """A journal, which goes line by line to the user's own folder, and now and then to each writable cache.

    Failing to write is never fatal.
    """

    def __init__(self, run_id: str, role: events.Role) -> None:
        now_ns = time.time_ns()
        self.id = f"{now_ns}-{os.getpid()}"
        self.start = events.Start(
            event="start",
            version=events.VERSION,
            run=run_id,
            time=now_ns / 1e9,
            user=os.geteuid(),
            process=this_process(),
            **role,
        )
        self.folders: list[FolderStore] = []
        """The folders in which this process sees to it that old runs go."""
        self._name = f"{run_folder(run_id)}/{self.id}.jsonl"
        self.steps_name = steps_beside(self._name)
        self._own: FolderStore | None = None
        self._unwritten: FolderStore | None = None
        self._opening = threading.RLock()
        self._lines = bytearray(to_json(self.start) + b"\n")
        self._copies = JournalCopies(lambda: bytes(self._lines))
        self._repeats = Repeats()
        self.seconds_compiling = 0.0
        self.is_of_a_job = False

    def keep_in(self, own: FolderStore, *, is_lazy: bool = False) -> None:
        """With `is_lazy`, nothing is written until there is something to say."""
        if is_lazy:
            self._unwritten = own
            return
        own.append(self._name, bytes(self._lines))
        self._own = own
        self._tidy(own, self.start["run"])

    def write_out(self) -> None:
        if self._unwritten:
            with self._opening, swallowing(OSError):
                try:
                    if self._unwritten:
                        self.keep_in(self._unwritten)
                finally:
                    self._unwritten = None

    def own_folder(self) -> FolderStore | None:
        """The user's folder, if the journal could be written there."""
        self.write_out()
        return self._own

    def copy_to(self, cache: FolderStore, run_id: str, *, tidies: bool) -> None:
        """Keep a copy in a cache, under the job's run if there is one. Tidying lists every run, so one rank does it."""
        if self._copies.add(cache, f"{run_folder(run_id)}/{self.id}.jsonl") and tidies:
            self._tidy(cache, run_id)

    def _tidy(self, folder: FolderStore, run_id: str) -> None:
        """Order this run after those that are here, though another machine's clock may put them in the future."""
        self.folders.append(folder)
        with swallowing(OSError):
            latest = max(order_of(folder.names(run)) for run in folder.folders(RUNS) or [RUNS])
            if latest > time.time_ns():
                folder.append(f"{run_folder(run_id)}/{latest + 1}.order.marker", b"")

    def join(self, job: events.Joined) -> None:
        self.is_of_a_job = True
        self.write(job)
        if self._own:
            mark_as_part(self._own, self.start["run"], job["run"])

    def write(self, event: Event) -> None:
        self.write_out()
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
        """Say that the requests which follow are to this cache."""
        self.flush()
        self.write(cache)

    def add_request(self, request: HitEvent | MissEvent) -> None:
        self.seconds_compiling += request["seconds"] * (request["event"] == "miss")
        for event in self._repeats.add_request(request):
            self.write(event)

    def add_work(self, work: Work) -> None:
        for event in self._repeats.add_work(work):
            self.write(event)

    def flush(self) -> None:
        for event in self._repeats.held():
            self.write(event)

    def close(self, end: events.End) -> None:
        self.flush()
        if self._unwritten and not os.path.isdir(self._unwritten.path(run_folder(self.start["run"]))):
            return  # Nor have its children had anything to say.
        self.write(end)
        self._copies.close()


def _sum_work(held: Work, work: Work) -> Work:
    seconds: dict[events.Phase, float] = {}
    for phase, _, length in (*held["spans"], *work["spans"]):
        seconds[phase] = seconds.get(phase, 0.0) + length
    spans, start = [], 0.0
    for phase, length in seconds.items():
        spans.append((phase, round(start, 6), round(length, 6)))
        start += length
    summed: Work = {**work, "time": held["time"], "spans": spans}
    if "peak" in held:
        summed["peak"] = max(held["peak"], work.get("peak", 0))
    return summed


class Repeats:
    """Keeps a journal bounded, by letting one line stand for many like events. Its methods return what to write.

    A line is written once it stands for a hundredth of its kind so far. So the first 199 have a line each, a billion
    take under 2,000, and a reader is never more than 1% behind.
    """

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._has_dropped_keys = False
        self._kinds_of_work: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._held: dict[int, HitEvent | MissEvent | Work] = {}
        self._lock = threading.RLock()

    def add_request(self, request: HitEvent | MissEvent) -> list[Event]:
        with self._lock:
            if request["key"] in self._keys and request["event"] == "hit":
                request["seconds"] = 0.0
            elif request["key"] not in self._keys and len(self._keys) >= MAX_KEYS:
                is_news, self._has_dropped_keys = not self._has_dropped_keys, True
                return [{"event": "notice", "kind": "uncounted", "message": _UNCOUNTED}] if is_news else []
            self._keys.add(request["key"])
            held = self._held.get(kind := hash((request["event"], request["key"])))
            if held and held["event"] == "miss":
                request["seconds"] = round(request["seconds"] + held["seconds"], 4)
            return self._count(kind, request)

    def add_work(self, work: Work) -> list[Event]:
        if "part_of" in work:
            return [work]  # There are only so many, and a sum could not be joined to its other parts.
        outcome, phases = work.get("outcome"), frozenset(span[0] for span in work["spans"])
        kind = hash((*work["function"].values(), work.get("key"), work.get("test"), outcome, phases))
        with self._lock:
            if kind not in self._kinds_of_work and len(self._kinds_of_work) >= MAX_KINDS_OF_WORK:
                kind = hash(outcome)
                work = Work(event="work", function=THE_REST, time=work["time"], thread=0, spans=work["spans"])
                if outcome:
                    work["outcome"] = outcome
            self._kinds_of_work.add(kind)
            held = self._held.get(kind)
            return self._count(kind, _sum_work(held, work) if held and held["event"] == "work" else work)

    def _count(self, kind: int, event: HitEvent | MissEvent | Work) -> list[Event]:
        self._counts[kind] += 1
        if held := self._held.pop(kind, None):
            event["count"] = held.get("count", 1) + 1
        if event.get("count", 1) >= self._counts[kind] // _LAG:
            return [event]
        self._held[kind] = event
        return []

    def held(self) -> list[Event]:
        with self._lock:
            held, self._held = self._held, {}
        return list(held.values())


def _part_for(place: str, journal: bytes) -> bytes:
    """The journal's whole lines, less the requests to other caches."""
    kept, is_here = [], False
    for line in journal.split(b"\n")[:-1]:
        if line.startswith(_CHOICE) and (cache := from_json(line, CacheChosen)):
            is_here = cache["directory"] == place and not cache["read_only"]
        if is_here or not line.startswith(_OF_ONE_CACHE):
            kept.append(line + b"\n")
    return b"".join(kept)


def catch_up(folder: FolderStore, name: str, journal: bytes) -> None:
    """Bring a cache's copy up to date. One that is not there, or is not the start of this journal, is left alone."""
    with swallowing(OSError), contextlib.suppress(MissingError, OversizeError):
        whole = _part_for(folder.place, journal)
        written = folder.read_within(name, len(whole))
        if len(whole) > len(written) and whole.startswith(written):
            with open(os.open(folder.path(name), os.O_WRONLY | SAFE_OPEN), "wb") as file:
                file.seek(len(written))
                file.write(whole[len(written) :])


class JournalCopies:
    """The copies of a journal that caches hold.

    A cache may be a mounted bucket, where each write uploads the whole file. So a copy is brought up to date seldom,
    and always to the same bytes: the process that it belongs to and the one that started the command may both do so.
    """

    def __init__(self, journal: Callable[[], bytes]) -> None:
        self._journal = journal
        self._copies: dict[str, tuple[FolderStore, str]] = {}
        self._timer: threading.Timer | None = None
        self._delay = FIRST_DELAY_SECONDS
        self._is_closed = False

    def add(self, folder: FolderStore, name: str) -> bool:
        """Start a copy in a cache. Return False if that has one already."""
        if folder.place in self._copies:
            return False
        folder.append(name, _part_for(folder.place, self._journal()))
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
        """Bring the copies up to date, and copy any later line at once."""
        self._is_closed = True
        if timer := self._timer:
            timer.cancel()
        self._catch_up()
