"""What a process has kept from earlier, and would use in the place of running code: JAX's traces, and memos.

Whatever a watched trace left behind is accounted for by what that trace depended on, since a later run that skips the
trace will not have it. Anything else is fingerprinted as it is.
"""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from dataclasses import dataclass, field
from typing import Any

from ..jax.direct.support import RefusalError
from ..jax.direct.sweep import Sweeps
from ..jax.direct.traces import Traces
from .fingerprint import fingerprint
from .fingerprint.arrays import Arrays
from .fingerprint.contents import Contents
from .fingerprint.fingerprint import Roots
from .fingerprint.rows import Rows, Spot
from .fingerprint.walk import Memo, Walk
from .manifest import Manifest

_Entry = tuple[int, int, int]
"""The ids of a memo, a key and a value."""


class Basis:
    """What a watched trace depended on."""

    def __init__(self, roots: Roots, modules: list[str]) -> None:
        self._label, self._function, self._rest = roots[0][0], weakref.ref(roots[0][1]), roots[1:]
        self._modules = modules
        self.manifest = Manifest()
        self.digest: str | None = None
        """None until it has passed."""
        self.knows_its_entries = False
        """False if the memos were not seen before the trace."""
        self.left_behind = Contents(())
        """The values that it put in memos, which the program may go on to change."""

    def still_holds(self, sweeps: Sweeps, arrays: Arrays) -> bool:
        if self.digest is None or (function := self._function()) is None or self.left_behind.has_changed():
            return False
        roots, sweep = [(self._label, function), *self._rest], sweeps.of(self._modules)
        try:
            return fingerprint.take(roots, self.manifest, sweep, arrays).digest == self.digest
        except RefusalError:
            return False


@dataclass
class Past:
    """One for each process."""

    traces: Traces
    sweeps: Sweeps
    authors: dict[_Entry, tuple[Basis, object]] = field(default_factory=dict)
    """Each with the objects themselves, so that their ids stay theirs."""


class History:
    """As one call sees it."""

    def __init__(self, past: Past, basis: Basis, arrays: Arrays) -> None:
        self._past, self._basis, self._arrays = past, basis, arrays
        self._holding: dict[Basis, bool] = {}
        self.relied_on: set[Basis] = set()
        self.entries: dict[_Entry, tuple[object, object, object]] = {}
        """Those that the last walk met, and that nothing accounts for."""
        self.memos: list[Memo] = []

    def _accounts_for(self, basis: object) -> bool:
        if not isinstance(basis, Basis):
            return False
        if basis not in self._holding:
            self._holding[basis] = basis.still_holds(self._past.sweeps, self._arrays)
        if self._holding[basis]:
            self.relied_on.add(basis)
        return self._holding[basis]

    def take(self, walk: Walk, manifest: Manifest) -> Rows:
        self.relied_on, self.entries, self.memos = set(), {}, []
        rows = Rows((f"whether {name} is imported", name in sys.modules) for name in manifest.subjects("first-import"))
        rows.append(("the filters of warnings", str(warnings.filters)))  # An import may add some during a trace.
        while walk.memos or walk.traceable:
            memos, traceable, walk.memos, walk.traceable = walk.memos, walk.traceable, [], []
            self.memos += memos
            for memo in memos:
                self._add_memo(walk, memo)
            for spot, function in traceable:
                self._add_traces(walk, spot, function)
            rows += walk.finish()
        return rows

    def _add_memo(self, walk: Walk, memo: Memo) -> None:
        spot = Spot(memo.label, memo.spot.is_own, sys.maxsize, memo.spot.root)
        for key, value in memo.entries:
            author, _ = self._past.authors.get(entry := (id(memo.holder), id(key), id(value)), (None, None))
            if not (author and self._accounts_for(author)):
                self.entries[entry] = memo.holder, key, value
                walk.add_at(spot, (key, value))
            elif not author.knows_its_entries:
                walk.add_at(spot, os.urandom(8))  # It may be older than that trace, so no run may match this one.

    def _add_traces(self, walk: Walk, spot: Spot, function: Any) -> None:
        spot = Spot(f"JAX's earlier trace of {spot.label}", False, 0, spot.root)
        for trace in self._past.traces.of(function):
            if trace.watch is not self._basis and not self._accounts_for(trace.watch):
                if trace.jaxpr is None:
                    raise RefusalError(f"JAX has traced {spot.root} too many times to check")
                walk.add_at(spot, trace.jaxpr)

    def claim(self, before: dict[_Entry, Any] | None) -> None:
        """The entries that are new since then are this trace's."""
        self._basis.knows_its_entries = before is not None
        new = self.entries.keys() - (before or {}).keys()
        self._basis.left_behind = Contents(self.entries[entry][2] for entry in new)
        self._past.authors |= {entry: (self._basis, self.entries[entry]) for entry in new}
