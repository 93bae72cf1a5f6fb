"""Shortens the signatures of one function's entries to the part in which they differ."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from ...words import count, listing
from .signature import Signature

_SHORT = 70
"""Characters. A signature up to this long is shown whole."""
_SHOWN_PARTS = 4
_LISTED_LEAVES = 3

_Values = Mapping[str, str | None]
"""By name."""


def _root(name: str) -> str:
    """The function's parameter that a leaf came in."""
    return name[: match.end()] if (match := re.match(r"(?:kw)?args\[.*?\]|[^\[.]+", name)) else name


def _trees(signature: Signature) -> dict[str, str]:
    """Each large tree of arrays, summed up."""
    leaves: dict[str, list[bool]] = {}
    for argument in signature.arguments:
        leaves.setdefault(_root(argument.name), []).append(argument.donated)
    return {
        root: f"{root}: {count(len(donated), 'array')}{' donated' * all(donated)}"
        for root, donated in leaves.items()
        if len(donated) > _LISTED_LEAVES
    }


def _summary(signature: Signature) -> str:
    trees = _trees(signature)
    parts = dict.fromkeys(trees.get(_root(name), text) for name, text in signature.parts().items())
    return listing(list(parts), ", ", 2 * _SHOWN_PARTS) or signature.takes


def _differing(rows: Sequence[_Values]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return [name for name in names if any(row.get(name) != rows[0].get(name) for row in rows)]


def _telling(rows: Mapping[Signature, _Values]) -> dict[Signature, list[str]]:
    """For each row, a few names such that any two rows that differ do so in a name that both are given.

    The name with the most values splits the rows, and each share is split again.
    """
    found: dict[Signature, list[str]] = {signature: [] for signature in rows}
    pending = [list(rows)]
    while pending:
        share = pending.pop()
        if names := _differing([rows[signature] for signature in share]):
            best = max(names, key=lambda name: len({rows[signature].get(name) for signature in share}))
            split: dict[str | None, list[Signature]] = {}
            for signature in share:
                found[signature].append(best)
                split.setdefault(rows[signature].get(best), []).append(signature)
            pending += split.values()
    return found


def _comparable(parts: Mapping[Signature, _Values]) -> list[dict[Signature, _Values]]:
    """An executable says less than a record, and what it lacks is no difference. Between them only types count."""
    kinds = [
        {signature: values for signature, values in parts.items() if (signature.statics is None) == is_partial}
        for is_partial in (False, True)
    ]
    if all(kinds):
        kinds.append({signature: {each.name: each.type for each in signature.arguments} for signature in parts})
    return kinds


def _worded(parts: Mapping[str, str], telling: Sequence[str], differing: Sequence[str]) -> str:
    """One leaf of a tree stands for the rest, so that a wider model does not hide a larger batch."""
    shown = dict.fromkeys(telling)
    for name in differing:
        if len(shown) < _SHOWN_PARTS and _root(name) not in map(_root, shown):
            shown[name] = None
    if len(shown.keys() | differing) <= _SHOWN_PARTS:
        shown |= dict.fromkeys(differing)
    texts = [text for name, text in parts.items() if name in shown]
    texts += [f"no {name}" for name in shown if name not in parts]
    return ", ".join([*texts, "..."] if parts.keys() - shown.keys() else texts)


def _contrast_arguments(signatures: Sequence[Signature]) -> dict[Signature, str]:
    """Where none differs from another, each is summed up."""
    whole = {signature: signature.takes for signature in signatures}
    if all(len(text) <= _SHORT for text in whole.values()):
        return whole
    parts = {signature: _trees(signature) | signature.parts() for signature in signatures}
    telling: dict[Signature, list[str]] = {signature: [] for signature in parts}
    differing: dict[Signature, dict[str, None]] = {signature: {} for signature in parts}
    for rows in _comparable(parts):
        # Leaves that come and go show in their tree's count.
        names = [
            name
            for name in _differing(list(rows.values()))
            if all(name in row or _root(name) not in row for row in rows.values())
        ]
        for signature, own in _telling(rows).items():
            telling[signature] += own
            differing[signature] |= dict.fromkeys(name for name in names if name in parts[signature])
    return {
        signature: _worded(own, telling[signature], list(differing[signature]))
        if telling[signature]
        else _summary(signature)
        for signature, own in parts.items()
    }


def _contrast_results(signatures: Sequence[Signature]) -> dict[Signature, str]:
    """Of signatures with the same arguments, such as those of `jnp.zeros`."""
    rows = {each: {f"result {index}": text for index, text in enumerate(each.results)} for each in signatures}
    texts = {}
    for signature, names in _telling(rows).items():
        if len(signature.results) <= _LISTED_LEAVES:
            texts[signature] = ", ".join(signature.results) or "no results"
        else:
            texts[signature] = ", ".join([*(f"{name}: {rows[signature].get(name, 'none')}" for name in names), "..."])
    return texts


def contrast(signatures: Iterable[Signature]) -> dict[Signature, str]:
    """Results are left out, unless nothing else differs."""
    by_arguments: dict[Signature, list[Signature]] = {}
    for signature in dict.fromkeys(signatures):
        by_arguments.setdefault(signature._replace(results=()), []).append(signature)
    texts = {}
    for arguments, takes in _contrast_arguments(list(by_arguments)).items():
        if len(alike := by_arguments[arguments]) == 1:
            texts[alike[0]] = takes
        else:
            texts |= {signature: f"{takes} -> {gives}" for signature, gives in _contrast_results(alike).items()}
    return texts
