"""How far apart two calls are, to choose the nearest."""

from __future__ import annotations

import re

from ...runs.events import InputChange


def _numbers(text: str | None) -> list[float]:
    return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", text or "")]


def distance(changes: list[InputChange]) -> tuple[int, int, float]:
    """A new batch size is one change, however many arrays have it. A new dtype or rank is further than any length."""
    steps: set[object] = set()
    reshaped, gap = 0, 0.0
    for kind, name, before, after in changes:
        is_resized = kind == "argument" and before and after and _form(before) == _form(after)
        pairs = {pair for pair in zip(_numbers(before), _numbers(after), strict=False) if pair[0] != pair[1]}
        steps |= pairs if is_resized else {(kind, name, before, after)}
        reshaped += not is_resized
        gap += sum(abs(old - new) for old, new in pairs)
    return len(steps), reshaped, gap


def _form(kind: str) -> tuple[str, int]:
    return kind.partition("[")[0], len(_numbers(kind))
