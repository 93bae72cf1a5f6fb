"""What tells the variants of one function apart."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ...runs.events import LISTED_CHANGES, InputKind
from .timed import Timed, grouped

Values = dict[tuple[InputKind, str], str | None]
"""By kind and name. None is for an input that this variant lacks."""


class Varying(NamedTuple):
    kind: InputKind
    name: str
    values: list[str | None]
    """The distinct ones, in order. One alone means that it read the same each time, but was not equal."""


def known_inputs(work: Sequence[Timed]) -> dict[str, Values]:
    """For each key of one function. A journal gives only a few inputs, and what differs from the first variant."""
    known: dict[str, Values] = {}
    for lines in grouped(work, lambda each: each.process if "inputs" in each.event else None).values():
        changes = [change for each in lines for change in each.event.get("changes", ()) if change[0] != "function"]
        first: Values = {(kind, name): before for kind, name, before, _ in changes}
        for each in lines:
            own = each.event.get("changes", [])
            values = dict(first) if len(own) < LISTED_CHANGES else {}
            values |= {(kind, name): value for kind, name, value in each.event["inputs"]}
            values |= {(kind, name): after for kind, name, _, after in own if kind != "function"}
            known.setdefault(each.key or "", values)
    return known


def varying(work: Sequence[Timed], known: dict[str, Values]) -> list[Varying]:
    """What has the most values comes first."""
    values: dict[tuple[InputKind, str], dict[str | None, None]] = {}
    for inputs in known.values():
        for name, value in inputs.items():
            values.setdefault(name, {})[value] = None
    found = [Varying(*name, list(seen)) for name, seen in values.items() if len(seen) > 1]
    changes = (change for each in work if "inputs" in each.event for change in each.event.get("changes", ()))
    unequal = {(kind, name): after for kind, name, _, after in changes if len(values.get((kind, name), ())) < 2}
    found += [Varying(*name, [value]) for name, value in unequal.items()]
    return sorted(found, key=lambda each: -len(each.values))
