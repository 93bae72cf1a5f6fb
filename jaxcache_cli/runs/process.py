"""Reads one process's journal. This is the one place that checks its lines."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict, cast

from ..errors import FormatError, NewerFormatError
from ..keys.masking import masked
from ..schema import Versioned, fits, from_json
from . import events
from .events import VERSION, CacheChosen, Direct, End, Event, Hit, InputKind, Joined, Miss, Notice, Start, Work
from .program_name import without_command_string


class Logged(NamedTuple):
    """A request, as a journal has it."""

    event: Hit | Miss
    cache: CacheChosen
    run: str
    rank: int | None = None
    """None outside a multi-process job."""


@dataclass
class Process:
    start: Start
    requests: list[Logged] = field(default_factory=list)
    caches: list[CacheChosen] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    direct: list[Direct] = field(default_factory=list)
    job: Joined | None = None
    end: End | None = None
    is_damaged: bool = False
    """Some line had to be passed over, so it may have made more requests."""
    work_lines: list[object] = field(default_factory=list)
    """Checked only by `work`, since most commands never look at them."""

    @property
    def commands(self) -> list[str]:
        """Its own, and those that that was started inside."""
        return [self.start["command"], *(self.start.get("within") or ())]

    def work(self) -> list[Work]:
        """With the parts of slow work joined. A line that does not fit costs only its own time."""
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
    """A copy. Earlier releases stored strings in full."""

    def shown(kind: InputKind, name: str, text: str | None) -> str | None:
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
    """None for a damaged line. An event that a later release added comes through, for the caller to pass over."""
    if (found := from_json(line, _Line)) is None:
        return None
    name = found["event"]
    if name == "start" and fits(found, Versioned) and found["version"] > VERSION:
        raise NewerFormatError("A run's journal", found["version"], VERSION)
    kind: Any = events.BY_NAME.get(name, _Line)
    return cast(Event, found) if fits(found, kind) else None


def is_ended(data: bytes) -> bool:
    """Without reading the rest of it."""
    return b'\n{"event":"end"' in data


def read_journal(data: bytes) -> Process | None:
    """None if it has no whole line yet. A last line that is cut short may still be being written."""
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
                event["seconds"] = 0.0  # The first release counts a key's saving again each time.
            asked.add(event["key"])
            run, rank = (process.job["run"], process.job["rank"]) if process.job else (start["run"], None)
            process.requests.append(Logged(event, process.caches[-1], run, rank))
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
        elif event["event"] == "end":
            process.end = event
    return process
