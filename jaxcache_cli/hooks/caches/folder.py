"""The cache that JAX is given for a folder: where an entry is looked for, and how one is stored."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...encoding import Json
from ...errors import JaxCacheError
from ...formats import entry, options
from ...keys.names import ENTRY_SUFFIX, entry_name, function_of, module_of
from ...keys.record import Components, Record
from ...keys.rekey import equivalent_keys, key_of, portable_id_of
from ...settings import Location, is_url
from ...store.backends.base import RECORDS
from ...store.cap import Cap
from ...store.claims import claim
from ...store.entries import Entry, is_settled
from ...store.hashed_paths import HashedPaths
from ...store.history import History
from ...store.local import LocalEntryStore
from ...store.scanning import ATIME_BYTES
from ...units import format_size
from ...words import clipped
from ..jax import capabilities, state
from ..jax.state import SIZE_THRESHOLD, TIME_THRESHOLD, setting
from ..request import Damage, Request, Served
from .base import Serving

if TYPE_CHECKING:
    from ..remote.client import RemoteTier
    from ..session import Session

_REMOVAL_PATIENCE_SECONDS = 0.5
_LONGEST_FILE_NAME = 255


class LocalServing(Serving):
    def __init__(self, session: Session, location: Location, remote: str | None, *, read_only: bool) -> None:
        self.cache = LocalEntryStore(location.place)
        super().__init__(session, location, read_only=read_only)
        self._remote_place = remote
        self._remote: RemoteTier | None = None
        self._paths = HashedPaths(self.cache)
        self._cap: Cap | None = None
        self._has_stored = False
        if not self.cache.newer_format:
            self.histories.append(History(self.cache.folder))

    def prepare(self) -> None:
        """Make the directory, and find out whether it can be written."""
        run = self.session.run
        try:
            if not self.is_read_only:
                self.cache.folder.make_folder()
            self.cache.require_known_format()
            self.is_read_only = self.is_read_only or not self.cache.is_writable()
        except (OSError, JaxCacheError) as error:
            self.is_read_only = True
            problem = f"cannot make {self.location.place}: {error.strerror}." if isinstance(error, OSError) else error
            run.warn("fault", f"{problem} Nothing will be stored there.")
        if not self.is_read_only:
            self.history = self.histories[-1]

    def announce(self) -> None:
        self.journal_places = (self.session.run.user_place,)
        if not self.is_read_only:
            # On a full disk hits still work, so they pass without a word.
            with contextlib.suppress(OSError):
                self.session.run.journal.keep_in(self.cache.folder)
                self.journal_places += (self.location.place,)
        super().announce()

    def has(self, key: str) -> bool:
        return self.cache.has(key)

    def read(self, request: Request | None, key: str) -> Served | None:
        data = self.cache.load(key)
        return None if data is None else self.decode(request, Served(key, data, b"", self.cache.record_header(key)))

    def _read_own(self, request: Request) -> Served | None:
        served = self.read(request, request.key)
        if served is None and (aside := _set_aside(request)):
            request.stored_as = key_of(request.key, aside)
            return self.read(request, request.stored_as)
        return served

    def serve(self, request: Request, *, may_wait: bool) -> Served | None:
        if served := self._read_own(request):
            return served
        if not self.is_read_only and not os.path.lexists(self.location.place):
            self.session.run.warn("fault", f"{self.location.place} has vanished. It is made again, empty.")
        request.earlier = self.recall(request.key)
        for key in self._equivalents(request):
            if served := self.read(request, key):
                return served
        may_wait = may_wait and capabilities.has("waiting") and request.never_stored() is None
        if may_wait and not request.call.is_multi_process():
            # A claim only saves work, so one that cannot be made is no fault.
            with contextlib.suppress(OSError):
                request.held.enter_context(claim(self.cache.folder, request.key, lambda age: _will_store(request, age)))
        # Another process may have stored it, or replaced it, while we read its note or waited.
        return self._read_own(request) or self._fetch(request)

    def others(self, request: Request) -> Iterator[str]:
        if aside := _set_aside(request):
            yield key_of(request.key, aside)
        yield from self._equivalents(request)

    def _equivalents(self, request: Request) -> Iterator[str]:
        if (components := request.components) is None:
            return iter(())
        if options.cache_path(components.others["compile_options"]) is not None:
            self._paths.learn_from_entries(module_of(request.key), persist=not self.is_read_only)
        return equivalent_keys(request.key, components, self._paths.known())

    def _tier(self) -> RemoteTier | None:
        if self._remote is None and self._remote_place:
            from ..remote.client import RemoteTier

            self._remote = RemoteTier(
                self._remote_place, self.location.place, self.session.run, read_only=self.is_read_only
            )
        return self._remote

    def _fetch(self, request: Request) -> Served | None:
        # Ranks that disagree on hit or miss can hang, and a remote cannot promise each the same answer.
        if request.never_stored() == "host-callback" or (tier := self._tier()) is None:
            return None
        if request.call.is_multi_process():
            message = "a multi-process job does not read the remote. Run `jaxcache pull` before it starts."
            self.session.run.warn("remote-skipped", message)
            return None
        hashed = request.components
        portable = hashed and portable_id_of(request.key, hashed.module_digest, hashed.others)
        for candidate in tier.candidates(portable, [request.key, *self._equivalents(request)]):
            if served := self.decode(request, candidate):
                return served
        if tier.failure and request.obstacle is None:
            request.obstacle = {"kind": "remote-unavailable", "detail": tier.failure, "is_own": False}
        return None

    def store(self, request: Request | None, key: str, value: bytes) -> tuple[str, str]:
        record = None
        if request and request.record:
            record = request.record.with_header(seconds=round(request.compile_seconds or 0, 4))
        outcome = self._write(request, key, value, record)
        if outcome[0] not in ("kept", "failed") and not (request and request.stored_as) and (tier := self._tier()):
            damaged = [damage.key for damage in request.damage if damage.is_remote] if request else []
            if outcome[0] == "stored":
                tier.upload(key, damaged)
            else:
                tier.upload_unstored(key, damaged, value, record)
        return outcome

    def _write(self, request: Request | None, key: str, value: bytes, record: Record | None) -> tuple[str, str]:
        if len(os.fsencode(key + ENTRY_SUFFIX)) > _LONGEST_FILE_NAME:
            function = clipped(function_of(module_of(key)), 40)
            self.session.run.warn("long-name", f"{function} is not cached, because its name is too long. Shorten it.")
            return "failed", "the function's name is too long for a file name"
        if request and (aside := _set_aside(request)):
            key = request.stored_as = key_of(key, aside)
            record = record and record.with_components(key, aside.others)
        elif request and (reason := _why_kept(request)) and self.cache.has(key):
            return "kept", reason
        if key in self.damaged:
            self._remove_if_damaged(key)  # The cap would count the old entry too.
        if key not in self.damaged and self.cache.has(key):
            return "stored", ""
        cap = self._current_cap()
        record = _within(cap.limit - len(value) - ATIME_BYTES, record) if cap else record
        was_crowded_out = request and request.earlier and request.earlier["outcome"] == "crowded-out"
        with self.cache.staging(key, value, record, name=entry_name(key, state.versions().jax)) as (size, publish):
            if cap is None:
                publish()
            elif not cap.admit(size, publish, insisting=key if was_crowded_out else None):
                if size > cap.limit:
                    return "too-large", f"it takes {format_size(size)} and the cap is {format_size(cap.limit)}"
                return "crowded-out", f"the cap of {format_size(cap.limit)}"
        self.damaged.discard(key)
        self._has_stored = True
        if request:
            self._note_path(request)
        return "stored", ""

    def _note_path(self, request: Request) -> None:
        if components := request.components:
            self._paths.add(options.cache_path(components.others["compile_options"]))

    def _remove_if_damaged(self, key: str) -> None:
        """Another process may have put a sound entry in its place since we looked."""

        def is_sound(found: Entry) -> bool:
            return not self.cache.is_damaged(found)

        if old := self.cache.find(key):
            removal = self.cache.remove([old], "replaced", spare=is_sound, patience=_REMOVAL_PATIENCE_SECONDS)
            if removal.blocked:
                return
        self.damaged.discard(key)

    def deal_with(self, damage: Damage, request: Request) -> None:
        """A damaged entry that nothing has replaced would be found again on every run."""
        if damage.is_remote:
            is_sent = request.outcome == "stored" and not request.is_hit
            fate = f"`jaxcache verify --fix --dir {self._remote_place}` removes it."
            self._warn_of(damage, "A new one is being uploaded in its place." if is_sent else fate)
            return
        # Stock JAX writes in place, so a new entry that is cut short may yet be finished.
        old = self.cache.find(damage.key) if damage.key in self.damaged and not self.is_read_only else None
        if old and is_settled(old.modified_ns):
            self._remove_if_damaged(damage.key)
        if self.cache.has(damage.key):
            super().deal_with(damage, request)
        else:
            self._warn_of(damage, "It was removed.")

    def _current_cap(self) -> Cap | None:
        limit = self.session.size_limit()
        if limit is not None and (self._cap is None or self._cap.limit != limit):
            self._cap = Cap(self.cache, limit, self._keys_in_use)
        return None if limit is None else self._cap

    def _keys_in_use(self) -> tuple[set[str], set[str]]:
        from ...runs.reader import Runs

        return Runs(self.cache.folder).keys_in_use(self.session.run.id)

    def finish_hit(self, request: Request) -> None:
        served = request.served
        is_copy = served is not None and (served.is_remote or served.key not in (request.key, request.stored_as))
        try:
            if served and is_copy and not self.is_read_only and state.rank() == 0:
                request.outcome = self._keep_copy(request, served)
        finally:
            super().finish_hit(request)
        if tier := self._tier() if self._remote_place and not is_url(self._remote_place) else None:
            tier.note_use(served.key if served and served.is_remote else request.key)
        if self.is_read_only or not (served or self.cache.has(request.key)):
            return
        # The program has its executable. Bookkeeping that fails, on a full disk say, is worth no warning.
        with contextlib.suppress(OSError):
            if not is_copy:
                self.cache.note_use(request.stored_as or request.key)
                if (served.header if served else self.cache.record_header(request.key)) is None:
                    self._add_record(request)
            if not self.history.touch(request.key) or is_copy:
                self.remember(request, "stored")

    def finish_miss(self, request: Request) -> None:
        super().finish_miss(request)
        if request.outcome == "stored" and not request.has_reached_store:
            self._add_record(request)

    def _record_of(self, request: Request, header: Json) -> Record | None:
        """We did not store it, so its build and its compile time are those recorded with it, or not known."""
        record = request.capture()
        return record and record.with_header(build=header.get("build"), seconds=header.get("seconds"))

    def _keep_copy(self, request: Request, served: Served) -> str:
        """So that stock JAX hits too, and the remote is not asked twice."""
        codec = state.stock_codec() or entry.ZLIB
        is_fit = entry.codec_of(served.data) == codec and entry.has_checksum(served.data)
        data = served.data if is_fit else entry.compress(served.plain, codec)
        return self._write(request, request.key, data, self._record_of(request, served.header or {}))[0]

    def _add_record(self, request: Request) -> None:
        if request.stored_as or self.cache.has_newer_record(request.key):
            return
        if (record := self._record_of(request, {})) is None:
            return
        encoded, cap = record.encode(), self._current_cap()
        with self.cache.folder.staged(encoded) as staged:

            def publish() -> None:
                self.cache.folder.publish(staged, f"{RECORDS}/{request.key}")

            if cap is None:
                publish()
            else:
                cap.admit(len(encoded), publish, may_evict=False)
        self._note_path(request)

    def forked(self) -> None:
        if self._remote:
            self._remote.abandon()
        self._remote = self._cap = None

    def close(self) -> None:
        if self._remote:
            self._remote.close()
            self._remote = None
        # Under its own setting, JAX evicts only to make room for something that fits.
        is_due = self._has_stored or not self.session.is_cap_jaxs
        if is_due and not self.is_read_only and os.path.isdir(self.location.place) and (cap := self._current_cap()):
            cap.settle()
        super().close()


def _set_aside(request: Request) -> Components | None:
    """Where another build of jaxlib has the key, that entry stays. Ours gets a key with the build hashed in."""
    obstacle, build = request.obstacle, state.versions().build
    if obstacle and obstacle["is_own"] and obstacle["kind"] == "other-build" and build and request.components:
        return request.components.changing(build=build.encode())
    return None


def _why_kept(request: Request) -> str | None:
    """Why the key's entry stays if it is still there, though it could not be served."""
    obstacle = request.obstacle["kind"] if request.obstacle and request.obstacle["is_own"] else None
    if obstacle == "no-decoder":
        return "its key holds an entry that this environment cannot decode"
    if obstacle == "other-build":
        return "its key holds another build's entry"
    if request.unserved and request.unserved["reason"] == "load-failed":
        return "its key holds a sound entry, which this process could not load"
    return None


def _within(room: int, record: Record | None) -> Record | None:
    """As much of the record as fits. It must never be what keeps an entry out."""
    choices = (record, record.without("module"), record.without("module", "text")) if record else ()
    return next((choice for choice in choices if len(choice.encode()) <= room), None)


def _will_store(request: Request, seconds_so_far: float) -> bool:
    """Whether the process that is compiling this key can be expected to store it."""
    last_outcome = request.earlier and request.earlier["outcome"]
    if last_outcome in ("too-large", "crowded-out", "kept", "failed"):
        return False
    if last_outcome == "stored":
        return True
    return bool(setting(SIZE_THRESHOLD, 0) <= 0 and seconds_so_far >= setting(TIME_THRESHOLD, 0))
