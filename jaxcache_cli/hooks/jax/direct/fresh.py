"""A trace that reuses no earlier one, so that all the code which shapes its result runs again."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from ..compiling import compile_afresh
from ..names import Direct
from ..patches import patches
from .call import JitCall

_EAGER_CALLS_KEPT = 64


class Fresh(NamedTuple):
    key: str
    out_tree: Any
    constants: list[Any]
    """As the trace had them, so that one of the program's arrays is that very object."""


@contextlib.contextmanager
def forgetting() -> Iterator[None]:
    """JAX keeps traces by its context. We set a part that it has, since a new one would void all earlier traces."""
    jax = sys.modules["jax"]
    memory = Direct.OWN_MEMORY.get()(Direct.NEW_MEMORY.get()(_EAGER_CALLS_KEPT))
    with memory, patches.hidden(), jax.log_compiles(False), jax.explain_cache_misses(False):
        yield


def lower(call: JitCall) -> Any:
    jitted = SimpleNamespace(_fun=call.jitted.function, _jit_info=call.jitted.info)
    traced = contextvars.copy_context().run(Direct.TRACE.get(), jitted, *call.args, **call.kwargs)
    traced._meta_tys_flat = list(call.placed)  # The call may since have donated some of its arrays.
    # Or the program's classes would be built around stand-ins for arrays.
    traced._in_tree = sys.modules["jax"].tree.structure(((0,) * len(call.placed), {}))
    return traced.lower()


def describe(lowered: Any) -> Fresh:
    key = patches.preview(compile_afresh(lowered), lambda _, key: key)
    return Fresh(key, lowered.out_tree, list(lowered._lowering.const_args))
