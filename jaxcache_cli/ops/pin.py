"""`pin` and `unpin`: mark the entries that must not be removed."""

from __future__ import annotations

from collections.abc import Sequence

from ..store.entries import EntryStore
from .resolve import resolve_all


def set_pins(cache: EntryStore, texts: Sequence[str], *, pinned: bool) -> list[str]:
    """Pin or unpin the entries that these KEYs name, and return their keys.

    A pin outlives its entry, so that it holds again after a recompile. Its full key releases it even then.
    """
    cache.require_known_format()
    held = set() if pinned else cache.pins() & set(texts)
    keys = [*held, *(entry.key for entry in resolve_all(cache, (text for text in texts if text not in held)))]
    for key in keys:
        cache.set_pinned(key, pinned)
    return keys
