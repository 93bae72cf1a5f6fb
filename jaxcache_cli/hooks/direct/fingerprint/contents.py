"""Tells whether some objects' data has changed within one process. Code goes by identity, which makes it quick."""

from __future__ import annotations

from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType

from ...jax.direct.sweep import Sweep
from . import instances
from .arrays import Arrays
from .walk import Describer, Walk


def _by_identity(walk: Walk, value: object) -> None:
    walk.write(id(value))


def _choose(kind: type) -> Describer:
    is_code = issubclass(kind, (type, FunctionType, BuiltinFunctionType, ModuleType))
    return _by_identity if is_code else instances.choose(kind)


class Contents:
    def __init__(self, values: Iterable[object]) -> None:
        self._values = tuple(values)
        self._digest = self._take()

    def _take(self) -> str:
        walk = Walk(Sweep(), Arrays(), (), _choose)
        walk.is_lenient = True
        walk.add("", self._values, is_own=False)
        return walk.finish().digest

    def has_changed(self) -> bool:
        return self._take() != self._digest
