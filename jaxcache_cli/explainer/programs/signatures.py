"""What differs between two lists of arguments or results."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ...keys.fields import WEAK
from ..changes import RETYPING, Delta, Difference
from ..stablehlo import Slot, labels
from .alignment import Alignment

Types = Mapping[str, str]
"""By name, in order."""

_REPACKED = re.compile(r"\.states\[|^dynamic_(?:no)?donate\b")
"""NNX's and Equinox's own names, in a record that lacks the user's."""


@functools.lru_cache(maxsize=4096)
def dtype_of(kind: str) -> str:
    return kind.removeprefix(WEAK).partition("[")[0]


@functools.lru_cache(maxsize=4096)
def shape_of(kind: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", kind.partition("[")[2])))


def resizing(types: Iterable[tuple[str, str]]) -> set[tuple[int, int]]:
    """Each length that changed, before and after."""
    shapes = ((shape_of(old), shape_of(new)) for old, new in types if old != new)
    return {(a, b) for old, new in shapes for a, b in zip(old, new, strict=False) if a != b}


def retyping(old: str, new: str) -> set[object]:
    """The changes that lead from one type to another. A new batch size is the same change in each array that has it."""
    found: set[object] = {*resizing([(old, new)])} if len(shape_of(old)) == len(shape_of(new)) else {"rank"}
    if dtype_of(old) != dtype_of(new):
        return found | {(dtype_of(old), dtype_of(new))}
    return found or ({"weakness"} if old != new else set())


def types_by_name(slots: Sequence[Slot], noun: str = "argument") -> dict[str, str]:
    return {label: slot.type for label, slot in zip(labels(slots, noun), slots, strict=True)}


class Pairing(NamedTuple):
    pairs: list[tuple[str, str]]
    """The name before, and the name now."""
    removed: list[str]
    added: list[str]


def _by_position(before: Types, after: Types) -> Pairing:
    """For names that only count, as in a list of layers that has lost its first."""
    is_repacked = any(map(_REPACKED.search, (*before, *after)))
    first, second = (
        [(name, "" if is_repacked else re.sub(r"\d+", "", name), kind) for name, kind in types.items()]
        for types in (before, after)
    )
    found = Alignment(first, second, lambda item: item[1:], lambda item: (item[1], len(shape_of(item[2]))))
    removed, added = ([item[0] for gap in found.gaps for item in gap[side]] for side in (0, 1))
    return Pairing([(old[0], new[0]) for old, new in found.pairs], removed, added)


def pair(before: Types, after: Types) -> Pairing:
    if len(before) == len(after) and not before.keys() & after.keys():
        return Pairing(list(zip(before, after, strict=True)), [], [])
    removed, added = [name for name in before if name not in after], [name for name in after if name not in before]
    by_name = Pairing([(name, name) for name in after if name in before], removed, added)

    def edits(pairing: Pairing) -> int:
        return sum(before[old] != after[new] for old, new in pairing.pairs) + len(pairing.removed + pairing.added)

    return min(by_name, _by_position(before, after), key=edits) if removed or added else by_name


def _tree_of(name: str) -> str:
    return re.split(r"[\[.]", name)[0]


def _shifted_trees(before: Types, after: Types, pairing: Pairing) -> list[Delta]:
    """Where a name now stands for another array, it cannot alone say what came or went."""
    shifted = [name for name in pairing.removed if name in after] + [name for name in pairing.added if name in before]
    was, now = Counter(map(_tree_of, before)), Counter(map(_tree_of, after))
    trees = (tree for tree in dict.fromkeys(map(_tree_of, shifted)) if was[tree] != now[tree])
    return [Delta("argument-count", tree, str(was[tree]), str(now[tree])) for tree in trees]


def _type_change(name: str, old: str, new: str) -> Delta:
    return Delta(
        "argument-type" if old.startswith(WEAK) == new.startswith(WEAK) else "argument-weakness", name, old, new
    )


def _weighed(deltas: Sequence[Delta]) -> list[Difference]:
    changes: set[object] = set()
    for delta in deltas:
        changes |= retyping(str(delta.before), str(delta.after)) if delta.what in RETYPING else {"structure"}
    return [Difference("computation", "signature", deltas, weight=max(len(changes), 1))] if deltas else []


def signature_changes(before: Types, after: Types) -> list[Difference]:
    if list(before.values()) == list(after.values()):
        return []  # Names are not hashed.
    pairing = pair(before, after)
    deltas = [_type_change(new, before[old], after[new]) for old, new in pairing.pairs if before[old] != after[new]]
    deltas += _shifted_trees(before, after, pairing)
    deltas += [Delta("argument-added", name, None, after[name]) for name in pairing.added]
    for name in pairing.removed:
        deltas.append(Delta("argument-removed", f"what was {name}" if name in after else name, before[name], None))
    return _weighed(deltas or [Delta("argument-order")])


def result_changes(before: Sequence[Slot], after: Sequence[Slot]) -> list[Difference]:
    """An operation like `jnp.ones` takes its shape from no argument."""
    names = labels(after, "result") if len(after) > 1 else ["its result"]
    results = zip(names, before, after, strict=False) if len(before) == len(after) else ()
    return _weighed([Delta("result-type", name, a.type, b.type) for name, a, b in results if a.type != b.type])
