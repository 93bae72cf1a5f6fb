"""What we need of serialized compile options: the cache's path, which rekeying edits, the devices, and two flags."""

from __future__ import annotations

import functools
import os
import pathlib

from . import wire

AUTOTUNE_FOLDER = "xla_gpu_per_fusion_autotune_cache_dir"
KERNEL_CACHE_FILE = "xla_gpu_kernel_cache_file"
PATH_FIELDS = {310: AUTOTUNE_FOLDER, 306: KERNEL_CACHE_FILE}
"""The debug options that hold a path inside the cache, and what each points at."""
SHARD_AUTOTUNING = "xla_gpu_shard_autotuning"

_DEBUG_OPTIONS = (3, 3)
_SHARD_AUTOTUNING_FIELD = 304
_ONLY_READING_AUTOTUNE_FOLDER = {324: 2}


# A program compiles with the same few options again and again, and parsing them is a fifth of what a miss costs us.
@functools.lru_cache(maxsize=64)
def _cache_paths(options: bytes) -> dict[int, str]:
    debug = wire.Message(options).child(*_DEBUG_OPTIONS)
    values = {number: os.fsdecode(bytes(debug.blob(number))) for number in PATH_FIELDS}
    # A path with any other ending is the user's own setting, not the cache's location.
    return {number: value for number, value in values.items() if value.rpartition("/")[2] == PATH_FIELDS[number]}


def cache_path(options: wire.Buffer) -> str | None:
    for value in _cache_paths(bytes(options)).values():
        folder, slash, _ = value.rpartition("/")
        return folder or slash or "."
    return None


def has_kernel_cache(options: wire.Buffer) -> bool:
    return any(PATH_FIELDS[number] == KERNEL_CACHE_FILE for number in _cache_paths(bytes(options)))


@functools.lru_cache(maxsize=64)
def shards_autotuning(options: bytes) -> bool:
    return bool(wire.Message(options).child(*_DEBUG_OPTIONS).integer(_SHARD_AUTOTUNING_FIELD))


def build_options(options: bytes) -> bytes:
    """The executable's build options, less the debug options, which are XLA's flags."""
    return bytes(wire.Message(wire.replace(options, _DEBUG_OPTIONS[:1], {_DEBUG_OPTIONS[1]: b""})).blob(3))


def as_hashed(directory: str) -> str:
    """The directory as JAX hashes it: as pathlib prints it, and not made absolute."""
    return directory.rstrip("/") if "://" in directory else str(pathlib.PurePosixPath(directory))


@functools.lru_cache(maxsize=256)
def with_cache_path(options: bytes, directory: str) -> bytes:
    hashed = as_hashed(directory)
    prefix = "" if hashed == "." else hashed.rstrip("/") + "/"
    values = {number: os.fsencode(prefix + PATH_FIELDS[number]) for number in _cache_paths(options)}
    return wire.replace(options, _DEBUG_OPTIONS, values) if values else options


@functools.lru_cache(maxsize=64)
def as_on_later_ranks(options: bytes) -> bytes:
    """The options of a rank other than 0, which only reads GPU autotuning results. JAX leaves that out of the key."""
    return wire.replace(options, _DEBUG_OPTIONS, _ONLY_READING_AUTOTUNE_FOLDER)


def assigned_devices(options: wire.Buffer) -> list[int]:
    """The ids of the devices that a program was compiled for, in JAX's order. Empty if they are not stated."""
    partitions = [partition.integers(1) for partition in wire.Message(options).child(3, 9).children(3)]
    return [device for replica in zip(*partitions, strict=False) for device in replica]


def with_devices(options: bytes, devices: list[int]) -> bytes:
    """Put back the ids that JAX leaves out of a key: on a GPU, and from 0.12.2 on a CPU too."""
    assigned = assigned_devices(options)
    if assigned == devices or len(assigned) != len(devices):
        return options
    replicas, partitions = (wire.Message(options).child(3, 9).integer(number) for number in (1, 2))
    columns = (b"".join(map(wire.encode_varint, devices[index::partitions])) for index in range(partitions))
    counts = b"\x08" + wire.encode_varint(replicas) + b"\x10" + wire.encode_varint(partitions)
    assignment = counts + b"".join(wire.encode_field(3, wire.encode_field(1, column)) for column in columns)
    return wire.replace(options, (3,), {9: assignment})
