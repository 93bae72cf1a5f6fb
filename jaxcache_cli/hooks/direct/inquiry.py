"""The fingerprints of one call, before and after its trace."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ..jax.direct.call import JitCall
from ..jax.direct.support import RefusalError
from ..jax.direct.sweep import Sweep, loaded_modules
from .fingerprint import fingerprint, instances
from .fingerprint.arrays import Arrays
from .fingerprint.fingerprint import Fingerprint, Roots
from .fingerprint.rows import Rows
from .fingerprint.walk import Memo, Walk
from .history import Basis, History, Past
from .manifest import Manifest


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A fingerprint makes enough objects to start several, and leaves no cycles for them to find."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Before(NamedTuple):
    fingerprint: Fingerprint
    history: Rows
    entries: dict[Any, Any]
    memos: list[Memo]

    def notes(self) -> dict[str, str]:
        return self.fingerprint.notes() | self.history.notes()


class Inquiry:
    def __init__(self, call: JitCall, past: Past) -> None:
        self.call, self._sweeps = call, past.sweeps
        jitted = call.jitted
        self.roots: Roots = [(jitted.name, jitted.function), ("the options of jit", jitted.info), *call.arguments()]
        self._modules, self._arrays = loaded_modules(), Arrays()
        self.basis = Basis(self.roots, self._modules)
        self._history = History(past, self.basis, self._arrays)
        self.befores: dict[Manifest, Before | RefusalError] = {}

    def kind_of_call(self) -> str:
        walk = Walk(Sweep(), self._arrays, (), instances.choose)
        walk.add("arguments", (self.call.placed, self.call.mesh, self.call.spelling), is_own=False)
        return walk.finish().digest[:16]

    def _sweep_now(self) -> Sweep:
        """Of the modules that were there before the trace."""
        return self._sweeps.of(self._modules)

    _first_sweep = cached_property(_sweep_now)

    @_without_collections()
    def before(self, manifest: Manifest) -> Before | None:
        """None if it cannot be fingerprinted."""
        if manifest not in self.befores:
            try:
                taken = fingerprint.take(self.roots, manifest, self._first_sweep, self._arrays)
                rows = self._history.take(taken.walk, manifest)
                self.befores[manifest] = Before(taken, rows, self._history.entries, self._history.memos)
            except RefusalError as error:
                self.befores[manifest] = error.with_traceback(None)
        found = self.befores[manifest]
        return found if isinstance(found, Before) else None

    @_without_collections()
    def after(self, seen: Manifest, used: set[str]) -> tuple[Manifest, Fingerprint]:
        """With the manifest widened to those of the earlier traces that this one may have used."""
        sweep, manifest = self._sweep_now(), seen
        while True:
            taken = fingerprint.take(self.roots, manifest, sweep, self._arrays)
            taken.walk.is_lenient = True  # What this trace has put in a memo is no part of any fingerprint.
            self._history.take(taken.walk, manifest)
            taken.walk.is_lenient = False
            wider = manifest.with_those_of(basis.manifest.less_tested(used) for basis in self._history.relied_on)
            if wider == manifest:
                return manifest, taken
            manifest = wider

    def note_passed(self, manifest: Manifest, after: Fingerprint, before: Before | None) -> None:
        self.basis.manifest, self.basis.digest = manifest, after.digest
        self._history.claim(before.entries if before else None)
