"""Reads the journals in a folder as runs, and rolls old ones up into totals."""

from __future__ import annotations

import contextlib
import json
import re
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field

from ..encoding import Json, to_json
from ..errors import MissingError, NewerFormatError
from ..units import SECOND_NS, format_seconds
from .base import OURS
from .folder import FolderStore
from .journal import RUNS, VERSION, is_alive, run_folder
from .locks import locked

KEPT_RUNS = 100
MAX_BYTES = 32_000_000

_UNFINISHED_SECONDS = 7 * 86400
_TOTALS = f"{OURS}/totals"
_EXPIRY_LOCK = f"{OURS}/totals.lock"
_JOURNAL_NAME = re.compile(r"(\d+)-\d+\.jsonl")


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    seconds_saved: float = 0.0
    seconds_compiling: float = 0.0

    def describe_time(self) -> str:
        return f"{format_seconds(self.seconds_saved)} saved, {format_seconds(self.seconds_compiling)} compiling"

    def add(self, requests: list[Json]) -> None:
        for request in requests:
            if request["event"] == "hit":
                self.hits += 1
                self.seconds_saved += request["seconds"]
            else:
                self.misses += 1
                self.seconds_compiling += request["seconds"]


@dataclass
class Process:
    start: Json
    requests: list[Json] = field(default_factory=list)
    """Hits and misses, each with the `cache` event that was in force."""
    caches: list[Json] = field(default_factory=list)
    notices: list[Json] = field(default_factory=list)
    end: Json | None = None


@dataclass
class Run:
    processes: list[Process]

    @property
    def id(self) -> str:
        return str(self.processes[0].start["run"])

    @property
    def program(self) -> str:
        roots = (process for process in self.processes if process.start["is_root"])
        return str(next(roots, self.processes[0]).start["program"])

    @property
    def started_ns(self) -> int:
        return int(self.processes[0].start["time"] * SECOND_NS)

    @property
    def notices(self) -> list[Json]:
        return [notice for process in self.processes for notice in process.notices]

    @property
    def requests(self) -> list[Json]:
        return [request for process in self.processes for request in process.requests]

    @property
    def keys(self) -> set[str]:
        return {request.get("served") or request["key"] for request in self.requests}

    @property
    def counters(self) -> Counters:
        counters = Counters()
        counters.add(self.requests)
        return counters

    @property
    def state(self) -> str:
        """One of live, failed, cut-short, unfinished (on another machine, so either live or cut short) and done.

        A child that was forked or killed by its parent leaves no end marker, so each command's first process decides.
        """
        ends = {process.start["command"]: process.end for process in self.processes if process.start["is_root"]}
        states = set()
        for process in self.processes:
            if process.end is None and is_alive(process.start["process"]):
                return "live"
            if end := ends.get(process.start["command"]):
                states.add("failed" if end["status"] else "done")
            else:
                states.add({True: "live", False: "cut-short", None: "unfinished"}[is_alive(process.start["root"])])
        return next(state for state in ("live", "unfinished", "cut-short", "failed", "done") if state in states)

    def of_command(self, command: str) -> Run:
        return Run([process for process in self.processes if process.start["command"] == command])


def _events(data: bytes) -> Iterator[Json]:
    """A line that is cut short or damaged is passed over."""
    for line in data.split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            if isinstance(event := json.loads(line), dict) and "event" in event:
                yield event


_REQUIRED = {
    "start": {"run", "time", "user", "process", "root", "is_root", "command", "program"},
    "cache": {"directory", "spelled", "origin", "read_only"},
    "hit": {"key", "seconds"},
    "miss": {"key", "seconds", "time", "stored", "not_stored"},
    "notice": {"kind", "message"},
    "end": {"status"},
}


def _parse(data: bytes) -> Process | None:
    process = None
    for event in _events(data):
        kind = event["event"]
        if kind == "start" and event.get("version", 0) > VERSION:
            raise NewerFormatError("A run's journal", event["version"], VERSION)
        if not event.keys() >= _REQUIRED.get(kind, set()):
            continue
        if process is None:
            process = Process(event) if kind == "start" else None
        elif kind in ("hit", "miss") and process.caches:
            process.requests.append(event | {"cache": process.caches[-1], "run": process.start["run"]})
        elif kind == "cache":
            process.caches.append(event)
        elif kind == "notice":
            process.notices.append(event)
        elif kind == "end":
            process.end = event
    return process


class Runs:
    def __init__(self, folder: FolderStore) -> None:
        self._folder = folder

    def _journals(self, folder: str) -> list[str]:
        return [f"{folder}/{name}" for name in sorted(self._folder.names(folder)) if _JOURNAL_NAME.fullmatch(name)]

    def _newest_first(self) -> list[list[str]]:
        """By when each run's latest process started. File times would not survive a copy."""
        journals = filter(None, map(self._journals, self._folder.folders(RUNS)))
        return sorted(journals, key=lambda names: names[-1].rpartition("/")[2], reverse=True)

    def _process(self, name: str) -> Process | None:
        try:
            return _parse(self._folder.read(name))
        except (MissingError, PermissionError):
            return None

    def _run(self, journals: list[str]) -> Run | None:
        processes = list(filter(None, map(self._process, journals)))
        return Run(processes) if processes else None

    def get(self, run_id: str) -> Run | None:
        return self._run(self._journals(run_folder(run_id)))

    def recent(self) -> Iterator[Run]:
        return filter(None, map(self._run, self._newest_first()))

    def keys_in_use(self, run_id: str) -> tuple[set[str], set[str]]:
        """The keys of this run, and of the last other one that asked for any."""
        this_run = self.get(run_id)
        others = (run.keys for run in self.recent() if run.id != run_id)
        return this_run.keys if this_run else set(), next(filter(None, others), set())

    def _expired(self) -> tuple[Counters, set[str]]:
        """The totals of the journals that are gone, and the names of the last to be added to them."""
        try:
            stored = json.loads(self._folder.read(_TOTALS))
            if stored["version"] > VERSION:
                raise NewerFormatError(self._folder.path(_TOTALS), stored["version"], VERSION)
            return Counters(**stored["counters"]), set(stored["journals"])
        except (MissingError, ValueError, KeyError, TypeError):
            return Counters(), set()

    def totals(self) -> Counters | None:
        """None if the hooks have never reported here."""
        counters, counted = self._expired()
        journals = [name for names in self._newest_first() for name in names if name not in counted]
        for process in filter(None, map(self._process, journals)):
            counters.add(process.requests)
        return counters if journals or counted else None

    def _may_be_going(self, journals: list[str]) -> bool:
        """A run on another machine cannot be asked, so it gets some days."""
        if (run := self._run(journals)) is None:
            return False
        is_recent = time.time() - run.processes[-1].start["time"] < _UNFINISHED_SECONDS
        return run.state == "live" or (run.state == "unfinished" and is_recent)

    def expire(self) -> None:
        expiring, total = [], 0
        for index, journals in enumerate(self._newest_first()):
            surplus = []
            for position, name in enumerate(reversed(journals)):
                total += item.size if (item := self._folder.stat(name)) else 0
                if index >= KEPT_RUNS or (total > MAX_BYTES and (index or position)):
                    surplus.append(name)
            if surplus and not self._may_be_going(journals):
                expiring += surplus
        if expiring:
            with locked(self._folder, _EXPIRY_LOCK, 0) as lock:
                if lock is not None:
                    self._roll_up(expiring)

    def _roll_up(self, names: list[str]) -> None:
        """The totals name what they hold before it is deleted, so dying in between counts nothing twice."""
        counters, counted = self._expired()
        done = [name for name in counted if name.startswith(RUNS) and ".." not in name and self._folder.stat(name)]
        for name in (name for name in names if name not in counted):
            process = self._process(name)
            counters.add(process.requests if process else [])
            done.append(name)
        if done:
            self._folder.write(_TOTALS, to_json({"version": VERSION, "counters": asdict(counters), "journals": done}))
        for name in done:
            self._folder.delete(name)
            folder = name.rpartition("/")[0]
            if not self._journals(folder):
                for marker in self._folder.names(folder):
                    if marker.endswith(".marker"):
                        self._folder.delete(f"{folder}/{marker}")
                self._folder.remove_if_empty(folder)
