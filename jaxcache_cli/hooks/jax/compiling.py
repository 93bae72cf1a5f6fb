"""Asks JAX to compile or load, outside the course of a program."""

from __future__ import annotations

import copy
import hashlib
import importlib
from collections.abc import Callable
from typing import Any

from ...errors import JaxCacheError
from ...formats.options import with_devices
from . import capabilities, names


class _NoProfiler:
    """Stands where PGLE's profiler would."""

    def disable(self) -> None:
        """JAX calls this when the cache has the optimized program."""


def compile_afresh(lowered: Any) -> Callable[[], object]:
    """A way to compile `lowered` that passes JAX's in-memory caches by, and leaves it as it was."""
    capabilities.require("previews")
    lowering = copy.copy(getattr(lowered, "_lowering", None))
    if lowering is None or not hasattr(lowering, "compile_args"):
        raise JaxCacheError(f"expected the result of jax.jit(f).lower(...), not a {type(lowered).__name__}.")
    lowering._executable = None
    # This argument is part of the in-memory key.
    lowering.compile_args = {**lowering.compile_args, "pgle_profiler": _NoProfiler()}
    compile_now: Callable[[], object] = lowering.compile
    return compile_now


def hash_as_recorded(custom_hook: str, flag_prefixes: list[str]) -> None:
    names.CUSTOM_HOOK.set(lambda: custom_hook)
    names.call(names.FLAG_PREFIXES, flag_prefixes=flag_prefixes)


def parse_options(serialized: bytes) -> Any:
    return names.XLA.get().CompileOptions.ParseFromString(serialized)


def device_list(devices: list[Any]) -> Any:
    return names.XLA.get().DeviceList(tuple(devices))


def load_executable(backend: Any, executable: bytes, devices: list[Any], options: Any) -> Any:
    load = backend.deserialize_executable
    # A native function has no signature but the one in its documentation.
    placed = {"executable_devices": device_list(devices)} if "executable_devices" in load.__doc__ else {}
    return load(executable, compile_options=options, **placed)


def loading_ahead_problem() -> str | None:
    lost = capabilities.losses()
    problems = (lost.get("store"), lost.get("keys"), names.REQUEST.problem, names.LOOKUP.problem, names.XLA.problem)
    return next(filter(None, problems), None) or names.uncallable(names.HARDWARE, "hash_obj", "accelerators", "backend")


def hardware_digest(backend: Any) -> str:
    """Of what JAX hashes into a key about the machine."""
    import numpy

    hashed = hashlib.sha256()
    names.call(names.HARDWARE, hash_obj=hashed, accelerators=numpy.array(backend.devices()), backend=backend)
    return hashed.hexdigest()


def compile_bytecode(backend: Any, bytecode: bytes, devices: list[Any], serialized_options: bytes) -> None:
    """Ask for a recorded module as JAX would have. The options are as hashed, so what JAX blanked is put back."""
    import numpy

    options = parse_options(with_devices(serialized_options, [device.id for device in devices]))
    if not names.CUDA_PATH.problem and (cuda := names.CUDA_PATH.get()):
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = cuda
    with names.call(names.IR_CONTEXT):
        names.call(
            names.REQUEST,
            backend=backend,
            computation=importlib.import_module("jaxlib.mlir.ir").Module.parse(bytecode),
            compile_options=options,
            host_callbacks=[],
            devices=numpy.array(devices),
            executable_devices=device_list(devices),
        )
