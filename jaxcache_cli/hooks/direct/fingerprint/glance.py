"""A quick and shallow stand-in for the fingerprint, to tell whether a refusal may have lapsed.

If it misses a change, a function stays refused, which is safe.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from types import FunctionType
from typing import Any

from ....keys.masking import TAG_DIGITS
from ...jax.direct import origins
from ..manifest import Manifest
from . import surroundings
from .definitions import closure_of
from .fingerprint import Roots, own_checksum, read_global
from .rows import hashed
from .walk import ATOMS

_MAX_PARTS = 200


def _outline(value: Any, depth: int) -> object:
    kind: Any = type(value)
    if id(kind) in ATOMS:
        return value
    parts: Iterable[object] = ()
    if depth and kind is FunctionType:
        parts = closure_of(value).values()
    elif depth and (kind is dict or kind is list or kind is tuple):
        parts = value.values() if kind is dict else value
    elif depth and kind.__dictoffset__ and kind.__getattribute__ is object.__getattribute__:
        parts = vars(value).values()
    return [kind.__name__, *(_outline(part, depth - 1) for part, _ in zip(parts, range(_MAX_PARTS), strict=False))]


def _stamp(path: str) -> object:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns


def stamps(files: list[str]) -> str:
    return hashed([own_checksum(), *map(_stamp, files)]).hex()


def outline(roots: Roots) -> str:
    """Only for choosing which shortcut to try first."""
    return hashed([_outline(value, 2) for _, value in roots]).hex()[:TAG_DIGITS]


def glance(roots: Roots, manifest: Manifest) -> str:
    tokens: list[object] = [_outline(value, 2) for _, value in roots]
    for fact in sorted(manifest):
        if fact.kind == "global":
            tokens.append(_outline(read_global(fact), 2 * (origins.of_module_named(fact.subject) == "own")))
        elif fact.kind in ("variable", "logger", "file-type"):
            tokens.append(surroundings.probe(fact)[1])
    return hashed(tokens).hex()
