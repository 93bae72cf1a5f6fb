"""Which kind of store a path or a URL is, and what follows from that before it is opened."""

from __future__ import annotations

from ..settings import is_url
from .entries import EntryStore
from .local import LocalEntryStore


def open_entries(place: str, *, may_be_killed: bool = False) -> EntryStore:
    if local := local_entries(place):
        return local
    from .backends.bucket import BucketStore

    return EntryStore(BucketStore(place, may_be_killed=may_be_killed))


def local_entries(place: str) -> LocalEntryStore | None:
    """For journals, the history and the cap, which only a folder has. It opens no connection."""
    return None if is_url(place) else LocalEntryStore(place)


def required_package(place: str) -> str | None:
    return "obstore" if is_url(place) else None


def keeps_last_use(place: str) -> bool:
    return not is_url(place)
