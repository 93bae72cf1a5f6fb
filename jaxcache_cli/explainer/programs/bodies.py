"""Tells what changed in a program's body by itself from what only follows from how it is called."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from ...keys.masking import is_same
from ...keys.record import Record
from ..changes import RETYPING, Delta, Difference, Reason, Value, What, in_program
from ..identity import body_of, display_source, library_call
from .constants import Changed, changed_constants, constant_delta, follows_from_types, has_values_of
from .operations import Edit, Operations
from .outline import Outline, Step
from .signatures import dtype_of, resizing, shape_of

_STEERING: tuple[What, ...] = ("static", "setting", "now-traced", "now-static")
"""These can lead tracing anywhere."""
_RESTRUCTURING: tuple[What, ...] = (
    *("argument-added", "argument-removed", "argument-order"),
    *("argument-sharding", "result-sharding", "mesh"),
)
"""These bring operations of their own, or take some away."""
_TRACED_BACK = 8


def _is_count(value: Value) -> TypeGuard[str]:
    return isinstance(value, str) and value.isdecimal() and len(value) < 19


def _long_axes(kind: str) -> int:
    return sum(length > 1 for length in shape_of(kind))


def _listed(reason: Reason, deltas: Sequence[Delta], side_effect: bool = False) -> list[Difference]:
    """One edit may move operations on many lines, but each line's constant is a change of its own."""
    weight = len({delta.source for delta in deltas}) if reason == "constant" else 1
    return [Difference("computation", reason, deltas, side_effect, weight)] if deltas else []


class Bodies:
    def __init__(self, old: Record, before: Outline, new: Record, after: Outline, calling: Sequence[Delta]) -> None:
        """`calling` is what differs in how the two are called."""
        self._old, self._before, self._new, self._after = old, before, new, after
        self._whats = {delta.what for delta in calling}
        self._steering = [delta for delta in calling if delta.what in _STEERING]
        retyped = [(str(delta.before), str(delta.after)) for delta in calling if delta.what in RETYPING]
        dtypes, self._lengths = {(dtype_of(a), dtype_of(b)) for a, b in retyped}, resizing(retyped)
        self._is_recast = any(("f" in a) != ("f" in b) for a, b in dtypes)
        # There is nothing to sum over an axis of one.
        has_other_axes = any(_long_axes(a) != _long_axes(b) or len(shape_of(a)) != len(shape_of(b)) for a, b in retyped)
        self._is_restructured = has_other_axes or not self._whats.isdisjoint(_RESTRUCTURING)
        is_rearranged = self._is_restructured or "argument-weakness" in self._whats or any(a != b for a, b in dtypes)
        self.operations = Operations(before, after, self._lengths, is_rearranged=is_rearranged)
        self._is_retyped = is_rearranged or bool(retyped or self.operations.precisions)
        self._is_same_source = bool(new.facts["sources"]) and old.facts["sources"] == new.facts["sources"]
        self._precisions = self._precision_changes(dtypes)
        self._closure = self._value_changes("closure", old.facts.get("closure", {}), new.facts.get("closure", {}))
        if not self._is_restructured:
            self._closure += self._value_changes("field", old.facts.get("fields", {}), new.facts.get("fields", {}))

    def _was_edited(self, before: Sequence[Step] = (), after: Sequence[Step] = ()) -> bool:
        """The function itself, or one of the user's that made those steps."""
        if body_of(self._old.header) != body_of(self._new.header):
            return True
        if self._is_same_source:
            return False
        homes = {*map(self._before.home, before[:_TRACED_BACK]), *map(self._after.home, after[:_TRACED_BACK])}
        was, now = (record.facts.get("bodies") for record in (self._old, self._new))
        return bool(was and now) and any(
            len({bodies.get(file, {}).get(name) for bodies in (was or {}, now or {})} - {None}) > 1
            for file, name in filter(None, homes)
        )

    def _precision_changes(self, called_with: set[tuple[str, str]]) -> list[Delta]:
        """A layer's `dtype` reaches many operations, and is one change. So does an argument's, which may promote."""
        if "argument-weakness" in self._whats:
            return []
        may_promote = any(old != new for old, new in called_with)
        for (old, new), step in self.operations.precisions.items():
            if (old, new) not in called_with and not (may_promote and new in ("f32", "f64")):
                return [Delta("precision", None, old, new, self._after.source(step))]
        return []

    def _value_changes(self, what: What, before: dict[str, str], after: dict[str, str]) -> list[Delta]:
        """A batch size that it both reads and is called with is one change."""
        named = {(str(a), str(b)) for a, b in self._lengths}
        changed = ((name, before[name], now) for name, now in after.items() if not is_same(before.get(name, now), now))
        return [Delta(what, *change) for change in changed if change[1:] not in named]

    def _is_own_edit(self, edit: Edit) -> bool:
        is_edited = self._was_edited(edit.before, edit.after)
        if self._steering or self._is_recast:
            return is_edited
        lost, gained = self.operations.novelty(edit)
        if self._is_restructured:
            is_more = "argument-added" in self._whats and not edit.before and not gained
            is_less = "argument-removed" in self._whats and not edit.after and not lost
            return edit.is_sure or (lost and gained) or (is_edited and not (is_more or is_less))
        if not self._is_retyped or edit.is_sure or lost or gained or self.operations.has_new_number(edit):
            return True
        # A longer axis makes more of the same, as in a Python loop over it or an associative scan.
        is_arranging = all(step.is_arranging for step in (*edit.before, *edit.after))
        return (is_edited or bool(self._closure)) and not is_arranging

    def _is_own_constant(self, changed: Changed, lengths: set[tuple[int, int]], is_reshaped: bool) -> bool:
        if any(has_values_of(changed, delta) for delta in self._steering):
            return False
        if any(has_values_of(changed, delta) for delta in self._closure):
            return True
        is_edited = self._was_edited(after=changed.uses)
        if self._steering and not (is_edited or changed.new.name):
            # What a static count leads to can be told, as long as it leaves the operations alone.
            counts = [(int(a), int(b)) for _, _, a, b, *_ in self._steering if _is_count(a) and _is_count(b)]
            is_known = len(counts) == len(self._steering) and self.operations.is_same_outline
            return is_known and not follows_from_types(changed, lengths | set(counts), is_edited=False)
        if not self._is_retyped and changed.old.type != changed.new.type and not changed.new.is_scalar:
            return True
        return not (is_reshaped and follows_from_types(changed, lengths, is_edited=is_edited))

    def _resized_closures(self) -> list[Delta]:
        """Recent JAX passes large closed-over arrays as arguments with no name."""
        records = self._old, self._new
        before, after = ([kind for name, kind, _ in each.facts["arguments"] or () if name == ""] for each in records)
        pairs = zip(before, after, strict=True) if len(before) == len(after) else ()
        return [Delta("closure-type", None, a, b) for a, b in pairs if a != b]

    def _constants(self, changed: Sequence[Changed]) -> list[Delta]:
        caller = display_source(self._new.header) if library_call(self._new.header) else None
        deltas = []
        for each in changed:
            names = [delta.name for delta in self._closure if has_values_of(each, delta)]
            deltas.append(constant_delta(each, self._after, caller, names[0] if len(names) == 1 else None))
        # Mixed precision has one number in two dtypes.
        distinct = {delta._replace(name=None) if delta.before else index: delta for index, delta in enumerate(deltas)}
        return sorted(distinct.values(), key=lambda delta: delta.variable is None)

    def _with_hint(self, deltas: list[Delta]) -> list[Delta]:
        if not deltas or not self._is_same_source or self._closure or self._steering or self._is_retyped:
            return deltas
        seeds = {record.facts.get("hash_seed") for record in (self._old, self._new)}
        is_same_process = self._old.header["seen"]["process"] == self._new.header["seen"]["process"]
        may_be_a_set = not is_same_process and (len(seeds) > 1 or None in seeds) and self.operations.is_reordered
        return [
            deltas[0]._replace(what="operation-order" if may_be_a_set else "operation-from-same-source"),
            *deltas[1:],
        ]

    def changes(self) -> list[Difference]:
        pairs, edits = self.operations.pairs, self.operations.edits()
        changed = changed_constants(pairs)
        if changed and not edits and self._is_same_source and not self._closure and self.operations.is_reordered:
            edits, changed = [next(Edit([a], [b]) for a, b in pairs if a.constants != b.constants)], []
        inner = {types for a, b in pairs if a.text != b.text for types in zip(a.types, b.types, strict=False)}
        is_reshaped = self._is_retyped or any(a != b for a, b in inner)
        lengths = self._lengths | resizing(inner)
        own = [each for each in changed if self._is_own_constant(each, lengths, is_reshaped)]
        constants = self._resized_closures() + self._constants(own)
        is_resized = any(delta.what in ("closure-type", "constant-type") for delta in constants)
        own_edits = [] if is_resized and self.operations.is_same_outline else list(filter(self._is_own_edit, edits))
        found = _listed("program", self._with_hint(self.operations.deltas(own_edits))) + _listed("constant", constants)
        following = _listed("program", [] if own_edits else self.operations.deltas(edits[:1]), side_effect=True)
        following += _listed("constant", [] if own else self._constants(changed), side_effect=True)
        is_steered = bool(self._steering) and not self._was_edited()
        (following if is_steered else found).extend(_listed("program", self._precisions, is_steered))
        named = {delta.variable for delta in constants}
        if (closure := [delta for delta in self._closure if delta.name not in named]) and (found or edits):
            # It is what changed those, and so no change beside them.
            [cause] = in_program("program" if own_edits or self._precisions else "constant", closure)
            found.insert(0, replace(cause, weight=max(len(closure) - sum(each.weight for each in found), 0)))
        return found + following
