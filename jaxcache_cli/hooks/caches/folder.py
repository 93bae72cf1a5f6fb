"""A cache in a folder: how an entry is stored there, under the cap and beside what other processes write."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ...debug import log_swallowed, swallowing
from ...errors import JaxCacheError
from ...formats import options
from ...keys.names import ENTRY_SUFFIX, entry_name, function_of, module_of
from ...keys.record import Record
from ...keys.rekey import key_of, portable_id
from ...runs.membership import Membership
from ...settings import Location, size_limit, size_limit_by_default
from ...store.backends.base import RECORDS
from ...store.backends.folder import FolderStore
from ...store.cap import Cap
from ...store.hashed_paths import HashedPaths
from ...store.history import History
from ...store.listing import Entry
from ...store.local import LocalEntryStore
from ...store.scanning import ATIME_BYTES
from ...units import format_size
from ...words import clipped
from ..jax import distributed, state
from ..jax.call import Call
from ..job.job import Job
from ..job.participation import Participation
from ..request import Candidate, Fate, Request
from . import xla_caches
from .base import CacheSettings, HookedCache

if TYPE_CHECKING:
    from ..remote.client import RemoteClient

_REMOVAL_PATIENCE_SECONDS = 0.5
_LONGEST_FILE_NAME = 255


class FolderCache(HookedCache):
    is_on_this_machine = True

    def __init__(
        self, run: Membership, participation: Participation, location: Location, settings: CacheSettings
    ) -> None:
        super().__init__(run, participation, location, settings)
        self.entries = LocalEntryStore(location.place)
        self.paths = HashedPaths(self.entries)
        self._remote: RemoteClient | None = None
        self._cap: Cap | None = None
        self._has_stored = self._is_announced = False
        if not self.entries.newer_format:
            self._histories.append(History(self.entries.folder))
        self.is_read_only = not self._prepare()
        if not self.is_read_only:
            self.history, self.crashes.is_cache_writable = self._histories[-1], True

    def _prepare(self) -> bool:
        """Make the directory, and find out whether it is to be written."""
        try:
            if not self.settings.read_only:
                self.entries.folder.make_folder()
            self.entries.require_known_format()
        except (OSError, JaxCacheError) as error:
            log_swallowed(error)
            problem = f"cannot make {self.location.place}: {error.strerror}." if isinstance(error, OSError) else error
            self.run.warn("fault", f"{problem} Nothing will be stored there.")
            return False
        return not self.settings.read_only and self.entries.is_writable()

    def announce(self) -> None:
        super().announce()
        self._is_announced = True
        if not self.is_read_only:
            tidies = self.job is None or self.job.directory(self.entries.folder).is_first
            # On a full disk hits still work, so they pass without a word.
            with swallowing(OSError):
                self.run.journal.copy_to(self.entries.folder, self.run.shared_id, tidies=tidies)

    def _mark(self, job: Job) -> str:
        return job.directory(self.entries.folder).mark

    def remote(self, call: Call | None = None) -> RemoteClient | None:
        if self._remote is None and (place := self.settings.remote):
            from ..remote.client import RemoteClient

            self._remote = RemoteClient(
                place,
                self.location.place,
                self.run,
                self.job,
                read_only=self.is_read_only,
                is_later_rank=distributed.is_later_rank(call),
            )
        return self._remote

    def xla_folder(self) -> FolderStore:
        return self.entries.folder

    def has(self, key: str) -> bool:
        return self.entries.has(key)

    def read(self, key: str) -> Candidate | None:
        data = self.entries.load(key)
        return None if data is None else Candidate(key, data, self.entries.record_header(key), "cache")

    def _store(self, request: Request | None, key: str, value: bytes) -> Fate:
        record = None
        if request and request.record:
            record = request.record.with_header(seconds=round(request.compile_seconds or 0, 4))
        fate = self.write(request, key, value, record)
        is_fit = fate.outcome not in ("kept", "failed") and not (request and request.stored_as)
        if is_fit and (remote := self.remote(request.call if request else None)) and _is_uploader(remote, key, record):
            damaged = [damage.key for damage in request.damage if damage.found_in == "remote"] if request else []
            if fate.outcome == "stored":
                remote.upload(key, damaged)
            else:
                remote.upload_unstored(key, damaged, value, record)
        return fate

    def write(self, request: Request | None, key: str, value: bytes, record: Record | None) -> Fate:
        """To this folder alone."""
        if len(os.fsencode(key + ENTRY_SUFFIX)) > _LONGEST_FILE_NAME:
            function = clipped(function_of(module_of(key)), 40)
            self.run.warn("long-name", f"{function} is not cached, because its name is too long. Shorten it.")
            return Fate("failed", "the function's name is too long for a file name")
        if request and (aside := self.set_aside(request)):
            key = request.stored_as = key_of(key, aside)
            record = record and record.with_components(key, aside.others)
        elif request and (reason := _why_kept(request)) and self.has(key):
            return Fate("kept", reason)
        if key in self.damaged:
            self._remove_if_damaged(key)  # The cap would count the old entry too.
        # What another rank has lent takes the place of ours, or it would have to be sent on every run.
        is_lent = request and request.served and request.served.entry.found_in == "elsewhere"
        if key not in self.damaged and not is_lent and self.has(key):
            return Fate("stored")
        was_crowded_out = bool(request and request.earlier and request.earlier.get("outcome") == "crowded-out")
        if refusal := self._publish(key, value, record, is_insisting=was_crowded_out):
            return refusal
        self.damaged.discard(key)
        self._has_stored = True
        if request:
            self._note_path(request)
        return Fate("stored")

    def _publish(self, key: str, value: bytes, record: Record | None, *, is_insisting: bool) -> Fate | None:
        """Return why the cap refused it, if it did."""
        cap = self._current_cap()
        record = _within(cap.limit - len(value) - ATIME_BYTES, record) if cap else record
        with self.entries.staging(key, value, record, name=entry_name(key, state.versions().jax)) as (size, publish):
            if cap is None:
                publish()
            elif not cap.admit(size, publish, insisting=key if is_insisting else None):
                if size > cap.limit:
                    counted = f"it takes {format_size(size)} counted"
                    return Fate("too-large", f"{counted} and the cap is {format_size(cap.limit)}")
                return Fate("crowded-out", f"the cap of {format_size(cap.limit)}")
        return None

    def add_record(self, request: Request, record: Record) -> None:
        """For an entry that is here already. It evicts nothing."""
        encoded, cap, folder = record.encode(), self._current_cap(), self.entries.folder
        with folder.staged(encoded) as staged:

            def publish() -> None:
                folder.publish(staged, f"{RECORDS}/{request.key}")

            if cap is None:
                publish()
            else:
                cap.admit(len(encoded), publish, may_evict=False)
        self._note_path(request)

    def _note_path(self, request: Request) -> None:
        if components := self.recorder.components(request):
            self.paths.add(options.cache_path(components.others["compile_options"]))

    def discard_damaged(self, key: str) -> bool:
        old = self.entries.find(key) if key in self.damaged and not self.is_read_only else None
        if old and self.entries.is_finished(old):
            self._remove_if_damaged(key)
        return not self.has(key)

    def _remove_if_damaged(self, key: str) -> None:
        """Another process may have put a sound entry in its place since we looked."""

        def is_sound(found: Entry) -> bool:
            return not self.entries.is_damaged(found)

        old = self.entries.find(key)
        if not (
            old and self.entries.remove([old], "replaced", spare=is_sound, patience=_REMOVAL_PATIENCE_SECONDS).blocked
        ):
            self.damaged.discard(key)

    def _limit(self) -> int | None:
        if self.settings.max_size is not None:
            return size_limit(self.settings.max_size)
        configured = state.setting(state.MAX_SIZE, -1)
        return int(configured) if configured >= 0 else size_limit_by_default()

    def _current_cap(self) -> Cap | None:
        limit = self._limit()
        if limit is not None and (self._cap is None or self._cap.limit != limit):
            self._cap = Cap(self.entries, limit, lambda: self.run.keys_in_use(self.entries.folder))
        return None if limit is None else self._cap

    def forked(self) -> None:
        if self._remote:
            self._remote.abandon()
        self._remote = self._cap = None

    def close(self) -> None:
        if self._remote:
            self._remote.close()
            self._remote = None
        # Under its own setting, JAX evicts only to make room for something that fits.
        is_due = self._has_stored or (self._is_announced and self.settings.max_size is not None)
        if is_due and not self.is_read_only and os.path.isdir(self.location.place) and (cap := self._current_cap()):
            cap.settle()
        if self._has_stored and not self.is_read_only:
            xla_caches.share_results(self.entries.folder)
        super().close()


def _is_uploader(remote: RemoteClient, key: str, record: Record | None) -> bool:
    """Ranks with disks of their own each store it, perhaps under equivalent keys. One that failed only counts it."""
    return bool(remote.failure) or remote.takes("upload", portable_id(record) if record else key)


def _why_kept(request: Request) -> str | None:
    """Why the key's entry stays if it is still there, though it could not be served."""
    obstacle = request.own_obstacle["kind"] if request.own_obstacle else None
    if obstacle == "no-decoder":
        return "its key holds an entry that this environment cannot decode"
    if obstacle == "other-build":
        return "its key holds another build's entry"
    if obstacle == "other-inputs":
        return "its key holds an entry that was compiled with other input files"
    if request.unserved and request.unserved["reason"] == "load-failed":
        return "its key holds a sound entry, which this process could not load"
    return None


def _within(room: int, record: Record | None) -> Record | None:
    """As much of the record as fits. It must never be what keeps an entry out."""
    choices = (record, record.without("module"), record.without("module", "text")) if record else ()
    return next((choice for choice in choices if len(choice.encode()) <= room), None)
