"""The sources that a lookup asks, the cheapest first."""

from __future__ import annotations

from ..ahead.forecasts import Forecasts
from ..caches.base import HookedCache
from ..caches.folder import FolderCache
from .ahead import PreparedAhead
from .base import Source
from .equivalent import EquivalentKeys
from .own import OwnKey
from .remote import FromRemote
from .waiting import AnotherProcess


def for_folder(cache: FolderCache, forecasts: Forecasts) -> list[Source]:
    return [
        PreparedAhead(forecasts, "cache", "loaded ahead"),
        OwnKey(cache),
        EquivalentKeys(cache),
        AnotherProcess(cache),
        *([PreparedAhead(forecasts, "remote", "fetched ahead")] if cache.settings.remote else []),
        FromRemote(cache),
    ]


def for_url(cache: HookedCache) -> list[Source]:
    return [OwnKey(cache)]
