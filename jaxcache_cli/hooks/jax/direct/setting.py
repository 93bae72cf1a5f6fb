"""All of JAX's state that bears on a trace or on its key."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from .. import names, state
from .call import default_backend
from .program import key_of_nothing

# These say where things are kept, or what is logged.
_LEFT_OUT = (
    *(state.DIRECTORY, state.MAX_SIZE, state.TIME_THRESHOLD, state.SIZE_THRESHOLD, "jax_raise_persistent_cache_errors"),
    *("jax_log_compiles", "jax_explain_cache_misses", "jax_debug_log_modules", "jax_logging_level"),
    "jax_traceback_filtering",
)


def describe() -> Iterator[tuple[str, object]]:
    jax, backend = sys.modules["jax"], default_backend()
    yield from ((name, value) for name, value in sorted(jax.config.values.items()) if name not in _LEFT_OUT)
    yield "JAX's context", names.TRACE_CONTEXT.get()()
    yield "XLA_FLAGS", (os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS"))
    yield "the devices", tuple((device, device.device_kind) for device in backend.devices())
    yield "the compiler, its options or the hardware", (tuple(state.versions()), key_of_nothing(backend))
