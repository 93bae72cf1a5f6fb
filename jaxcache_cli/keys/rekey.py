"""Keys that differ only in the cache's path or the codec's name. Neither can change the generated code."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..encoding import digest, to_json
from ..errors import UnsupportedError
from ..formats import entry, options
from .names import module_of
from .record import Record

LABELS = {entry.ZSTD: "zstandard", entry.ZLIB: "zlib"}
"""The name that JAX hashes for each codec."""


class Target(NamedTuple):
    """Where stock JAX will look for entries, and what it can read there."""

    directory: str
    label: str
    codec: str
    """Not always the label's: Python 3.14 hashes "zlib" and writes zstd."""


def _retargeted(components: dict[str, bytes], directory: str, label: str) -> dict[str, bytes]:
    moved = options.with_cache_path(components["compile_options"], directory)
    return {**components, "compile_options": moved, "compression": label.encode()}


def _key(module: str, module_hash: hashlib._Hash, components: dict[str, bytes]) -> str:
    state = module_hash.copy()
    state.update(b"".join(components.values()))
    return f"{module}-{state.hexdigest()}"


def rekey(record: Record, target: Target) -> Record:
    if not record.has_module:
        raise UnsupportedError("its module was too large to record")
    module, module_hash = module_of(record.key), record.module_hash()
    if _key(module, module_hash, record.components) != record.key:
        raise UnsupportedError("its recorded components do not hash to its key")
    components = _retargeted(record.components, target.directory, target.label)
    return record.with_components(_key(module, module_hash, components), components)


def equivalent_keys(key: str, computation: bytes, components: dict[str, bytes], paths: Iterable[str]) -> Iterator[str]:
    """The other keys that this program has with either codec, at its own path and at each of `paths`."""
    module, module_hash = module_of(key), hashlib.sha256(computation)
    if _key(module, module_hash, components) != key:
        return
    own = components["compile_options"]
    own_path = options.cache_path(own)
    others = [] if own_path is None else [path for path in paths if path != own_path]
    for path in [None, *others]:
        moved = own if path is None else options.with_cache_path(own, path)
        for label in LABELS.values():
            other = _key(module, module_hash, {**components, "compile_options": moved, "compression": label.encode()})
            if other != key:
                yield other


def portable_id(record: Record) -> str:
    """The same for all equivalent keys, and for no others."""
    neutral = _retargeted(record.components, ".", "")
    digests = [record.header["digests"]["computation"], *map(digest, neutral.values())]
    return digest(to_json([module_of(record.key), *digests]))
