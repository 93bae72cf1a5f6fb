"""What a folder and its remote gain from a request that stored no compilation of ours."""

from __future__ import annotations

from ...debug import log, swallowing
from ...formats import entry
from ...keys.fields import Header
from ...keys.names import short_name
from ...keys.record import Record
from ...store.opening import keeps_last_use
from ..caches.folder import FolderCache
from ..fates import never_stored
from ..jax import state
from ..request import Request
from .base import Listener


class _OfFolder(Listener):
    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache

    def _record_of(self, request: Request, theirs: Header | None) -> Record | None:
        """We did not compile it, so its build and its compile time are those recorded with it, or not known."""
        record = self._cache.recorder.record(request)
        build, seconds = (theirs["build"], theirs["seconds"]) if theirs else (None, None)
        return record and record.with_header(build=build, seconds=seconds)


class KeepCopy(_OfFolder):
    """So that stock JAX hits too, and the remote is not asked twice."""

    def hit(self, request: Request) -> None:
        if request.borrowed and not (request.ban or never_stored(self._cache, request)):
            found, codec = request.borrowed.entry, state.stock_codec() or entry.ZLIB
            is_fit = entry.codec_of(found.data) == codec and entry.has_checksum(found.data)
            data = found.data if is_fit else entry.compress(request.borrowed.plain, codec)
            fate = self._cache.write(request, request.key, data, self._record_of(request, found.header))
            request.fate = fate._replace(detail=None)
            log(f"{short_name(request.key)}: a copy under its own key: {fate.outcome}")


class Upkeep(_OfFolder):
    """Notes each use, and gives a record to an entry that stock JAX wrote."""

    def hit(self, request: Request) -> None:
        entries, served = self._cache.entries, request.served
        # The program has its executable, so a failure here, on a full disk say, is worth no warning.
        with swallowing(OSError):
            if not request.borrowed and (served or entries.has(request.key)):
                entries.note_use(request.stored_as or request.key)
                if (served.entry.header if served else entries.record_header(request.key)) is None:
                    self._add_record(request)

    def missed(self, request: Request) -> None:
        if request.outcome == "stored" and not request.has_reached_store:
            self._add_record(request)

    def _add_record(self, request: Request) -> None:
        is_due = not request.stored_as and not self._cache.entries.has_newer_record(request.key)
        if is_due and (record := self._record_of(request, None)):
            log(f"{short_name(request.key)}: adding a record to an entry that had none")
            self._cache.add_record(request, record)


class TellRemote(_OfFolder):
    """A remote that is a folder is pruned by last use."""

    def hit(self, request: Request) -> None:
        place, served = self._cache.settings.remote, request.served
        if place and keeps_last_use(place) and (remote := self._cache.remote(request.call)):
            remote.note_use(served.entry.key if served and served.entry.found_in == "remote" else request.key)
