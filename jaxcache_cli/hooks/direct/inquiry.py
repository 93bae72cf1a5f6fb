"""The fingerprints of one call, before and after its trace."""

from __future__ import annotations

import contextlib
import copy
import gc
import os
import sys
import weakref
from collections.abc import Iterator
from functools import cached_property
from types import CodeType
from typing import NamedTuple

from ..jax.direct import origins
from ..jax.direct.call import JitCall
from ..jax.direct.support import RefusalError
from ..jax.direct.sweep import Sweep, Sweeps, loaded_modules
from .fingerprint import fingerprint, instances
from .fingerprint.arrays import Arrays
from .fingerprint.code import digest_of
from .fingerprint.fingerprint import Fingerprint, Roots
from .fingerprint.rows import Rows, hashed
from .fingerprint.walk import Memo, Walk
from .manifest import Manifest
from .memos import Basis, Memos, entries_in

_SEARCHED_FOR_THE_FUNCTION = 500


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
    memos: Rows

    def notes(self) -> dict[str, str]:
        return self.fingerprint.notes() | self.memos.notes()


class Identity(NamedTuple):
    """Another project may have a function of the same name, in a file of the same name."""

    function: str
    """A digest of its name and its code, which another checkout shares."""
    home: str
    """A digest of its name and its file's path, which outlasts an edit."""


class Inquiry:
    def __init__(self, call: JitCall, sweeps: Sweeps, bases: weakref.WeakSet[Basis]) -> None:
        self.call, self._sweeps, self._bases = call, sweeps, bases
        jitted = call.jitted
        self.roots: Roots = [(jitted.name, jitted.function), ("the options of jit", jitted.info), *call.arguments()]
        self._modules, self.arrays = loaded_modules(), Arrays()
        self.outdated: list[CodeType] = []
        """Code whose result JAX or an `lru_cache` has kept, though what it reads has changed."""
        self._memos = Memos(list(bases), sweeps, self.arrays, self.outdated)
        self.befores: dict[Manifest, Before | RefusalError] = {}

    def with_options(self, options: object) -> Inquiry:
        """Of the same call, had the function been jitted with those."""
        if options is self.call.jitted.info:
            return self
        other = copy.copy(self)
        other.roots, other.befores = [self.roots[0], (self.roots[1][0], options), *self.roots[2:]], {}
        return other

    def identity(self) -> Identity:
        """A library's wrapper holds the program's function, or is given it as an argument."""
        walk, name = Walk(Sweep(), self.arrays, (), instances.choose), self.call.jitted.name
        walk.is_lenient = True
        fingerprint.add_call(walk, self.roots)
        walk.finish(_SEARCHED_FOR_THE_FUNCTION)
        own = (code for code in walk.codes.values() if origins.of_file(code.co_filename) == "own")
        # Methods that Python makes from a string have no file, and nor has a function at the prompt.
        if code := min(own, key=lambda code: (code.co_name != name, code.co_filename[:1] == "<"), default=None):
            what, file = digest_of(code), code.co_filename
        else:
            file = getattr(sys.modules["__main__"], "__file__", None) or ""
            what = os.fsencode(os.path.basename(file))
        return Identity(hashed([name, what]).hex()[:16], hashed([name, os.path.abspath(file)]).hex()[:16])

    def kind_of_call(self) -> str:
        walk = Walk(Sweep(), self.arrays, (), instances.choose)
        walk.add("arguments", (self.call.placed, self.call.mesh, self.call.spelling), is_own=False)
        return walk.finish().digest[:16]

    def sweep_now(self) -> Sweep:
        """Of the modules that were there before the trace."""
        return self._sweeps.of(self._modules)

    first_sweep = cached_property(sweep_now)

    @_without_collections()
    def before(self, manifest: Manifest) -> Before | None:
        """None if it cannot be fingerprinted."""
        if manifest not in self.befores:
            try:
                taken = fingerprint.take(self.roots, manifest, self.first_sweep, self.arrays)
                self.befores[manifest] = Before(taken, self._memos.take(taken.walk, manifest))
            except RefusalError as error:
                self.befores[manifest] = error.with_traceback(None)
        found = self.befores[manifest]
        return found if isinstance(found, Before) else None

    @_without_collections()
    def after(self, seen: Manifest, used: set[str]) -> tuple[Manifest, Fingerprint]:
        """With the manifest widened to those of the earlier traces whose memos this one may have used."""
        sweep, manifest = self.sweep_now(), seen
        while True:
            taken = fingerprint.take(self.roots, manifest, sweep, self.arrays)
            taken.walk.is_lenient = True  # What this trace has put in a memo is no part of any fingerprint.
            self._memos.take(taken.walk, manifest)
            taken.walk.is_lenient = False
            wider = manifest.with_those_of(basis.manifest.less_tested(used) for basis in self._memos.relied_on)
            if wider == manifest:
                return manifest, taken
            manifest = wider

    def note_passed(self, manifest: Manifest, after: Fingerprint, memos_before: list[Memo]) -> None:
        """What those memos have gained is this trace's."""
        seen, old = {id(memo.holder) for memo in memos_before} - {id(sys)}, entries_in(memos_before)
        if new := {each: pair for each, pair in self._memos.unaccounted.items() if each[0] in seen and each not in old}:
            self.call.memory.bases.append(basis := Basis(self.roots, self._modules, manifest, after.digest, new))
            self._bases.add(basis)
