"""The cache that JAX is given for a folder: where an entry is looked for, and how one is stored."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import JaxCacheError
from ..formats import entry, options
from ..keys.names import entry_name, module_of
from ..keys.record import Record
from ..keys.rekey import equivalent_keys
from ..settings import Location
from ..store.base import RECORDS
from ..store.cap import Cap
from ..store.claims import claim
from ..store.hashed_paths import HashedPaths
from ..store.history import History
from ..store.local import LocalEntryStore
from ..units import format_size
from . import jax_internals
from .jax_internals import setting
from .request import SIZE_THRESHOLD, TIME_THRESHOLD, Request, Served
from .serving import Serving

if TYPE_CHECKING:
    from .remote_tier import RemoteTier
    from .session import Session

_REMOVAL_PATIENCE_SECONDS = 0.5


class LocalServing(Serving):
    def __init__(self, session: Session, location: Location, remote: str | None, *, read_only: bool) -> None:
        self.cache = LocalEntryStore(location.place)
        super().__init__(session, location, read_only=read_only)
        self._remote_place = remote
        self._remote: RemoteTier | None = None
        self._paths = HashedPaths(self.cache)
        self._cap: Cap | None = None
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

    def read(self, request: Request | None, key: str) -> Served | None:
        data = self.cache.load(key)
        return None if data is None else self.decode(request, Served(key, data, b"", self.cache.record_header(key)))

    def serve(self, request: Request) -> Served | None:
        if served := self.read(request, request.key):
            return served
        if not self.is_read_only and not os.path.lexists(self.location.place):
            self.session.run.warn("fault", f"{self.location.place} has vanished. It is made again, empty.")
        request.earlier = self.recall(request.key)
        for key in self.equivalents(request):
            if served := self.read(request, key):
                return served
        if request.never_stored() is None and not request.call.is_multi_process():
            # A claim only saves work, so one that cannot be made is no fault.
            with contextlib.suppress(OSError):
                request.held.enter_context(claim(self.cache.folder, request.key, lambda age: _will_store(request, age)))
        # Another process may have stored it, or replaced it, while we read its note or waited.
        return self.read(request, request.key) or self._fetch(request)

    def equivalents(self, request: Request) -> Iterator[str]:
        others = dict(request.components)
        computation = others.pop("computation")
        if options.cache_path(others["compile_options"]) is not None:
            self._paths.learn_from_entries(module_of(request.key), persist=not self.is_read_only)
        return equivalent_keys(request.key, computation, others, self._paths.known())

    def _tier(self) -> RemoteTier | None:
        if self._remote is None and self._remote_place:
            from .remote_tier import RemoteTier

            self._remote = RemoteTier(self._remote_place, self.location.place, self.session.run)
        return self._remote

    def _fetch(self, request: Request) -> Served | None:
        # Ranks that disagree on hit or miss can hang, and a remote cannot promise each the same answer.
        if request.never_stored() == "host-callback" or (tier := self._tier()) is None:
            return None
        if request.call.is_multi_process():
            message = "a multi-process job does not read the remote. Run `jaxcache pull` before it starts."
            self.session.run.warn("remote-skipped", message)
            return None
        for candidate in tier.candidates(request.capture(), [request.key, *self.equivalents(request)]):
            if served := self.decode(request, candidate):
                return served
        if tier.failure and request.obstacle is None:
            request.obstacle = {"kind": "remote-unavailable", "detail": tier.failure, "is_own": False}
        return None

    def reject(self, request: Request | None, candidate: Served, problem: str) -> None:
        super().reject(request, candidate, problem)
        if candidate.is_remote and self._remote and request:
            self._remote.note_damaged(request.key, candidate.key)

    def store(self, request: Request | None, key: str, value: bytes) -> tuple[str, str]:
        record = None
        if request and request.record:
            record = request.record.with_header(seconds=round(request.compile_seconds or 0, 4))
        outcome = self._write(request, key, value, record)
        if outcome[0] != "kept" and (tier := self._tier()):
            if outcome[0] == "stored":
                tier.upload(key)
            else:
                tier.upload_unstored(key, value, record)
        return outcome

    def _write(self, request: Request | None, key: str, value: bytes, record: Record | None) -> tuple[str, str]:
        obstacle = request.obstacle["kind"] if request and request.obstacle and request.obstacle["is_own"] else None
        if obstacle == "no-decoder":
            return "kept", "its key holds an entry that this environment cannot decode"
        # The cap would count the old entry too, and one build's record must never sit beside another's entry.
        if obstacle and (old := self.cache.find(key)):
            self.cache.remove([old], "replaced", patience=_REMOVAL_PATIENCE_SECONDS)
        if obstacle != "corrupt" and self.cache.has(key):
            return ("kept", "another build's entry could not be removed") if obstacle else ("stored", "")
        name = entry_name(key, jax_internals.versions().jax)
        cap = self._current_cap()
        was_crowded_out = request and request.earlier and request.earlier["outcome"] == "crowded-out"
        with self.cache.staging(key, value, record, name=name) as (size, publish):
            if cap is None:
                publish()
            elif not cap.admit(size, publish, insisting=key if was_crowded_out else None):
                if size > cap.limit:
                    return "too-large", f"it takes {format_size(size)} and the cap is {format_size(cap.limit)}"
                return "crowded-out", f"the cap of {format_size(cap.limit)}"
        if request and record:
            self._paths.add(options.cache_path(request.components["compile_options"]))
        return "stored", ""

    def _current_cap(self) -> Cap | None:
        limit = self.session.size_limit()
        if limit is not None and (self._cap is None or self._cap.limit != limit):
            self._cap = Cap(self.cache, limit, self._keys_in_use)
        return None if limit is None else self._cap

    def _keys_in_use(self) -> tuple[set[str], set[str]]:
        from ..store.runs import Runs

        return Runs(self.cache.folder).keys_in_use(self.session.run.id)

    def finish_hit(self, request: Request) -> None:
        super().finish_hit(request)
        served = request.served
        if self.is_read_only or served is None:
            return
        is_copy = served.is_remote or served.key != request.key
        if is_copy and jax_internals.rank() == 0:
            self._keep_copy(request, served)
        # The program has its executable. Bookkeeping that fails, on a full disk say, is worth no warning.
        with contextlib.suppress(OSError):
            if not is_copy:
                self.cache.note_use(request.key)
                if served.header is None:
                    self._add_record(request, served)
            if not self.history.touch(request.key) or is_copy:
                self.remember(request, "stored")

    def finish_miss(self, request: Request) -> None:
        """A damaged entry that nothing has replaced would be found again on every run."""
        super().finish_miss(request)
        is_damaged = request.obstacle and request.obstacle["is_own"] and request.obstacle["kind"] == "corrupt"
        is_unreplaced = is_damaged and request.outcome == "below-threshold"
        if is_unreplaced and (old := self.cache.find(request.key)):
            self.cache.remove([old], "replaced", patience=_REMOVAL_PATIENCE_SECONDS)

    def _record_of(self, request: Request, served: Served) -> Record:
        """We did not compile it, so its build and its compile time are those recorded with it, or not known."""
        header = served.header or {}
        return request.capture().with_header(build=header.get("build"), seconds=header.get("seconds"))

    def _keep_copy(self, request: Request, served: Served) -> None:
        """So that stock JAX hits too, and the remote is not asked twice."""
        codec = jax_internals.stock_codec() or entry.ZLIB
        is_fit = entry.codec_of(served.data) == codec and entry.has_checksum(served.data)
        data = served.data if is_fit else entry.compress(served.plain, codec)
        self._write(request, request.key, data, self._record_of(request, served))

    def _add_record(self, request: Request, served: Served) -> None:
        if self.cache.has_newer_record(request.key):
            return
        encoded, cap = self._record_of(request, served).encode(), self._current_cap()
        with self.cache.folder.staged(encoded) as staged:

            def publish() -> None:
                self.cache.folder.publish(staged, f"{RECORDS}/{request.key}")

            if cap is None:
                publish()
            else:
                cap.admit(len(encoded), publish)
        self._paths.add(options.cache_path(request.components["compile_options"]))

    def forked(self) -> None:
        if self._remote:
            self._remote.abandon()
        self._remote = self._cap = None

    def close(self) -> None:
        if self._remote:
            self._remote.close()
            self._remote = None
        if not self.is_read_only and os.path.isdir(self.location.place) and (cap := self._current_cap()):
            cap.settle()
        super().close()


def _will_store(request: Request, seconds_so_far: float) -> bool:
    """Whether the process that is compiling this key can be expected to store it."""
    last_outcome = request.earlier and request.earlier["outcome"]
    if last_outcome in ("too-large", "crowded-out", "kept", "failed"):
        return False
    if last_outcome == "stored":
        return True
    return bool(setting(SIZE_THRESHOLD, 0) <= 0 and seconds_so_far >= setting(TIME_THRESHOLD, 0))
