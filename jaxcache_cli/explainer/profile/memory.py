"""What a run's executables held, and whether a process was running out of room for them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ...runs.events import ENOUGH_MEASURED, Held, MemorySample
from ...runs.run import Process
from .work import FunctionId, TimedWork, grouped

_ALARMING_SHARE = 0.2
_MANY_EXECUTABLES, _MANY_OF_ONE_FUNCTION = 100, 10


class Holder(NamedTuple):
    function: FunctionId
    executables: int


class HeldExecutables(NamedTuple):
    executables: int
    resource: Literal["mappings", "memory"]
    used: int
    """What the executables take of it."""
    room: int
    """What they could take at most."""
    holders: list[Holder]
    """Those with the most first."""
    is_in_tests: bool


@dataclass(frozen=True)
class Sample:
    """A process's figures at one time."""

    seconds: float
    """Since it imported JAX."""
    executables: int
    mappings: int | None
    resident_bytes: int | None


def samples_of(process: Process) -> list[Sample]:
    return [
        Sample(round(each["time"] - process.start["time"], 3), each["executables"], each["mappings"], each["resident"])
        for each in process.memory
    ]


def most_held(work: Sequence[TimedWork]) -> tuple[int | None, int | None]:
    """The most executables that one function had alive in any process, and the most bytes."""
    held = [each.event["held"] for each in work if "held" in each.event]
    if not held:
        return None, None
    number = max(each[0] for each in held)
    is_known = any(held_bytes(each) is not None for each in held if each[0] == number)
    return number, max(held_bytes(each) or 0 for each in held) if is_known else None


def held_bytes(held: Held) -> int | None:
    """The bytes of all its executables. Where only some of many were measured, their mean stands for the rest."""
    number, measured, size = held
    return size * number // measured if measured and measured >= min(number, ENOUGH_MEASURED) else None


def _latest_held(work: Sequence[TimedWork], until: float) -> dict[FunctionId, Held]:
    noted = sorted((each for each in work if "held" in each.event and each.end <= until), key=lambda each: each.end)
    return {each.function: each.event["held"] for each in noted}


def _holders(held: dict[FunctionId, Held]) -> list[Holder]:
    return sorted((Holder(function, own[0]) for function, own in held.items()), key=lambda each: -each.executables)


def running_out(process: Process, work: Sequence[TimedWork]) -> HeldExecutables | None:
    """Whether the process's executables had taken much of what it could have, and were never let go."""
    if len(process.memory) < 2:
        return None
    first, fullest = process.memory[0], max(reversed(process.memory), key=lambda sample: sample["executables"])
    if _was_cleared(process.memory, fullest):
        return None
    held, number = _latest_held(work, fullest["time"] + 0.1), fullest["executables"]
    holders, needs = _holders(held), list[tuple[Literal["mappings", "memory"], int, int]]()
    if not holders or (number < _MANY_EXECUTABLES and holders[0].executables < _MANY_OF_ONE_FUNCTION):
        return None
    if first["mappings"] and fullest["mappings"] and fullest["most_mappings"]:
        needs.append(
            ("mappings", fullest["mappings"] - first["mappings"], fullest["most_mappings"] - first["mappings"])
        )
    # A function's last figure stays though its executables have gone since.
    if size := sum(held_bytes(each) or 0 for each in held.values()):
        size = size * min(number, total := sum(each[0] for each in held.values())) // total
        needs.append(("memory", size, size + fullest["free"]))
    resource, used, room = max(needs, key=lambda need: need[1] / max(need[2], 1), default=("memory", 0, 1))
    if used < room * _ALARMING_SHARE:
        return None
    tests = grouped(work, lambda each: each.event.get("test"))
    return HeldExecutables(number, resource, used, room, holders, len(tests) > 1)


def _was_cleared(samples: list[MemorySample], fullest: MemorySample) -> bool:
    """Whether the program lets go of them and goes on. At its very end, that is only its functions going."""
    return any(
        each["executables"] * 2 < fullest["executables"] for each in samples[:-1] if each["time"] > fullest["time"]
    )
