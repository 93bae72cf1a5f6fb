"""What differs between two recorded programs, starting from how they are called."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from ...hooks.jax.spellings import CUSTOM_PARTITIONING
from ...keys.record import Record
from ...words import listing
from ..changes import Delta, Difference, Reason, in_program
from ..identity import library_call
from ..stablehlo import Program, Slot, labels
from .bodies import Bodies
from .outline import ADDRESS, Outline, Step, holds_pointer, without_numbers
from .signatures import Types, pair, result_changes, signature_changes, types_by_name


@functools.lru_cache(maxsize=4)
def _outline(record: Record) -> Outline:
    """One miss is compared with several relatives in turn."""
    return Outline(Program(record))


def compare_programs(old: Record, new: Record) -> list[Difference]:
    """Call this only if the computations' digests differ. The cause comes first, and the list is never empty."""
    first, second = _outline(old), _outline(new)
    before, after = first.program, second.program
    changes = _call_changes(old, before, new, after)
    if before.is_known and after.is_known:
        if library_call(new.header) and all(map(_is_of_a_scalar, changes)):
            changes = result_changes(before.results, after.results) or changes
        changes += _placement(before, after) or _mesh_changes(before, after)
        bodies = Bodies(old, first, new, second, [delta for change in changes for delta in change.deltas])
        changes += bodies.changes() + _pointer_changes(old, new, second, bodies.operations.pairs)
        unmoved = bodies.operations.pairs if bodies.operations.is_same_outline else []
        changes += _location_changes(old, first, new, second, unmoved)
        changes = changes or _renamed_results(before, after) or _renumbered_helpers(before, after)
    return changes or [Difference("computation", "unknown", [Delta("module")])]


def _is_of_a_scalar(change: Difference) -> bool:
    """Such as the one that `jnp.ones` fills its result with."""
    return all(each.what == "argument-type" and f"{each.before}{each.after}".count("[]") == 2 for each in change.deltas)


def _argument_types(old: Record, before: Program, new: Record, after: Program) -> tuple[Types, Types]:
    """An argument that neither program uses cannot have changed the key."""
    was, now = old.facts["arguments"], new.facts["arguments"]
    if was is None or now is None:
        return types_by_name(before.arguments), types_by_name(after.arguments)
    listed = was, now
    used = {name for arguments in listed for name, _, is_used in arguments if is_used}
    first, second = ({name: kind for name, kind, _ in arguments if name and name in used} for arguments in listed)
    return first, second


def _call_changes(old: Record, before: Program, new: Record, after: Program) -> list[Difference]:
    was, now = _argument_types(old, before, new, after)
    statics = _static_changes(old, new)
    traced = [delta for delta in statics if delta.after is None and delta.name in now.keys() - was.keys()]
    fixed = [delta for delta in statics if delta.before is None and delta.name in was.keys() - now.keys()]
    moved = {delta.name for delta in traced + fixed}
    changes = in_program(
        "signature",
        [Delta("now-traced", delta.name) for delta in traced] + [Delta("now-static", delta.name) for delta in fixed],
    )
    changes += signature_changes(*({name: types[name] for name in types if name not in moved} for types in (was, now)))
    changes += in_program("constant", [delta for delta in statics if delta.name not in moved])
    return changes + _setting_changes(old, new)


def _renamed_results(before: Program, after: Program) -> list[Difference]:
    """JAX hashes the names of results, though not those of arguments."""
    pairs = zip(labels(before.results, "result"), labels(after.results, "result"), strict=False)
    return in_program("signature", [Delta("result-name", None, a, b) for a, b in pairs if a != b])


def _renumbered_helpers(before: Program, after: Program) -> list[Difference]:
    """Call this only if each call comes to the same operations."""
    was, now = (
        [each.name.removeprefix("call @") for each in p.operations if each.name.startswith("call @")]
        for p in (before, after)
    )
    renamed = [
        (a, b)
        for a, b in zip(was, now, strict=False)
        if a != b and without_numbers(f"@{a}") == without_numbers(f"@{b}")
    ]
    return in_program("program", [Delta("helper-numbers", None, *names) for names in renamed[:1]])


def _static_changes(old: Record, new: Record) -> list[Delta]:
    before, after = old.facts["statics"], new.facts["statics"]
    if before is None or after is None:
        return []
    changed = [name for name in {**before, **after} if before.get(name) != after.get(name)]
    return [Delta("static", name, before.get(name), after.get(name)) for name in changed]


def _setting_changes(old: Record, new: Record) -> list[Difference]:
    before, after = old.facts["settings"], new.facts["settings"]
    changed = [name for name, value in after.items() if before.get(name, value) != value]
    return in_program("program", [Delta("setting", name, before[name], after[name]) for name in changed])


def _matched(before: Sequence[Slot], after: Sequence[Slot], noun: str) -> Iterator[tuple[str, Slot, Slot]]:
    was, now = (dict(zip(labels(slots, noun), slots, strict=True)) for slots in (before, after))
    for old, new in pair(types_by_name(before, noun), types_by_name(after, noun)).pairs:
        yield new, was[old], now[new]


def placement_changes(before: Sequence[Slot], after: Sequence[Slot], results: Sequence[Delta] = ()) -> list[Difference]:
    matched, shardings = list(_matched(before, after, "argument")), list[Delta]()
    for name, a, b in matched:
        if a.sharding is None and b.sharding and (a.committed, b.committed) == (False, True):
            shardings.append(Delta("committed", name, None, b.sharding))
        elif b.sharding is None and a.sharding and (a.committed, b.committed) == (True, False):
            shardings.append(Delta("uncommitted", name, a.sharding, None))
        elif a.sharding != b.sharding:
            shardings.append(Delta("argument-sharding", name, a.sharding, b.sharding))
    donations = [
        Delta("donated" if b.donated else "undonated", name) for name, a, b in matched if a.donated != b.donated
    ]
    found: dict[Reason, list[Delta]] = {"sharding": [*shardings, *results], "donation": donations}
    # One `device_put` or `donate_argnums` reaches every array of a tree.
    return [Difference("computation", reason, deltas) for reason, deltas in found.items() if deltas]


def _placement(before: Program, after: Program) -> list[Difference]:
    results = _matched(before.results, after.results, "result")
    resharded = [
        Delta("result-sharding", name, a.sharding, b.sharding) for name, a, b in results if a.sharding != b.sharding
    ]
    return placement_changes(before.arguments, after.arguments, resharded)


def _mesh_changes(before: Program, after: Program) -> list[Difference]:
    if before.meshes == after.meshes or not (before.meshes and after.meshes):
        return []
    sharded = [label for label, slot in zip(labels(after.arguments), after.arguments, strict=True) if slot.sharding]
    return in_program("sharding", [Delta("mesh", listing(sharded, ", ") or None, before.meshes[0], after.meshes[0])])


def _pointer_changes(old: Record, new: Record, after: Outline, pairs: Sequence[tuple[Step, Step]]) -> list[Difference]:
    was_removed, is_removed = old.facts["pointers_removed"], new.facts["pointers_removed"]
    for was, now in (steps for steps in pairs if holds_pointer(steps[1].operation)):
        is_partitioning = CUSTOM_PARTITIONING in now.kind
        if is_partitioning and is_removed and not was_removed:
            return in_program("unstable-pointer", [Delta("pointers-removed")])
        if ADDRESS.findall(was.operation.text) == ADDRESS.findall(now.operation.text):
            continue
        if not is_partitioning:
            return in_program("host-callback", [Delta("callback-address", after=after.program.callback())])
        if not is_removed:
            return in_program("unstable-pointer", [Delta("partitioning-address", source=after.source(now))])
    return []


def _location_changes(
    old: Record, first: Outline, new: Record, second: Outline, pairs: Sequence[tuple[Step, Step]]
) -> list[Difference]:
    is_hashed, before, after = new.facts["locations_hashed"], first.program, second.program
    if old.facts["locations_hashed"] != is_hashed:
        return in_program("source-locations", [Delta("locations-hashed" if is_hashed else "locations-unhashed")])
    for a, b in pairs if is_hashed else ():
        if before.locations(a.operation) != after.locations(b.operation):
            was, now = first.source(a), second.source(b)
            return in_program("source-locations", [Delta("moved" if was != now else "callers", None, was, now)])
    return []
