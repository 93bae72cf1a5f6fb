"""The calls that JAX has in memory, whether or not the hooks saw them.

JAX's caches list their keys, but asking for a result could compute it. The garbage collector can read them instead.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from ...keys.signature import Argument, Signature
from . import names
from .frames import CompileInputs, JittedCall, compile_inputs, describe_type, jitted_call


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
        positions = {index % length for index in self.info.static_argnums if -length <= index < length}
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


def _results(cache: object, key_type: str, result_type: str) -> Iterator[tuple[Any, Any]]:
    """The keys and results in one of JAX's caches. The collector lists a result after the parts of its key."""
    key = None
    for referent in gc.get_referents(cache):
        for part in referent if type(referent) is tuple else [referent]:
            if type(part).__name__ == key_type:
                key = part
        if type(referent).__name__ == result_type:
            yield key, referent


def _mark(jaxpr: Any) -> int:
    """What identifies a trace. Dropping its dead code makes another object, with the same variables."""
    return id(next(iter(getattr(jaxpr, "jaxpr", jaxpr).outvars), jaxpr))


def _traces() -> dict[int, CachedTrace]:
    cache = names.TRACES.get()
    keys = {
        id(rest[1]): CachedTrace(function(), context, *rest[:3]) for function, context, rest, _ in cache.cache_keys()
    }
    entries = _results(cache, "ArgumentSignature", names.NEW_SIGNATURE.path)
    return {
        _mark(entry.pjit_params.params["jaxpr"]): keys[id(signature)]
        for signature, entry in entries
        if entry.pjit_params and id(signature) in keys
    }


def lowerings() -> list[CachedLowering]:
    """Every lowering that JAX has in memory. Releases before 0.6.2 keep none.

    JAX forgets a program at `clear_caches`, with its function object, and beyond its last 2,048.
    """
    caches = [name.get() for name in (names.LOWERINGS, names.OLD_LOWERINGS) if not name.problem]
    found = [each for cache in caches for each in _results(cache, weakref.ref.__name__, "MeshComputation")]
    traces = _traces() if found and not names.TRACES.problem else {}
    return [CachedLowering(result, traces.get(_mark(jaxpr))) for key, result in found if (jaxpr := key()) is not None]
