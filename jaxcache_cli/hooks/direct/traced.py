"""What a call's real trace gave, to hold the fresh trace and any shortcut against."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

from ...debug import log_swallowed
from ...encoding import to_json
from ..jax.direct import values
from ..jax.direct.fresh import Fresh
from ..jax.direct.program import Dispatch
from .data import is_same_memory
from .fingerprint import arrays, instances
from .fingerprint.fingerprint import Fingerprint
from .fingerprint.walk import Walk
from .manifest import Manifest
from .serving import Serving
from .shortcut import Loading, Outcome

_PROGRAM, _CONSTANTS, _RESULT = "another program", "other constants", "another kind of result"


def _contents(constants: list[Any]) -> list[object]:
    return [(each.shape, each.dtype, arrays.digest_of(each)) for each in map(values.on_host, constants)]


class Traced:
    def __init__(self, key: str, real: Dispatch, fresh: Fresh, fingerprint: Fingerprint) -> None:
        self._key, self._real, self._fresh, self._fingerprint = key, real, fresh, fingerprint

    def _described(self, value: object) -> str:
        """Types, values, and which parts are one object. What was there before the trace must be that very object."""
        known = self._fingerprint.walk
        walk = Walk(known.sweep, known.arrays, (), instances.choose)
        walk.is_lenient = True
        walk.take_as_known([*known.objects.values(), *self._real.results])
        walk.add("", value, is_own=False)
        return walk.finish().digest

    def _result_of(self, tree: Any) -> str | None:
        return (
            self._described((tree, tree.unflatten(self._real.results)))
            if tree.num_leaves == len(self._real.results)
            else None
        )

    @cached_property
    def _real_result(self) -> str | None:
        return self._result_of(self._real.out_tree)

    def _which_arrays(self, constants: list[Any]) -> list[int | None]:
        live = self._fingerprint.objects.values()
        own = ((id(one) for one in live if one is each or is_same_memory(one, each)) for each in constants)
        return [next(found, None) for found in own]

    def difference_of_fresh(self) -> str | None:
        if self._fresh.key != self._key:
            return _PROGRAM
        if _contents(self._fresh.constants) != _contents(self._real.constants):
            return _CONSTANTS
        return None if self._result_of(self._fresh.out_tree) == self._real_result else _RESULT

    def difference_of(self, outcome: Outcome, loading: Loading) -> str | None:
        """It goes through all that serves a hit, but for loading the executable and running it."""
        if outcome["key"] != self._key:
            return _PROGRAM
        try:
            serving = Serving(Manifest(), json.loads(to_json(outcome)), loading, self._fingerprint)
            program = serving.around(self._real.executable.xla_executable)
            served = program.as_dispatched(self._real)
            is_same_array = self._which_arrays(program.given_constants) == self._which_arrays(self._fresh.constants)
            if not is_same_array or _contents(served.constants) != _contents(self._real.constants):
                return _CONSTANTS
            is_alike = self._described(served.interface) == self._described(self._real.interface)
            return None if is_alike and self._result_of(served.out_tree) == self._real_result else _RESULT
        except Exception as error:
            log_swallowed(error)
            return f"an error ({type(error).__name__})"
