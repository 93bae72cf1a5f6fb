"""One request for an executable, from its key to its line in the journal."""

from __future__ import annotations

import contextlib
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from ..encoding import Json
from ..keys.names import module_of
from ..keys.record import Components, Record
from .jax import capabilities, executables, state
from .jax.call import Call
from .jax.state import SIZE_THRESHOLD, TIME_THRESHOLD, setting

if TYPE_CHECKING:
    from .caches.base import Serving

_DUMP_NOTICE = "XLA was asked for a dump, so the cache was passed by. A hit would leave most of the dump out."
_PASS_NOTICE = "the program registered a compiler pass, which no key shows, so the cache was passed by from then on."
# Where the program's own code shapes an executable, its key may come to stand for another one.
_UNSAFE_TO_STORE = {
    "custom-pass": "it would be served to programs without that pass",
    "unstable-pointer": "a callback's address in its key may come to be another's",
}


class Served(NamedTuple):
    key: str
    """The key that it was found under, which may be an equivalent one."""
    data: bytes
    plain: bytes
    header: Json | None
    is_remote: bool = False


class Damage(NamedTuple):
    key: str
    is_remote: bool
    problem: str


class Request:
    def __init__(self, call: Call, serving: Serving, key: str = "") -> None:
        self.call = call
        self.started = time.time()
        self.is_looking_up = self.is_hit = False
        self.has_reached_store = False
        """False where JAX uses a cache object that is not ours."""
        self.damage: list[Damage] = []
        self.load_seconds = 0.0
        self.compile_seconds: float | None = None
        self.outcome: str | None = None
        """"stored", or why not."""
        self.detail: str | None = None
        self.held = contextlib.ExitStack()
        self._serving = serving
        self._failing_open = serving.session.failing_open
        self._probed: dict[str, Served | None] = {}
        self._set_key(key)

    def _set_key(self, key: str) -> None:
        self.key = key
        self.served: Served | None = None
        self.obstacle: Json | None = None
        """Why an entry that may well exist was not served."""
        self.unserved: Json | None = None
        """A reason that is not the entry's fault. The first release would misread it as an obstacle."""
        self.earlier: Json | None = None
        """What the history said of this very key, before this request."""
        self.stored_as: str | None = None
        """The key that it was stored under, where that is not its own."""
        self.record: Record | None = None
        self._has_tried_recording = False
        self._clock = time.perf_counter()

    @property
    def components(self) -> Components | None:
        if capabilities.has("keys") and (computed := self.call.keys.get(self.key)):
            with self._failing_open():
                return computed.components
        return None

    def capture(self) -> Record | None:
        if not self._has_tried_recording and self.components:
            self._has_tried_recording = True
            with self._failing_open():
                self.record = self._serving.session.make_record(self)
        return self.record

    def start_lookup(self, key: str) -> None:
        if key != self.key:
            self._set_key(key)
        self.is_looking_up = True

    def get(self, key: str) -> bytes | None:
        self.has_reached_store, served = True, None
        with self._failing_open():
            if self.is_looking_up:
                served = self.served = self._serve()
            elif self.key:
                return self._serving.peek(key)  # JAX is checking what it has compiled against the entry.
            else:
                served = self._probe(key)
        return served and self._serving.readable(served)

    def _serve(self) -> Served | None:
        if self.call.has_custom_pass:
            self._pass_by("custom-pass", "custom-pass", _PASS_NOTICE)
        elif self.call.wants_dump(module_of(self.key)):
            self._pass_by("dump-requested", "dump", _DUMP_NOTICE)
        else:
            try:
                return self._probed.pop(self.key, None) or self._serving.serve(self, may_wait=True)
            except MemoryError:
                self._serving.note_unloadable(self, self.key, "there was too little memory to read it")
        return None

    def _pass_by(self, reason: str, notice: str, message: str) -> None:
        self.unserved = {"reason": reason, "detail": None}
        self.earlier = self._serving.recall(self.key)
        self._serving.session.run.notice_once(notice, message)

    def _probe(self, key: str) -> Served | None:
        """PGLE asks whether a key exists before it chooses which to look up."""
        probe = Request(self.call, self._serving, key)
        probe.damage = self.damage
        self._probed[key] = self._serving.serve(probe, may_wait=False)
        return self._probed[key]

    @property
    def was_served(self) -> bool:
        return self.served is not None

    def decoded(self, data: bytes) -> bytes | None:
        return self.served.plain if self.served and self.served.data is data else None

    def note_hit(self) -> None:
        self.is_hit, self.is_looking_up = True, False
        self.load_seconds = time.perf_counter() - self._clock

    def end_lookup(self, executable: Any, error: Exception | None) -> None:
        with self._failing_open():
            if executable is not None:
                self.note_hit()
                executables.survive_forks(executable.client)
                if capabilities.has("pickles") and executable.client.platform == "cpu":
                    executables.loaded.add(executable, self.call.options, self._serving.rereader(self))
                return
            self.is_looking_up = False
            if error and self.served:
                self._serving.note_load_failure(self, self.served, " ".join(str(error).split())[:200] or repr(error))
            self.served = None
            if not self.has_reached_store:
                self.earlier = self._serving.recall(self.key)
            if (record := self.capture()) and (callback := record.facts["compile_callback"]):
                self.unserved = {"reason": "unstable-pointer", "detail": callback}
            if self._serving.is_read_only:
                self.call.stop_xla_writing()
            self._clock = time.perf_counter()

    def compiled(self, seconds: float) -> None:
        self.compile_seconds = seconds

    def _close_lookup(self) -> None:
        """Where nothing wraps the lookup or the write, this is how we learn that JAX went on to compile."""
        if self.is_looking_up and self.served:
            self.end_lookup(None, RuntimeError("JAX read it, and compiled all the same"))
        if self.compile_seconds is None and (self.outcome or self.call.has_compiled):
            self.compile_seconds = time.perf_counter() - self._clock

    def put(self, key: str, value: bytes) -> None:
        is_own = key == self.key
        with self._failing_open():
            if is_own:
                self.outcome, self.detail = "failed", "an error in jaxcache"
                self._close_lookup()
                if harm := self.unserved and _UNSAFE_TO_STORE.get(self.unserved["reason"]):
                    self.detail = harm
                    return
            self._serving.put(self if is_own else None, key, value)

    def never_stored(self) -> str | None:
        """Why this program will not be stored, however long it takes to compile."""
        callbacks = self.call.callbacks
        if callbacks is None and self.record:
            callbacks = self.record.facts["callbacks"]
        if callbacks and not state.stores_callbacks():
            return "host-callback"
        if state.rank() != 0:
            return "not-writer"
        return "read-only" if self._serving.is_read_only else None

    def _outcome_without_put(self) -> tuple[str, str | None]:
        seconds = self.compile_seconds
        least_seconds, least_bytes = setting(TIME_THRESHOLD, 0), setting(SIZE_THRESHOLD, 0)
        if self.unserved and self._serving.has(self.key):
            return "kept", "its key holds an entry already"
        if reason := self.never_stored():
            return reason, None
        if seconds is None:
            return "failed", "it did not compile"
        if seconds < least_seconds:
            return "below-threshold", f"{TIME_THRESHOLD}={least_seconds:g}"
        if not self.has_reached_store and self._serving.has(self.key):
            return "stored", None
        if least_bytes > 0:
            return "below-threshold", f"{SIZE_THRESHOLD}={least_bytes}"
        if self.has_reached_store:
            return "failed", "JAX could not serialize it"
        return "failed", "JAX has a cache object that is not jaxcache's, and that did not store it here"

    def finish(self) -> None:
        with self._failing_open(), self.held:
            if self.key and self.is_hit:
                self._serving.finish_hit(self)
            elif self.key and (self.call.has_compiled or not self.is_looking_up):
                # One that is interrupted during its lookup is neither a hit nor a miss.
                self._close_lookup()
                if self.outcome is None:
                    self.outcome, self.detail = self._outcome_without_put()
                self._serving.finish_miss(self)
            for damage in self.damage:
                self._serving.deal_with(damage, self)
