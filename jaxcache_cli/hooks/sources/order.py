"""The sources that a lookup asks, the cheapest first."""

from __future__ import annotations

from ..caches.base import HookedCache
from ..caches.folder import FolderCache
from .base import Source
from .equivalent import EquivalentKeys
from .own import OwnKey
from .remote import FromRemote
from .waiting import AnotherProcess


def for_folder(cache: FolderCache) -> list[Source]:
    return [OwnKey(cache), EquivalentKeys(cache), AnotherProcess(cache), FromRemote(cache)]


def for_url(cache: HookedCache) -> list[Source]:
    return [OwnKey(cache)]
