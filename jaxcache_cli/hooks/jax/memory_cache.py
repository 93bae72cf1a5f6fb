"""The calls that JAX has in memory, whether or not the hooks saw them.

JAX's caches list their keys, but asking for a result could compute it. The garbage collector can read them instead.
"""

from __future__ import annotations

import gc
import weakref
from functools import cached_property
from itertools import compress, count
from typing import Any, NamedTuple

from ...keys.signature import Argument, Signature
from . import names
from .frames import CompileInputs, JittedCall, compile_inputs, describe_type, jitted_call, static_positions


class CachedTrace(NamedTuple):
    """The key under which JAX keeps one trace."""

    function: object
    context: tuple[Any, ...]
    info: Any
    signature: Any
    types: tuple[Any, ...]

    @property
    def statics(self) -> tuple[object, ...]:
        return tuple(self.signature.static_args)

    @property
    def structure(self) -> list[object]:
        return list(self.signature.dynamic_arg_treedefs)

    def call(self) -> JittedCall | None:
        """The call that made it, with each array's type in its place."""
        signature, leaves = self.signature, iter(self.types)
        trees = [
            tree.unflatten([next(leaves) for _ in range(tree.num_leaves)]) for tree in signature.dynamic_arg_treedefs
        ]
        statics = list(self.statics)
        kwargs = {name: trees.pop() for name in reversed(signature.dynamic_arg_names)}
        kwargs |= {name: statics.pop() for name in reversed(signature.static_arg_names)}
        length = len(trees) + len(statics)
        positions = static_positions(self.info.static_argnums, length)
        args = [(statics if index in positions else trees).pop(0) for index in range(length)]
        return jitted_call(self.info, self.function, args, kwargs)


class CachedLowering:
    """A program that JAX has lowered, and perhaps compiled."""

    def __init__(self, computation: Any, trace: CachedTrace | None) -> None:
        self._computation = computation
        self.trace = trace
        """None for a program that JAX derived from a trace, as under `grad`."""
        self.name, self.module = computation._name, computation._hlo
        self.has_executable = computation._executable is not None
        debug = getattr(computation.compile_args.get("all_args_info"), "debug_info", None)
        self.source = getattr(debug, "func_src_info", None)

    @cached_property
    def compiling(self) -> CompileInputs:
        return compile_inputs(self._computation.compile_args)

    @cached_property
    def signature(self) -> Signature:
        types = map(describe_type, self._computation.compile_args["global_out_avals"])
        return self.compiling.signature._replace(results=tuple(Argument(None, kind) for kind in types))


class _Contents:
    """One of JAX's caches, as the collector lists it: each result after the parts of its key."""

    def __init__(self, cache: object, result_type: str) -> None:
        self._parts = gc.get_referents(cache)
        # There are tens of thousands, so no loop of ours goes through them.
        kinds = list(map(type, self._parts))
        wanted = {kind for kind in set(kinds) if kind.__name__ == result_type}
        self.results = {place: self._parts[place] for place in compress(count(), map(wanted.__contains__, kinds))}

    def key(self, place: int, key_type: str) -> Any:
        before = map(self._parts.__getitem__, reversed(range(place)))
        parts = (part for each in before for part in (reversed(each) if type(each) is tuple else [each]))
        return next((part for part in parts if type(part).__name__ == key_type), None)


def _mark(jaxpr: Any) -> int:
    """What identifies a trace. Dropping its dead code makes another object, with the same variables."""
    return id(next(iter(getattr(jaxpr, "jaxpr", jaxpr).outvars), jaxpr))


def _traces(marks: set[int]) -> dict[int, CachedTrace]:
    cache = _Contents(names.TRACES.get(), names.NEW_SIGNATURE.path)
    traced = ((place, entry.pjit_params) for place, entry in cache.results.items() if entry.pjit_params)
    wanted = {
        id(cache.key(place, "ArgumentSignature")): mark
        for place, params in traced
        if (mark := _mark(params.params["jaxpr"])) in marks
    }
    return {
        wanted[id(rest[1])]: CachedTrace(function(), context, *rest[:3])
        for function, context, rest, _ in names.TRACES.get().cache_keys()
        if id(rest[1]) in wanted
    }


def lowerings_like(module: object) -> list[CachedLowering]:
    """The lowerings in JAX's memory that have the name of this module's. Releases before 0.6.2 keep none.

    JAX forgets a program at `clear_caches`, with its function object, and beyond its last 2,048.
    """
    listed = (name for name in (names.LOWERINGS, names.OLD_LOWERINGS) if not name.problem)
    caches = [_Contents(name.get(), "MeshComputation") for name in listed]
    name = next((each._name for cache in caches for each in cache.results.values() if each._hlo is module), None)
    found = [
        (result, _mark(jaxpr))
        for cache in caches
        for place, result in cache.results.items()
        if result._name == name and (jaxpr := cache.key(place, weakref.ref.__name__)()) is not None
    ]
    traces = _traces({mark for _, mark in found}) if found and not names.TRACES.problem else {}
    return [CachedLowering(result, traces.get(mark)) for result, mark in found]
