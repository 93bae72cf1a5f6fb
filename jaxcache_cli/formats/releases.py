"""Names and defaults of compile options, by jaxlib release. `tools/release_table.py` makes the table."""

from __future__ import annotations

import contextlib
import functools
import json
import mmap
import os
import re
import struct
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from ..errors import JaxCacheError
from ..units import version_tuple
from .options import PATH_FIELDS, cache_path, has_kernel_cache
from .wire import Buffer, Message, Value, decode_text, fields, signed

# Types as descriptor.proto numbers them.
_DOUBLE, _FLOAT, _BOOL, _STRING, _MESSAGE, _BYTES = 1, 2, 8, 9, 11, 12

# What JAX or its client sets for each program, or blanks before hashing: never the user's choice of option.
_SET_BY_JAX = {
    *("executable_build_options", "debug_options", "env_option_overrides", "argument_layouts", "result_layout"),
    *("device_ordinal", "num_replicas", "num_partitions", "device_assignment", "use_spmd_partitioning"),
    *("allow_spmd_sharding_propagation_to_parameters", "allow_spmd_sharding_propagation_to_output", "comp_envs"),
    *("parameter_is_tupled_arguments", "allow_in_place_mlir_modification", "process_index", "process_count"),
    *("xla_detailed_logging", "xla_force_host_platform_device_count", "xla_gpu_cuda_data_dir", "target_config"),
    *("xla_gpu_experimental_autotune_cache_mode", "gpu_topology", "device_memory_size"),
}
_LEVELS = {"CompileOptionsProto": "top", "ExecutableBuildOptionsProto": "build", "DebugOptions": "debug"}

_FILE_NAME_END = b".proto\x12"
_FILE_NAME = re.compile(rb"\n[\x05-\x7f][\w/]*/(?:xla|xla_data|compile_options)\.proto\x12\Z")
_LONGEST_NAME, _LONGEST_DESCRIPTOR = 140, 1 << 20
_SYNTAX_FIELD = 12
"""The last field of a file's descriptor, which has no length of its own."""


@functools.cache
def table() -> dict[str, Any]:
    """The options' names, and for each release its defaults and the debug options that it writes."""
    with open(os.path.join(os.path.dirname(__file__), "releases.json"), encoding="utf-8") as file:
        stored: dict[str, Any] = json.load(file)
    known: dict[str, str | None] = {}
    for release in stored["releases"].values():
        known = {name: value for name, value in {**known, **release["defaults"]}.items() if value is not None}
        release["defaults"] = known
    return stored


def is_known(version: str) -> bool:
    return version in table()["releases"]


def newest() -> str:
    return str(next(reversed(table()["releases"])))


class OptionNames(NamedTuple):
    levels: dict[str, dict[str, tuple[str, int, str | None]]]
    """By level and number, each option's name, type and enum."""
    enums: dict[str, dict[str, str]]
    """Those enums' labels."""


def _descriptors(library: str) -> Iterator[Message]:
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = 0
        while (found := data.find(_FILE_NAME_END, end)) >= 0:
            end = found + len(_FILE_NAME_END)
            if name := _FILE_NAME.search(data[max(end - _LONGEST_NAME, 0) : end]):
                rest = data[end - len(name[0]) : end + _LONGEST_DESCRIPTOR]
                with contextlib.suppress(JaxCacheError, StopIteration):
                    yield Message(rest[: next(stop for number, _, stop in fields(rest) if number == _SYNTAX_FIELD)])


def read_option_names(libraries: Iterable[str]) -> OptionNames:
    """The options' names, from the protobuf descriptors that every jaxlib's libraries hold uncompressed."""
    levels, enums = OptionNames({level: {} for level in _LEVELS.values()}, {})
    for file in (file for library in libraries for file in _descriptors(library)):
        for enum in [*file.children(5), *(enum for message in file.children(4) for enum in message.children(4))]:
            labels = enums.setdefault(enum.text(1), {})
            labels.update({str(value.integer(2)): value.text(1) for value in enum.children(2)})
        for message in (message for message in file.children(4) if message.text(1) in _LEVELS):
            for field in message.children(2):
                described = field.text(1), field.integer(5), field.text(6).rpartition(".")[2] or None
                levels[_LEVELS[message.text(1)]][str(field.integer(3))] = described
    used = {enum for options in levels.values() for _, _, enum in options.values()}
    return OptionNames(levels, {name: labels for name, labels in enums.items() if name in used})


def add_release(version: str, names: OptionNames, default_options: bytes) -> None:
    """Add a release to the table, in memory only."""
    known = table()
    for level, options in names.levels.items():
        known[level] |= options
    for enum, labels in names.enums.items():
        known["enums"][enum] = known["enums"].get(enum, {}) | labels
    written = " ".join(map(str, sorted(debug_fields(default_options))))
    every = known["releases"] | {version: {"written": written, "defaults": named_options(default_options)}}
    known["releases"] = {each: every[each] for each in sorted(every, key=version_tuple)}


def _is_set_by_jax(name: str) -> bool:
    return name in _SET_BY_JAX or name.startswith("xla_dump_")


def debug_fields(options: Buffer) -> set[int]:
    return set(Message(options).child(3, 3).values)


def estimate_release(options: Buffer) -> list[str]:
    """The releases that write these debug options. Empty if none comes close."""
    # JAX sets some options just before hashing, so a key has them where an executable may not.
    blanked = {int(number) for number, (name, *_) in table()["debug"].items() if _is_set_by_jax(name)}
    present = debug_fields(options) - blanked
    distances = {}
    for version, release in table()["releases"].items():
        written = {int(number) for number in release["written"].split()} - blanked
        # A flag adds a field, but little removes one, so a missing field says more than an extra one.
        distances[version] = 3 * len(written - present) + len(present - written)
    best = min(distances.values())
    if best > 12 or any(str(number) not in table()["debug"] for number in present):
        return []
    return [version for version, distance in distances.items() if distance == best]


def hashes_path(options: Buffer, versions: Collection[str]) -> bool | None:
    """Whether the cache path in an executable's options went into its key. None if the releases leave that open."""
    answers = {has_kernel_cache(options) or version_tuple(version) < (0, 11) for version in versions}
    return answers.pop() if len(answers) == 1 else None


def describe_estimate(versions: list[str]) -> str | None:
    return None if not versions else versions[0] if len(versions) == 1 else f"{versions[0]} to {versions[-1]}"


def named_options(options: Buffer) -> dict[str, str]:
    """Every option that is the user's to choose, by name, with its value as text."""
    known, top = table(), Message(options)
    named = {}
    for level, message in (("top", top), ("build", top.child(3)), ("debug", top.child(3, 3))):
        for number, values in message.values.items():
            name, kind, enum = known[level].get(str(number), (f"{level} option {number}", 0, None))
            is_cache_path = level == "debug" and number in PATH_FIELDS and cache_path(options) is not None
            if not _is_set_by_jax(name) and not is_cache_path:
                labels = known["enums"].get(enum, {})
                texts = [_value_text(message, number, value, kind, labels) for value in values]
                # A map is written in no fixed order, and an empty string means the same as none.
                if text := ",".join(sorted(texts) if kind == _MESSAGE else texts):
                    named[name] = text
    for override in top.children(7):
        for number, values in (value := override.child(2)).values.items():
            kind = {1: _STRING, 2: _BOOL, 4: _DOUBLE}.get(number, 0)
            named[override.text(1)] = _value_text(value, number, values[-1], kind, {})
    return named


def _value_text(message: Message, number: int, value: Value, kind: int, labels: dict[str, str]) -> str:
    if not isinstance(value, int):
        if kind == _STRING:
            return decode_text(value)
        if kind not in (0, _MESSAGE, _BYTES):
            return ",".join(labels.get(str(item), str(item)) for item in message.integers(number))
        text = decode_text(value)
        if kind == _MESSAGE and (pair := re.fullmatch(r"\n.([ -~]+)\x12.([ -~]*)", text, re.DOTALL)):
            return f"{pair[1]}={pair[2]}"
        return text if text.isprintable() else value[:24].hex() + ("..." if len(value) > 24 else "")
    if kind == _BOOL:
        return "true" if value else "false"
    if kind in (_DOUBLE, _FLOAT) and value < 1 << (64 if kind == _DOUBLE else 32):
        layout = struct.Struct("<d" if kind == _DOUBLE else "<f")
        return f"{layout.unpack(value.to_bytes(layout.size, 'little'))[0]:g}"
    return labels.get(str(value), str(signed(value)))


def defaults_of(version: str) -> list[dict[str, str]]:
    """The release's defaults. For one that the table lacks, those of its neighbours."""
    releases = table()["releases"]
    if version in releases:
        return [releases[version]["defaults"]]
    older = [known for known in releases if version_tuple(known) <= version_tuple(version)]
    newer = [known for known in releases if version_tuple(known) > version_tuple(version)]
    return [releases[known]["defaults"] for known in older[-1:] + newer[:1]]


def changed_options(options: Buffer, versions: list[str]) -> dict[str, str]:
    """The options that differ from the defaults of every one of these releases."""
    candidates = [defaults for version in versions for defaults in defaults_of(version)]
    named = named_options(options)
    # Protobuf leaves out an option that is set to zero or false.
    names = named.keys() | {name for name in candidates[0] if all(name in defaults for defaults in candidates)}
    changed = {}
    for name in sorted(names):
        is_named = " option " not in name or all(map(is_known, versions))
        if is_named and all(named.get(name) != defaults.get(name) for defaults in candidates):
            changed[name] = named.get(name, "unset")
    return changed


def tested_releases() -> list[str]:
    with open(os.path.join(os.path.dirname(os.path.dirname(__file__)), "tested_releases.txt")) as lines:
        return [line.split()[0] for line in lines if not line.startswith("#")]
