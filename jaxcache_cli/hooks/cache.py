"""The cache that JAX's directory names, as the hooks read and write it: a folder, or a URL."""

from __future__ import annotations

import abc
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from ..configuration import Configuration, Limit
from ..debug import log_swallowed, swallowing
from ..encoding import digest, to_json
from ..errors import JaxCacheError
from ..formats import entry, options
from ..keys.fields import Header, Provenance
from ..keys.names import ENTRY_SUFFIX, entry_name, function_of, hash_of, module_of
from ..keys.record import Components, Record
from ..keys.rekey import key_of, portable_id
from ..projects import machine_id
from ..runs.context import RunContext
from ..runs.crashes import Crashes
from ..runs.events import CacheChosen
from ..runs.reader import unnoted_usage
from ..settings import Location
from ..store.backends.base import RECORDS
from ..store.backends.folder import FolderStore
from ..store.cap import Cap
from ..store.hashed_paths import HashedPaths
from ..store.history import History
from ..store.listing import ATIME_BYTES, Entry
from ..store.local import LocalEntryStore
from ..store.sidecars.usage_notes import CacheUser, UsageNotes, short_hash
from ..store.user import PerCacheStore
from ..units import format_size
from ..words import clipped
from . import xla_options
from .capture.recorder import Recorder
from .distributed.job import DistributedJob, JobContext
from .jax import distributed, state, versions
from .jax.call import Call
from .request import Candidate, Request, Served, StoreResult

if TYPE_CHECKING:
    from .remote.client import RemoteClient

LEFT_TO_ANOTHER = StoreResult("kept", "another rank stores it")

_REMOVAL_TIMEOUT_SECONDS = 0.5
_LONGEST_FILE_NAME = 255


class CacheSettings(NamedTuple):
    max_size: int | None = None
    """The cap from `run` or `install`. None leaves it to JAX's own setting or the file, and -1 is no cap."""
    read_only: bool = False
    remote: str | None = None
    load_ahead: bool = True
    configuration: Configuration = Configuration({})


class HookedCache(abc.ABC):
    """The part of a cache that is the same for a folder and for a URL."""

    is_on_this_machine: bool

    def __init__(self, run: RunContext, jobs: JobContext, location: Location, settings: CacheSettings) -> None:
        self.run, self.location, self.settings = run, location, settings
        self._jobs = jobs
        self.is_read_only = settings.read_only
        self.recorder = Recorder(run, location.place)
        self.history = History(PerCacheStore(location.place, run.user_place))
        """Where notes are written."""
        self.crashes = Crashes(location.place, run.user_place, run.command["command"])
        self.damaged: set[str] = set()
        """The keys whose entries here failed their checks, and are to be replaced."""
        self._histories = [self.history]

    @property
    def job(self) -> DistributedJob | None:
        return self._jobs.job

    @abc.abstractmethod
    def _mark(self, job: DistributedJob) -> str:
        """A name for this cache, which is the same only for the ranks that have this very one."""

    def claims_task(self, task: str, request: Request) -> bool:
        """Whether this rank is to do a task for the key. Of the ranks that share this cache, only one does."""
        if (job := self.job) is None or self.is_read_only or not request.has_reached_store:
            return True
        return job.claims_task(f"{self._mark(job)}/{task}/{hash_of(request.key)}")

    def claims_task_for_all(self, task: str) -> bool:
        """Whether this rank is to do a task that, with a read-only cache, writes to the user's own folder."""
        # Ranks may share that folder too.
        return (job := self.job) is None or job.claims_task(task if self.is_read_only else f"{self._mark(job)}/{task}")

    @abc.abstractmethod
    def has(self, key: str) -> bool: ...

    @abc.abstractmethod
    def read(self, key: str) -> Candidate | None: ...

    @abc.abstractmethod
    def _store(self, request: Request | None, key: str, value: bytes) -> StoreResult: ...

    def discard_damaged(self, key: str) -> bool:
        """Remove a damaged entry that nothing has replaced, if that is safe. Return whether the key is now empty."""
        return False  # Only a folder shows whether its writer has finished.

    def rereader(self, found: Candidate) -> Callable[[], Candidate | None]:
        """A way to get this entry again, which holds its bytes only if they are not on this machine's disk."""
        is_at_hand = found.found_in == "cache" and self.is_on_this_machine
        return functools.partial(self.read, found.key) if is_at_hand else lambda: found

    def put(self, request: Request | None, key: str, value: bytes) -> StoreResult:
        """Store what was compiled. There is no request if JAX puts it outside any that we follow."""
        if self.is_read_only:
            return StoreResult("read-only")
        if entry.codec_of(value) == entry.ZSTD and not entry.has_checksum(value):
            value = entry.compress(entry.decompress(value), entry.ZSTD)
        result = self._store(request, key, value)
        if result.outcome == "stored":
            self.crashes.forgive(request.stored_as or key if request else key)
        return result

    def xla_folder(self) -> FolderStore | None:
        """Where XLA's own caches belong, if that is on this machine."""
        return None

    def key_beside(self, request: Request) -> str | None:
        """The key to store it under, if its own holds an entry of another build of jaxlib or of other input files."""
        components = self._components_beside(request)
        return key_of(request.key, components) if components else None

    def _components_beside(self, request: Request) -> Components | None:
        kind = request.own_obstacle["kind"] if request.own_obstacle else None
        if kind not in ("other-build", "other-inputs") or not (hashed := self.recorder.components(request)):
            return None
        if build := versions.installed().build:
            hashed = hashed.changing(build=build.encode())
        is_about_inputs = request.inputs or kind == "other-inputs"
        return hashed.changing(input_files=to_json(request.inputs)) if is_about_inputs else hashed

    def recall(self, key: str) -> Provenance | None:
        """What became of this key the last time that it was compiled."""
        headers = filter(None, (history.header(key) for history in self._histories))
        return max((header["seen"] for header in headers), key=lambda seen: seen["time"], default=None)

    def announce(self) -> None:
        """Tell this process's journal that the requests which follow are to this cache."""
        spelled, place, origin = self.location
        event = CacheChosen(event="cache", directory=place, spelled=spelled, origin=origin, read_only=self.is_read_only)
        self.run.journal.turn_to(event)

    def forked(self) -> None:  # noqa: B027 (only a folder holds anything of the parent's)
        """Let go of what belongs to the parent process."""

    def close(self) -> None:
        self.history.trim()


class FolderCache(HookedCache):
    """A cache in a folder, where entries are stored under the cap and beside what other processes write."""

    is_on_this_machine = True

    def __init__(self, run: RunContext, jobs: JobContext, location: Location, settings: CacheSettings) -> None:
        super().__init__(run, jobs, location, settings)
        self.entries = LocalEntryStore(location.place)
        self.paths = HashedPaths(self.entries)
        self.used: set[str] = set()
        """The keys that this process has compiled or hit."""
        self.has_hit_anothers = False
        """Whether it has hit an entry whose record names another project, or none."""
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

    def _mark(self, job: DistributedJob) -> str:
        return job.directory(self.entries.folder).mark

    def remote(self, call: Call | None = None) -> RemoteClient | None:
        if self._remote is None and (place := self.settings.remote):
            from .remote.client import RemoteClient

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

    def _store(self, request: Request | None, key: str, value: bytes) -> StoreResult:
        record = None
        if request and request.record:
            record = request.record.with_header(seconds=round(request.compile_seconds or 0, 4))
            record = record.with_header(share=round(request.share, 4)) if request.share < 1 else record
        result = self._write(request, key, value, record)
        is_fit = result.outcome not in ("kept", "failed") and not (request and request.stored_as)
        if is_fit and (remote := self.remote(request.call if request else None)) and _is_uploader(remote, key, record):
            damaged = [damage.key for damage in request.damage if damage.found_in == "remote"] if request else []
            if result.outcome == "stored":
                remote.upload(key, damaged)
            else:
                remote.upload_unstored(key, damaged, value, record)
        return result

    def copy(self, request: Request, borrowed: Served) -> StoreResult:
        """Store an entry that was found elsewhere under the request's key, in the codec that stock JAX reads."""
        found = borrowed.entry
        is_fit = entry.codec_of(found.data) == (versions.stock_codec() or entry.ZLIB) and entry.has_checksum(found.data)
        data = found.data if is_fit else versions.compress_as_stock(borrowed.plain)
        return self._write(request, request.key, data, self.record_of_found(request, found.header))

    def record_of_found(self, request: Request, theirs: Header | None) -> Record | None:
        """The record for an entry that we did not compile. Its build and compile time are `theirs`, or unknown."""
        record = self.recorder.record(request)
        build, seconds = (theirs["build"], theirs["seconds"]) if theirs else (None, None)
        if record and theirs and "share" in theirs:
            record = record.with_header(share=theirs["share"])
        return record and record.with_header(build=build, seconds=seconds)

    def _write(self, request: Request | None, key: str, value: bytes, record: Record | None) -> StoreResult:
        """Store it in this folder alone."""
        if len(os.fsencode(key + ENTRY_SUFFIX)) > _LONGEST_FILE_NAME:
            function = clipped(function_of(module_of(key)), 40)
            self.run.warn("long-name", f"{function} is not cached, because its name is too long. Shorten it.")
            return StoreResult("failed", "the function's name is too long for a file name")
        if request and request.stored_as and (beside := self._components_beside(request)):
            key = request.stored_as
            record = record and record.with_components(key, beside.others)
        elif request and (reason := _why_kept(request)) and self.has(key):
            return StoreResult("kept", reason)
        if key in self.damaged:
            self._remove_if_damaged(key)  # The cap would count the old entry too.
        # What another rank has lent takes the place of ours, or it would have to be sent on every run.
        is_lent = request and request.served and request.served.entry.found_in == "elsewhere"
        if key not in self.damaged and not is_lent and self.has(key):
            return StoreResult("stored")
        was_crowded_out = bool(request and request.earlier and request.earlier.get("outcome") == "crowded-out")
        if refusal := self._publish(key, value, record, is_insisting=was_crowded_out):
            return refusal
        self.damaged.discard(key)
        self._has_stored = True
        if request:
            self._note_path(request)
        return StoreResult("stored")

    def _publish(self, key: str, value: bytes, record: Record | None, *, is_insisting: bool) -> StoreResult | None:
        """Put the entry in place. Return why the cap refused it, if it did."""
        cap = self._current_cap()
        record = _within(cap.limit - len(value) - ATIME_BYTES, record) if cap else record
        name = entry_name(key, versions.installed().jax)
        with self.entries.staging(key, value, record, name=name) as (size, publish):
            if cap is None:
                publish()
            elif not cap.admit(size, publish, insisting=key if is_insisting else None):
                if size > cap.limit:
                    return StoreResult(
                        "too-large", f"{format_size(size)} counted, with a cap of {format_size(cap.limit)}"
                    )
                return StoreResult("crowded-out", f"the cap of {format_size(cap.limit)}")
        return None

    def add_record(self, request: Request, record: Record) -> None:
        """Store a record for an entry that is here already. It evicts nothing."""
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
        """Remove the entry, unless another process has put a sound one in its place since we looked."""

        def is_sound(found: Entry) -> bool:
            return not self.entries.is_damaged(found)

        old = self.entries.find(key)
        if not (
            old and self.entries.remove([old], "replaced", spare=is_sound, timeout=_REMOVAL_TIMEOUT_SECONDS).blocked
        ):
            self.damaged.discard(key)

    def _limit(self) -> Limit | None:
        if (given := self.settings.max_size) is not None:
            return None if given < 0 else Limit(given)
        if (configured := state.setting(state.MAX_SIZE, -1)) >= 0:
            return Limit(int(configured))
        return self.settings.configuration.limit(self.location.place, self.run.project)

    def _current_cap(self) -> Cap | None:
        limit = self._limit()
        if limit and (self._cap is None or (self._cap.limit, self._cap.project) != limit):
            self._cap = Cap(self.entries, limit, lambda: self.run.keys_in_use(self.entries.folder), unnoted_usage)
        return limit and self._cap

    def forked(self) -> None:
        if self._remote:
            self._remote.abandon()
        self._remote = self._cap = None
        self.used = set()

    def _note_usage(self) -> None:
        """Note which entries the project has used. A run that used no new one writes nothing."""
        if not (self.used and self.run.project and os.path.isdir(self.location.place)):
            return
        user = CacheUser(self.run.project, machine_id(self.run.user_place), *versions.installation())
        own = PerCacheStore(self.location.place, self.run.user_place)
        notes = UsageNotes(own if self.is_read_only else self.entries.folder, self.entries.folder)
        name = notes.note_use(user, map(short_hash, self.used))
        # The remote's records say who compiled each entry, so most runs have nothing to tell it.
        if name and self.has_hit_anothers and self._remote and not self.is_read_only:
            self._remote.upload_sidecar(UsageNotes, name)

    def close(self) -> None:
        with swallowing(OSError):
            self._note_usage()
        if self._remote:
            self._remote.close()
            self._remote = None
        # Under its own setting, JAX evicts only to make room for something that fits.
        is_ours = self.settings.max_size is not None or (
            "max_size" in self.settings.configuration.file and state.setting(state.MAX_SIZE, -1) < 0
        )
        is_due = self._has_stored or (self._is_announced and is_ours)
        if is_due and not self.is_read_only and os.path.isdir(self.location.place) and (cap := self._current_cap()):
            cap.settle()
        if self._has_stored and not self.is_read_only:
            xla_options.share_results(self.entries.folder)
        super().close()


def _is_uploader(remote: RemoteClient, key: str, record: Record | None) -> bool:
    """Whether this rank uploads it. Ranks with disks of their own each store it, perhaps under equivalent keys."""
    # One whose remote has failed only counts it.
    return bool(remote.failure) or remote.claims_task("upload", portable_id(record) if record else key)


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


class UrlCache(HookedCache):
    """JAX's own cache at a URL, which it reaches through etils. We add the checks and the journal."""

    is_on_this_machine = False

    def __init__(self, run: RunContext, jobs: JobContext, location: Location, settings: CacheSettings) -> None:
        super().__init__(run, jobs, location, settings)
        self._stock = state.open_stock_cache(location.spelled)

    def _mark(self, job: DistributedJob) -> str:
        return digest(self.location.place.encode())

    def _file(self, key: str) -> Any:
        return state.path_of(self._stock) / entry_name(key, versions.installed().jax)

    def has(self, key: str) -> bool:
        return bool(self._file(key).exists())

    def read(self, key: str) -> Candidate | None:
        data = self._stock.get(key)
        return None if data is None else Candidate(key, data, None, "cache")

    def _store(self, request: Request | None, key: str, value: bytes) -> StoreResult:
        key = (request and request.stored_as) or key
        if key in self.damaged:
            self._file(key).unlink()
            self.damaged.discard(key)
        self._stock.put(key, value)
        return StoreResult("stored")
