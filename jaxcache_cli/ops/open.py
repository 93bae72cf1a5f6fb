"""Opens the cache that a command was pointed at."""

from __future__ import annotations

from ..errors import JaxCacheError, MissingError
from ..settings import Location
from ..store.entries import EntryStore
from ..store.local import LocalEntryStore
from ..store.opening import local_entries, open_entries


def open_cache(location: Location, *, may_be_missing: bool = False) -> EntryStore:
    """Never creates anything."""
    cache = open_entries(location.place)
    try:
        cache.store.check()
    except MissingError:
        if not may_be_missing:
            raise MissingError(
                f"there is no cache at {location.spelled} (the path is from {location.origin}). "
                "Pass --dir, or fill it with `jaxcache run -- CMD`."
            ) from None
    return cache


def open_local(location: Location, what: str, *, may_be_missing: bool = False) -> LocalEntryStore:
    if (cache := local_entries(location.place)) is None:
        raise JaxCacheError(f"{what} needs a local directory, and {location.place} is a URL. Pass --dir.")
    open_cache(location, may_be_missing=may_be_missing)
    cache.require_known_format()
    return cache
