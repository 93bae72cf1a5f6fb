"""The way of one request, in the order in which JAX takes it.

JAX calls back at each step, since it loads and compiles by itself. Nothing that is called from here calls back.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ..clock import time
from ..debug import log, log_swallowed
from ..formats import entry
from ..keys.names import module_of, short_name
from ..runs.events import NoticeKind, UnservedReason
from . import checks, fates, xla_flags
from .agreement import Agreement, agreement_on, cannot_agree
from .caches import xla_caches
from .caches.base import HookedCache
from .faults import failing_open
from .jax import capabilities, executables, state
from .jax.call import Call
from .listeners.base import Listener
from .listeners.damage import deal_with_damage
from .request import Fate, Request, Served
from .sources.base import Source
from .sources.own import OwnKey

_DUMP_NOTICE = "XLA was asked for a dump, so the cache was passed by. A hit would leave most of the dump out."
_PASS_NOTICE = "the program registered a compiler pass, which no key shows, so the cache was passed by from then on."


def ask(sources: Iterable[Source], cache: HookedCache, request: Request) -> Served | None:
    """The first entry that passes the checks."""
    if callback := cache.recorder.compile_callback(request):
        # Stock JAX stores these, and the address may by now be another callback's.
        checks.pass_by(cache, request, "unstable-pointer", callback)
        return None
    for source in sources:
        for candidate in source.find(request):
            if served := checks.accept(cache, request, candidate):
                log(f"{short_name(request.key)}: {source.name}: found {short_name(candidate.key)}")
                return served
            if request.unserved:
                return None
        log(f"{short_name(request.key)}: {source.name}: nothing")
    return None


class RequestPath:
    def __init__(
        self, call: Call, cache: HookedCache, sources: Sequence[Source], listeners: Sequence[Listener]
    ) -> None:
        self._cache, self._sources, self._listeners = cache, sources, listeners
        self._request = Request(call, "", time.time(), [], contextlib.ExitStack())
        self._is_looking_up = False
        self._loading = contextlib.ExitStack()
        self._clock = time.perf_counter()
        self._probed: dict[str, tuple[Served | None, Agreement | None]] = {}
        self._agreement: Agreement | None = None
        self.may_hit = True

    # 1. JAX has the key.

    def start_lookup(self, key: str) -> None:
        if key != self._request.key:
            log(f"{short_name(key)}: requested from {self._cache.location.place}")
            self._request, self._clock = self._request_for(key), time.perf_counter()
            self._tell(lambda listener: listener.began(self._request))
            with self._failing_open():
                # A cache object that is not ours would serve a key that holds an address.
                is_unsafe = self._request.call.compile_callback and not self._request.call.takes_executable
                self.may_hit = not cannot_agree(self._cache, self._request) and not is_unsafe
        self._is_looking_up = True

    def _request_for(self, key: str, *, may_wait: bool = True) -> Request:
        """PGLE turns to more than one key."""
        first = self._request
        return Request(first.call, key, first.started, first.damage, first.held, may_wait and not first.call.known)

    # 2. It asks for the entry, and the sources are tried in order.

    def get(self, key: str) -> bytes | None:
        request, served = self._request, None
        request.has_reached_store = True
        with self._failing_open():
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
        """PGLE asks whether a key exists before it chooses which to look up. All ranks must choose the same."""
        if cannot_agree(self._cache, request, is_probe=True):
            return None
        agreement = agreement_on(self._cache, request, is_probe=True)
        served = self._find(request, agreement)
        self._probed[request.key] = served, agreement
        return checks.for_jax(served) if served else b"" if agreement and agreement.is_hit_decided else None

    def _look_up(self, request: Request) -> Served | None:
        if request.call.has_custom_pass:
            self._pass_by("custom-pass", "custom-pass", _PASS_NOTICE)
        elif xla_flags.wants_dump(request.call.options, module_of(request.key)):
            self._pass_by("dump-requested", "dump", _DUMP_NOTICE)
        served, self._agreement = self._probed.pop(request.key, (None, None))
        if served or (self._agreement and self._agreement.is_hit_decided):
            request.ban = None if served else Fate("failed", "it was compiled without the profile of other ranks")
            return None if request.unserved else served
        self._agreement = agreement_on(self._cache, request)
        return self._find(request, self._agreement)

    def _find(self, request: Request, agreement: Agreement | None) -> Served | None:
        """Other ranks may be waiting to hear from this one, whatever goes wrong with its own cache."""
        found = None
        with self._failing_open():
            sources = self._sources if agreement is None or agreement.allows_any_entry() else [OwnKey(self._cache)]
            try:
                found = None if request.unserved else ask(sources, self._cache, request)
            except MemoryError as error:
                log_swallowed(error)
                checks.note_unloadable(self._cache, request, request.key, "there was too little memory to read it")
        return agreement.settle(found) if agreement else found

    def _pass_by(self, reason: UnservedReason, notice: NoticeKind, message: str) -> None:
        checks.pass_by(self._cache, self._request, reason, None)
        self._cache.run.notice(notice, message)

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
            with self._failing_open():
                self._agreement.after_hit(self._request.served)

    def end_lookup(self, executable: Any, error: Exception | None) -> None:
        with self._failing_open():
            if executable is None:
                self._prepare_to_compile(self._request, error)
                return
            self.note_hit()
            executables.survive_forks(executable.client)
            if capabilities.has("pickles") and executable.client.platform == "cpu":
                reread = checks.rereader(self._cache, self._request)
                executables.loaded.add(executable, self._request.call.options, reread)

    # 4. Failing that it compiles, which may change the module. So the record is made first.

    def _prepare_to_compile(self, request: Request, error: Exception | None) -> None:
        self._is_looking_up = False
        self._loading.close()
        try:
            self._note_miss(request, error)
        finally:
            if self._agreement:
                self._agreement.before_compiling()
        self._clock = time.perf_counter()

    def _note_miss(self, request: Request, error: Exception | None) -> None:
        if error and request.served:
            log_swallowed(error)
            checks.note_load_failure(self._cache, request, request.served, error)
        request.served = None
        if not request.has_reached_store:
            request.earlier = self._cache.recall(request.key)
        cache, call = self._cache, request.call
        cache.recorder.record(request)
        if callback := cache.recorder.compile_callback(request):
            request.unserved = {"reason": "unstable-pointer", "detail": callback}
        if call.options is not None:
            is_gpu = call.backend is not None and call.backend.platform == "gpu"
            xla_caches.arrange(call.options, cache.xla_folder(), is_read_only=cache.is_read_only, is_gpu=is_gpu)
        log(f"{short_name(request.key)}: compiling" + (f" ({request.unserved['reason']})" if request.unserved else ""))

    def compiled(self, seconds: float, executable: Any) -> None:
        self._request.compile_seconds = seconds
        if self._agreement:
            with self._failing_open():
                self._agreement.before_storing()
        if self._cache.job and self._cache.job.rank != 0:
            self._put_in_jaxs_place(lambda: executables.serialize(executable))

    def _close_lookup(self, request: Request) -> None:
        """Where nothing wraps the lookup or the write, this is how we learn that JAX went on to compile."""
        if self._is_looking_up and request.served:
            self.end_lookup(None, RuntimeError("JAX read it, and compiled all the same"))
        if request.compile_seconds is None and (request.fate or request.call.has_compiled):
            request.compile_seconds = time.perf_counter() - self._clock

    # 5. It hands over what it compiled, unless its own rules keep that out.

    def _put_in_jaxs_place(self, serialize: Callable[[], bytes]) -> None:
        """JAX puts only what process 0 has compiled."""
        request = self._request
        with self._failing_open():
            if fates.is_ours_to_put(self._cache, request):
                header = int(request.compile_seconds or 0).to_bytes(entry.HEADER_BYTES, "big")
                value = entry.compress(header + serialize(), state.stock_codec() or entry.ZLIB)
                if len(value) >= state.setting(state.SIZE_THRESHOLD, 0):
                    self.put(request.key, value)

    def put(self, key: str, value: bytes) -> None:
        request = self._request
        with self._failing_open():
            if key != request.key:
                self._cache.put(None, key, value)
                return
            request.fate, request.compiled = Fate("failed", "an error in jaxcache"), value
            self._close_lookup(request)
            try:
                request.fate = fates.refusal(request) or self._cache.put(request, key, value)
            except OSError as error:
                request.fate = Fate("failed", error.strerror or str(error))
                raise

    # 6. The request is over, and goes to the listeners.

    def finish(self) -> None:
        request = self._request
        self._loading.close()
        with self._failing_open(), request.held:
            if request.key and request.is_hit:
                log(f"{short_name(request.key)}: hit, loaded in {request.load_seconds:.3f} s")
                self._tell(lambda listener: listener.hit(request))
            elif request.key and not request.call.known and (request.call.has_compiled or not self._is_looking_up):
                # One that is interrupted during its lookup is neither a hit nor a miss.
                self._close_lookup(request)
                request.fate = request.fate or fates.without_put(self._cache, request)
                log(f"{short_name(request.key)}: miss, {': '.join(filter(None, request.fate))}")
                self._tell(lambda listener: listener.missed(request))
            deal_with_damage(self._cache, request)

    def _tell(self, news: Callable[[Listener], None]) -> None:
        for listener in self._listeners:
            with self._failing_open():
                news(listener)

    def _failing_open(self) -> contextlib.AbstractContextManager[None]:
        return failing_open(self._cache.run, self._cache.location.place)
