"""The whole flow of one request: which sources and listeners it has, and then its six steps in JAX's order.

JAX loads and compiles by itself, and calls back at each step. Only this module assigns to a `Request`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from .. import settings
from ..clock import time
from ..debug import log, log_swallowed, swallowing
from ..formats import entry
from ..keys.names import module_of, short_name
from ..keys.record import Record
from ..runs.context import RunContext
from ..runs.events import Obstacle, UnservedReason
from . import checks, store_policy, xla_options
from .cache import LEFT_TO_ANOTHER, CacheSettings, FolderCache, HookedCache, UrlCache
from .distributed.job import JobContext
from .faults import failing_open
from .jax import distributed, executables, state, versions
from .jax.call import Call
from .listeners import ByOneRank, NoteUsage, TellRemote, TouchEntry, UpdateHistory, WriteJournal
from .overlap import compiling
from .prefetch.prefetcher import Prefetcher, PrefetchListener, PrefetchSource
from .request import Candidate, KeyClaim, LastSeen, Listener, Request, Served, Source, StoreResult
from .sources import AnotherProcess, EquivalentKeys, FromRemote, OwnKey

if TYPE_CHECKING:
    from .distributed.agreement import Agreement

_DUMP_NOTICE = "XLA was asked for a dump, so the cache was passed by. A hit would leave most of the dump out."
_PASS_NOTICE = "the program registered a compiler pass, which no key shows, so the cache was passed by from then on."


class Pipeline(NamedTuple):
    """A cache, with the sources that its requests ask and the listeners that hear of them."""

    cache: HookedCache
    sources: list[Source]
    listeners: list[Listener]
    prefetcher: Prefetcher | None = None

    def forked(self) -> None:
        self.cache.forked()
        if self.prefetcher:
            self.prefetcher.forked()

    def close(self) -> None:
        with contextlib.closing(self.cache):
            if self.prefetcher:
                self.prefetcher.close()


def open_pipeline(run: RunContext, jobs: JobContext, location: settings.Location, wanted: CacheSettings) -> Pipeline:
    if location.is_url:
        try:
            url = UrlCache(run, jobs, location, wanted)
        except Exception as error:
            # JAX cannot reach it by itself, so it becomes the remote of the default local cache.
            log_swallowed(error)
            wanted, location = wanted._replace(remote=location.place), location._replace(place=settings.default_place())
        else:
            log(f"using {location.place} through JAX's own cache")
            return Pipeline(url, [OwnKey(url)], [WriteJournal(url), UpdateHistory(url)])
    folder = FolderCache(run, jobs, location, wanted)
    access = "read-only" if folder.is_read_only else "writable"
    log(f"using {location.place} (from {location.origin}): {access}, remote {wanted.remote or 'none'}")
    prefetcher = Prefetcher(folder)
    return Pipeline(folder, folder_sources(folder, prefetcher), folder_listeners(folder, prefetcher), prefetcher)


def folder_sources(cache: FolderCache, prefetcher: Prefetcher) -> list[Source]:
    """The sources that a lookup asks, the cheapest first."""
    return [
        PrefetchSource(prefetcher, "cache", "loaded ahead"),
        OwnKey(cache),
        EquivalentKeys(cache),
        AnotherProcess(cache),
        *([PrefetchSource(prefetcher, "remote", "fetched ahead")] if cache.settings.remote else []),
        FromRemote(cache),
    ]


def folder_listeners(cache: FolderCache, prefetcher: Prefetcher) -> list[Listener]:
    """The listeners that a request goes to, in order."""
    touching = [] if cache.is_read_only else [ByOneRank(cache, TouchEntry(cache))]
    history, usage = ByOneRank(cache, UpdateHistory(cache)), ByOneRank(cache, NoteUsage(cache))
    return [WriteJournal(cache), TellRemote(cache), *touching, history, usage, PrefetchListener(prefetcher)]


class RequestFlow:
    """Takes one call of JAX's through the steps. With PGLE, a call has a request for each of several keys."""

    def __init__(
        self, call: Call, pipeline: Pipeline, guests: Iterable[Listener] = (), replayed: Record | None = None
    ) -> None:
        self._cache, self._sources, self._listeners = pipeline.cache, pipeline.sources, [*pipeline.listeners, *guests]
        self._request = Request(call, "", time.time(), replayed=replayed)
        self._held = contextlib.ExitStack()
        """Closed once the listeners have had the request."""
        self._loading = contextlib.ExitStack()
        """Open while a crash would be the served entry's fault."""
        self._is_looking_up = False
        self._clock = time.perf_counter()
        self._probed: dict[str, tuple[Served | None, Agreement | None]] = {}
        self._agreement: Agreement | None = None
        self._share: Callable[[], float] = lambda: 1.0
        self._failing_open = failing_open(pipeline.cache.run, pipeline.cache.location.place)
        self.may_hit = True

    # 1. JAX has the key.

    def start_lookup(self, key: str) -> None:
        self._is_looking_up = True
        if key != self._request.key:
            log(f"{short_name(key)}: requested from {self._cache.location.place}")
            request = self._request = self._request_for(key)
            self._clock = time.perf_counter()
            self._held.callback(self._tell, "closed", request)
            self._tell("began", request)
            with self._failing_open:
                # A cache object that is not ours would serve a key that holds an address.
                is_unsafe = request.call.compile_callback and not request.call.takes_executable
                self.may_hit = not self._cannot_agree(request) and not is_unsafe

    def _request_for(self, key: str, *, may_wait: bool = True) -> Request:
        last = self._request
        return Request(
            last.call, key, last.started, last.damage, may_wait and not last.call.shortcut_key, last.replayed
        )

    # 2. It asks for the entry, and the sources are tried in order.

    def get(self, key: str) -> bytes | None:
        request, served = self._request, None
        request.has_reached_store = True
        with self._failing_open:
            if self._is_looking_up:
                served = request.served = self._look_up(request)
                if served and not self.already_loaded():
                    self._loading.enter_context(self._cache.crashes.loading(served.entry.key))
            elif request.key:
                served = checks.read_checked(self._cache, key)  # JAX is checking its compilation against the entry.
            else:
                return self._probe(self._request_for(key, may_wait=False))
        return checks.for_jax(served) if served else None

    def _probe(self, request: Request) -> bytes | None:
        """Tell PGLE whether a key exists, before it chooses which to look up. All ranks must choose the same."""
        if self._cannot_agree(request, is_probe=True):
            return None
        agreement = self._agreement_on(request, is_probe=True)
        served = self._find(request, agreement)
        self._probed[request.key] = served, agreement
        return checks.for_jax(served) if served else b"" if agreement and agreement.is_hit_decided else None

    def _look_up(self, request: Request) -> Served | None:
        if request.call.has_custom_pass:
            self._pass_by(request, "custom-pass")
            self._cache.run.notice("custom-pass", _PASS_NOTICE)
        elif xla_options.wants_dump(request.call.options, module_of(request.key)):
            self._pass_by(request, "dump-requested")
            self._cache.run.notice("dump", _DUMP_NOTICE)
        served, self._agreement = self._probed.pop(request.key, (None, None))
        if served or (self._agreement and self._agreement.is_hit_decided):
            if not served:
                request.ban = StoreResult("failed", "it was compiled without the profile of other ranks")
            return None if request.unserved else served
        self._agreement = self._agreement_on(request)
        return self._find(request, self._agreement)

    def _pass_by(self, request: Request, reason: UnservedReason, detail: str | None = None) -> None:
        """Make it a miss, for a reason that is no entry's fault."""
        request.unserved, request.earlier = {"reason": reason, "detail": detail}, self._cache.recall(request.key)

    def _find(self, request: Request, agreement: Agreement | None) -> Served | None:
        """The entry to load. Other ranks may be waiting to hear from this one, whatever goes wrong with its cache."""
        found = None
        with self._failing_open:
            if agreement:
                request.ban = agreement.check_ranks()
            try:
                if not request.unserved:
                    found = self._ask([OwnKey(self._cache)] if agreement and request.ban else self._sources, request)
            except MemoryError as error:
                log_swallowed(error)
                self._note_unloadable(request, request.key, "there was too little memory to read it")
        if agreement is None:
            return found
        settled = agreement.settle(found, functools.partial(self._accept, request), self._cache.rereader)
        if not isinstance(settled, str):
            return settled
        request.unserved = {"reason": "other-ranks", "detail": settled}
        return None

    def _ask(self, sources: Iterable[Source], request: Request) -> Served | None:
        """The first entry that passes the checks."""
        if callback := self._cache.recorder.compile_callback(request):
            # Stock JAX stores these, and the address may by now be another callback's.
            self._pass_by(request, "unstable-pointer", callback)
            return None
        for source in sources:
            for result in source.find(request):
                if isinstance(result, Candidate):
                    if served := self._accept(request, result):
                        log(f"{short_name(request.key)}: {source.name}: found {short_name(result.key)}")
                        return served
                    if request.unserved:
                        return None
                elif isinstance(result, LastSeen):
                    request.earlier = result.seen
                elif isinstance(result, KeyClaim):
                    with swallowing(OSError):  # A claim only saves work, so one that cannot be made is no fault.
                        self._held.enter_context(result.claim)
                else:
                    request.obstacle = request.obstacle or result
            log(f"{short_name(request.key)}: {source.name}: nothing")
        return None

    def _accept(self, request: Request, candidate: Candidate) -> Served | None:
        checked = checks.examine(candidate, request)
        if not isinstance(checked, Served):
            self._reject(request, candidate, checked)
        elif risk := checks.crash_risk(self._cache, checked):
            self._pass_by(request, "load-crashed", risk)
        else:
            return checked
        return None

    def _reject(self, request: Request, candidate: Candidate, obstacle: Obstacle) -> None:
        if (damage := checks.reject(self._cache, candidate, obstacle)) and damage not in request.damage:
            request.damage.append(damage)
        if candidate.key == request.key and candidate.found_in == "cache":
            request.obstacle = request.own_obstacle = obstacle
            request.stored_as = self._cache.key_beside(request)
        else:
            request.obstacle = request.obstacle or obstacle

    def preview(self, key: str, record: Record) -> Request:
        """Take this step alone, for `lookup()`, with the sources that neither wait nor download."""
        request = self._request_for(key)
        request.get_record = lambda: record
        request.served = self._ask([source for source in self._sources if source.is_at_hand], request)
        return request

    # In a multi-process job, the ranks agree on steps 1 and 2 where one's compilation would wait for another's.

    def _dependence(self, request: Request, is_probe: bool) -> distributed.Dependence | None:
        dependence = distributed.dependence(request.call, request.key, is_probe=is_probe)
        # What is never stored is a miss on every rank.
        return dependence if dependence and store_policy.never_stored(self._cache, request) != "host-callback" else None

    def _agreement_on(self, request: Request, *, is_probe: bool = False) -> Agreement | None:
        if (job := self._cache.job) and (dependence := self._dependence(request, is_probe)):
            from .distributed.agreement import Agreement

            return Agreement(job, self._cache.recorder, request, dependence)
        return None

    def _cannot_agree(self, request: Request, *, is_probe: bool = False) -> bool:
        """Whether the ranks need an agreement and can have none. Each then compiles, as if there were no cache."""
        if self._cache.job or not self._dependence(request, is_probe):
            return False
        from .distributed.agreement import report_no_agreement

        report_no_agreement(self._cache.run, request.call)
        request.unserved = {"reason": "other-ranks", "detail": "they cannot agree on what hits"}
        return True

    # 3. It decodes and loads what was served.

    @property
    def was_served(self) -> bool:
        return self._request.served is not None

    def already_loaded(self) -> tuple[Any, int] | None:
        served = self._request.served if self._is_looking_up else None
        if served and (prepared := served.entry.prepared) and prepared.executable is not None:
            return prepared.executable, served.contents.compile_seconds
        return None

    def decode(self, data: bytes) -> bytes:
        if (served := self._request.served) and served.entry.data is data:
            return served.plain
        plain = entry.decompress(data)
        if self._agreement and self._agreement.awaits_sharer and self._request.compile_seconds is None:
            # Another rank has compiled it for this one. Once loaded, it could not be serialized again on a CPU.
            self._request.compile_seconds = time.perf_counter() - self._clock
            self._put_in_jaxs_place(lambda: plain)
        return plain

    def note_hit(self) -> None:
        self._loading.close()
        self._request.is_hit, self._is_looking_up = True, False
        self._request.load_seconds = time.perf_counter() - self._clock
        if self._agreement and self._request.served:
            with self._failing_open:
                self._agreement.after_hit(self._request.served)

    def end_lookup(self, executable: Any, error: Exception | None) -> None:
        with self._failing_open:
            if executable is None:
                self._prepare_to_compile(self._request, error)
                return
            self.note_hit()
            executables.survive_forks(executable.client)
            if versions.supports("pickles") and executable.client.platform == "cpu":
                reread = checks.executable_reader(self._cache, self._request)
                executables.loaded.add(executable, self._request.call.options, reread)

    def _note_load_failure(self, request: Request, served: Served, error: Exception) -> None:
        """Note why a load failed. Only bad bytes are damage: memory may be short, or the client may load nothing."""
        log_swallowed(error)
        if obstacle := checks.broken_framing(served):
            self._reject(request, served.entry, obstacle)
        else:
            self._note_unloadable(request, served.entry.key, " ".join(str(error).split())[:200] or repr(error))

    def _note_unloadable(self, request: Request, key: str, problem: str) -> None:
        self._pass_by(request, "load-failed", problem)
        message = f"this process could not load {short_name(key)} ({problem}), and compiles it. The entry stays."
        self._cache.run.warn("load-failed", message)

    # 4. Failing that it compiles, which may change the module. So the record is begun first.

    def _prepare_to_compile(self, request: Request, error: Exception | None) -> None:
        self._is_looking_up = False
        self._loading.close()
        try:
            self._note_miss(request, error)
        finally:
            if self._agreement and self._agreement.must_compile_alone:
                log(f"{short_name(request.key)}: not waiting for other ranks")
                distributed.compile_alone(request.call, self._held)
        self._clock = time.perf_counter()
        self._share = self._held.enter_context(compiling.sharing())

    def _note_miss(self, request: Request, error: Exception | None) -> None:
        cache, call = self._cache, request.call
        if error and request.served:
            self._note_load_failure(request, request.served, error)
        request.served = None
        if not request.has_reached_store:
            request.earlier = cache.recall(request.key)
        if callback := cache.recorder.compile_callback(request):
            request.unserved = {"reason": "unstable-pointer", "detail": callback}
        cache.recorder.components(request)  # Now, since they are of the options as JAX hashed them.
        with self._failing_open:
            if call.options is not None:
                is_gpu, folder = call.backend is not None and call.backend.platform == "gpu", cache.xla_folder()
                xla_options.arrange_caches(call.options, folder, is_read_only=cache.is_read_only, is_gpu=is_gpu)
        if not call.shortcut_key:
            self._tell("compiling", request)
        cache.recorder.begin(request)
        log(f"{short_name(request.key)}: compiling" + (f" ({request.unserved['reason']})" if request.unserved else ""))

    def compiled(self, seconds: float, executable: Any) -> None:
        self._request.compile_seconds, self._request.share = seconds, self._share()
        if self._agreement and self._agreement.compiles_with_all:
            with self._failing_open:
                # A rank that has helped to compile it has by now said if its cache is off.
                self._request.ban = self._agreement.check_ranks()
        if self._cache.job and self._cache.job.rank != 0:
            self._put_in_jaxs_place(lambda: executables.serialize(executable))

    def _close_lookup(self, request: Request) -> None:
        """Catch up with a JAX that went on to compile unseen, since nothing wraps its lookup or its write."""
        if self._is_looking_up and request.served:
            self.end_lookup(None, RuntimeError("JAX read it, and compiled all the same"))
        if request.compile_seconds is None and (request.store_result or request.call.has_compiled):
            request.compile_seconds = time.perf_counter() - self._clock

    # 5. It hands over what it compiled, unless its own rules keep that out.

    def put(self, key: str, value: bytes) -> None:
        request = self._request
        with self._failing_open:
            if key != request.key:
                self._cache.put(None, key, value)
                return
            request.store_result, request.compiled = StoreResult("failed", "an error in jaxcache"), value
            self._close_lookup(request)
            try:
                request.store_result = store_policy.refusal(request) or self._store(request, value)
            except OSError as error:
                request.store_result = StoreResult("failed", error.strerror or str(error))
                raise

    def _store(self, request: Request, value: bytes) -> StoreResult:
        if self._cache.is_read_only:
            return StoreResult("read-only")
        if not self._is_keeper(request):
            return LEFT_TO_ANOTHER
        if versions.loads_recursively() and (crash := versions.known_crash(entry.decompress(value))):
            if request.earlier:
                request.unserved = {"reason": "load-crashed", "detail": crash}
            return StoreResult("failed", crash)  # Stock JAX would load it too.
        return self._cache.put(request, request.key, value)

    def _is_keeper(self, request: Request) -> bool:
        request.is_keeper = self._cache.claims_task("store", request)
        return request.is_keeper

    def _put_in_jaxs_place(self, serialize: Callable[[], bytes]) -> None:
        """Store what a later rank has, since JAX puts only what process 0 has compiled."""
        request = self._request
        with self._failing_open:
            if store_policy.may_put_for_jax(self._cache, request) and self._is_keeper(request):
                header = int(request.compile_seconds or 0).to_bytes(entry.HEADER_BYTES, "big")
                value = versions.compress_as_stock(header + serialize())
                if len(value) >= state.setting(state.SIZE_THRESHOLD, 0):
                    self.put(request.key, value)

    # 6. The request is over, and goes to the listeners.

    def finish(self) -> None:
        request = self._request
        self._loading.close()
        with self._failing_open, self._held:
            if request.key and request.is_hit:
                log(f"{short_name(request.key)}: hit, loaded in {request.load_seconds:.3f} s")
                self._keep_copy(request)  # First, since the journal says which entry the run depends on.
                self._tell("hit", request)
            elif (
                request.key and not request.call.shortcut_key and (request.call.has_compiled or not self._is_looking_up)
            ):
                # One that is interrupted during its lookup is neither a hit nor a miss.
                self._close_lookup(request)
                request.store_result = request.store_result or store_policy.why_not_put(self._cache, request)
                log(f"{short_name(request.key)}: miss, {': '.join(filter(None, request.store_result))}")
                self._tell("missed", request)
            for damage in request.damage:
                checks.deal_with_damage(self._cache, request, damage)

    def _keep_copy(self, request: Request) -> None:
        """Store a borrowed entry under its own key, so that stock JAX hits too, and the remote is not asked twice."""
        if (borrowed := request.borrowed) and isinstance(cache := self._cache, FolderCache):
            with self._failing_open:
                if cache.claims_task("note-hit", request) and not (
                    request.ban or store_policy.never_stored(cache, request)
                ):
                    request.store_result = StoreResult(cache.copy(request, borrowed).outcome)
                    log(f"{short_name(request.key)}: a copy under its own key: {request.outcome}")

    def _tell(self, news: Literal["began", "compiling", "hit", "missed", "closed"], request: Request) -> None:
        for listener in self._listeners:
            try:
                getattr(listener, news)(request)
            except Exception as error:
                self._failing_open.report(error)
