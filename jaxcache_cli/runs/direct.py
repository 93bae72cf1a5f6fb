"""What direct mode did with each function in a run."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Iterable

from .events import DirectEvent

_WORST_FIRST = ("stale", "refused", "changed", "recording", "hit", "not-worth-it")


def worst_of_each(events: Iterable[DirectEvent]) -> list[DirectEvent]:
    """Each function's worst state, and all that it saved. It may be called in several ways and processes."""
    worst: dict[tuple[str, str | None], DirectEvent] = {}
    for event in sorted(events, key=lambda each: (*_WORST_FIRST, each["state"]).index(each["state"])):
        kept = worst.setdefault((event["function"], event["source"]), {**event, "seconds_saved": 0.0})
        kept["seconds_saved"] = round(kept["seconds_saved"] + event.get("seconds_saved", 0.0), 3)
    return list(worst.values())


def unmatched(patterns: Iterable[str], functions: Collection[str]) -> str | None:
    """The warning for the patterns that match none of those functions."""
    idle = [each for each in patterns if not any(fnmatch.fnmatchcase(name, each) for name in functions)]
    why = "It takes a jitted function by its name, when that is called or lowered outside any other jit, grad or vmap."
    return f"direct mode found no function that matches {' or '.join(map(repr, idle))}. {why}" if idle else None
