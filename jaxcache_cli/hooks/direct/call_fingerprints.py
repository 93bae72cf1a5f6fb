"""The fingerprints of one call, before and after its trace."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from ...clock import time
from ..capture.introspection import owner_of_file
from .allowlist import RefusalError
from .describers import new_walk
from .fingerprint import Roots, SeenParts, TraceFingerprint, add_call, take_fingerprint
from .jax.jit_call import JitCall
from .jax.patch_scan import PatchScan, PatchScanner, loaded_modules
from .lru_caches import LruHistory, LruProvenance, LruReader
from .shortcut import FunctionDigests, Manifest
from .walk import ArrayDigests, LruCache, Rows, code_digest, hashed

_SEARCHED_FOR_THE_FUNCTION = 500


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


class BeforeTrace(NamedTuple):
    """A call's fingerprint before its trace, and the rows for what `lru_cache`s held then."""

    fingerprint: TraceFingerprint
    lru_caches: Rows

    def notes(self) -> dict[str, str]:
        return self.fingerprint.notes() | self.lru_caches.notes()


class CallFingerprints:
    """Takes the fingerprints of one call, for each manifest that is tried."""

    def __init__(self, call: JitCall, scanner: PatchScanner, history: LruHistory) -> None:
        self.call, self._scanner = call, scanner
        jitted = call.jitted
        self.roots: Roots = [(jitted.name, jitted.function), ("the options of jit", jitted.info), *call.arguments()]
        self.arrays = ArrayDigests()
        self.lru_caches = LruReader(history, scanner, self.arrays)
        self.outdated = self.lru_caches.outdated
        """Code whose result JAX or an `lru_cache` has kept, with why running it again would not come to the same."""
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
                self.befores[manifest] = BeforeTrace(taken, self.lru_caches.read(taken.walk, manifest)[0])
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
            _, relied_on = self.lru_caches.read(taken.walk, manifest)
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
        if not (gained := self.lru_caches.gained(caches_before)):
            return {}
        before = self.befores.get(after.manifest)
        rows = before.lru_caches if isinstance(before, BeforeTrace) else None
        marks = self.lru_caches.marks_for(gained, caches_before, rows, after.digest if has_passing_state else "")
        self.lru_caches.leave_marks(marks)
        if not is_current:  # It has fills, whose objects move the places of others.
            manifest = after.manifest.for_another(set())
            after = take_fingerprint(self.roots, manifest, self.scan_now(), self.arrays, self._parts)
        self.call.memory.provenances.append(self.lru_caches.put_down_to(self.roots, self.modules, after, gained))
        return marks
