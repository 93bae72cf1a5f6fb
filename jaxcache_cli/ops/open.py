"""Opens the cache that a command was pointed at."""

from __future__ import annotations

from ..errors import JaxCacheError, MissingError
from ..settings import Location
from ..store.entries import EntryStore
from ..store.local import LocalEntryStore


def open_cache(location: Location, *, may_be_missing: bool = False) -> EntryStore:
    """Never creates anything."""
    if location.is_url:
        from ..store.remote import open_entries

        cache = open_entries(location.place)
    else:
        cache = LocalEntryStore(location.place)
    try:
        cache.store.check()
    except MissingError:
        if not may_be_missing:
            raise MissingError(
                f"there is no cache at {location.spelled} (the path is from {location.origin}). "
                "Pass --dir, or fill it with `jaxcache run -- CMD`."
            ) from None
    return cache


def local_only(cache: EntryStore, what: str) -> LocalEntryStore:
    if not isinstance(cache, LocalEntryStore):
        raise JaxCacheError(f"{what} needs a local directory, and {cache.place} is a URL. See `jaxcache pull`.")
    return cache


def open_local(location: Location, what: str, *, may_be_missing: bool = False) -> LocalEntryStore:
    if location.is_url:
        raise JaxCacheError(f"{what} needs a local directory, and {location.place} is a URL. Pass --dir.")
    cache = local_only(open_cache(location, may_be_missing=may_be_missing), what)
    cache.require_known_format()
    return cache
