"""Which kind of store a path or a URL names, and what follows from that before it is opened."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..settings import is_url, split_bucket_url
from .backends.base import Store
from .entries import EntryStore
from .local import LocalEntryStore


class _Backend(NamedTuple):
    connect: Callable[[str, bool], Store]
    """Opens a URL, for a process that may be killed or not. It imports its backend, which few programs need."""
    package: str | None
    """What has to be installed for it."""


def _connect_to_bucket(url: str, may_be_killed: bool) -> Store:
    from .backends.bucket import BucketStore

    return BucketStore(url, may_be_killed=may_be_killed)


_BACKENDS = {"s3": _Backend(_connect_to_bucket, "obstore"), "gs": _Backend(_connect_to_bucket, "obstore")}
"""The backend for each scheme. `settings.py` refuses any other scheme."""


def open_entries(place: str, *, may_be_killed: bool = False) -> EntryStore:
    return local_entries(place) or EntryStore(_BACKENDS[split_bucket_url(place)[0]].connect(place, may_be_killed))


def local_entries(place: str) -> LocalEntryStore | None:
    """The cache if it is a folder, as journals, the history and the cap need. It opens no connection."""
    return None if is_url(place) else LocalEntryStore(place)


def required_package(place: str) -> str | None:
    backend = _BACKENDS.get(place.partition("://")[0]) if is_url(place) else None
    return backend.package if backend else None


def keeps_last_use(place: str) -> bool:
    return not is_url(place)
