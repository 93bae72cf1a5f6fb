"""The listeners that a finished request goes to, in order."""

from __future__ import annotations

from ..ahead.forecasts import Forecasts
from ..caches.base import HookedCache
from ..caches.folder import FolderCache
from .ahead import TellForecast
from .base import Listener
from .history import NoteHits, NoteMisses
from .journal import WriteJournal
from .one_rank import ByOneRank
from .upkeep import KeepCopy, TellRemote, Upkeep


def for_folder(cache: FolderCache, forecasts: Forecasts) -> list[Listener]:
    if cache.is_read_only:
        return [WriteJournal(cache), NoteMisses(cache), TellRemote(cache), TellForecast(forecasts)]
    # The copy comes first, since the journal says which entry the run depends on.
    writers = [NoteMisses(cache), Upkeep(cache), NoteHits(cache)]
    return [
        ByOneRank(cache, KeepCopy(cache)),
        WriteJournal(cache),
        TellRemote(cache),
        *(ByOneRank(cache, writer) for writer in writers),
        TellForecast(forecasts),
    ]


def for_url(cache: HookedCache) -> list[Listener]:
    return [WriteJournal(cache), NoteMisses(cache), NoteHits(cache)]
