"""A call as the user wrote it. Equinox's and NNX's own `jit` repack it, so that JAX sees other names, or none."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sized
from functools import cached_property
from types import FunctionType
from typing import Any, cast

from ...debug import swallowing
from ..jax.tracing.frames import Compiling, Frames, Jitted
from .fields import describe_fields
from .origin import attribute, layers, source_of

_LONGEST_LIST = 4096


class UsersCall:
    """Do not keep it."""

    def __init__(self, frames: Frames) -> None:
        self.frames, self._for_jax, self._relay = frames, frames.jitted(), frames.relay()

    @cached_property
    def _given(self) -> dict[str, object]:
        """The arguments, by the names of the user's function. Empty unless a library repacked them."""
        if self._relay and self._for_jax:
            with swallowing(TypeError, ValueError):
                signature = inspect.signature(attribute(self._relay.wrapper, "__wrapped__"))
                return dict(signature.bind(*self._relay.args, **self._relay.kwargs).arguments)
        return {}

    @cached_property
    def _given_leaves(self) -> list[tuple[str, object]]:
        trees, seen = sys.modules["jax"].tree_util, dict[int, object]()
        may_have_cycles = not (self._relay and self._relay.hides_function)

        def is_leaf(node: object) -> bool:
            """NNX's modules may refer back to each other, and JAX does not recover from flattening those."""
            is_again = may_have_cycles and id(node) in seen
            seen[id(node)] = node
            return is_again or (type(node) in (list, tuple) and len(cast(Sized, node)) > _LONGEST_LIST)

        with swallowing(Exception):
            return [
                (name + trees.keystr(path).removesuffix(".value"), leaf)  # NNX keeps each array in a variable.
                for name, tree in self._given.items()
                for path, leaf in trees.tree_leaves_with_path(tree, is_leaf)
            ]
        return []

    @cached_property
    def _traced_leaves(self) -> list[Any]:
        others = list(self._for_jax.others.values()) if self._for_jax else []
        return list(sys.modules["jax"].tree_util.tree_leaves(others))

    @cached_property
    def jitted(self) -> Jitted | None:
        if not (self._relay and self._relay.hides_function and self._for_jax and self._given):
            return self._for_jax
        function = attribute(self._relay.wrapper, "__wrapped__")
        *_, innermost = layers(function)
        traced = set(map(id, self._traced_leaves))
        # Only so many are noted, and a rate matters more than what lies deep in a model.
        statics = sorted((each for each in self._given_leaves if id(each[1]) not in traced), key=lambda s: len(s[0]))
        # Equinox rebuilds any other callable each time that it is asked, so that would always seem new.
        lasting = innermost if isinstance(innermost, FunctionType) else None
        return Jitted(source_of(function), lasting, dict(statics), self._given, self._for_jax.keywords)

    def fields(self) -> dict[str, str]:
        """The static fields of its arguments. NNX has packed its own into one that says nothing."""
        is_packed = self._relay and not self._relay.hides_function
        return describe_fields(self.jitted.others) if self.jitted and not is_packed else {}

    def _leaves_by_name(self, compiling: Compiling) -> dict[str, Any]:
        names = [name for name, _, _ in compiling.arguments or () if name]
        return dict(zip(names, self._traced_leaves, strict=True)) if len(names) == len(self._traced_leaves) else {}

    def compiling(self) -> Compiling:
        found = self.frames.compiling()
        if not (self._given and self.jitted and found.arguments):
            return found
        paths: dict[int, list[str]] = {}
        for path, leaf in self._given_leaves:
            paths.setdefault(id(leaf), []).append(path)
        leaves = self._leaves_by_name(found).items()
        names: dict[str | None, str] = {name: left.pop(0) for name, leaf in leaves if (left := paths.get(id(leaf)))}
        return Compiling(
            self.jitted.source,
            [(names.get(name, name), kind, is_used) for name, kind, is_used in found.arguments],
            {names.get(name, name): place for name, place in found.placements.items()},
            {names.get(name, name) for name in found.on_mesh},
        )

    def committed(self, compiling: Compiling) -> list[str] | None:
        """The arguments that are committed to their devices. None if the arrays cannot be told."""
        if not (leaves := self._leaves_by_name(compiling)):
            return None
        return [name for name, leaf in leaves.items() if attribute(leaf, "committed") is True]
