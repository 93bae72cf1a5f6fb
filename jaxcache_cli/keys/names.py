"""Keys, and the file names that JAX gives them."""

from __future__ import annotations

import re

from ..errors import JaxCacheError
from ..units import version_tuple

ENTRY_SUFFIX = "-cache"
ATIME_SUFFIX = "-atime"
SHORT_HASH = 8

KEY = re.compile(r"[^/\\\x00]+-[0-9a-f]{64}")
_ENTRY_END = re.compile(r"-[0-9a-f]{64}-cache")
# JAX 0.4.30 wrote no suffix. Other tools name files `<word>-<sha256>` too, so only JAX's own prefixes count.
_BARE_ENTRY = re.compile(r"(?:jit|pjit|pmap|xmap)_[^/\\\x00]*-[0-9a-f]{64}")


def is_key(text: str) -> bool:
    return KEY.fullmatch(text) is not None


def entry_key(file_name: str) -> str | None:
    """The key of the entry that has this file name, or None if it is not an entry's."""
    if file_name.endswith(ENTRY_SUFFIX):
        # Matching from the end alone spares the backtracking, which shows in a listing of 100,000.
        is_entry = _ENTRY_END.match(file_name, len(file_name) - 71) and len(file_name) > 71 and "/" not in file_name
        return file_name[:-6] if is_entry else None
    return file_name if _BARE_ENTRY.fullmatch(file_name) else None


def entry_name(key: str, jax_version: str) -> str:
    """The file name that this JAX gives an entry."""
    return key + ENTRY_SUFFIX if version_tuple(jax_version) >= (0, 4, 31) else key


def entry_names(key: str) -> list[str]:
    """The file names that this key's entry can have."""
    return [key + ENTRY_SUFFIX, key] if _BARE_ENTRY.fullmatch(key) else [key + ENTRY_SUFFIX]


def module_of(key: str) -> str:
    return key[:-65]


def hash_of(key: str) -> str:
    return key[-64:]


def short_name(key: str) -> str:
    return f"{module_of(key)}-{hash_of(key)[:SHORT_HASH]}"


def function_of(module: str) -> str:
    """The function's name as all releases agree on it: they differ on `jit__lambda` and `jit__lambda_`."""
    return re.sub(r"^(?:jit|pjit|pmap)_", "", module).strip("_") or module


def lambda_spellings(name: str) -> tuple[str, ...]:
    """What JAX's releases call a lambda, if `name` is how a user writes one."""
    return ("_lambda_", "_lambda") if name in ("lambda", "<lambda>") else ()


def check_key(key: object) -> str:
    if not isinstance(key, str) or not key:
        raise JaxCacheError(f"a key must be a string that is not empty, not {key!r}.")
    if re.search(r"[/\\\x00]", key):
        raise JaxCacheError(f"the key {key!r} holds a path separator or a NUL. Pass the key alone, as JAX makes it.")
    return key
