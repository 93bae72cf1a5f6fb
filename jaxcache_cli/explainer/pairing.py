"""Pairs a function's misses with its earlier keys, as two sets. With several shapes, each has a past of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from ..keys.record import Record
from ..keys.signature import dtype_of, shape_of
from .reasons import CONSTANTS, RETYPING, Delta, Difference, What, root_causes

Inputs = frozenset[tuple[str, object, object]]
"""A call's values: each argument's dtype and each of its lengths, and the static and closed-over values."""
Blame = frozenset[tuple[object, object]]
"""What some differences say has changed, without the values."""

_MOST_AXES = 8
_WHOLE_ARGUMENT = (What.ARGUMENT_ADDED, What.ARGUMENT_REMOVED, What.NOW_TRACED, What.NOW_STATIC)


def _parts_of_type(kind: str) -> dict[object, object]:
    return {"dtype": dtype_of(kind), "weak": kind.partition(dtype_of(kind))[0], **dict(enumerate(shape_of(kind)))}


def inputs_of(note: Record) -> Inputs:
    facts = note.facts
    arguments = (
        (name or str(place), kind) for place, (name, kind, is_used) in enumerate(facts["arguments"] or ()) if is_used
    )
    typed = ((name, *part) for name, kind in arguments for part in _parts_of_type(kind).items())
    values = {**facts.get("closure", {}), **facts.get("fields", {}), **(facts["statics"] or {})}
    return frozenset([*typed, *((name, "value", text) for name, text in values.items())])


class Votes:
    """For each change of inputs, how many of a run's misses it would explain."""

    def __init__(self, missed: Sequence[Inputs], earlier: Sequence[Inputs]) -> None:
        self._votes = Counter(change for now in missed for change in {(was - now, now - was) for was in earlier})

    def of(self, was: Inputs, now: Inputs) -> int:
        """0 for a change that explains only one, which is no reason to prefer it."""
        return max(self._votes[was - now, now - was] - 1, 0)


def _blamed_by(delta: Delta, difference: Difference) -> Iterable[tuple[object, object]]:
    whole = [(delta.name, part) for part in ("dtype", "weak", "value", *range(_MOST_AXES))]
    if delta.what in RETYPING:
        was, now = _parts_of_type(str(delta.before)), _parts_of_type(str(delta.after))
        return [(delta.name, part) for part in now if was[part] != now[part]] if len(was) == len(now) else whole
    if delta.what in _WHOLE_ARGUMENT:
        return whole
    if delta.what in (What.STATIC, What.CLOSURE, What.FIELD) or delta.variable:
        return [(delta.variable or delta.name, "value")]
    return [(difference.reason, delta.source if delta.what in CONSTANTS else None)]


def blame_of(differences: Sequence[Difference]) -> Blame:
    return frozenset(
        each for cause in root_causes(differences) for delta in cause.deltas for each in _blamed_by(delta, cause)
    )
