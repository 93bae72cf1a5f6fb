"""What differs between two recorded programs: first in how they are called, and then in their bodies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeGuard

from ...hooks.jax.jax_patterns import CUSTOM_PARTITIONING
from ...keys.masking import is_same
from ...keys.record import Record
from ...keys.signature import Argument, Signature, dtype_of, is_scalar, labels, resizing, shape_of, shared_differences
from ...words import listing
from ..function_identity import body_of, display_source, library_call
from ..reasons import RETYPING, Delta, Difference, Reason, Value, What, in_program
from .constants import ChangedConstant, changed_constants, constant_delta, follows_from_types, has_values_of
from .operations import Edit, OperationComparison
from .outline import ADDRESS, Outline, Step, holds_pointer, without_numbers
from .signatures import compare_arguments, compare_placements, compare_results
from .stablehlo import RecordedProgram

_STEERING = (What.STATIC, What.SETTING, What.NOW_TRACED, What.NOW_STATIC)
"""The changes in a call that can lead tracing anywhere."""
_RESTRUCTURING = (
    *(What.ARGUMENT_ADDED, What.ARGUMENT_REMOVED, What.ARGUMENT_ORDER),
    *(What.ARGUMENT_SHARDING, What.RESULT_SHARDING, What.MESH),
)
"""Those that bring operations of their own, or take some away."""
_TRACED_BACK = 8


@functools.lru_cache(maxsize=4)  # One miss is compared with several relatives in turn.
def _outline(record: Record) -> Outline:
    return Outline(RecordedProgram(record))


def compare_programs(old: Record, new: Record) -> list[Difference]:
    """What differs between two programs whose digests differ. The cause comes first, and the list is never empty."""
    first, second = _outline(old), _outline(new)
    before, after = first.program, second.program
    changes = compare_arguments(_as_called(old, before, new), _as_called(new, after, old)) + _setting_changes(old, new)
    if before.is_known and after.is_known:
        if library_call(new.header) and all(map(_is_of_a_scalar, changes)):
            changes = compare_results(before.signature, after.signature) or changes
        changes += compare_placements(before.signature, after.signature) or _mesh_changes(before, after)
        bodies = _BodyComparison(old, first, new, second, [delta for change in changes for delta in change.deltas])
        changes += bodies.changes() + _pointer_changes(old, new, second, bodies.operations.pairs)
        unmoved = bodies.operations.pairs if bodies.operations.is_same_outline else []
        changes += _location_changes(old, first, new, second, unmoved)
        changes += _kernel_changes(old, new, second, bodies.operations.pairs, is_explained=bool(changes))
        changes = changes or _renamed_results(before, after) or _renumbered_helpers(before, after)
    return changes or [Difference("computation", "unknown", [Delta(What.MODULE)])]


def _is_of_a_scalar(change: Difference) -> bool:
    """Whether only a scalar's type changed, such as the one that `jnp.ones` fills its result with."""
    types = (str(kind) for each in change.deltas for kind in (each.before, each.after))
    return all(each.what is What.ARGUMENT_TYPE for each in change.deltas) and all(map(is_scalar, types))


def _as_called(record: Record, program: RecordedProgram, other: Record) -> Signature:
    """The call's signature, without the arguments that neither program uses: those cannot have changed the key."""
    given, others, statics = record.facts["arguments"], other.facts["arguments"], record.facts["statics"]
    arguments = program.arguments
    if given is not None and others is not None:
        used = {name for name, _, is_used in (*given, *others) if is_used}
        arguments = [Argument(name, kind) for name, kind, _ in given if name and name in used]
    return Signature(tuple(arguments), None if statics is None else tuple(statics.items()))


def _renamed_results(before: RecordedProgram, after: RecordedProgram) -> list[Difference]:
    # JAX hashes the names of results, though not those of arguments.
    pairs = zip(labels(before.results, "result"), labels(after.results, "result"), strict=False)
    return in_program("signature", [Delta(What.RESULT_NAME, None, a, b) for a, b in pairs if a != b])


def _renumbered_helpers(before: RecordedProgram, after: RecordedProgram) -> list[Difference]:
    """The first helper function whose number changed, for two programs with the same operations."""
    was, now = (
        [each.name.removeprefix("call @") for each in p.operations if each.name.startswith("call @")]
        for p in (before, after)
    )
    renamed = [
        (a, b)
        for a, b in zip(was, now, strict=False)
        if a != b and without_numbers(f"@{a}") == without_numbers(f"@{b}")
    ]
    return in_program("program", [Delta(What.HELPER_NUMBERS, None, *names) for names in renamed[:1]])


def _setting_changes(old: Record, new: Record) -> list[Difference]:
    changed = shared_differences(old.facts["settings"], new.facts["settings"])
    return in_program("program", [Delta(What.SETTING, *each) for each in changed])


def _mesh_changes(before: RecordedProgram, after: RecordedProgram) -> list[Difference]:
    if before.meshes == after.meshes or not (before.meshes and after.meshes):
        return []
    sharded = [label for label, each in zip(labels(after.arguments), after.arguments, strict=True) if each.sharding]
    return in_program("sharding", [Delta(What.MESH, listing(sharded, ", ") or None, before.meshes[0], after.meshes[0])])


def _pointer_changes(old: Record, new: Record, after: Outline, pairs: Sequence[tuple[Step, Step]]) -> list[Difference]:
    was_removed, is_removed = old.facts["pointers_removed"], new.facts["pointers_removed"]
    for was, now in (steps for steps in pairs if holds_pointer(steps[1].operation)):
        is_partitioning = CUSTOM_PARTITIONING in now.kind
        if is_partitioning and is_removed and not was_removed:
            return in_program("unstable-pointer", [Delta(What.POINTERS_REMOVED)])
        if ADDRESS.findall(was.operation.text) == ADDRESS.findall(now.operation.text):
            continue
        if not is_partitioning:
            return in_program("host-callback", [Delta(What.CALLBACK_ADDRESS, after=after.program.callback())])
        if not is_removed:
            return in_program("unstable-pointer", [Delta(What.PARTITIONING_ADDRESS, source=after.source(now))])
    return []


def _kernel_changes(
    old: Record, new: Record, after: Outline, pairs: Sequence[tuple[Step, Step]], *, is_explained: bool
) -> list[Difference]:
    """How Pallas kernels differ. `is_explained` if something else has changed, which may have led to that."""
    found: dict[What, dict[str | None, Delta]] = {}
    for was, now in (steps for steps in pairs if steps[0].operation.kernel != steps[1].operation.kernel):
        code = [
            record.facts.get("kernels", {}).get(step.operation.kernel or "")
            for record, step in ((old, was), (new, now))
        ]
        what = What.KERNEL if None in code else What.KERNEL_MOVED if code[0] == code[1] else What.KERNEL_CODE
        found.setdefault(what, {})[after.source(now)] = Delta(what, source=after.source(now))
    was_edited = body_of(old.header) != body_of(new.header) or any(
        shared_differences(old.facts.get("callees", {}), new.facts.get("callees", {}))
    )
    reasons: dict[What, tuple[Reason, bool]] = {
        What.KERNEL_CODE: ("program", is_explained and not was_edited),
        What.KERNEL: ("unknown", is_explained or What.KERNEL_CODE in found),
        What.KERNEL_MOVED: ("kernel-location", is_explained or len(found) > 1),
    }
    return [
        Difference("computation", reason, list(found[what].values()), side_effect)
        for what, (reason, side_effect) in reasons.items()
        if what in found
    ]


def _location_changes(
    old: Record, first: Outline, new: Record, second: Outline, pairs: Sequence[tuple[Step, Step]]
) -> list[Difference]:
    is_hashed, before, after = new.facts["locations_hashed"], first.program, second.program
    if old.facts["locations_hashed"] != is_hashed:
        return in_program("source-locations", [Delta(What.LOCATIONS_HASHED if is_hashed else What.LOCATIONS_UNHASHED)])
    for a, b in pairs if is_hashed else ():
        if before.locations(a.operation) != after.locations(b.operation):
            was, now = first.source(a), second.source(b)
            delta = Delta(What.MOVED, None, was, now) if was != now else Delta(What.CALLERS, after=now)
            return in_program("source-locations", [delta])
    return []


def _is_count(value: Value) -> TypeGuard[str]:
    return isinstance(value, str) and value.isdecimal() and len(value) < 19


def _long_axes(kind: str) -> int:
    return sum(length > 1 for length in shape_of(kind))


def _listed(reason: Reason, deltas: Sequence[Delta], side_effect: bool = False) -> list[Difference]:
    # One edit may move operations on many lines, but each line's constant is a change of its own.
    weight = len({delta.source for delta in deltas}) if reason == "constant" else 1
    return [Difference("computation", reason, deltas, side_effect, weight)] if deltas else []


class _BodyComparison:
    """Tells what changed in a body by itself from what only follows from `calling`, the changes in the call.

    A new length brings broadcasts, reshapes, numbers made of it, and more operations of the same kinds. A new dtype
    brings conversions and rounded constants. Arrays that came or went, a new rank or a new sharding bring or take
    operations. A static argument or a setting accounts for all that changed in an unedited body, and editing a
    function of the user's that it calls counts as editing it.
    """

    def __init__(self, old: Record, before: Outline, new: Record, after: Outline, calling: Sequence[Delta]) -> None:
        self._old, self._before, self._new, self._after = old, before, new, after
        self._whats = {delta.what for delta in calling}
        self._steering = [delta for delta in calling if delta.what in _STEERING]
        retyped = [(str(delta.before), str(delta.after)) for delta in calling if delta.what in RETYPING]
        dtypes, self._lengths = {(dtype_of(a), dtype_of(b)) for a, b in retyped}, resizing(retyped)
        self._is_recast = any(("f" in a) != ("f" in b) for a, b in dtypes)
        # There is nothing to sum over an axis of one.
        has_other_axes = any(_long_axes(a) != _long_axes(b) or len(shape_of(a)) != len(shape_of(b)) for a, b in retyped)
        self._is_restructured = has_other_axes or not self._whats.isdisjoint(_RESTRUCTURING)
        is_rearranged = self._is_restructured or What.ARGUMENT_WEAKNESS in self._whats or any(a != b for a, b in dtypes)
        self.operations = OperationComparison(before, after, self._lengths, is_rearranged=is_rearranged)
        self._is_retyped = is_rearranged or bool(retyped or self.operations.precisions)
        self._is_same_source = bool(new.facts["sources"]) and old.facts["sources"] == new.facts["sources"]
        self._precisions = self._precision_changes(dtypes)
        self._closure = self._value_changes(What.CLOSURE, old.facts.get("closure", {}), new.facts.get("closure", {}))
        if not self._is_restructured:
            self._closure += self._value_changes(What.FIELD, old.facts.get("fields", {}), new.facts.get("fields", {}))

    def _was_edited(self, before: Sequence[Step] = (), after: Sequence[Step] = ()) -> bool:
        """Whether the function itself was edited, or one of the user's that made those steps."""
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
        """The first new precision. A layer's `dtype` reaches many operations, as does an argument's that promotes."""
        if What.ARGUMENT_WEAKNESS in self._whats:
            return []
        may_promote = any(old != new for old, new in called_with)
        for (old, new), step in self.operations.precisions.items():
            if (old, new) not in called_with and not (may_promote and new in ("f32", "f64")):
                return [Delta(What.PRECISION, None, old, new, self._after.source(step))]
        return []

    def _value_changes(self, what: What, before: dict[str, str], after: dict[str, str]) -> list[Delta]:
        # A batch size that it both reads and is called with is one change.
        lengths = {(str(a), str(b)) for a, b in self._lengths}
        changed = shared_differences(before, after)
        return [Delta(what, name, a, b) for name, a, b in changed if not is_same(a, b) and (a, b) not in lengths]

    def _is_own_edit(self, edit: Edit) -> bool:
        is_edited = self._was_edited(edit.before, edit.after)
        if self._steering or self._is_recast:
            return is_edited
        lost, gained = self.operations.novelty(edit)
        if self._is_restructured:
            is_more = What.ARGUMENT_ADDED in self._whats and not edit.before and not gained
            is_less = What.ARGUMENT_REMOVED in self._whats and not edit.after and not lost
            return edit.is_sure or (lost and gained) or (is_edited and not (is_more or is_less))
        if not self._is_retyped or edit.is_sure or lost or gained or self.operations.has_new_number(edit):
            return True
        # A longer axis makes more of the same, as in a Python loop over it or an associative scan.
        is_arranging = all(step.is_arranging for step in (*edit.before, *edit.after))
        return (is_edited or bool(self._closure)) and not is_arranging

    def _is_own_constant(self, changed: ChangedConstant, lengths: set[tuple[int, int]], is_reshaped: bool) -> bool:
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

    def _are_of_one_place(self, pair: tuple[Step, Step]) -> bool:
        """Not if they come from two functions of a library, and only look alike, as an optimizer's products do."""
        if pair[0].constants == pair[1].constants:
            return True
        was, now = self._before.frames_in_libraries(pair[0]), self._after.frames_in_libraries(pair[1])
        return not (was and now) or (was[0].file, was[0].function) == (now[0].file, now[0].function)

    def _resized_closures(self) -> list[Delta]:
        # Recent JAX passes large closed-over arrays as arguments with no name.
        records = self._old, self._new
        before, after = ([kind for name, kind, _ in each.facts["arguments"] or () if name == ""] for each in records)
        pairs = zip(before, after, strict=True) if len(before) == len(after) else ()
        return [Delta(What.CLOSURE_TYPE, None, a, b) for a, b in pairs if a != b]

    def _constants(self, changed: Sequence[ChangedConstant]) -> list[Delta]:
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
            deltas[0]._replace(what=What.OPERATION_ORDER if may_be_a_set else What.OPERATION_FROM_SAME_SOURCE),
            *deltas[1:],
        ]

    def changes(self) -> list[Difference]:
        pairs, edits = self.operations.pairs, self.operations.edits()
        changed = changed_constants([*filter(self._are_of_one_place, pairs)] if edits else pairs)
        if changed and not edits and self._is_same_source and not self._closure and self.operations.is_reordered:
            edits, changed = [next(Edit([a], [b]) for a, b in pairs if a.constants != b.constants)], []
        inner = {types for a, b in pairs if a.text != b.text for types in zip(a.types, b.types, strict=False)}
        is_reshaped = self._is_retyped or any(a != b for a, b in inner)
        lengths = self._lengths | resizing(inner)
        own = [each for each in changed if self._is_own_constant(each, lengths, is_reshaped)]
        constants = self._resized_closures() + self._constants(own)
        is_resized = any(delta.what in (What.CLOSURE_TYPE, What.CONSTANT_TYPE) for delta in constants)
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
