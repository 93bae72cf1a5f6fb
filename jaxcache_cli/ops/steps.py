"""The steps that a run's processes are in the middle of, or died in, and the line that `run` gives a slow one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..clock import time
from ..debug import swallowing
from ..errors import JaxCacheError, MissingError
from ..explainer.diagnosis import diagnose
from ..explainer.evidence import Evidence
from ..explainer.profile.sums import PHASE_NAMES
from ..explainer.profile.work import FunctionId, function_id, grouped, open_steps
from ..explainer.wording import as_miss
from ..keys.record import MAX_NOTE_BYTES, Record
from ..runs.events import BegunStep, Phase
from ..runs.journal import note_under_way
from ..runs.reader import Runs
from ..runs.run import Process, Run
from ..store.user import user_store
from ..units import format_seconds, format_size

SLOW_SECONDS = 10.0
_KILL = 9


@dataclass(frozen=True)
class OpenStep:
    """A step that had not ended."""

    function: str
    source: str | None
    step: str
    seconds: float
    signal: int | None
    """The one that ended its process, if `run` saw that."""
    pid: int
    resident_bytes: int | None
    """The process's memory, as last seen."""
    last_seconds: float | None
    """What that step of that function took the last time."""
    cause: str | None
    """Why it missed."""
    message: str = ""


def _why_missed(process: Process, step: BegunStep, user_place: str | None) -> str | None:
    if "miss" not in step or "cache" not in step:
        return None
    miss, note = step["miss"], None
    with swallowing(JaxCacheError, OSError), contextlib.suppress(MissingError):
        name = note_under_way(process.start["run"], miss["key"])
        note = Record.decode(user_store(user_place).read_within(name, MAX_NOTE_BYTES))
    asked = [event for event, cache, *_ in process.requests if cache["directory"] == step["cache"]]
    evidence = Evidence(step["cache"], user_place, asked)
    found = diagnose(miss, process.job["run"] if process.job else process.start["run"], note, evidence)
    return as_miss(miss, found, note.header if note else None).cause if note or found.reason != "unknown" else None


def _last_seconds(function: FunctionId, phase: Phase, run: Run, user_place: str | None) -> float | None:
    """The longest that it took in the latest run of this project that has such a step. Its line may have moved."""

    def name(each: FunctionId) -> object:
        return each.name, each.place and (bool(each.place.cell) or os.path.basename(each.place.file))

    earlier = (each for each in Runs(user_store(user_place)).recent() if each.order <= run.order or each.id == run.id)
    for each in (each for each in earlier if (each.project and each.project.id) == (run.project and run.project.id)):
        work = (line for process in each.processes for line in process.work())
        namesakes = grouped(
            work, lambda line: own if name(own := function_id(line["function"])) == name(function) else None
        )
        may_have_moved = len(namesakes) == 1 and each.id != run.id and function.name != "<lambda>"
        lines = next(iter(namesakes.values())) if may_have_moved else namesakes.get(function, [])
        spent = (sum(span[2] for span in line["spans"] if span[0] == phase) / line.get("count", 1) for line in lines)
        if seconds := max(spent, default=0):
            return round(seconds, 4)
    return None


def _message(step: OpenStep, function: FunctionId, is_going: bool | None, is_one_of_many: bool) -> str:
    doing, seconds = f"{step.step} {function}", format_seconds(step.seconds)
    last = f" Last time it took {format_seconds(step.last_seconds)}." if step.last_seconds else ""
    memory = f", with {format_size(step.resident_bytes)} in memory" if step.resident_bytes else ""
    if is_going:
        text = f"{doing}, {seconds} so far{memory}."
    elif is_going is None:
        text = f"last seen {doing}, after {seconds}{memory}, on another machine."
    else:
        text = f"{f'killed by signal {step.signal}' if step.signal else 'died'} while {doing}, after {seconds}{memory}."
        text += " The system sends that signal when memory runs out." * (step.signal == _KILL)
    return f"process {step.pid} " * is_one_of_many + text + last + (f" It missed: {step.cause}." if step.cause else "")


def describe_step(run: Run, process: Process, step: BegunStep, seconds: float, user_place: str | None) -> OpenStep:
    function, steps = function_id(step["function"]), process.steps
    found = OpenStep(
        function=function.name,
        source=function.source,
        step=PHASE_NAMES.get(step["phase"], step["phase"]),
        seconds=round(seconds, 3),
        signal=steps.get("signal") if steps else None,
        pid=process.start["process"]["pid"],
        resident_bytes=steps and steps["resident"],
        last_seconds=_last_seconds(function, step["phase"], run, user_place),
        cause=_why_missed(process, step, user_place),
    )
    return replace(found, message=_message(found, function, process.is_going, len(run.hooked) > 1))


def steps_of(run: Run, user_place: str | None) -> tuple[list[OpenStep], list[OpenStep]]:
    """The steps in which a process died, and those that are under way, or may be."""
    interrupted, under_way = list[OpenStep](), list[OpenStep]()
    for process in run.processes:
        for step, seconds in open_steps(process):
            described = describe_step(run, process, step, seconds, user_place)
            (interrupted if process.is_going is False else under_way).append(described)
    return interrupted, under_way


def describe_steps(interrupted: list[OpenStep], under_way: list[OpenStep]) -> list[tuple[str, str]]:
    """Each with a label, for the head of `why` and `profile`."""
    return [*(("Ended", each.message) for each in interrupted), *(("Now", each.message) for each in under_way)]


def _identity(step: BegunStep) -> tuple[int, float]:
    return step["thread"], step["time"]


class SlowSteps:
    """Finds each of a command's steps once, when it has become slow."""

    def __init__(self, run_id: str, command: str, user_place: str) -> None:
        self._run_id, self._command, self._user_place = run_id, command, user_place
        self._runs = Runs(user_store(user_place))
        self._told: set[tuple[int, float]] = set()

    def _is_news(self, step: BegunStep) -> bool:
        return time.time() - step["time"] >= SLOW_SECONDS and _identity(step) not in self._told

    def news(self) -> Iterator[str]:
        if not (slow := [step for step in self._runs.open_steps(self._run_id) if self._is_news(step)]):
            return
        run, said, due = self._runs.get(self._run_id), set[object](), set(map(_identity, slow))
        for process in run.of_command(self._command).processes if run else ():
            # The innermost first, and ranks that do the same need one line.
            for step in reversed(process.steps["steps"]) if process.steps and process.is_going else ():
                names = {(step["phase"], function_id(step["function"])), step["thread"]}
                if run and _identity(step) in due and said.isdisjoint(names):
                    said |= names
                    yield describe_step(run, process, step, time.time() - step["time"], self._user_place).message
        self._told |= due
