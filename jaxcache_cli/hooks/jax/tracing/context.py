"""The mesh and the settings that JAX's memory cache goes by."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from ....encoding import short_digest
from ....runs.events import InputChange
from .. import names


def _meshes(parts: tuple[Any, ...]) -> list[Any]:
    flat = (each for part in parts for each in (part if type(part) is tuple else [part]))
    return [each for each in flat if type(each).__name__ in ("Mesh", "AbstractMesh")]


def _describe_mesh(parts: tuple[Any, ...]) -> str | None:
    meshes = [mesh for mesh in _meshes(parts) if mesh.axis_names]
    return ", ".join(f"{name}={size}" for name, size in meshes[-1].shape.items()) if meshes else None


class Context:
    """The one that is in force."""

    def __init__(self, parts: tuple[Any, ...]) -> None:
        self._mesh = _describe_mesh(parts)
        # Most releases do not name the parts, so a setting counts if its value is among them.
        among, settings = set(map(id, parts)), sys.modules["jax"].config.values
        self._settings = {name: str(value) for name, value in settings.items() if id(value) in among}
        self.digest = short_digest(f"{self._mesh} {self._settings}")

    def changes_since(self, earlier: Context) -> Iterator[InputChange]:
        if self._mesh != earlier._mesh:
            yield "mesh", "", earlier._mesh, self._mesh
        for name, value in self._settings.items():
            if earlier._settings.get(name, value) != value:
                yield "setting", name, earlier._settings[name], value


_context_of = functools.lru_cache(maxsize=16)(Context)


def trace_context() -> Context:
    return _context_of(() if names.TRACE_CONTEXT.problem else names.TRACE_CONTEXT.get()())


def context_changes(before: tuple[Any, ...], after: tuple[Any, ...]) -> Iterator[InputChange]:
    """Between two that JAX has kept, which need not be in force."""
    if (meshes := (_describe_mesh(before), _describe_mesh(after)))[0] != meshes[1]:
        yield "mesh", "", *meshes
        return  # Entering a mesh sets other parts too.
    labels = () if names.CONTEXT_NAMES.problem else names.CONTEXT_NAMES.get()()
    labels = labels if len(labels) == len(after) else ["a setting of JAX's"] * len(after)
    for label, old, new in zip(labels, before, after, strict=False):
        if old != new and not _meshes((old, new)):
            yield "setting", label, str(old), str(new)
