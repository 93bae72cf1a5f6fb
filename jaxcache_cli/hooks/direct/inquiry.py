"""The fingerprints of one call, before and after its trace."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import Any, NamedTuple

from ..jax.direct.call import JitCall
from ..jax.direct.support import RefusalError
from ..jax.direct.sweep import Sweep, loaded_modules
from ..jax.direct.traces import Traces
from .fingerprint import fingerprint, instances
from .fingerprint.arrays import Arrays
from .fingerprint.fingerprint import Fingerprint, Roots
from .fingerprint.rows import Rows
from .fingerprint.walk import Walk
from .manifest import Manifest


class Before(NamedTuple):
    fingerprint: Fingerprint
    history: Rows

    def notes(self) -> dict[str, str]:
        return self.fingerprint.rows.notes() | self.history.notes()


class Basis:
    """What a watched trace depended on. JAX may use parts of that trace in a later one, which then depends on it too."""

    def __init__(self, roots: Roots, modules: list[str]) -> None:
        self._label, self._function, self._rest = roots[0][0], weakref.ref(roots[0][1]), roots[1:]
        self._modules = modules
        self.manifest = Manifest()
        self.digest: str | None = None
        """None until it has passed."""

    def still_holds(self, traces: Traces, arrays: Arrays) -> bool:
        if self.digest is None or (function := self._function()) is None:
            return False
        sweep = Sweep().run(self._modules, traces.keyed_flattens)
        try:
            return fingerprint.take([(self._label, function), *self._rest], self.manifest, sweep, arrays).digest == self.digest
        except RefusalError:
            return False


class Inquiry:
    def __init__(self, call: JitCall, traces: Traces) -> None:
        self.call, self._traces = call, traces
        jitted = call.jitted
        self.roots: Roots = [(jitted.name, jitted.function), ("the options of jit", jitted.info), *call.arguments()]
        self._modules, self._arrays = loaded_modules(), Arrays()
        self.basis = Basis(self.roots, self._modules)
        self.befores: dict[Manifest, Before | RefusalError] = {}
        self._holding: dict[Basis, bool] = {}
        self._relied_on: set[Basis] = set()

    def kind_of_call(self) -> str:
        walk = Walk(Sweep(), self._arrays, (), instances.choose)
        walk.add("arguments", (self.call.placed, self.call.mesh, self.call.spelling))
        return walk.finish().digest[:16]

    @cached_property
    def _sweep(self) -> Sweep:
        return Sweep().run(self._modules, self._traces.keyed_flattens)

    def _earlier_traces(self, function: Any) -> list[Any]:
        """Those that nothing else accounts for."""
        found = []
        for trace in self._traces.of(function):
            if (basis := trace.watch) is self.basis:
                continue
            if isinstance(basis, Basis) and basis not in self._holding:
                self._holding[basis] = basis.still_holds(self._traces, self._arrays)
            if isinstance(basis, Basis) and self._holding[basis]:
                self._relied_on.add(basis)
            elif trace.jaxpr is None:
                raise RefusalError("it can reach a function that JAX has traced too many times to check")
            else:
                found.append(trace.jaxpr)
        return found

    def before(self, manifest: Manifest) -> Before | None:
        if manifest not in self.befores:
            try:
                taken = fingerprint.take(self.roots, manifest, self._sweep, self._arrays)
                self.befores[manifest] = Before(taken, fingerprint.take_history(taken.walk, manifest, self._earlier_traces))
            except RefusalError as error:
                self.befores[manifest] = error.with_traceback(None)
        found = self.befores[manifest]
        return found if isinstance(found, Before) else None

    def after(self, seen: Manifest) -> tuple[Manifest, Fingerprint]:
        """With the manifest widened to those of the earlier traces that this one may have used."""
        sweep, manifest = Sweep().run(self._modules, self._traces.keyed_flattens), seen
        self._relied_on.clear()
        while True:
            taken = fingerprint.take(self.roots, manifest, sweep, self._arrays)
            fingerprint.take_history(taken.walk, manifest, self._earlier_traces)
            wider = manifest.with_those_of(basis.manifest for basis in self._relied_on)
            if wider == manifest:
                return manifest, taken
            manifest = wider
