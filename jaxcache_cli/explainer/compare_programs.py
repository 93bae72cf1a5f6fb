"""What differs between two recorded programs, starting from how they are called."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from ..keys.record import Record
from ..words import listing
from .changes import Change, program_change
from .compare_operations import body_changes, constants_beside_shapes, invisible_changes
from .stablehlo import Program, Slot, labels


def compare_programs(old: Record, new: Record) -> list[Change]:
    """Call this only if the computations' digests differ. The cause comes first, and the list is never empty."""
    before, after = Program(old), Program(new)
    changes = signature_changes(*_argument_types(old, before, new, after))
    resizing = _resizing(*_argument_types(old, before, new, after)) if changes else None
    changes += _static_changes(old, new) + _setting_changes(old, new)
    if before.is_known and after.is_known:
        if not changes and (new.header["function"] or {}).get("kind") == "library":
            changes += _result_changes(before, after)
        was_edited = (old.header["function"] or {}).get("body") != (new.header["function"] or {}).get("body")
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
    return changes or [Change("computation", "unknown", "the module changed, but the records do not show where")]


def _argument_types(old: Record, before: Program, new: Record, after: Program) -> tuple[dict[str, str], dict[str, str]]:
    """Type by name. An argument that neither program uses cannot have changed the key."""
    listed = old.facts["arguments"], new.facts["arguments"]
    if None in listed:
        return types_by_name(before.arguments), types_by_name(after.arguments)
    used = {name for arguments in listed for name, _, is_used in arguments if is_used and name}
    first, second = ({name: kind for name, kind, _ in arguments if name in used} for arguments in listed)
    return first, second


def types_by_name(slots: Sequence[Slot]) -> dict[str, str]:
    return {label: slot.type for label, slot in zip(labels(slots), slots, strict=True)}


def _distance(old_type: str, new_type: str) -> float:
    """One change, and a little more for each dimension, so that f32[64,256] is nearer f32[64,128] than f32[4,16]."""
    parts = zip_longest(re.findall(r"\w+", old_type), re.findall(r"\w+", new_type))
    return 1 + (sum(a != b for a, b in parts) - 1) / 100


def signature_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    if list(before.values()) == list(after.values()):
        return []  # Names are not hashed.
    if len(before) == len(after) and not before.keys() & after.keys():
        before = dict(zip(after, before.values(), strict=True))
    changed = [name for name in after if before.get(name, after[name]) != after[name]]
    items = [f"{name} changed from {before[name]} to {after[name]}" for name in changed[:2]]
    if len(changed) > 2:
        items.append(f"{len(changed) - 2} more changed too")
    added, removed = [name for name in after if name not in before], [name for name in before if name not in after]
    if added:
        items.append(f"it now takes {listing([f'{name} ({after[name]})' for name in added], ', ', 2)}")
    if removed:
        items.append(f"it no longer takes {listing(removed, ', ', 2)}")
    if not items:
        items.append("its arguments come in another order, as happens when one is passed by keyword")
    remedy = None
    if any(("weak" in before[name]) != ("weak" in after[name]) for name in changed):
        remedy = "A Python scalar has a weak type and an array does not: always pass the same kind."
    weight = max(1, sum(_distance(before[name], after[name]) for name in changed) + len(added) + len(removed))
    return [Change("computation", "signature", "; ".join(items), remedy, weight=weight)]


def _result_changes(before: Program, after: Program) -> list[Change]:
    """An operation like `jnp.ones` takes its shape from no argument."""
    names = labels(after.results, "result") if len(after.results) > 1 else ["its result"]
    results = zip(names, before.results, after.results, strict=False)
    changed = [(name, a.type, b.type) for name, a, b in results if a.type != b.type]
    found = program_change("signature", [f"{name} changed from {a} to {b}" for name, a, b in changed])
    return [replace(change, weight=sum(_distance(a, b) for _, a, b in changed)) for change in found]


def _renamed_results(before: Program, after: Program) -> list[Change]:
    """JAX hashes the names of results, though not those of arguments."""
    pairs = zip(labels(before.results, "result"), labels(after.results, "result"), strict=False)
    return program_change("signature", [f"{a} is now returned as {b}" for a, b in pairs if a != b])


def _static_changes(old: Record, new: Record) -> list[Change]:
    before, after = old.facts["statics"], new.facts["statics"]
    if before is None or after is None:
        return []
    items = [
        f"the static argument {name} changed from {before.get(name, 'its default')} to {after.get(name, 'its default')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
    return program_change("constant", items, "Each value of a static argument is compiled separately.")


def _setting_changes(old: Record, new: Record) -> list[Change]:
    before, after = old.facts["settings"], new.facts["settings"]
    changed = [name for name, value in after.items() if before.get(name, value) != value]
    return program_change("program", [f"{name} changed from {before[name]} to {after[name]}" for name in changed])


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
) -> list[Change]:
    matched = list(_matched(arguments_before, arguments, "argument"))
    shardings = [
        f"the sharding of {'the ' if noun else ''}{label} changed from {a.sharding or 'none'} to {b.sharding or 'none'}"
        for noun, pairs in (("", matched), ("result", _matched(results_before, results, "result")))
        for label, a, b in pairs
        if a.sharding != b.sharding
    ]
    donations = [
        f"{label} is {'now' if b.donated else 'no longer'} donated" for label, a, b in matched if a.donated != b.donated
    ]
    return program_change("sharding", shardings) + program_change("donation", donations)


def _mesh_changes(before: Program, after: Program) -> list[Change]:
    if before.meshes == after.meshes or not (before.meshes and after.meshes):
        return []
    sharded = [label for label, slot in zip(labels(after.arguments), after.arguments, strict=True) if slot.sharding]
    owner = f" of {listing(sharded, ', ')}" if sharded else ""
    return program_change("sharding", [f"the mesh{owner} changed from ({before.meshes[0]}) to ({after.meshes[0]})"])
