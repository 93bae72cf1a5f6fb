"""A run, as the journals of its processes show it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, get_args

from ..errors import NewerFormatError
from ..units import SECOND_NS, format_seconds
from .events import Notice
from .journal import is_alive
from .process import Logged, Process

State = Literal["live", "unfinished", "cut-short", "failed", "done"]
"""Unfinished is on another machine, and so either live or cut short. The first that any process is in is the run's."""
_WITHOUT_END: dict[bool | None, State] = {True: "live", False: "cut-short", None: "unfinished"}


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    seconds_saved: float = 0.0
    seconds_compiling: float = 0.0

    def describe_time(self) -> str:
        return f"{format_seconds(self.seconds_saved)} saved, {format_seconds(self.seconds_compiling)} compiling"

    def add(self, requests: list[Logged]) -> None:
        for event, *_ in requests:
            if event["event"] == "hit":
                self.hits += event.get("count", 1)
                self.seconds_saved += event["seconds"]
            else:
                self.misses += event.get("count", 1)
                self.seconds_compiling += event["seconds"]


@dataclass
class Run:
    id: str
    processes: list[Process]
    """Empty only if none of its journals can be read."""
    order: int = 0
    """Greater for a later run, even where clocks disagree."""
    newer: NewerFormatError | None = None
    """Set if a later jaxcache wrote some of it."""
    has_damaged_journal: bool = False

    @property
    def is_readable(self) -> bool:
        return bool(self.processes) and self.newer is None

    @property
    def is_damaged(self) -> bool:
        return self.has_damaged_journal or any(process.is_damaged for process in self.processes)

    @property
    def program(self) -> str:
        roots = (process for process in self.processes if process.start["is_root"])
        return next(roots, self.processes[0]).start["program"]

    @property
    def started_ns(self) -> int:
        return int(self.processes[0].start["time"] * SECOND_NS)

    @property
    def notices(self) -> list[Notice]:
        return [notice for process in self.processes for notice in process.notices]

    @property
    def requests(self) -> list[Logged]:
        return [request for process in self.processes for request in process.requests]

    @property
    def keys(self) -> set[str]:
        return {event.get("served") or event["key"] for event, *_ in self.requests}

    @property
    def counters(self) -> Counters:
        counters = Counters()
        counters.add(self.requests)
        return counters

    @property
    def state(self) -> State:
        """A child that was forked, or killed by its parent, leaves no end. So each command's first process decides."""
        ends = {process.start["command"]: process.end for process in self.processes if process.start["is_root"]}
        states: set[State] = set()
        for process in self.processes:
            if process.end is None and is_alive(process.start["process"]):
                return "live"
            if end := ends.get(process.start["command"]):
                states.add("failed" if end["status"] and not end.get("left_out") else "done")
            else:
                states.add(_WITHOUT_END[is_alive(process.start["root"])])
        return min(states, key=get_args(State).index)

    @property
    def left_out(self) -> str | None:
        """Why it is only a part of a test suite."""
        return next(filter(None, (process.end and process.end.get("left_out") for process in self.processes)), None)

    @property
    def commands(self) -> set[str]:
        """Its own, and those that they were started inside."""
        return {command for process in self.processes for command in process.commands}

    @property
    def ranks(self) -> int | None:
        """How many its multi-process job has."""
        return max((process.job["ranks"] for process in self.processes if process.job), default=None)

    @property
    def unreached_ranks(self) -> set[int]:
        return set(range(self.ranks or 0)) - {process.job["rank"] for process in self.processes if process.job}

    def with_processes_of(self, copy: Run) -> Run:
        """Another copy of it may hold journals that this one lacks."""
        known = {str(process.start) for process in self.processes}
        processes = self.processes + [process for process in copy.processes if str(process.start) not in known]
        return replace(self, processes=sorted(processes, key=lambda process: process.start["time"]))

    def of_command(self, command: str) -> Run:
        """With the commands that ran inside it."""
        return replace(self, processes=[process for process in self.processes if command in process.commands])
