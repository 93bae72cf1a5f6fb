"""Makes a record of the request that JAX is serving."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from types import FrameType, FunctionType
from typing import Any, cast

from ...debug import swallowing
from ...keys.fields import Devices, Observations, Origin, Provenance, RecordDescription, UsedDevices
from ...keys.names import function_of, module_of
from ...keys.record import Record, signature_of
from ..jax import mlir, state, versions
from ..jax.call import Call, compile_callback
from ..jax.frames import JaxFrames
from ..jax.jax_patterns import ANY_CALLBACK, is_library
from ..jax.state import setting
from ..xla_options import input_digests
from .arguments import UsersCall, closed_over, describe_closure, describe_statics
from .introspection import is_from_a_program
from .origin import body_digests, callee_digests, cell_of, describe_function, source_digest, users_frames

MAX_TEXT_CHARACTERS = 64_000_000
MAX_CONSTANT_BYTES = 4_000_000
"""Past this, a program is recorded without its module, which would hold every constant a second time."""

_TRACING_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)
_HASHES_LOCATIONS = "jax_compilation_cache_include_metadata_in_key"
_FROM_TRACING = (
    *("arguments", "committed", "statics", "fields", "closure", "constant_names"),
    *("siblings", "sources", "bodies", "callees", "cells", "kernels", "hash_seed", "settings", "callbacks"),
)
_SOURCE_FILE = re.compile(r'= loc\("([^"\n]+)":(\d+)')
_CALLED = re.compile(r'= loc\("(?:[\w.<>]+\.)?([\w<>]+)"\(')


def begin_record(call: Call, key: str, seen: Provenance, replayed: Record | None = None) -> Callable[[], Record]:
    """Take what a key's record needs of JAX and of the program. Call it before compiling, which may change the module.

    The function that it returns makes the record. Any thread may call that, for as long as the request lasts.
    """
    computed, installed, frame = call.keys[key], versions.installed(), call.frame
    users = UsersCall(JaxFrames(frame if versions.supports("names") else None))
    trace, jitted = users.compiling(), users.jitted
    traced = jitted.function if jitted else None
    components, backend = computed.components, computed.backend
    text = mlir.module_text(computed.module)
    statics = describe_statics(jitted.statics) if jitted else None
    constants = mlir.large_constants(computed.module) if mlir.ELIDED in text else []
    module = computed.bytecode() if sum(constant.size for constant in constants) <= MAX_CONSTANT_BYTES else None
    platform, inputs, kernels = platform_name(backend), input_digests(computed.options), mlir.kernel_digests(text)
    devices: UsedDevices = {**describe_devices(backend), "used": [device.id for device in computed.devices]}
    version, committed, fields = (backend.platform, backend.platform_version), users.committed(trace), users.fields()
    closure, names = describe_closure(traced), _constant_names(computed.module, text, traced, frame)
    # A setting may hold for this thread alone.
    settings = {name: setting(name) for name in (*_TRACING_SETTINGS, _HASHES_LOCATIONS, state.REMOVES_POINTERS)}
    callback = call.compile_callback
    if not call.has_bytecode:
        callback = compile_callback(lambda target: f"custom_call @{target}(" in text)

    def finish() -> Record:
        function, siblings = describe_function(trace.source, function_of(module_of(key)), traced, frame)
        places, called = set(_SOURCE_FILE.findall(text)), set(_CALLED.findall(text))
        files = sorted(
            file for file in {file for file, _ in places} if not (is_library(file) or is_from_a_program(file))
        )
        header: RecordDescription = {
            "key": key,
            "jaxlib": installed.jaxlib,
            "build": installed.build,
            "platform": platform,
            "seconds": None,
            "signature": signature_of(text, statics),
            "function": function,
            "seen": seen,
        }
        if inputs:
            header["inputs"] = inputs
        facts: Observations = {
            "jax": installed.jax,
            "backend": version,
            "devices": devices,
            "flags": _by_origin(components.flags),
            "arguments": trace.arguments,
            "committed": committed,
            "statics": statics,
            "fields": fields,
            "closure": closure,
            "siblings": siblings,
            "sources": {os.path.basename(file): found for file in files if (found := source_digest(file))},
            "bodies": {os.path.basename(file): body_digests(file, called) for file in files},
            "callees": _callees(function, [each for each in places if each[0] in files], traced, frame),
            "cells": {file: cell for file in files if (cell := cell_of(file))},
            "hash_seed": seed if (seed := os.environ.get("PYTHONHASHSEED", "")).isdigit() else None,
            "constant_names": names,
            "large_constants": [constant.digest for constant in constants],
            "settings": {name: str(settings[name]) for name in _TRACING_SETTINGS},
            "callbacks": len(ANY_CALLBACK.findall(text)) if call.callbacks is None else call.callbacks,
            "compile_callback": callback,
            "locations_hashed": bool(settings[_HASHES_LOCATIONS]),
            "pointers_removed": bool(settings[state.REMOVES_POINTERS]),
        }
        if kernels:
            facts["kernels"] = kernels
        if replayed:
            # Bytecode has no names or source lines, so those come from the record that it was taken from.
            header["function"], header["signature"] = replayed.header["function"], replayed.header["signature"]
            header["seen"] = {**seen, "project": replayed.header["seen"].get("project")}
            del facts["callees"]
            facts |= cast(Observations, {name: fact for name, fact in replayed.facts.items() if name in _FROM_TRACING})
        kept = replayed.text if replayed else text
        return Record.create(header, components, facts, kept if len(kept) <= MAX_TEXT_CHARACTERS else "", module)

    return finish


def _callees(
    origin: Origin, places: list[tuple[str, str]], function: object, frame: FrameType | None
) -> dict[str, str]:
    if origin["kind"] != "file" or not os.path.isabs(origin["file"]):
        return {}
    # A helper that only works out a number has no operation.
    named = (each.__code__ for each in closed_over(function).values() if type(each) is FunctionType)
    helpers = [(code.co_filename, code.co_firstlineno) for code in named if not is_library(code.co_filename)]
    return callee_digests(origin["file"], [*((file, int(line)) for file, line in places), *helpers], frame)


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


def platform_name(backend: Any) -> str:
    if backend.platform != "gpu":
        return str(backend.platform)
    return next((name for name in ("cuda", "rocm") if name in backend.platform_version.lower()), "gpu")


def describe_devices(backend: Any) -> Devices:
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


# Which of the program's variables a module's constants came from, by their values.

_ARRAY_CONSTANT = re.compile(r"\.constant dense(?:<\[|_resource)")
_VARIABLES = 4096
_TRIED = 8
_FEWEST_ELEMENTS = 5
_LARGEST_DICT = 64


def _variables(function: object, frame: FrameType | None) -> Iterator[tuple[str, object, int]]:
    """The program's variables, each with its fewest elements. A tiny one that it does not read may match by chance."""
    scopes = [own := closed_over(function)]
    for each in users_frames(frame):
        # Before 3.13, reading a frame's locals changes the dict that the program's own `locals()` gave it.
        scopes += [dict(each.f_locals)] if sys.version_info >= (3, 13) else []
        scopes.append(each.f_globals)
    for scope in {id(scope): scope for scope in scopes}.values():
        fewest = 2 if scope is own else _FEWEST_ELEMENTS
        for name, value in list(scope.items()):
            if type(name) is str and not name.startswith("_"):
                yield name, value, fewest
                if type(value) is dict and len(value) <= _LARGEST_DICT:
                    yield from (
                        (f"{name}[{key!r}]", item, fewest) for key, item in list(value.items()) if type(key) is str
                    )


def _holds(array: Any, constant: Any) -> bool:
    """Whether an array has a constant's values. It reads JAX's only where that takes no wait or copy, as on a CPU.

    Asking a deleted one whether it is ready kills the process.
    """
    numpy = sys.modules["numpy"]
    with swallowing(TypeError, ValueError, BufferError, RuntimeError), numpy.errstate(all="ignore"):
        if type(array) is numpy.ndarray or (not array.is_deleted() and array.is_ready()):
            own, theirs = numpy.asarray(memoryview(array)), numpy.asarray(memoryview(constant))
            cast = own.astype(theirs.dtype, casting="same_kind", copy=False)
            return bool(numpy.array_equal(cast, theirs, equal_nan=True))
    return False


def _constant_names(module: Any, text: str, function: object, frame: FrameType | None) -> dict[str, str]:
    """The variable that each constant came from, by its place among the module's."""
    if not _ARRAY_CONSTANT.search(text):
        return {}
    arrays: dict[tuple[int, ...], list[tuple[str, Any]]] = {}
    value: Any
    for name, value, fewest in islice(_variables(function, frame), _VARIABLES):
        if (
            type(value) is sys.modules["numpy"].ndarray or type(value).__name__ == "ArrayImpl"
        ) and value.size >= fewest:
            arrays.setdefault(tuple(value.shape), []).append((name, value))
    names = {}
    for place, constant in enumerate(mlir.constants(module) if arrays else ()):
        alike = [] if constant.is_splat else arrays.get(tuple(constant.type.shape), [])[:_TRIED]
        if found := next((name for name, array in alike if _holds(array, constant)), None):
            names[str(place)] = found
    return names
