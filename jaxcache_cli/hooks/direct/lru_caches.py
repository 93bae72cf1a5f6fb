"""What the `lru_cache`s that a call can reach hold, and which earlier calls account for that.

A trace would use an `lru_cache`'s entries in the place of running its code. What a watched trace put there is accounted
for by what that trace depended on, since a later run that skips the trace will not have it. If the entry may also
follow from other entries, or from what the trace set for a while, the call leaves a *mark* on that cache, on a hit too.
Any other entry is fingerprinted as it is.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import warnings
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..capture.introspection import owner_of_function
from .allowlist import WATCHED, RefusalError
from .describers import describer_for, new_walk
from .fingerprint import MARK_LABEL, Roots, TraceFingerprint, take_fingerprint
from .jax import values
from .jax.patch_scan import PatchScan, PatchScanner
from .shortcut import Manifest
from .walk import ATOMS, ArrayDigests, Describer, LruCache, Position, Rows, Walk, hashed

_CODE = (type, FunctionType, ModuleType)

_EntryId = tuple[int, bytes, int]
"""What tells an entry from another without holding it: its `lru_cache`, its key and its value."""
_Entries = dict[_EntryId, tuple[object, object]]
_ReliedOn = dict["LruProvenance", TraceFingerprint]
"""The earlier traces that account for some entries, each with its fingerprint as it is now."""


def changes_between_calls(code: CodeType) -> str:
    return f"what {code.co_name} reads changes between two calls, and the second goes on with the old value"


@dataclass
class LruHistory:
    """What the direct calls of this process have put in `lru_cache`s."""

    provenances: weakref.WeakSet[LruProvenance] = field(default_factory=weakref.WeakSet)
    marks: dict[str, set[str]] = field(default_factory=dict)
    """By the name of one of the program's own, digests of what its entries may follow from, and no manifest names."""


class LruReader:
    """Reads the caches for one call."""

    def __init__(self, history: LruHistory, scanner: PatchScanner, arrays: ArrayDigests) -> None:
        self._history, self._scanner, self._arrays = history, scanner, arrays
        self.outdated: dict[CodeType, str] = {}
        """The functions whose entries are from values that have changed since, with the message for that."""
        self._written_by = {entry: each for each in list(history.provenances) for entry in each.entries}
        self._still_holds: dict[LruProvenance, TraceFingerprint | None] = {}
        self._unaccounted: _Entries = {}
        """The entries at the last reading that no earlier trace accounts for."""
        self._accounted: set[_EntryId] = set()

    def read(self, walk: Walk, manifest: Manifest) -> tuple[Rows, _ReliedOn]:
        """Rows for the entries that no trace accounts for, and the traces that account for the rest.

        The rows also have what else a trace may change: the modules that are imported, and the filters that they add.
        """
        relied_on, self._unaccounted = {}, {}
        rows = Rows((f"whether {name} is imported", name in sys.modules) for name in manifest.subjects("first-import"))
        rows.append(("the filters of warnings", str(warnings.filters)))
        waiting: dict[int, tuple[LruCache, _Entries]] = {}
        aside = new_walk(walk.arrays, walk.scan, is_lenient=True)  # For what the accounted entries lead to.
        while True:
            for cache in (*walk.lru_caches, *aside.lru_caches):
                if id(cache.holder) not in waiting:
                    waiting[id(cache.holder)] = cache, _entries_in([cache])
                    marks = sorted(self._history.marks.get(cache.own_name, ()))
                    rows += ((MARK_LABEL + cache.position.label, each) for each in marks)
            walk.lru_caches, aside.lru_caches, met, accounted = [], [], len(walk.objects) + len(aside.objects), []
            for cache, entries in waiting.values():
                position = Position(cache.label, cache.position.is_own, sys.maxsize, cache.position.root)
                for entry in [entry for entry, (key, _) in entries.items() if _can_be_asked_for(key, walk, aside)]:
                    pair, writer = entries.pop(entry), self._written_by.get(entry)
                    theirs = self._if_it_holds(writer) if writer else None
                    if writer and theirs and writer.entries[entry].is_still(pair[1], self._arrays):
                        relied_on[writer] = theirs
                        self._accounted.add(entry)
                        accounted.append((position, pair[1]))
                        continue
                    self._unaccounted[entry] = pair
                    walk.add_at(position, pair)
                    function = vars(cache.holder).get("__wrapped__") if writer and writer.is_alive else None
                    if cache.own_name and type(function) is FunctionType and not theirs:
                        self.outdated[function.__code__] = changes_between_calls(function.__code__)
            rows += walk.finish()
            if accounted:
                aside.take_as_known(walk.objects.values())
                for each in accounted:
                    aside.add_at(*each)
                aside.finish()
            if len(walk.objects) + len(aside.objects) == met:
                return rows, relied_on

    def _if_it_holds(self, provenance: LruProvenance) -> TraceFingerprint | None:
        if provenance not in self._still_holds:
            self._still_holds[provenance] = provenance.still_holds(self._scanner, self._arrays)
        return self._still_holds[provenance]

    def gained(self, caches_before: list[LruCache]) -> _Entries:
        """What the trace has added to those, as of the last reading."""
        holders, old = {id(cache.holder) for cache in caches_before} - {id(sys)}, _entries_in(caches_before)
        return {each: pair for each, pair in self._unaccounted.items() if each[0] in holders and each not in old}

    def marks_for(
        self, gained: _Entries, caches_before: list[LruCache], rows_before: Rows | None, passing: str
    ) -> dict[str, str]:
        """The marks that the trace leaves. `passing` is a digest of the call, if it set something for a while."""
        own, mark = [cache for cache in caches_before if cache.own_name], passing
        if not self._accounted.issuperset(_entries_in(own)):
            # If it is unknown what the trace started from, no other run may pass for this one.
            rows = rows_before or Rows([("", os.urandom(8))])
            mark += Rows(row for row in rows if not row[0].startswith(MARK_LABEL)).digest
        filled = {entry[0] for entry in gained}
        return {cache.own_name: mark for cache in own if mark and id(cache.holder) in filled}

    def leave_marks(self, marks: dict[str, str]) -> None:
        for name, mark in marks.items():
            self._history.marks.setdefault(name, set()).add(mark)

    def put_down_to(self, roots: Roots, modules: list[str], taken: TraceFingerprint, gained: _Entries) -> LruProvenance:
        """Account for those entries by that trace, for as long as the result is held."""
        kept = {entry: _Kept.of(value, self._arrays) for entry, (_, value) in gained.items()}
        self._history.provenances.add(provenance := LruProvenance(roots, modules, taken, kept))
        return provenance


class LruProvenance:
    """What a watched trace depended on, and what it put in `lru_cache`s."""

    def __init__(
        self, roots: Roots, modules: list[str], taken: TraceFingerprint, entries: dict[_EntryId, _Kept]
    ) -> None:
        self._label, self._function, self._rest = roots[0][0], weakref.ref(roots[0][1]), roots[1:]
        self._modules, self.manifest, self._digest = modules, taken.manifest, taken.digest
        self.entries = entries

    @property
    def is_alive(self) -> bool:
        return self._function() is not None

    def still_holds(self, scanner: PatchScanner, arrays: ArrayDigests) -> TraceFingerprint | None:
        """Its fingerprint, if all that it depended on is as it was."""
        if (function := self._function()) is None:
            return None
        roots, scan = [(self._label, function), *self._rest], scanner.of(self._modules)
        with contextlib.suppress(RefusalError):
            taken = take_fingerprint(roots, self.manifest, scan, arrays)
            return taken if taken.digest == self._digest else None
        return None


_no_scan = functools.cache(PatchScan)


class _Kept(NamedTuple):
    """An entry's value as it was written. Holding the value itself would outlast its eviction."""

    digest: str
    code: list[weakref.ref[Any]]
    """Functions, classes and modules, which the digest takes by id, to be quick."""

    @staticmethod
    def of(value: object, arrays: ArrayDigests) -> _Kept:
        def describer(kind: type) -> Describer:
            return (lambda walk, value: walk.write(id(value))) if issubclass(kind, _CODE) else describer_for(kind)

        digest = (walk := Walk(_no_scan(), arrays, (), describer, is_lenient=True)).digest_of(value)
        return _Kept(digest, [weakref.ref(each) for each in walk.objects.values() if issubclass(type(each), _CODE)])

    def is_still(self, value: object, arrays: ArrayDigests) -> bool:
        return all(each() is not None for each in self.code) and _Kept.of(value, arrays).digest == self.digest


def _can_be_asked_for(key: Any, *walks: Walk) -> bool:
    """False if the key has a jaxpr or a function that the trace cannot reach, as that is equal only to itself."""
    if (kind := type(key)) is FunctionType or values.is_earlier_trace(kind):
        is_met = any(walk.has_met(key) for walk in walks)
        return is_met or (kind is FunctionType and owner_of_function(key) not in WATCHED)
    parts = key if kind is tuple else values.parts_of_tree(key)
    return all(_can_be_asked_for(part, *walks) for part in parts)


def _plain_or_id(key: Any) -> object:
    return tuple(map(_plain_or_id, key)) if type(key) is tuple else key if id(type(key)) in ATOMS else [id(key)]


def _entries_in(caches: Iterable[LruCache]) -> _Entries:
    entries = ((cache.holder, key, value) for cache in caches for key, value in cache.entries)
    return {(id(holder), hashed(_plain_or_id(key)), id(value)): (key, value) for holder, key, value in entries}
