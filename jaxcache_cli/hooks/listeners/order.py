"""The listeners that a finished request goes to, in order."""

from __future__ import annotations

from ..caches.base import HookedCache
from ..caches.folder import FolderCache
from .base import Listener
from .history import NoteHits, NoteMisses
from .journal import WriteJournal
from .upkeep import KeepCopy, TellRemote, Upkeep


def for_folder(cache: FolderCache) -> list[Listener]:
    always = [WriteJournal(cache), NoteMisses(cache), TellRemote(cache)]
    # The copy comes first, since the journal says which entry the run depends on.
    return always if cache.is_read_only else [KeepCopy(cache), *always, Upkeep(cache), NoteHits(cache)]


def for_url(cache: HookedCache) -> list[Listener]:
    return [WriteJournal(cache), NoteMisses(cache), NoteHits(cache)]
