"""JSON and digests, as every stored format writes them."""

from __future__ import annotations

import hashlib
import json
import zlib

_COMPACT = json.JSONEncoder(separators=(",", ":"))


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def to_json(value: object) -> bytes:
    return _COMPACT.encode(value).encode()


def short_digest(text: str) -> str:
    """A digest that is just long enough to tell whether a text has changed."""
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"
