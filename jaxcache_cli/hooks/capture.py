"""Makes a record of the request that JAX is serving."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import zlib
from collections import Counter
from itertools import islice
from typing import Any

from ..encoding import Json, digest, to_json
from ..keys.names import function_of, module_of
from ..keys.program import ELIDED, is_library
from ..keys.record import Record
from . import jax_internals
from .jax_internals import Call, Components, setting
from .origin import describe_function, source_digest
from .statics import describe_statics

MAX_TEXT_CHARACTERS = 64_000_000

_LARGEST_PRINTED_CONSTANT = 64
_TRACING_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
_SOURCE_FILE = re.compile(r'= loc\("([^"\n]+)":\d')


def make_record(call: Call, key: str, components: Components, seen: Json, replayed: Record | None = None) -> Record:
    """Call this before compiling: the compiler may change the module in place."""
    traced, versions = call.traced(), jax_internals.versions()
    function, siblings = describe_function(traced.source, function_of(module_of(key)), traced.function, call.frame)
    text = call.module.operation.get_asm(
        enable_debug_info=True, large_elements_limit=_LARGEST_PRINTED_CONSTANT, assume_verified=True
    )
    files = (file for file in set(_SOURCE_FILE.findall(text)) if not is_library(file))
    arguments = traced.arguments and [(name, _type(value), used) for name, value, used in traced.arguments]
    statics = None if traced.statics is None else describe_statics(traced.statics)
    header = {
        "key": key,
        "jaxlib": versions.jaxlib,
        "build": versions.build,
        "platform": platform_name(call.backend),
        "seconds": None,
        "signature": digest(_signature(text, statics))[:16],
        "function": function,
        "seen": seen,
    }
    facts = {
        "jax": versions.jax,
        "backend": [call.backend.platform, call.backend.platform_version],
        "devices": {**describe_devices(call.backend), "used": [device.id for device in call.devices.flat]},
        "flags": _by_origin(components.flags),
        "arguments": arguments,
        "statics": statics,
        "siblings": siblings,
        "sources": {os.path.basename(file): found for file in sorted(files) if (found := source_digest(file))},
        "large_constants": _large_constant_digests(call.module) if ELIDED in text else [],
        "settings": {name: str(setting(name)) for name in _TRACING_SETTINGS},
        "callbacks": len(call.callbacks or ()),
        "locations_hashed": bool(setting("jax_compilation_cache_include_metadata_in_key")),
        "pointers_removed": bool(setting("jax_remove_custom_partitioning_ptr_from_cache_key")),
    }
    if replayed:
        # Bytecode has no names or source lines, so those come from the record that it was taken from.
        header |= {name: replayed.header[name] for name in ("function", "signature")}
        facts |= {
            name: replayed.facts[name]
            for name in ("arguments", "statics", "siblings", "sources", "settings", "callbacks")
        }
        text = replayed.text
    return Record.create(header, components, facts, text if len(text) <= MAX_TEXT_CHARACTERS else "")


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


def _by_origin(flags: list[str]) -> dict[str, list[str]]:
    """The hashed flags, by where each was given."""
    found: dict[str, list[str]] = {}
    for flag in flags:
        given = (name for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS") if flag in os.environ.get(name, "").split())
        found.setdefault(next(given, "argv"), []).append(flag)
    return found


def _large_constant_digests(module: Any) -> list[str | None]:
    """One for each constant that the text leaves out, in order."""
    digests: list[str | None] = []

    def visit(operation: Any) -> None:
        if operation.name.endswith(".constant"):
            value = operation.attributes["value"]
            if len(value) > _LARGEST_PRINTED_CONSTANT and not value.is_splat:
                try:
                    data = memoryview(value).tobytes()
                except (TypeError, ValueError, BufferError, RuntimeError):
                    data = str(value).encode()  # MLIR has no buffer for some types, such as bf16.
                digests.append(f"{zlib.crc32(data):08x}")

    try:
        jax_internals.walk_operations(module, visit)
    except Exception:
        return []
    return digests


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
