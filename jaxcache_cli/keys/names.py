"""Keys, and the file names that JAX gives them."""

from __future__ import annotations

import re

from ..errors import JaxCacheError
from ..units import version_tuple

ENTRY_SUFFIX = "-cache"
ATIME_SUFFIX = "-atime"
SHORT_HASH = 8

_HASH_DIGITS = 64
# JAX 0.4.30 wrote no suffix. Other tools name files `<word>-<sha256>` too, so only JAX's own prefixes count.
_BARE_PREFIXES = ("jit_", "pjit_", "pmap_", "xmap_")


def _is_unsafe(name: str) -> bool:
    return "/" in name or "\\" in name or "\0" in name


def _is_hash(digits: str) -> bool:
    try:
        return len(digits) == _HASH_DIGITS and bytes.fromhex(digits).hex() == digits
    except ValueError:
        return False


def is_key(text: str) -> bool:
    module, _, digits = text.rpartition("-")
    # macOS puts a `._<name>` beside each file that it copies to another kind of disk.
    return _is_hash(digits) and module[:1] not in ("", ".") and not _is_unsafe(module)


def entry_key(file_name: str) -> str | None:
    """The key of the entry that has this file name, or None if it is not an entry's."""
    key = file_name.removesuffix(ENTRY_SUFFIX)
    return key if (key != file_name or key.startswith(_BARE_PREFIXES)) and is_key(key) else None


def entry_name(key: str, jax_version: str) -> str:
    """The file name that this JAX gives an entry."""
    return key + ENTRY_SUFFIX if version_tuple(jax_version) >= (0, 4, 31) else key


def entry_names(key: str) -> list[str]:
    """The file names that this key's entry can have."""
    return [key + ENTRY_SUFFIX, key] if entry_key(key) == key else [key + ENTRY_SUFFIX]


def module_of(key: str) -> str:
    return key.rpartition("-")[0]


def hash_of(key: str) -> str:
    return key.rpartition("-")[2]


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
    if _is_unsafe(key):
        raise JaxCacheError(f"the key {key!r} holds a path separator or a NUL. Pass the key alone, as JAX makes it.")
    return key
