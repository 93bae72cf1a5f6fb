"""A run and its processes, as their journals show them. This is the one place that checks a journal's lines."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypedDict, cast, get_args

from ..errors import FormatError, NewerFormatError
from ..keys.masking import masked
from ..projects import Project, machine_id
from ..schema import Versioned, fits, from_json
from ..settings import user_folder
from ..units import SECOND_NS, format_seconds
from . import events
from .commands import without_command_string
from .events import VERSION, CacheChosen, Event, Notice, Work
from .journal import is_alive

State = Literal["live", "unfinished", "cut-short", "failed", "done"]
"""How far a run has got: the first that any process is in. Unfinished is on another machine, so live or cut short."""
_WITHOUT_END: dict[bool | None, State] = {True: "live", False: "cut-short", None: "unfinished"}


class LoggedRequest(NamedTuple):
    """A request, as a journal has it."""

    event: events.HitEvent | events.MissEvent
    cache: CacheChosen
    run: str
    rank: int | None = None
    """None outside a multi-process job."""


@dataclass
class Process:
    """What one process's journal says."""

    start: events.Start
    requests: list[LoggedRequest] = field(default_factory=list)
    caches: list[CacheChosen] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    direct: list[events.DirectEvent] = field(default_factory=list)
    memory: list[events.MemorySample] = field(default_factory=list)
    steps: events.Steps | None = None
    """What it is in the middle of, or was when it died."""
    job: events.Joined | None = None
    end: events.End | None = None
    is_damaged: bool = False
    """Whether some line had to be passed over, so that it may have made more requests."""
    work_lines: list[object] = field(default_factory=list)
    """Lines that only `work` checks, since most commands never look at them."""

    @property
    def commands(self) -> list[str]:
        """Its own command, and those that that was started inside."""
        return [self.start["command"], *(self.start.get("within") or ())]

    @property
    def is_going(self) -> bool | None:
        """False once `run` has noted its death. Otherwise None if it is on another machine."""
        return False if self.steps and "signal" in self.steps else is_alive(self.start["process"])

    @property
    def project(self) -> Project | None:
        """Its project, which an older journal does not say."""
        if not (noted := self.start.get("project")):
            return None
        is_here = self.start.get("machine") == machine_id(user_folder())
        return Project(*noted).named() if is_here else Project(*noted)

    def work(self) -> list[Work]:
        """Its work, with the parts of slow work joined. A line that does not fit costs only its own time."""
        joined: dict[object, Work] = {}
        for line in self.work_lines:
            if fits(line, Work):
                line = _masked(line)
                name = line.get("part_of", ("alone", len(joined)))
                if earlier := joined.get(name):
                    shift = line["time"] - earlier["time"]
                    later = [(phase, start + shift, length) for phase, start, length in line["spans"]]
                    line["time"], line["spans"] = earlier["time"], [*earlier["spans"], *later]
                joined[name] = line
        return list(joined.values())


def _masked(line: Work) -> Work:
    """A copy with its values masked, since an older journal has strings in full."""

    def shown(kind: events.InputKind, name: str, text: str | None) -> str | None:
        return masked(name, text) if text and kind in ("static", "field", "closure") else text

    line = line.copy()
    if "inputs" in line:
        line["inputs"] = [(kind, name, shown(kind, name, text) or "") for kind, name, text in line["inputs"]]
    if "changes" in line:
        line["changes"] = [
            (kind, name, shown(kind, name, before), shown(kind, name, after))
            for kind, name, before, after in line["changes"]
        ]
    return line


class _Line(TypedDict):
    event: str


def _event(line: bytes) -> Event | None:
    """A line's event, or None if it is damaged. One that a later release added is for the caller to pass over."""
    if (found := from_json(line, _Line)) is None:
        return None
    name = found["event"]
    if name == "start" and fits(found, Versioned) and found["version"] > VERSION:
        raise NewerFormatError("A run's journal", found["version"], VERSION)
    kind: Any = events.BY_NAME.get(name, _Line)
    return cast(Event, found) if fits(found, kind) else None


def is_ended(data: bytes) -> bool:
    """Whether a journal has its end, without parsing the rest of it."""
    return b'\n{"event":"end"' in data


def read_journal(data: bytes) -> Process | None:
    """The journal's process, or None if it has no whole line. A last line cut short may still be being written."""
    if not (lines := data.split(b"\n")[:-1]):
        return None
    if (start := _event(lines[0])) is None or start["event"] != "start":
        raise FormatError("a journal of it is damaged")
    start["program"] = without_command_string(start["program"])
    process = Process(start)
    asked: set[str] = set()
    for event in map(_event, lines[1:]):
        if event is None or (event["event"] in ("hit", "miss") and not process.caches):
            process.is_damaged = True
        elif event["event"] == "hit" or event["event"] == "miss":
            if event["event"] == "hit" and event["key"] in asked:
                event["seconds"] = 0.0  # An older journal counts a key's saving again each time.
            asked.add(event["key"])
            run, rank = (process.job["run"], process.job["rank"]) if process.job else (start["run"], None)
            process.requests.append(LoggedRequest(event, process.caches[-1], run, rank))
        elif event["event"] == "work":
            process.work_lines.append(event)
        elif event["event"] == "cache":
            process.caches.append(event)
        elif event["event"] == "job":
            process.job = event
        elif event["event"] == "notice":
            process.notices.append(event)
        elif event["event"] == "direct":
            process.direct.append(event)
        elif event["event"] == "memory":
            process.memory.append(event)
        elif event["event"] == "steps":
            process.steps = event
        elif event["event"] == "end":
            process.end = event
    _give_misses_their_wait(process)
    return process


def _give_misses_their_wait(process: Process) -> None:
    """A miss's line has the compiler's own time. People read the whole wait, which is known only once it is over."""
    misses: dict[str, list[events.MissEvent]] = {}
    for event, *_ in process.requests:
        if event["event"] == "miss":
            misses.setdefault(event["key"], []).append(event)
    waits: dict[str, list[float]] = {}
    for line in process.work_lines if misses else ():
        if isinstance(line, dict) and line.get("outcome") == "miss" and fits(line, Work):
            spans = (length for phase, _, length in line["spans"] if phase == "compile")
            waits.setdefault(line.get("key", ""), []).append(sum(spans))
    for key in misses.keys() & waits.keys():
        own, seconds = misses[key], waits[key]
        if len(own) != len(seconds):  # Repeats were summed, or one is under way.
            times = sum(miss.get("count", 1) for miss in own)
            seconds = [sum(seconds) * miss.get("count", 1) / times for miss in own]
        for miss, wait in zip(own, seconds, strict=True):
            miss["seconds"] = round(wait, 6)


@dataclass
class Counters:
    hits: int = 0
    misses: int = 0
    seconds_saved: float = 0.0
    seconds_compiling: float = 0.0

    def describe_time(self) -> str:
        return f"{format_seconds(self.seconds_saved)} saved, {format_seconds(self.seconds_compiling)} compiling"

    def add(self, requests: list[LoggedRequest]) -> None:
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
    """Its processes. It has none only if none of its journals can be read."""
    order: int = 0
    """A number that is greater for a later run, even where clocks disagree."""
    newer: NewerFormatError | None = None
    """The error to raise if a later jaxcache wrote some of it."""
    has_damaged_journal: bool = False

    @property
    def is_readable(self) -> bool:
        return bool(self.processes) and self.newer is None

    @property
    def is_damaged(self) -> bool:
        return self.has_damaged_journal or any(process.is_damaged for process in self.processes)

    @property
    def hooked(self) -> list[Process]:
        """Its processes, less the commands that only started others."""
        return [process for process in self.processes if not process.start.get("is_launcher")]

    @property
    def program(self) -> str:
        roots = (process for process in self.processes if process.start["is_root"])
        return next(roots, self.processes[0]).start["program"]

    @property
    def project(self) -> Project | None:
        """The project of the first process that made a request, or else of the first that has one."""
        processes = sorted(self.processes, key=lambda process: not process.requests)
        return next(filter(None, (process.project for process in processes)), None)

    @property
    def started_ns(self) -> int:
        return int(self.processes[0].start["time"] * SECOND_NS)

    @property
    def notices(self) -> list[Notice]:
        return [notice for process in self.processes for notice in process.notices]

    @property
    def requests(self) -> list[LoggedRequest]:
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
        """How far it has got. Each command's first process decides, since a forked or killed child leaves no end."""
        ends = {process.start["command"]: process.end for process in self.processes if process.start["is_root"]}
        states: set[State] = set()
        for process in self.processes:
            if process.end is None and is_alive(process.start["process"]):
                return "live"
            if end := ends.get(process.start["command"]):
                states.add("failed" if end["status"] and not end.get("left_out") else "done")
            elif process.start.get("is_enabled") and process.start["command"] not in ends:
                # Its first process never imported JAX, so that leaves no journal.
                if is_alive(process.start["root"]):
                    return "live"
                states.add("failed" if process.end and process.end["status"] else "done")
            else:
                states.add(_WITHOUT_END[is_alive(process.start["root"])])
        return min(states, key=get_args(State).index)

    @property
    def left_out(self) -> str | None:
        """Why it is only a part of a test suite."""
        return next(filter(None, (process.end and process.end.get("left_out") for process in self.processes)), None)

    @property
    def commands(self) -> set[str]:
        """Its own commands, and those that they were started inside."""
        return {command for process in self.processes for command in process.commands}

    @property
    def ranks(self) -> int | None:
        """How many ranks its multi-process job has."""
        return max((process.job["ranks"] for process in self.processes if process.job), default=None)

    @property
    def unreached_ranks(self) -> set[int]:
        return set(range(self.ranks or 0)) - {process.job["rank"] for process in self.processes if process.job}

    def with_processes_of(self, copy: Run) -> Run:
        """This run, with the journals that only another copy of it holds."""
        known = {str(process.start) for process in self.processes}
        processes = self.processes + [process for process in copy.processes if str(process.start) not in known]
        return replace(self, processes=sorted(processes, key=lambda process: process.start["time"]))

    def of_command(self, command: str) -> Run:
        """The part of this run that is one command's, with the commands that ran inside that."""
        return replace(self, processes=[process for process in self.processes if command in process.commands])
