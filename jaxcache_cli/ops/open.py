"""Opens the cache that a command was pointed at."""

from __future__ import annotations

from ..errors import JaxCacheError, MissingError
from ..settings import Location
from ..store.entries import EntryStore
from ..store.local import LocalEntryStore
from ..store.opening import open_entries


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
    if location.is_url:
        raise JaxCacheError(f"{what} needs a local directory, and {location.place} is a URL. Pass --dir.")
    open_cache(location, may_be_missing=may_be_missing)
    cache = LocalEntryStore(location.place)
    cache.require_known_format()
    return cache
