"""Makes a record of the request that JAX is serving."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from ...encoding import Json, digest, short_digest, to_json
from ...explainer.stablehlo import CUSTOM_PARTITIONING, ELIDED, is_library
from ...keys.names import function_of, module_of
from ...keys.record import Record
from ..jax import state
from ..jax.call import Call
from ..jax.frames import traced
from ..jax.state import setting
from .origin import describe_function, source_digest
from .statics import describe_statics

MAX_TEXT_CHARACTERS = 64_000_000
MAX_CONSTANT_BYTES = 4_000_000
"""A program with more is recorded without its module, which would hold every constant a second time."""

_LARGEST_PRINTED_CONSTANT = 64
_TRACING_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
_SOURCE_FILE = re.compile(r'= loc\("([^"\n]+)":\d')
_CALLBACK = re.compile(r"custom_call @\w*callback")
_REMOVING_POINTERS = "jax_remove_custom_partitioning_ptr_from_cache_key"


def make_record(call: Call, key: str, seen: Json, replayed: Record | None = None) -> Record:
    """Call this before compiling: the compiler may change the module in place."""
    computed, trace, versions = call.keys[key], traced(call.frame), state.versions()
    components, backend = computed.components, computed.backend
    function, siblings = describe_function(trace.source, function_of(module_of(key)), trace.function, call.frame)
    text = computed.module.operation.get_asm(
        enable_debug_info=True, large_elements_limit=_LARGEST_PRINTED_CONSTANT, assume_verified=True
    )
    files = (file for file in set(_SOURCE_FILE.findall(text)) if not is_library(file))
    arguments = trace.arguments and [(name, _type(value), used) for name, value, used in trace.arguments]
    statics = None if trace.statics is None else describe_statics(trace.statics)
    constants = _large_constants(computed.module) if ELIDED in text else []
    header = {
        "key": key,
        "jaxlib": versions.jaxlib,
        "build": versions.build,
        "platform": platform_name(backend),
        "seconds": None,
        "signature": digest(_signature(text, statics))[:16],
        "function": function,
        "seen": seen,
    }
    facts = {
        "jax": versions.jax,
        "backend": [backend.platform, backend.platform_version],
        "devices": {**describe_devices(backend), "used": [device.id for device in computed.devices]},
        "flags": _by_origin(components.flags),
        "arguments": arguments,
        "statics": statics,
        "siblings": siblings,
        "sources": {os.path.basename(file): found for file in sorted(files) if (found := source_digest(file))},
        "large_constants": [constant.digest for constant in constants],
        "settings": {name: str(setting(name)) for name in _TRACING_SETTINGS},
        "callbacks": len(_CALLBACK.findall(text)) if call.callbacks is None else call.callbacks,
        "compile_callback": _compile_callback(text),
        "locations_hashed": bool(setting("jax_compilation_cache_include_metadata_in_key")),
        "pointers_removed": bool(setting(_REMOVING_POINTERS)),
    }
    if replayed:
        # Bytecode has no names or source lines, so those come from the record that it was taken from.
        header |= {name: replayed.header[name] for name in ("function", "signature")}
        facts |= {
            name: replayed.facts[name]
            for name in ("arguments", "statics", "siblings", "sources", "settings", "callbacks")
        }
        text = replayed.text
    module = computed.bytecode() if sum(constant.size for constant in constants) <= MAX_CONSTANT_BYTES else None
    return Record.create(header, components, facts, text if len(text) <= MAX_TEXT_CHARACTERS else "", module)


def _compile_callback(text: str) -> str | None:
    """What makes XLA call the program while it compiles, where the key holds nothing of that code but its address."""
    if "custom_call @InspectSharding(" in text:
        return "inspect_array_sharding"
    is_partitioned = f"custom_call @{CUSTOM_PARTITIONING}(" in text
    return "custom_partitioning" if is_partitioned and not setting(_REMOVING_POINTERS) else None


def _signature(text: str, statics: dict[str, str] | None) -> bytes:
    """The main function's types, which read the same in every release."""
    start = max(text.find("func.func public @main("), 0)
    return to_json([re.findall(r"tensor<[^>]*>", text[start : text.find("\n", start)]), statics or {}])


def _type(value: Any) -> str:
    name = str(getattr(value, "dtype", "token"))
    if name.startswith("key"):
        short = name
    elif name == "bool":
        short = "pred"
    else:
        short = re.sub(r"^(?:(bf|f)loat|(u)int|(c)omplex)", r"\1\2\3", re.sub(r"^int", "s", name)).replace("_", "")
    weak = "weakly typed " if getattr(value, "weak_type", False) else ""
    return f"{weak}{short}[{','.join(map(str, getattr(value, 'shape', ())))}]"


def _by_origin(flags: Sequence[str]) -> dict[str, list[str]]:
    """The hashed flags, by where each was given. The places are in the order in which JAX reads them."""
    given = {name: Counter(os.environ.get(name, "").split()) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}
    found: dict[str, list[str]] = {name: [] for name in (*given, "argv")}
    for flag in flags:
        origin = next((name for name, left in given.items() if left[flag] > 0), "argv")
        found[origin].append(flag)
        if origin in given:
            given[origin][flag] -= 1
    return {origin: listed for origin, listed in found.items() if listed}


class _Weighed(NamedTuple):
    size: int
    digest: str | None


def _weigh(value: Any) -> _Weighed:
    try:
        data = memoryview(value)
    except (TypeError, ValueError, BufferError, RuntimeError):
        # MLIR has no buffer for some types, such as bf16. Printing a large one would take longer than compiling it.
        size = 2 * len(value)
        return _Weighed(size, short_digest(str(value)) if size <= MAX_CONSTANT_BYTES else None)
    return _Weighed(data.nbytes, f"{zlib.crc32(data if data.c_contiguous else data.tobytes()):08x}")


def _large_constants(module: Any) -> list[_Weighed]:
    """One for each constant that the text leaves out, in order."""
    found: list[_Weighed] = []

    def visit(operation: Any) -> Any:
        if operation.name.endswith(".constant"):
            value = operation.attributes["value"]
            if len(value) > _LARGEST_PRINTED_CONSTANT and not value.is_splat:
                found.append(_weigh(value))
        return advance

    try:
        advance = importlib.import_module("jaxlib.mlir.ir").WalkResult.ADVANCE
        module.operation.walk(visit)
    except Exception:
        return []
    return found


def platform_name(backend: Any) -> str:
    if backend.platform != "gpu":
        return str(backend.platform)
    return next((name for name in ("cuda", "rocm") if name in backend.platform_version.lower()), "gpu")


def describe_devices(backend: Any) -> Json:
    return {
        "kinds": dict(Counter(device.device_kind for device in backend.devices())),
        "processes": len({device.process_index for device in backend.devices()}),
        "cpu": _cpu_model() if backend.platform == "cpu" else None,
    }


@functools.cache
def _cpu_model() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo", encoding="utf-8", errors="replace") as lines:
        for line in islice(lines, 20):
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return os.uname().machine
