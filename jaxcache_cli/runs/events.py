"""Reads one process's journal. This is the one place that checks what a line must hold."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field

from ..encoding import Json
from ..errors import FormatError, NewerFormatError
from .journal import VERSION

_NUMBER, _NONE = (int, float), type(None)
_PROCESS = {"host": str, "pid": int, "birth": (str, _NONE)}
_EARLIER = {"outcome": str, "time": _NUMBER, "run": (str, _NONE), "detail": (str, _NONE)}
_OBSTACLES: dict[str, Json] = {"no-decoder": {}, "other-build": {"was": str, "now": str}}
_SHAPES: dict[str, Json] = {
    "start": {"run": str, "time": _NUMBER, "user": int, "is_root": bool, "command": str, "program": str}
    | {"process": _PROCESS, "root": _PROCESS},
    "cache": {"directory": str, "spelled": str, "origin": str, "read_only": bool},
    "hit": {"key": str, "seconds": _NUMBER},
    "miss": {"key": str, "seconds": _NUMBER, "time": _NUMBER, "stored": bool, "not_stored": (str, _NONE)},
    "notice": {"kind": str, "message": str},
    "end": {"status": int},
}
_NOTICES: dict[str, Json] = {"uploads-left": {"count": int, "remote": str}, "degraded": {"lost": list}}
_OPTIONAL_IN_A_MISS = dict.fromkeys(("obstacle", "unserved", "earlier", "outcome", "detail"))


@dataclass
class Process:
    start: Json
    requests: list[Json] = field(default_factory=list)
    """Hits and misses, each with the `cache` event that was in force."""
    caches: list[Json] = field(default_factory=list)
    notices: list[Json] = field(default_factory=list)
    end: Json | None = None
    is_damaged: bool = False
    """Some line had to be passed over, so it may have made more requests."""


def _fits(value: object, shape: Json) -> bool:
    return isinstance(value, dict) and all(
        name in value and (_fits(value[name], kind) if isinstance(kind, dict) else isinstance(value[name], kind))
        for name, kind in shape.items()
    )


def _shape_of(event: Json) -> Json:
    shape = dict(_SHAPES.get(event["event"], {}))
    if event["event"] == "notice":
        shape |= _NOTICES.get(str(event.get("kind")), {})
    if event.get("earlier"):
        shape["earlier"] = _EARLIER
    if event.get("unserved"):
        shape["unserved"] = {"reason": str, "detail": (str, _NONE)}
    if obstacle := event.get("obstacle"):
        kind = obstacle.get("kind") if isinstance(obstacle, dict) else None
        shape["obstacle"] = {"kind": str, **_OBSTACLES.get(str(kind), {"detail": str})}
    return shape


def _event(line: bytes) -> Json | None:
    with contextlib.suppress(ValueError):
        event: Json = json.loads(line)
        if _fits(event, {"event": str}):
            if event["event"] == "start" and _fits(event, {"version": int}) and event["version"] > VERSION:
                raise NewerFormatError("A run's journal", event["version"], VERSION)
            return event if _fits(event, _shape_of(event)) else None
    return None


def read_journal(data: bytes) -> Process | None:
    """None if it has no whole line yet. A last line that is cut short may still be being written."""
    if not (lines := data.split(b"\n")[:-1]):
        return None
    if (start := _event(lines[0])) is None or start["event"] != "start":
        raise FormatError("a journal of it is damaged")
    process = Process(start)
    for event in map(_event, lines[1:]):
        kind = event["event"] if event else None
        if event is None or (kind in ("hit", "miss") and not process.caches):
            process.is_damaged = True
        elif kind in ("hit", "miss"):
            absent = _OPTIONAL_IN_A_MISS if kind == "miss" else {}
            process.requests.append(absent | event | {"cache": process.caches[-1], "run": start["run"]})
        elif kind == "cache":
            process.caches.append(event)
        elif kind == "notice":
            process.notices.append(event)
        elif kind == "end":
            process.end = event
    return process
