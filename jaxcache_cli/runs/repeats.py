"""Keeps a journal bounded, however long its process runs, by letting one line stand for many like events.

A line is written once it stands for a hundredth of its kind so far. So the first 199 have a line each, a billion take
under 2,000, and a reader is never more than 1% behind.
"""

from __future__ import annotations

import threading
from collections import Counter

from .events import Event, Function, Hit, Miss, Phase, Work

MAX_KEYS = 200_000
MAX_KINDS_OF_WORK = 50_000
THE_REST = Function(name="(the rest)", kind="unknown", file=None, line=None)
"""Takes all work of a new kind, once there are too many."""

_LAG = 100
_UNCOUNTED = f"a process asked for more than {MAX_KEYS:,} keys, and the rest were not counted."


def _sum_work(held: Work, work: Work) -> Work:
    seconds: dict[Phase, float] = {}
    for phase, _, length in (*held["spans"], *work["spans"]):
        seconds[phase] = seconds.get(phase, 0.0) + length
    spans, start = [], 0.0
    for phase, length in seconds.items():
        spans.append((phase, round(start, 6), round(length, 6)))
        start += length
    return {**work, "time": held["time"], "spans": spans}


class Repeats:
    """Each method returns the lines to write now."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._has_dropped_keys = False
        self._kinds_of_work: set[int] = set()
        self._counts: Counter[int] = Counter()
        self._held: dict[int, Hit | Miss | Work] = {}
        self._lock = threading.RLock()

    def add_request(self, request: Hit | Miss) -> list[Event]:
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

    def _count(self, kind: int, event: Hit | Miss | Work) -> list[Event]:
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
