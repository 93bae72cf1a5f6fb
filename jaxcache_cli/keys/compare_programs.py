"""What differs between two recorded programs, in the user's terms."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from .change import Change, clipped, listing
from .program import CUSTOM_PARTITIONING, Constant, Operation, Program, Slot, short_type, short_values
from .record import Record

_SHOWN_VALUES = 8
_POINTER = re.compile(r'backend_config = "[^"]*"')
_TENSOR = re.compile(r"tensor<(?:[^<>]|<[^<>]*>)*>")
_PASS_AS_ARGUMENT = "If it changes often, pass it as an ordinary argument."


def _change(reason: str, items: Sequence[str], remedy: str | None = None) -> list[Change]:
    return [Change("computation", reason, listing(items), remedy, weight=len(items))] if items else []


def compare_programs(old: Record, new: Record) -> list[Change]:
    """Call this only if the computations' digests differ. The cause comes first, and the list is never empty."""
    before, after = Program(old), Program(new)
    changes = signature_changes(*_argument_types(old, before, new, after))
    changes += _static_changes(old, new)
    if before.is_known and after.is_known:
        if not changes and (new.header["function"] or {}).get("kind") == "library":
            changes += _result_changes(before, after)
        was_edited = (old.header["function"] or {}).get("body") != (new.header["function"] or {}).get("body")
        is_explained = bool(changes) and not was_edited
        placement = placement_changes(before.arguments, after.arguments, before.results, after.results)
        placement = placement or _mesh_changes(before, after)
        changes += placement
        for change in _body_changes(old, before, new, after):
            # Donation leaves the body alone. Shardings leave its constants alone.
            resharded = change.reason == "program" and any(other.reason == "sharding" for other in placement)
            changes.append(replace(change, side_effect=is_explained or resharded))
    return changes or [Change("computation", "unknown", "the module changed, but the records do not show where")]


def _argument_types(old: Record, before: Program, new: Record, after: Program) -> tuple[dict[str, str], dict[str, str]]:
    """Type by name. An argument that neither program uses cannot have changed the key."""
    listed = old.facts["arguments"], new.facts["arguments"]
    if None in listed:
        return types_by_name(before.arguments), types_by_name(after.arguments)
    used = {name for arguments in listed for name, _, is_used in arguments if is_used and name}
    first, second = ({name: kind for name, kind, _ in arguments if name in used} for arguments in listed)
    return first, second


def _labels(slots: Sequence[Slot], noun: str = "argument") -> list[str]:
    return [slot.name or f"{noun} {index}" for index, slot in enumerate(slots)]


def types_by_name(slots: Sequence[Slot]) -> dict[str, str]:
    return {label: slot.type for label, slot in zip(_labels(slots), slots, strict=True)}


def signature_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[Change]:
    if list(before.values()) == list(after.values()):
        return []  # Names are not hashed.
    changed = [name for name in after if before.get(name, after[name]) != after[name]]
    items = [f"{name} changed from {before[name]} to {after[name]}" for name in changed[:2]]
    if len(changed) > 2:
        items[-1] += f", as did {len(changed) - 2} more"
    added, removed = [name for name in after if name not in before], [name for name in before if name not in after]
    if added:
        items.append(f"it gained {listing([f'{name} ({after[name]})' for name in added], ', ', 2)}")
    if removed:
        items.append(f"it lost {listing(removed, ', ', 2)}")
    if not items:
        items.append("its arguments come in another order, as happens when one is passed by keyword")
    remedy = None
    if any(("weak" in before[name]) != ("weak" in after[name]) for name in changed):
        remedy = "A Python scalar has a weak type and an array does not: always pass the same kind."
    weight = max(1, len(changed) + len(added) + len(removed))
    return [Change("computation", "signature", "; ".join(items), remedy, weight=weight)]


def _result_changes(before: Program, after: Program) -> list[Change]:
    """An operation like `jnp.ones` takes its shape from no argument."""
    pairs = zip(before.results, after.results, strict=False)
    return _change("signature", [f"its result changed from {a.type} to {b.type}" for a, b in pairs if a.type != b.type])


def _static_changes(old: Record, new: Record) -> list[Change]:
    before, after = old.facts["statics"], new.facts["statics"]
    if before is None or after is None:
        return []
    items = [
        f"the static argument {name} changed from {before.get(name, 'its default')} to {after.get(name, 'its default')}"
        for name in {**before, **after}
        if before.get(name) != after.get(name)
    ]
    return _change("constant", items, "Each value of a static argument is compiled separately.")


def _matched(before: Sequence[Slot], after: Sequence[Slot], noun: str) -> Iterator[tuple[str, Slot, Slot]]:
    earlier = dict(zip(_labels(before, noun), before, strict=True))
    for index, (label, slot) in enumerate(zip(_labels(after, noun), after, strict=True)):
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
    return _change("sharding", shardings) + _change("donation", donations)


def _mesh_changes(before: Program, after: Program) -> list[Change]:
    if before.meshes == after.meshes or not (before.meshes and after.meshes):
        return []
    sharded = [label for label, slot in zip(_labels(after.arguments), after.arguments, strict=True) if slot.sharding]
    owner = f" of {listing(sharded, ', ')}" if sharded else ""
    return _change("sharding", [f"the mesh{owner} changed from ({before.meshes[0]}) to ({after.meshes[0]})"])


def _without_pointer(operation: Operation) -> Operation:
    """Some operations hold the address of a Python object, which is different in each process."""
    if "callback" in operation.name and re.search(r'backend_config = "\d+"', operation.text):
        return operation._replace(text=_POINTER.sub("", operation.text), constants=operation.constants[1:])
    if CUSTOM_PARTITIONING in operation.name:
        return operation._replace(text=_POINTER.sub("", operation.text))
    return operation


def _body_changes(old: Record, before: Program, new: Record, after: Program) -> list[Change]:
    first, second = list(map(_without_pointer, before.operations)), list(map(_without_pointer, after.operations))
    pairs = list(zip(first, second, strict=False))
    constants = [(a, b, op) for was, op in pairs for a, b in zip(was.constants, op.constants, strict=False) if a != b]
    same_names = [operation.name for operation in first] == [operation.name for operation in second]
    same_text = same_names and all(a.text == b.text for a, b in pairs)
    if same_names and (resized := _resized_closures(old, new) or _resized_constants(constants, after)):
        return _change("constant", resized, _PASS_AS_ARGUMENT)
    is_reordered = bool(constants) and Counter(a for a, _, _ in constants) == Counter(b for _, b, _ in constants)
    if not same_text or is_reordered:
        return [_first_difference(old, first, before, new, second, after)]
    if constants:
        items = {(a, b): _constant_text(a, b, after.source_of(operation)) for a, b, operation in reversed(constants)}
        return _change("constant", list(reversed(items.values())), _PASS_AS_ARGUMENT)
    return _invisible_changes(old, before, new, after)


def _resized_closures(old: Record, new: Record) -> list[str]:
    """Recent JAX passes large closed-over arrays as arguments with no name."""
    before, after = ([kind for name, kind, _ in record.facts["arguments"] or () if name == ""] for record in (old, new))
    return [f"a closed-over array changed from {a} to {b}" for a, b in zip(before, after, strict=False) if a != b]


def _resized_constants(constants: list[tuple[Constant, Constant, Operation]], program: Program) -> list[str]:
    resized = [(a, b, op) for a, b, op in constants if a.type != b.type and not a.type.endswith("[]")]
    return [_constant_text(a, b, program.source_of(operation)) for a, b, operation in resized[:1]]


def _constant_text(old: Constant, new: Constant, source: str | None) -> str:
    where = f" used at {source}" if source else ""
    if old.type != new.type:
        return f"a constant{where} changed from {old.type} to {new.type}"
    subject = f"a constant {new.type}{where}"
    if "#" in (old.value[:1], new.value[:1]):
        return f"the values of {subject} changed"
    before, after = short_values(old), short_values(new)
    items = [re.findall(r"[^\[\], ]+", values) for values in (before, after)]
    if len(items[0]) == len(items[1]) > _SHOWN_VALUES:
        for index, (a, b) in enumerate(zip(*items, strict=True)):
            if a != b:
                return f"{subject} changed, first at element {index}, from {a} to {b}"
    return f"{subject} changed from {clipped(before)} to {clipped(after)}"


def _operation_text(operation: Operation, program: Program, is_in_main: bool) -> str:
    names = _labels(program.arguments) if is_in_main else []
    values = (clipped(short_values(constant), 20) for constant in operation.constants)
    text = re.sub(r"^%[^=]*= |stablehlo\.|(?<=\w)\"|\"(?=stablehlo)", "", operation.text)
    text = re.sub(r"%const\b", lambda _: next(values, "const"), text)
    text = re.sub(r"%arg(\d+)\b", lambda found: names[int(found[1])] if int(found[1]) < len(names) else found[0], text)
    return f"`{clipped(_TENSOR.sub(lambda tensor: short_type(tensor[0]), text))}`"


def _first_difference(
    old: Record, first: list[Operation], before: Program, new: Record, second: list[Operation], after: Program
) -> Change:
    index = next(index for index, (a, b) in enumerate(zip_longest(first, second)) if not a or not b or a[:3] != b[:3])
    is_in_main = not any(operation.text.startswith("func.func") for operation in second[:index])
    sides = []
    for operations, program in ((first, before), (second, after)):
        # A constant is broadcast just before its use, and it is the use that the user wrote.
        rest = (op for op in operations[index:] if not (op.name == "broadcast_in_dim" and op.constants))
        operation = next(rest, None)
        sides.append((operation, _operation_text(operation, program, is_in_main) if operation else "nothing"))
    if sides[0][1] == sides[1][1] and index < min(len(first), len(second)):
        sides = [
            (ops[index], _operation_text(ops[index], p, is_in_main)) for ops, p in ((first, before), (second, after))
        ]
    (was, was_text), (now, now_text) = sides
    source = (now and after.source_of(now)) or (was and before.source_of(was))
    message = f"the program changed{f' at {source}' if source else ''}: {was_text} became {now_text}"
    remedy = None
    if new.facts["sources"] and new.facts["sources"] == old.facts["sources"]:
        remedy = (
            "Its source did not change, so tracing depends on something else: a setting, an option, "
            "or the order of a set (sort it, or fix PYTHONHASHSEED)."
        )
    # A rewritten program is further away than one with a changed constant.
    return Change("computation", "program", message, remedy, weight=2)


def _invisible_changes(old: Record, before: Program, new: Record, after: Program) -> list[Change]:
    """The operations and their constants read the same."""
    pairs = list(zip(before.operations, after.operations, strict=True))
    for a, b in pairs:
        if a.text != b.text and CUSTOM_PARTITIONING not in b.name:
            return _change("host-callback", [f"its key holds the address of {after.callback() or 'a host callback'}"])
        if a.text != b.text and not (old.facts["pointers_removed"] and new.facts["pointers_removed"]):
            where = f" at {source}" if (source := after.source_of(b)) else ""
            message = f"custom_partitioning{where} puts a pointer in the key, so each process has a new key"
            return _change("unstable-pointer", [message], "Set jax_remove_custom_partitioning_ptr_from_cache_key=True.")
    setting = "jax_compilation_cache_include_metadata_in_key"
    if old.facts["locations_hashed"] != new.facts["locations_hashed"]:
        return _change("source-locations", [f"{setting} was turned {'on' if new.facts['locations_hashed'] else 'off'}"])
    moved = next(((a, b) for a, b in pairs if before.locations(a) != after.locations(b)), None)
    if moved and new.facts["locations_hashed"]:
        was, now = before.source_of(moved[0]), after.source_of(moved[1])
        what = f"{was} moved to {now}" if was != now else f"the path or the callers of {now or 'its code'} changed"
        return _change("source-locations", [f"{what}, and {setting} hashes that"], "Turn it off unless you profile.")
    return []
