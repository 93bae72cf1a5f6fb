"""The walk's bookkeeping: the rows that it writes, and the place that it gives to each object."""

from __future__ import annotations

import hashlib
import marshal
from collections import defaultdict
from typing import NamedTuple

from ....keys.masking import TAG_DIGITS

Place = tuple[str, int]
"""The label under which an object was first met, and how many were met under it before."""

_MAX_NOTES = 4000
_NAMED_DEPTH = 3


class Spot(NamedTuple):
    """Where the walk is."""

    label: str
    """What a message calls it, such as `cfg.LR`."""
    is_own: bool
    """False inside a library's code and globals."""
    depth: int = 0
    root: str = ""
    """The label that the walk started from."""

    @property
    def names_parts(self) -> bool:
        return self.is_own and self.depth < _NAMED_DEPTH

    def inner(self, suffix: str) -> Spot:
        return Spot(self.label + suffix, True, self.depth + 1, self.root)


def hashed(tokens: object) -> bytes:
    """Later versions of marshal's format depend on reference counts."""
    return hashlib.sha256(marshal.dumps(tokens, 2)).digest()  # type: ignore[arg-type]


class Rows(list[tuple[str, object]]):
    @property
    def digest(self) -> str:
        return hashed(list(self)).hex()

    def notes(self) -> dict[str, str]:
        """A tag for each label: enough to say what has changed, and too little to confirm a guess of its value."""
        grouped: dict[str, list[object]] = defaultdict(list)
        for label, tokens in self:
            grouped[label].append(tokens)
        return {label: hashed(tokens).hex()[:TAG_DIGITS] for label, tokens in list(grouped.items())[:_MAX_NOTES]}
