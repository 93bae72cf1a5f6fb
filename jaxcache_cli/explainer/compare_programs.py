"""What differs between two recorded programs, starting from how they are called."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from ..keys.fields import WEAK
from ..keys.record import Record
from ..words import listing
from .changes import Delta, Difference, What, in_program
from .compare_operations import body_changes, constants_beside_shapes, invisible_changes
from .identity import body_of, library_call
from .stablehlo import Program, Slot, labels


def compare_programs(old: Record, new: Record) -> list[Difference]:
    """Call this only if the computations' digests differ. The cause comes first, and the list is never empty."""
    before, after = Program(old), Program(new)
    changes = signature_changes(*_argument_types(old, before, new, after))
    resizing = _resizing(*_argument_types(old, before, new, after)) if changes else None
    changes += _static_changes(old, new) + _setting_changes(old, new)
    if before.is_known and after.is_known:
        if not changes and library_call(new.header):
            changes += _result_changes(before, after)
        was_edited = body_of(old.header) != body_of(new.header)
        is_explained = bool(changes) and not was_edited
        placement = placement_changes(before.arguments, after.arguments, before.results, after.results)
        placement = placement or _mesh_changes(before, after)
        changes += placement
        beside_shapes = None if resizing is None else constants_beside_shapes(before, after, resizing)
        changes += [] if beside_shapes is None else beside_shapes + invisible_changes(old, before, new, after)
        for change in body_changes(old, before, new, after) if beside_shapes is None else ():
            # Donation leaves the body alone. Shardings leave its constants alone.
            resharded = change.reason == "program" and any(other.reason == "sharding" for other in placement)
            changes.append(replace(change, side_effect=is_explained or resharded))
        changes = changes or _renamed_results(before, after)
    return changes or [Difference("computation", "unknown", [Delta("module")])]


def _argument_types(old: Record, before: Program, new: Record, after: Program) -> tuple[dict[str, str], dict[str, str]]:
    """Type by name. An argument that neither program uses cannot have changed the key."""
    was, now = old.facts["arguments"], new.facts["arguments"]
    if was is None or now is None:
        return types_by_name(before.arguments), types_by_name(after.arguments)
    listed = was, now
    used = {name for arguments in listed for name, _, is_used in arguments if is_used}
    first, second = ({name: kind for name, kind, _ in arguments if name and name in used} for arguments in listed)
    return first, second


def types_by_name(slots: Sequence[Slot]) -> dict[str, str]:
    return {label: slot.type for label, slot in zip(labels(slots), slots, strict=True)}


def _distance(old_type: str, new_type: str) -> float:
    """One change, and a little more for each dimension, so that f32[64,256] is nearer f32[64,128] than f32[4,16]."""
    parts = zip_longest(re.findall(r"\w+", old_type), re.findall(r"\w+", new_type))
    return 1 + (sum(a != b for a, b in parts) - 1) / 100


def _type_change(name: str, old_type: str, new_type: str) -> Delta:
    is_as_weak = old_type.startswith(WEAK) == new_type.startswith(WEAK)
    return Delta("argument-type" if is_as_weak else "argument-weakness", name, old_type, new_type)


def signature_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Difference]:
    if list(before.values()) == list(after.values()):
        return []  # Names are not hashed.
    if len(before) == len(after) and not before.keys() & after.keys():
        before = dict(zip(after, before.values(), strict=True))
    changed = [name for name in after if before.get(name, after[name]) != after[name]]
    added, removed = [name for name in after if name not in before], [name for name in before if name not in after]
    deltas = [_type_change(name, before[name], after[name]) for name in changed]
    deltas += [Delta("argument-added", name, None, after[name]) for name in added]
    deltas += [Delta("argument-removed", name, before[name], None) for name in removed]
    weight = max(1, sum(_distance(before[name], after[name]) for name in changed) + len(added) + len(removed))
    return [Difference("computation", "signature", deltas or [Delta("argument-order")], weight=weight)]


def _result_changes(before: Program, after: Program) -> list[Difference]:
    """An operation like `jnp.ones` takes its shape from no argument."""
    names = labels(after.results, "result") if len(after.results) > 1 else ["its result"]
    results = zip(names, before.results, after.results, strict=False)
    changed = [(name, a.type, b.type) for name, a, b in results if a.type != b.type]
    found = in_program("signature", [Delta("result-type", name, a, b) for name, a, b in changed])
    return [replace(change, weight=sum(_distance(a, b) for _, a, b in changed)) for change in found]


def _renamed_results(before: Program, after: Program) -> list[Difference]:
    """JAX hashes the names of results, though not those of arguments."""
    pairs = zip(labels(before.results, "result"), labels(after.results, "result"), strict=False)
    return in_program("signature", [Delta("result-name", None, a, b) for a, b in pairs if a != b])


def _static_changes(old: Record, new: Record) -> list[Difference]:
    before, after = old.facts["statics"], new.facts["statics"]
    if before is None or after is None:
        return []
    changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return in_program("constant", [Delta("static", name, before.get(name), after.get(name)) for name in changed])


def _setting_changes(old: Record, new: Record) -> list[Difference]:
    before, after = old.facts["settings"], new.facts["settings"]
    changed = [name for name, value in after.items() if before.get(name, value) != value]
    return in_program("program", [Delta("setting", name, before[name], after[name]) for name in changed])


def _resizing(before: Mapping[str, str], after: Mapping[str, str]) -> set[tuple[int, int]]:
    """Each dimension that changed, before and after."""
    shapes = (
        [map(int, re.findall(r"\d+", types[name].partition("[")[2])) for types in (before, after)]
        for name in before.keys() & after.keys()
    )
    return {(a, b) for old, new in shapes for a, b in zip(old, new, strict=False) if a != b}


def _matched(before: Sequence[Slot], after: Sequence[Slot], noun: str) -> Iterator[tuple[str, Slot, Slot]]:
    earlier = dict(zip(labels(before, noun), before, strict=True))
    for index, (label, slot) in enumerate(zip(labels(after, noun), after, strict=True)):
        if label in earlier or len(before) == len(after):
            yield label, earlier.get(label) or before[index], slot


def placement_changes(
    arguments_before: Sequence[Slot], arguments: Sequence[Slot], results_before: Sequence[Slot], results: Sequence[Slot]
) -> list[Difference]:
    matched = list(_matched(arguments_before, arguments, "argument"))
    sides: dict[What, Iterable[tuple[str, Slot, Slot]]] = {
        "argument-sharding": matched,
        "result-sharding": _matched(results_before, results, "result"),
    }
    shardings = [
        Delta(what, label, a.sharding, b.sharding)
        for what, pairs in sides.items()
        for label, a, b in pairs
        if a.sharding != b.sharding
    ]
    donations = [
        Delta("donated" if b.donated else "undonated", name) for name, a, b in matched if a.donated != b.donated
    ]
    return in_program("sharding", shardings) + in_program("donation", donations)


def _mesh_changes(before: Program, after: Program) -> list[Difference]:
    if before.meshes == after.meshes or not (before.meshes and after.meshes):
        return []
    sharded = [label for label, slot in zip(labels(after.arguments), after.arguments, strict=True) if slot.sharding]
    return in_program("sharding", [Delta("mesh", listing(sharded, ", ") or None, before.meshes[0], after.meshes[0])])
