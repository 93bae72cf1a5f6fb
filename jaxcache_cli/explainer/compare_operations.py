"""What differs between the operations and the constants of two programs."""

from __future__ import annotations

import math
import re
from collections import Counter
from dataclasses import replace
from itertools import zip_longest

from ..hooks.jax.spellings import CUSTOM_PARTITIONING
from ..keys.record import Record
from ..words import clipped
from .changes import Delta, Difference, What, in_program
from .stablehlo import ConstantValue, Operation, Program, labels, short_type, short_values

_SHOWN_VALUES = 8
_POINTER = re.compile(r'backend_config = "[^"]*"')
_TENSOR = re.compile(r"tensor<(?:[^<>]|<[^<>]*>)*>")


def _without_pointer(operation: Operation) -> Operation:
    """Some operations hold the address of a Python object, which is different in each process."""
    if "callback" in operation.name and re.search(r'backend_config = "\d+"', operation.text):
        return operation._replace(text=_POINTER.sub("", operation.text), constants=operation.constants[1:])
    if CUSTOM_PARTITIONING in operation.name:
        return operation._replace(text=_POINTER.sub("", operation.text))
    return operation


def body_changes(old: Record, before: Program, new: Record, after: Program) -> list[Difference]:
    first, second = list(map(_without_pointer, before.operations)), list(map(_without_pointer, after.operations))
    pairs = list(zip(first, second, strict=False))
    constants = _changed_constants(first, second)
    same_names = [operation.name for operation in first] == [operation.name for operation in second]
    same_text = same_names and all(a.text == b.text for a, b in pairs)
    if same_names and (resized := _resized_closures(old, new) or _resized_constants(constants, after)):
        return in_program("constant", resized)
    # The same constants in another order, from the same source, are what iterating over a set gives.
    is_reordered = (
        old.facts["sources"] == new.facts["sources"]
        and bool(constants)
        and Counter(a for a, _, _ in constants) == Counter(b for _, b, _ in constants)
    )
    if not same_text or is_reordered:
        return [_first_difference(old, first, before, new, second, after)]
    return _constant_changes(constants, after) or invisible_changes(old, before, new, after)


def _follows_from(resizing: set[tuple[int, int]], old: ConstantValue, new: ConstantValue) -> bool:
    """As a mean's divisor, a bound or an initializer's scale follows from a dimension."""
    try:
        was, now = float(old.value), float(new.value)
    except ValueError:
        return True
    ratios = [b / a for a, b in resizing if a and b]
    scales = (ratio**power for ratio in (*ratios, math.prod(ratios)) for power in (1, -1, 0.5, -0.5, 2, -2))
    is_shifted = any(now - was == b - a for a, b in resizing)
    is_scaled = any(math.isclose(was * scale, now, rel_tol=1e-2) for scale in scales)
    return old.type != new.type or "f" not in new.type or is_shifted or is_scaled


def constants_beside_shapes(before: Program, after: Program, resizing: set[tuple[int, int]]) -> list[Difference] | None:
    """What else changed, if the operations differ only in their types. None if they differ in more."""
    first, second = (list(map(_without_pointer, program.operations)) for program in (before, after))
    outlines = ([(op.name, re.findall(r"%[\w.]+", op.text)) for op in operations] for operations in (first, second))
    if next(outlines) != next(outlines):
        return None
    changed = _changed_constants(first, second)
    own = _constant_changes([found for found in changed if not _follows_from(resizing, *found[:2])], after)
    return own or [replace(change, side_effect=True) for change in _constant_changes(changed, after)]


def _changed_constants(
    first: list[Operation], second: list[Operation]
) -> list[tuple[ConstantValue, ConstantValue, Operation]]:
    pairs = zip(first, second, strict=False)
    return [(a, b, op) for was, op in pairs for a, b in zip(was.constants, op.constants, strict=False) if a != b]


def _constant_changes(
    constants: list[tuple[ConstantValue, ConstantValue, Operation]], program: Program
) -> list[Difference]:
    first_uses = {(a, b): operation for a, b, operation in reversed(constants)}
    items = [_constant_delta(a, b, program.source_of(operation)) for (a, b), operation in reversed(first_uses.items())]
    return in_program("constant", items)


def _resized_closures(old: Record, new: Record) -> list[Delta]:
    """Recent JAX passes large closed-over arrays as arguments with no name."""
    before, after = ([kind for name, kind, _ in record.facts["arguments"] or () if name == ""] for record in (old, new))
    return [Delta("closure-type", None, a, b) for a, b in zip(before, after, strict=False) if a != b]


def _resized_constants(
    constants: list[tuple[ConstantValue, ConstantValue, Operation]], program: Program
) -> list[Delta]:
    resized = [(a, b, op) for a, b, op in constants if a.type != b.type and not a.type.endswith("[]")]
    return [_constant_delta(a, b, program.source_of(operation)) for a, b, operation in resized[:1]]


def _constant_delta(old: ConstantValue, new: ConstantValue, source: str | None) -> Delta:
    if old.type != new.type:
        return Delta("constant-type", None, old.type, new.type, source)
    if "#" in (old.value[:1], new.value[:1]):
        return Delta("large-constant", new.type, source=source)
    before, after = short_values(old), short_values(new)
    items = [re.findall(r"[^\[\], ]+", values) for values in (before, after)]
    if len(items[0]) == len(items[1]) > _SHOWN_VALUES:
        for index, (a, b) in enumerate(zip(*items, strict=True)):
            if a != b:
                return Delta("constant-element", new.type, a, b, source, index)
    return Delta("constant", new.type, before, after, source)


def _operation_text(operation: Operation, program: Program, is_in_main: bool) -> str:
    names = labels(program.arguments) if is_in_main else []
    values = (clipped(short_values(constant), 20) for constant in operation.constants)
    text = re.sub(r"^%[^=]*= |stablehlo\.|(?<=\w)\"|\"(?=stablehlo)", "", operation.text)
    text = re.sub(r"%const\b", lambda _: next(values, "const"), text)
    text = re.sub(r"%arg(\d+)\b", lambda found: names[int(found[1])] if int(found[1]) < len(names) else found[0], text)
    return f"`{clipped(_TENSOR.sub(lambda tensor: short_type(tensor[0]), text))}`"


def _is_same(a: Operation, b: Operation) -> bool:
    return a._replace(location="") == b._replace(location="")


def _first_difference(
    old: Record, first: list[Operation], before: Program, new: Record, second: list[Operation], after: Program
) -> Difference:
    index = next(
        index for index, (a, b) in enumerate(zip_longest(first, second)) if not a or not b or not _is_same(a, b)
    )
    is_in_main = not any(operation.text.startswith("func.func") for operation in second[:index])
    sides: list[tuple[Operation | None, str | None]] = []
    for operations, program in ((first, before), (second, after)):
        # A constant is broadcast just before its use, and it is the use that the user wrote.
        rest = (op for op in operations[index:] if not (op.name == "broadcast_in_dim" and op.constants))
        operation = next(rest, None)
        sides.append((operation, _operation_text(operation, program, is_in_main) if operation else None))
    if sides[0][1] == sides[1][1] and index < min(len(first), len(second)):
        sides = [
            (ops[index], _operation_text(ops[index], p, is_in_main)) for ops, p in ((first, before), (second, after))
        ]
    (was, was_text), (now, now_text) = sides
    source = (after.source_of(now) if now else None) or (before.source_of(was) if was else None)
    is_same_source = bool(new.facts["sources"]) and new.facts["sources"] == old.facts["sources"]
    what: What = "operation-from-same-source" if is_same_source else "operation"
    # A rewritten program is further away than one with a changed constant.
    return Difference("computation", "program", [Delta(what, None, was_text, now_text, source)], weight=2)


def invisible_changes(old: Record, before: Program, new: Record, after: Program) -> list[Difference]:
    """What does not show in the operations or their constants. The two must have the same outline."""
    pairs = list(zip(before.operations, after.operations, strict=True))
    for a, b in pairs:
        if _without_pointer(b) == b or _POINTER.findall(a.text) == _POINTER.findall(b.text):
            continue
        if CUSTOM_PARTITIONING not in b.name:
            return in_program("host-callback", [Delta("callback-address", after=after.callback())])
        if not (old.facts["pointers_removed"] and new.facts["pointers_removed"]):
            return in_program("unstable-pointer", [Delta("partitioning-address", source=after.source_of(b))])
    is_hashed = new.facts["locations_hashed"]
    if old.facts["locations_hashed"] != is_hashed:
        return in_program("source-locations", [Delta("locations-setting", after="on" if is_hashed else "off")])
    moved = next(((a, b) for a, b in pairs if before.locations(a) != after.locations(b)), None)
    if moved and is_hashed:
        was, now = before.source_of(moved[0]), after.source_of(moved[1])
        return in_program("source-locations", [Delta("moved" if was != now else "callers", None, was, now)])
    return []
