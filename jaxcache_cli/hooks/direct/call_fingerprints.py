"""The fingerprints of one call before and after its trace, and what the `lru_cache`s that it can reach hold.

A trace would use an `lru_cache`'s entries in the place of running its code. What a watched trace put there is accounted
for by what that trace depended on, since a later run that skips the trace will not have it. If the entry may also
follow from other entries, or from what the trace set for a while, the call leaves a *mark* on that cache, on a hit too.
Any other entry is fingerprinted as it is.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import os
import sys
import warnings
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ...clock import time
from ..capture.introspection import owner_of_file, owner_of_function
from .allowlist import WATCHED, RefusalError
from .describers import describer_for, new_walk
from .fingerprint import MARK_LABEL, Roots, SeenParts, TraceFingerprint, add_call, take_fingerprint
from .jax import values
from .jax.jit_call import JitCall
from .jax.patch_scan import PatchScan, PatchScanner, loaded_modules
from .shortcut import FunctionDigests, Manifest
from .walk import ATOMS, ArrayDigests, Describer, LruCache, Position, Rows, Walk, code_digest, hashed

_SEARCHED_FOR_THE_FUNCTION = 500
_CODE = (type, FunctionType, ModuleType)

_EntryId = tuple[int, bytes, int]
"""What tells an entry from another without holding it: its `lru_cache`, its key and its value."""
_Entries = dict[_EntryId, tuple[object, object]]
_ReliedOn = dict["LruProvenance", TraceFingerprint]
"""The earlier traces that account for some entries, each with its fingerprint as it is now."""


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Pause the collector. A fingerprint makes enough objects to start it, and leaves no cycles for it to find."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def changes_between_calls(code: CodeType) -> str:
    return f"what {code.co_name} reads changes between two calls, and the second goes on with the old value"


class BeforeTrace(NamedTuple):
    """A call's fingerprint before its trace, and the rows for what `lru_cache`s held then."""

    fingerprint: TraceFingerprint
    lru_caches: Rows

    def notes(self) -> dict[str, str]:
        return self.fingerprint.notes() | self.lru_caches.notes()


@dataclass
class LruHistory:
    """What the direct calls of this process have put in `lru_cache`s."""

    provenances: weakref.WeakSet[LruProvenance] = field(default_factory=weakref.WeakSet)
    marks: dict[str, set[str]] = field(default_factory=dict)
    """By the name of one of the program's own, digests of what its entries may follow from, and no manifest names."""


class CallFingerprints:
    """Takes the fingerprints of one call, for each manifest that is tried."""

    def __init__(self, call: JitCall, scanner: PatchScanner, history: LruHistory) -> None:
        self.call, self._scanner, self._history = call, scanner, history
        jitted = call.jitted
        self.roots: Roots = [(jitted.name, jitted.function), ("the options of jit", jitted.info), *call.arguments()]
        self.arrays = ArrayDigests()
        self.outdated: dict[CodeType, str] = {}
        """Code whose result JAX or an `lru_cache` has kept, with why running it again would not come to the same."""
        self._written_by = {entry: each for each in list(history.provenances) for entry in each.entries}
        self._still_holds: dict[LruProvenance, TraceFingerprint | None] = {}
        self._unaccounted: _Entries = {}
        """The entries after the trace that no earlier one accounts for."""
        self._accounted: set[_EntryId] = set()
        self._parts: SeenParts = {}
        self._walk_seconds = 0.0
        self.befores: dict[Manifest, BeforeTrace | RefusalError] = {}

    def as_earlier(self, options: object, modules: list[str]) -> CallFingerprints:
        """The fingerprints of the same call, with those options of `jit`, and only those of JAX's modules."""
        if options is self.call.jitted.info and modules == self.modules:
            return self
        other = copy.copy(self)
        other.roots, other.befores = [self.roots[0], (self.roots[1][0], options), *self.roots[2:]], {}
        other.modules = modules
        other.first_scan = other.scan_now()
        return other

    def identity(self) -> FunctionDigests:
        """Which of the program's functions is called. A library's wrapper holds it, or gets it as an argument."""
        walk, name = new_walk(self.arrays, is_lenient=True), self.call.jitted.name
        add_call(walk, self.roots)
        walk.finish(_SEARCHED_FOR_THE_FUNCTION)
        own = (code for code in walk.codes.values() if owner_of_file(code.co_filename) == "own")
        # Methods that Python makes from a string have no file, and nor has a function at the prompt.
        if code := min(own, key=lambda code: (code.co_name != name, code.co_filename[:1] == "<"), default=None):
            what, file = code_digest(code), code.co_filename
        else:
            file = getattr(sys.modules["__main__"], "__file__", None) or ""
            what = os.fsencode(os.path.basename(file))
        return FunctionDigests(hashed([name, what]).hex()[:16], hashed([name, os.path.abspath(file)]).hex()[:16])

    def kind_of_call(self) -> str:
        """A digest of the arguments' types, names and placements."""
        kind = self.call.placed, self.call.mesh, self.call.spelling, self.call.is_lowering
        return new_walk(self.arrays).digest_of(kind, "arguments")[:16]

    @functools.cached_property
    def modules(self) -> list[str]:
        return loaded_modules()

    def scan_now(self) -> PatchScan:
        """A scan for patches, of the modules that were there before the trace."""
        return self._scanner.of(self.modules)

    first_scan = functools.cached_property(scan_now)

    @_without_collections()
    def before(self, manifest: Manifest) -> BeforeTrace | None:
        """The fingerprint for that manifest as it was first taken. None if it cannot be fingerprinted."""
        if manifest not in self.befores:
            try:
                taken = take_fingerprint(self.roots, manifest, self.first_scan, self.arrays)
                self.befores[manifest] = BeforeTrace(taken, self._read_lru_caches(taken.walk, manifest)[0])
            except RefusalError as error:
                self.befores[manifest] = error.with_traceback(None)
        found = self.befores[manifest]
        return found if isinstance(found, BeforeTrace) else None

    @_without_collections()
    def after(self, manifest: Manifest, parts: SeenParts, used: set[str], scan: PatchScan) -> TraceFingerprint:
        """The fingerprint after the trace. It takes in all that was read by the traces whose entries it may use."""
        self._parts, included = parts, set[LruProvenance]()
        while True:
            started = time.perf_counter()
            taken = take_fingerprint(self.roots, manifest, scan, self.arrays, self._parts)
            self._walk_seconds = time.perf_counter() - started
            taken.walk.is_lenient = True  # What this trace has put in an `lru_cache` is no part of any fingerprint.
            _, relied_on, self._unaccounted = self._read_lru_caches(taken.walk, manifest)
            taken.walk.is_lenient = False
            if relied_on.keys() <= included:
                return taken
            for each in relied_on.keys() - included:
                manifest = Manifest(manifest | each.manifest.for_another(used))
                for number, theirs in relied_on[each].parts().items():
                    ours = self._parts.get(number, theirs)
                    self._parts[number] = None if ours is None or theirs is None else ours | theirs
            included.update(relied_on)

    @property
    def check_seconds(self) -> float:
        """What a hit would take, as far as it has been measured."""
        return self._scanner.seconds + self._walk_seconds

    @_without_collections()
    def now(self, manifest: Manifest) -> TraceFingerprint:
        return take_fingerprint(self.roots, manifest, self.scan_now(), self.arrays)

    def note_lru_writes(
        self, after: TraceFingerprint, is_current: bool, caches_before: list[LruCache], has_passing_state: bool
    ) -> dict[str, str]:
        """Put down to this trace what those `lru_cache`s have gained, and return the marks that it leaves on them."""
        seen = {id(cache.holder): cache.own_name for cache in caches_before if cache.holder is not sys}
        old = _entries_in(caches_before)
        if not (new := {each: pair for each, pair in self._unaccounted.items() if each[0] in seen and each not in old}):
            return {}
        mark = after.digest if has_passing_state else ""
        if any(seen.get(each[0]) and each not in self._accounted for each in old):
            before = self.befores.get(after.manifest)
            # If it is unknown what the trace started from, no other run may pass for this one.
            rows = before.lru_caches if isinstance(before, BeforeTrace) else Rows([("", os.urandom(8))])
            mark += Rows(row for row in rows if not row[0].startswith(MARK_LABEL)).digest
        self.leave_marks(marks := {name: mark for each in new if mark and (name := seen[each[0]])})
        if not is_current:  # It has fills, whose objects move the places of others.
            manifest = after.manifest.for_another(set())
            after = take_fingerprint(self.roots, manifest, self.scan_now(), self.arrays, self._parts)
        kept = {entry: _Kept.of(value, self.arrays) for entry, (_, value) in new.items()}
        provenance = LruProvenance(self.roots, self.modules, after, kept)
        self.call.memory.provenances.append(provenance)
        self._history.provenances.add(provenance)
        return marks

    def leave_marks(self, marks: dict[str, str]) -> None:
        for name, mark in marks.items():
            self._history.marks.setdefault(name, set()).add(mark)

    def _read_lru_caches(self, walk: Walk, manifest: Manifest) -> tuple[Rows, _ReliedOn, _Entries]:
        """Rows for the entries that no trace accounts for, the traces that account for the rest, and those entries.

        The rows also have what else a trace may change: the modules that are imported, and the filters that they add.
        """
        relied_on, unaccounted = {}, {}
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
                    if writer and theirs and writer.entries[entry].is_still(pair[1], self.arrays):
                        relied_on[writer] = theirs
                        self._accounted.add(entry)
                        accounted.append((position, pair[1]))
                        continue
                    unaccounted[entry] = pair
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
                return rows, relied_on, unaccounted

    def _if_it_holds(self, provenance: LruProvenance) -> TraceFingerprint | None:
        if provenance not in self._still_holds:
            self._still_holds[provenance] = provenance.still_holds(self._scanner, self.arrays)
        return self._still_holds[provenance]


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
