"""Explains how two signatures differ: it pairs their arguments, and gives each difference its reason and weight."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ...keys.signature import (
    Argument,
    Signature,
    by_name,
    differences,
    is_weak,
    labels,
    retyping,
    shape_of,
    shared_differences,
    tree_of,
    type_differences,
    types_by_name,
)
from ..reasons import RETYPING, Delta, Difference, Reason, What, in_program
from .alignment import Alignment

_Types = Mapping[str, str]
"""Each argument's type by its name, in order."""

_REPACKED = re.compile(r"\.states\[|^dynamic_(?:no)?donate\b")
"""NNX's and Equinox's own names, in a record that lacks the user's."""


class _Pairing(NamedTuple):
    """Which argument became which."""

    pairs: list[tuple[str, str]]
    """The name before, and the name now."""
    removed: list[str]
    added: list[str]


def _by_position(before: _Types, after: _Types) -> _Pairing:
    """A pairing for names that only count, as in a list of layers that has lost its first."""
    is_repacked = any(map(_REPACKED.search, (*before, *after)))
    first, second = (
        [(name, "" if is_repacked else re.sub(r"\d+", "", name), kind) for name, kind in types.items()]
        for types in (before, after)
    )
    found = Alignment(first, second, lambda item: item[1:], lambda item: (item[1], len(shape_of(item[2]))))
    removed, added = ([item[0] for gap in found.gaps for item in gap[side]] for side in (0, 1))
    return _Pairing([(old[0], new[0]) for old, new in found.pairs], removed, added)


def _pair(before: _Types, after: _Types) -> _Pairing:
    if len(before) == len(after) and not before.keys() & after.keys():
        return _Pairing(list(zip(before, after, strict=True)), [], [])
    removed, added = [name for name in before if name not in after], [name for name in after if name not in before]
    named = _Pairing([(name, name) for name in after if name in before], removed, added)

    def edits(pairing: _Pairing) -> int:
        return sum(before[old] != after[new] for old, new in pairing.pairs) + len(pairing.removed + pairing.added)

    return min(named, _by_position(before, after), key=edits) if removed or added else named


def _shifted_trees(before: _Types, after: _Types, pairing: _Pairing) -> list[Delta]:
    """The new size of each tree in which a name now stands for another array, and so cannot say what came or went."""
    shifted = [name for name in pairing.removed if name in after] + [name for name in pairing.added if name in before]
    was, now = Counter(map(tree_of, before)), Counter(map(tree_of, after))
    trees = (tree for tree in dict.fromkeys(map(tree_of, shifted)) if was[tree] != now[tree])
    return [Delta(What.ARGUMENT_COUNT, tree, str(was[tree]), str(now[tree])) for tree in trees]


def _weighed(deltas: Sequence[Delta]) -> list[Difference]:
    changes: set[object] = set()
    for delta in deltas:
        changes |= retyping(str(delta.before), str(delta.after)) if delta.what in RETYPING else {"structure"}
    return [Difference("computation", "signature", deltas, weight=max(len(changes), 1))] if deltas else []


def _compare_types(before: _Types, after: _Types) -> list[Difference]:
    if list(before.values()) == list(after.values()):
        return []  # Names are not hashed.
    pairing = _pair(before, after)
    deltas = [
        Delta(What.ARGUMENT_TYPE if is_weak(was) == is_weak(now) else What.ARGUMENT_WEAKNESS, name, was, now)
        for name, was, now in shared_differences({new: before[old] for old, new in pairing.pairs}, after)
    ]
    deltas += _shifted_trees(before, after, pairing)
    deltas += [Delta(What.ARGUMENT_ADDED, name, None, after[name]) for name in pairing.added]
    for name in pairing.removed:
        deltas.append(Delta(What.ARGUMENT_REMOVED, f"what was {name}" if name in after else name, before[name], None))
    return _weighed(deltas or [Delta(What.ARGUMENT_ORDER)])


def compare_arguments(before: Signature, after: Signature) -> list[Difference]:
    """How the arguments' types and the static arguments differ."""
    was, now, statics = types_by_name(before.arguments), types_by_name(after.arguments), []
    if before.statics is not None and after.statics is not None:
        statics = [
            Delta(What.STATIC, name, a, b) for name, b, a in differences(dict(after.statics), dict(before.statics))
        ]
    traced = [Delta(What.NOW_TRACED, d.name) for d in statics if d.after is None and d.name in now.keys() - was.keys()]
    fixed = [Delta(What.NOW_STATIC, d.name) for d in statics if d.before is None and d.name in was.keys() - now.keys()]
    moved = {delta.name for delta in traced + fixed}
    return [
        *in_program("signature", traced + fixed),
        *_compare_types(*({name: types[name] for name in types if name not in moved} for types in (was, now))),
        *in_program("constant", [delta for delta in statics if delta.name not in moved]),
    ]


def compare_results(before: Signature, after: Signature) -> list[Difference]:
    """How the results' types differ. An operation like `jnp.ones` takes its shape from no argument."""
    names = labels(after.results, "result") if len(after.results) > 1 else ["its result"]
    changed = type_differences(before.results, after.results) if len(before.results) == len(after.results) else ()
    return _weighed([Delta(What.RESULT_TYPE, names[index], was, now) for index, was, now in changed])


def _matched(
    before: Sequence[Argument], after: Sequence[Argument], noun: str
) -> Iterator[tuple[str, Argument, Argument]]:
    was, now = by_name(before, noun), by_name(after, noun)
    for old, new in _pair(types_by_name(before, noun), types_by_name(after, noun)).pairs:
        yield new, was[old], now[new]


def compare_placements(before: Signature, after: Signature) -> list[Difference]:
    """How the shardings and the donation differ."""
    shardings, donations = list[Delta](), list[Delta]()
    for name, a, b in _matched(before.arguments, after.arguments, "argument"):
        if a.sharding is None and b.sharding and (a.committed, b.committed) == (False, True):
            shardings.append(Delta(What.COMMITTED, name, None, b.sharding))
        elif b.sharding is None and a.sharding and (a.committed, b.committed) == (True, False):
            shardings.append(Delta(What.UNCOMMITTED, name, a.sharding, None))
        elif a.sharding != b.sharding:
            shardings.append(Delta(What.ARGUMENT_SHARDING, name, a.sharding, b.sharding))
        if a.donated != b.donated:
            donations.append(Delta(What.DONATED if b.donated else What.UNDONATED, name))
    for name, a, b in _matched(before.results, after.results, "result"):
        if a.sharding != b.sharding:
            shardings.append(Delta(What.RESULT_SHARDING, name, a.sharding, b.sharding))
    found: dict[Reason, list[Delta]] = {"sharding": shardings, "donation": donations}
    # One `device_put` or `donate_argnums` reaches every array of a tree.
    return [Difference("computation", reason, deltas) for reason, deltas in found.items() if deltas]
