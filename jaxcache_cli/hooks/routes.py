"""Opens the cache that JAX's directory names, with the sources and the listeners that go with it."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from .. import settings
from ..debug import log, log_swallowed
from ..runs.membership import Membership
from ..settings import Location
from .ahead.forecasts import Forecasts
from .caches.base import CacheSettings, HookedCache
from .caches.folder import FolderCache
from .caches.url import UrlCache
from .jax import slot
from .job.participation import Participation
from .listeners import order as listeners
from .listeners.base import Listener
from .sources import order as sources
from .sources.base import Source


class Route(NamedTuple):
    cache: HookedCache
    sources: list[Source]
    listeners: list[Listener]
    forecasts: Forecasts | None = None

    def forked(self) -> None:
        self.cache.forked()
        if self.forecasts:
            self.forecasts.forked()

    def close(self) -> None:
        with contextlib.closing(self.cache):
            if self.forecasts:
                self.forecasts.close()


def open_route(run: Membership, participation: Participation, location: Location, wanted: CacheSettings) -> Route:
    if location.is_url:
        try:
            at_url = UrlCache(run, participation, location, wanted, slot.open_stock_cache(location.spelled))
        except Exception as error:
            # JAX cannot reach it by itself, so it becomes the remote of the default local cache.
            log_swallowed(error)
            wanted, location = wanted._replace(remote=location.place), location._replace(place=settings.default_place())
        else:
            log(f"using {location.place} through JAX's own cache")
            return Route(at_url, sources.for_url(at_url), listeners.for_url(at_url))
    folder = FolderCache(run, participation, location, wanted)
    access = "read-only" if folder.is_read_only else "writable"
    log(f"using {location.place} (from {location.origin}): {access}, remote {wanted.remote or 'none'}")
    forecasts = Forecasts(folder)
    return Route(folder, sources.for_folder(folder, forecasts), listeners.for_folder(folder, forecasts), forecasts)
