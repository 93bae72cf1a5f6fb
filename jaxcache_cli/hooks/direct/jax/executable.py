"""Executables, traces and settings: what is taken from one call of JAX's, and put together for a later one."""

from __future__ import annotations

import contextlib
import contextvars
import importlib
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from ...jax import executables, jax_patterns, names, state, versions
from ...jax.executables import compile_afresh
from ...jax.names import DirectNames
from ...jax.patches import patches
from ...jax.timers import REQUEST_EVENT
from ..allowlist import RefusalError
from .jit_call import SLOW_PATH, FastPathResult, JitCall, default_backend, trace_as_placed

CALLS_BACK = "it calls back to Python, as jax.debug.print and Equinox's error checks do"

CONTEXT = "the mesh, or another context of JAX's around the call,"

_KEPT_FIELDS = (
    *("device_list", "backend", "name", "committed", "kept_var_idx", "input_avals", "output_avals"),
    *("input_shardings", "output_shardings", "xla_in_layouts", "dispatch_in_layouts", "xla_out_layouts"),
)
_EMPTY_FIELDS = ("unordered_effects", "ordered_effects", "keepalive", "host_callbacks")
_UNSET_FIELDS = ("mut", "all_args_info", "pgle_profiler")


class Dispatch(NamedTuple):
    """What JAX hands to its fast path at the end of a call."""

    executable: Any
    out_tree: Any
    results: list[Any]
    arguments: int
    effects: Any
    constants: list[Any]
    """Arrays of the trace's that JAX passes as arguments, so that no key covers them."""
    staged: tuple[Any, ...] = ()
    """What `.lower().compile()` says of the arguments."""

    @property
    def interface(self) -> tuple[Any, ...]:
        """All that is needed to call the executable. Raises RefusalError if there is more to the call."""
        unloaded = self.executable._unloaded_executable
        if unloaded.host_callbacks or unloaded.keepalive:
            raise RefusalError(CALLS_BACK)
        if unloaded.mut or unloaded.ordered_effects or unloaded.unordered_effects or self.effects:
            raise RefusalError("it has an effect when it runs, such as writing to a ref")
        fields = (getattr(unloaded, name) for name in _KEPT_FIELDS)
        return tuple(tuple(field) if type(field) is list else field for field in fields)


def is_in_call_from(frame: FrameType | None, outer: FrameType | None) -> bool:
    """Whether JAX is at work on the call which `outer` made, and not on one inside it."""
    depth = 0
    while frame and frame is not outer:
        depth += frame.f_code.co_name == SLOW_PATH.co_name
        frame = frame.f_back
    return frame is not None and depth == 1


def dispatch_in(frame: FrameType) -> Dispatch:
    """The dispatch in a frame of `FAST_PATH`."""
    given = frame.f_locals
    results, arguments, constants = list(given["out_flat"]), len(given["args_flat"]), list(given["const_args"])
    return Dispatch(given["executable"], given["out_tree"], results, arguments, given["effects"], constants)


def needs_lapack(module: str) -> bool:
    """Whether a module calls LAPACK. Raises RefusalError for a custom call that lowering may have to prepare."""
    if (call := re.search(jax_patterns.UNPREPARED_CALL, module)) and not jax_patterns.ANY_CALLBACK.search(module):
        what = f"custom_call {call[1] or ''}".strip() if "custom_call" in call[0] else "host transfer"
        raise RefusalError(f"it has a {what}, which lowering may have to prepare")
    return any(f"@{library}_" in module for library in ("lapack", "blas", "cuhybrid"))


def start_lapack(backend: Any) -> None:
    """Start LAPACK as lowering does. Without that the executable calls through null pointers."""
    DirectNames.START_LAPACK.get()()
    if backend.platform != "cpu":
        DirectNames.START_GPU_LAPACK.get()()


def register_class(kind: type) -> None:
    with contextlib.suppress(ValueError):  # It is registered already.
        DirectNames.REGISTER_CLASS.get()(kind)


def placed_on(interface: tuple[Any, ...]) -> tuple[Any, Any]:
    """The backend and the devices of an interface."""
    return interface[1], interface[0]


def timed_as_request(interface: tuple[Any, ...]) -> contextlib.AbstractContextManager[Any]:
    message = "Finished XLA compilation of {fun_name} in {elapsed_time:.9f} sec"
    timer: contextlib.AbstractContextManager[Any] = names.TIMER.get()(message, interface[2], REQUEST_EVENT)
    return timer


def announce_hit() -> None:
    """Fire the events that JAX does for a hit of its own."""
    for event in ("compile_requests_use_cache", "cache_hits"):
        sys.modules["jax"].monitoring.record_event(f"/jax/compilation_cache/{event}")


class DirectExecutable:
    """A loaded executable, with all that JAX needs to call it."""

    def __init__(
        self, loaded: Any, interface: tuple[Any, ...], out_tree: Any, constants: list[Any], staged: tuple[Any, ...]
    ) -> None:
        fields = dict(zip(_KEPT_FIELDS, interface, strict=True))
        empty: dict[str, object] = {name: [] for name in _EMPTY_FIELDS} | dict.fromkeys(_UNSET_FIELDS)
        self.executable = DirectNames.UNLOADED.get()(xla_executable=loaded, **fields, **empty).load()
        self.given_constants = constants
        self.out_tree, self.staged = out_tree, staged
        typed = zip(constants, fields["input_avals"], strict=False)
        self.constants = self.executable.shard_const_args([_as_constant(*each) for each in typed])

    def as_dispatched(self, real: Dispatch) -> Dispatch:
        """What a call of this program would have given, if its executable had computed the same arrays."""
        return real._replace(executable=self.executable, out_tree=self.out_tree, constants=list(self.constants))

    def call(self, call: JitCall) -> FastPathResult:
        flat = self.executable.unsafe_call(*self.constants, *call.leaves)
        result = self.out_tree.unflatten(flat)
        given = {"executable": self.executable, "out_tree": self.out_tree, "args_flat": call.leaves, "out_flat": flat}
        rest = {"effects": (), "consts_for_constvars": (), "pgle_profiler": None, "const_args": self.constants}
        return result, names.call(DirectNames.FAST_PATH, **given, **rest), False


def _as_constant(data: Any, kind: Any) -> Any:
    if type(kind.dtype) is DirectNames.KEY_TYPE.get() and type(data) is not DirectNames.KEY_ARRAY.get():
        return sys.modules["jax"].random.wrap_key_data(data, impl=kind.dtype._impl.name)
    return data


def key_of_nothing(backend: Any) -> str:
    """JAX's key for an empty program. If two processes agree on it, they agree on all of any key but its program."""
    import numpy

    devices = backend.devices()[:1]
    options = names.call(DirectNames.DEFAULT_OPTIONS, num_replicas=1, num_partitions=1, backend=backend)
    with names.call(names.IR_CONTEXT):
        module = importlib.import_module("jaxlib.mlir.ir").Module.parse("module @nothing {}")
        takes_array = "devices" in names.parameters_of(names.REQUEST)
        placed = numpy.array(devices) if takes_array else executables.device_list(devices)
        return str(
            names.call(names.LABELLED_KEY, module=module, devices=placed, compile_options=options, backend=backend)
        )


# A trace that reuses no earlier one, so that all the code which shapes its result runs again.

_EAGER_CALLS_KEPT = 64


class FreshTrace(NamedTuple):
    key: str
    out_tree: Any
    constants: list[Any]
    """The arrays as the trace had them, so that one of the program's is that very object."""


@contextlib.contextmanager
def without_earlier_traces() -> Iterator[None]:
    """Hide JAX's traces, which it keeps by its context. We set a part that it has: a new one would void them."""
    jax = sys.modules["jax"]
    memory = DirectNames.OWN_MEMORY.get()(DirectNames.NEW_MEMORY.get()(_EAGER_CALLS_KEPT))
    with memory, patches.hidden(), jax.log_compiles(False), jax.explain_cache_misses(False):
        yield


def lower_afresh(call: JitCall) -> Any:
    traced = contextvars.copy_context().run(trace_as_placed, call.jitted, call.args, call.kwargs, call.placed)
    # Or the program's classes would be built around stand-ins for arrays.
    traced._in_tree = sys.modules["jax"].tree.structure(((0,) * len(call.placed), {}))
    return traced.lower()


def describe_fresh(lowered: Any) -> FreshTrace:
    key = patches.preview(compile_afresh(lowered), lambda _, key: key)
    return FreshTrace(key, lowered.out_tree, list(lowered._lowering.const_args))


# All of JAX's state that bears on a trace or on its key.

# These say where things are kept, or what is logged.
_LEFT_OUT = (
    *(state.DIRECTORY, state.MAX_SIZE, state.TIME_THRESHOLD, state.SIZE_THRESHOLD, "jax_raise_persistent_cache_errors"),
    *("jax_log_compiles", "jax_explain_cache_misses", "jax_debug_log_modules", "jax_logging_level"),
    "jax_traceback_filtering",
)


def settings() -> list[tuple[str, object]]:
    return [(name, value) for name, value in sorted(sys.modules["jax"].config.values.items()) if name not in _LEFT_OUT]


def describe_settings() -> Iterator[tuple[str, object]]:
    backend = default_backend()
    yield from settings()
    yield CONTEXT, names.TRACE_CONTEXT.get()()
    yield "XLA_FLAGS", (os.environ.get("XLA_FLAGS"), os.environ.get("LIBTPU_INIT_ARGS"))
    yield "the devices", tuple((device, device.device_kind) for device in backend.devices())


def describe_compiler() -> tuple[str, object]:
    """What follows from those settings and the machine, so that no trace could change it alone."""
    return "the compiler, its options or the hardware", (tuple(versions.installed()), key_of_nothing(default_backend()))
