"""Makes a record of the request that JAX is serving."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from types import FunctionType
from typing import Any

from ..keys.names import function_of, module_of
from ..keys.program import ELIDED, is_library
from ..keys.record import Json, Record, digest, to_json
from . import jax_internals
from .jax_internals import Call, setting
from .origin import describe_function, source_digest

MAX_TEXT_CHARACTERS = 64_000_000

_LARGEST_PRINTED_CONSTANT = 64
_LISTED_STATICS = 64
_SOURCE_FILE = re.compile(r'= loc\("([^"\n]+)":\d')


def joined(chunks: dict[str, list[bytes]]) -> dict[str, bytes]:
    return {name: b"".join(pieces) for name, pieces in chunks.items()}


def make_record(
    call: Call, key: str, chunks: dict[str, list[bytes]], seen: Json, replayed: Record | None = None
) -> Record:
    """Call this before compiling: the compiler may change the module in place."""
    traced, versions = call.traced(), jax_internals.versions()
    function, siblings = describe_function(traced.source, function_of(module_of(key)), traced.function, call.frame)
    text = call.module.operation.get_asm(
        enable_debug_info=True, large_elements_limit=_LARGEST_PRINTED_CONSTANT, assume_verified=True
    )
    files = (file for file in set(_SOURCE_FILE.findall(text)) if not is_library(file))
    arguments = traced.arguments and [(name, _type(value), used) for name, value, used in traced.arguments]
    statics = None if traced.statics is None else dict(islice(_described(traced.statics), _LISTED_STATICS))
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
        "flags": _flags(chunks.get("xla_flags", [])),
        "arguments": arguments,
        "statics": statics,
        "siblings": siblings,
        "sources": {os.path.basename(file): found for file in sorted(files) if (found := source_digest(file))},
        "large_constants": _large_constant_digests(call.module) if ELIDED in text else [],
        "callbacks": len(call.callbacks or ()),
        "locations_hashed": bool(setting("jax_compilation_cache_include_metadata_in_key")),
        "pointers_removed": bool(setting("jax_remove_custom_partitioning_ptr_from_cache_key")),
    }
    if replayed:
        # Bytecode has no names or source lines, so those come from the record that it was taken from.
        header |= {name: replayed.header[name] for name in ("function", "signature")}
        facts |= {name: replayed.facts[name] for name in ("arguments", "statics", "siblings", "sources", "callbacks")}
        text = replayed.text
    return Record.create(header, joined(chunks), facts, text if len(text) <= MAX_TEXT_CHARACTERS else "")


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


def _described(values: dict[str, object], depth: int = 0) -> Iterator[tuple[str, str]]:
    """Never calls the program's own `repr`, which may be slow, fail, or hold an address."""
    for name, value in values.items():
        if (text := _plain_text(value)) is not None:
            yield name, text if len(text) <= 80 else f"{text[:64]}...{zlib.crc32(text.encode(errors='replace')):08x}"
        elif depth < 3 and dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = (field.name for field in dataclasses.fields(value) if field.compare)
            yield from _described({f"{name}.{field}": getattr(value, field, None) for field in fields}, depth + 1)
        else:
            yield name, f"a {type(value).__name__}"


def _plain_text(value: object, depth: int = 0) -> str | None:
    if value is None or type(value) in (bool, int, float, complex, str):
        return repr(value)
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if isinstance(value, tuple) and len(value) <= 32 and depth < 3:
        items = [_plain_text(item, depth + 1) for item in value]
        return None if None in items else f"({', '.join(map(str, items))}{',' * (len(items) == 1)})"
    if type(value).__module__.startswith("numpy") and not getattr(value, "ndim", 0):
        return str(value)
    return value.__name__ if isinstance(value, (type, FunctionType)) else None


def _flags(chunks: list[bytes]) -> dict[str, list[str]]:
    """The hashed flags, by where each was given."""
    found: dict[str, list[str]] = {}
    for flag in (chunk.decode(errors="replace") for chunk in chunks):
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
