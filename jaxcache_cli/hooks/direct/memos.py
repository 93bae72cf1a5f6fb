"""What the `lru_cache`s that a function can reach hold. A trace would use that in the place of running their code.

What a watched trace put there is accounted for by what that trace depended on, since a later run that skips the trace
will not have it. Anything else is fingerprinted as it is.
"""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterable
from types import CodeType, FunctionType

from ..jax.direct import origins
from ..jax.direct.support import RefusalError
from ..jax.direct.sweep import Sweeps
from .fingerprint import fingerprint
from .fingerprint.arrays import Arrays
from .fingerprint.contents import Contents
from .fingerprint.fingerprint import Roots
from .fingerprint.rows import Rows, Spot
from .fingerprint.walk import Memo, Walk
from .manifest import Manifest

Entries = dict[tuple[int, int, int], tuple[object, object]]
"""Keys and values, by the ids of the memo and of both. Holding them keeps the ids theirs."""


def entries_in(memos: Iterable[Memo]) -> Entries:
    return {(id(memo.holder), id(key), id(value)): (key, value) for memo in memos for key, value in memo.entries}


class Basis:
    """What a watched trace depended on, and what it put in memos."""

    def __init__(self, roots: Roots, modules: list[str], manifest: Manifest, digest: str, entries: Entries) -> None:
        self._label, self._function, self._rest = roots[0][0], weakref.ref(roots[0][1]), roots[1:]
        self._modules, self.manifest, self._digest, self.entries = modules, manifest, digest, entries
        self._left_behind = Contents(value for _, value in entries.values())

    @property
    def is_alive(self) -> bool:
        return self._function() is not None

    def still_holds(self, sweeps: Sweeps, arrays: Arrays) -> bool:
        if (function := self._function()) is None or self._left_behind.has_changed():
            return False
        roots, sweep = [(self._label, function), *self._rest], sweeps.of(self._modules)
        try:
            return fingerprint.take(roots, self.manifest, sweep, arrays).digest == self._digest
        except RefusalError:
            return False


class Memos:
    """As one call sees them."""

    def __init__(self, bases: Iterable[Basis], sweeps: Sweeps, arrays: Arrays, outdated: list[CodeType]) -> None:
        self._outdated = outdated
        self._authors = {entry: basis for basis in bases for entry in basis.entries}
        self._sweeps, self._arrays = sweeps, arrays
        self._holding: dict[Basis, bool] = {}
        self.relied_on: set[Basis] = set()
        self.unaccounted: Entries = {}
        """Both are of the last walk."""

    def _accounts_for(self, basis: Basis) -> bool:
        if basis not in self._holding:
            self._holding[basis] = basis.still_holds(self._sweeps, self._arrays)
        if self._holding[basis]:
            self.relied_on.add(basis)
        return self._holding[basis]

    def _note_outdated(self, function: object) -> None:
        """A library's reads none of the program's values."""
        if type(function) is FunctionType and origins.of_function(function) == "own":
            self._outdated.append(function.__code__)

    def take(self, walk: Walk, manifest: Manifest) -> Rows:
        """With the rest of what a trace may change: the modules that are imported, and the filters that they add."""
        self.relied_on, self.unaccounted = set(), {}
        rows = Rows((f"whether {name} is imported", name in sys.modules) for name in manifest.subjects("first-import"))
        rows.append(("the filters of warnings", str(warnings.filters)))
        while memos := walk.memos:
            walk.memos = []
            for memo in memos:
                spot = Spot(memo.label, memo.spot.is_own, sys.maxsize, memo.spot.root)
                for entry, pair in entries_in([memo]).items():
                    if entry not in self._authors or not self._accounts_for(self._authors[entry]):
                        self.unaccounted[entry] = pair
                        walk.add_at(spot, pair)
                        if entry in self._authors and self._authors[entry].is_alive:
                            self._note_outdated(vars(memo.holder).get("__wrapped__"))
            rows += walk.finish()
        return rows
