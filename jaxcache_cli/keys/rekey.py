"""Keys that differ only in the cache's path or the codec's name. Neither can change the generated code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..encoding import digest, to_json
from ..errors import UnsupportedError
from ..formats import entry, options
from .names import module_of
from .record import Components, Record

LABELS = {entry.ZSTD: "zstandard", entry.ZLIB: "zlib"}
"""The name that JAX hashes for each codec."""


class Destination(NamedTuple):
    """Where stock JAX will look for entries, and what it can read there."""

    directory: str
    label: str
    codec: str
    """The codec that it writes, which is not always the label's: Python 3.14 hashes "zlib" and writes zstd."""
    is_elsewhere: bool = False
    """Whether the directory is not the cache's own, but was given with `--for`."""


def _as_at(components: dict[str, bytes], directory: str, label: str) -> dict[str, bytes]:
    moved = options.with_cache_path(components["compile_options"], directory)
    return {**components, "compile_options": moved, "compression": label.encode()}


def key_of(like: str, components: Components) -> str:
    """The key with these components, and the module's name that `like` has."""
    return f"{module_of(like)}-{components.hash()}"


def rekey(record: Record, destination: Destination) -> Record:
    """The record under the key that stock JAX would look for there."""
    if not record.has_module:
        raise UnsupportedError("its module was too large to record")
    hashed = record.hashed()
    if key_of(record.key, hashed) != record.key:
        raise UnsupportedError("its recorded components do not hash to its key")
    moved = hashed.changing(**_as_at(record.components, destination.directory, destination.label))
    return record.with_components(key_of(record.key, moved), moved.others)


def equivalent_keys(key: str, components: Components, paths: Iterable[str]) -> Iterator[str]:
    """The other keys that this program has with either codec, at its own path and at each of `paths`."""
    own = components.others["compile_options"]
    own_path = options.cache_path(own)
    others = [] if own_path is None else [path for path in paths if path != own_path]
    for path in [None, *others]:
        moved = own if path is None else options.with_cache_path(own, path)
        for label in LABELS.values():
            if (other := key_of(key, components.changing(compile_options=moved, compression=label.encode()))) != key:
                yield other


def portable_id(record: Record) -> str:
    return portable_id_of(record.key, record.header["digests"]["computation"], record.components)


def portable_id_of(key: str, module_digest: str, others: dict[str, bytes]) -> str:
    """An ID that is the same for all equivalent keys, and for no others."""
    return digest(to_json([module_of(key), module_digest, *map(digest, _as_at(others, ".", "").values())]))
