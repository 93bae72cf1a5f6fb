"""The one place that decides which kind of store a path or a URL is."""

from __future__ import annotations

from ..settings import is_url
from .entries import EntryStore
from .local import LocalEntryStore


def open_entries(place: str) -> EntryStore:
    if not is_url(place):
        return LocalEntryStore(place)
    from .backends.bucket import BucketStore

    return EntryStore(BucketStore(place))
