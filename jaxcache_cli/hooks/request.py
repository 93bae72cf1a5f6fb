"""One request for an executable, from its key to its line in the journal."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ..encoding import Json
from ..keys.record import Record
from . import jax_internals
from .jax_internals import Call, Components, setting

if TYPE_CHECKING:
    from .serving import Serving

TIME_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
SIZE_THRESHOLD = "jax_persistent_cache_min_entry_size_bytes"


class Served(NamedTuple):
    key: str
    """The key that it was found under, which may be an equivalent one."""
    data: bytes
    plain: bytes
    header: Json | None
    is_remote: bool = False


class Request:
    def __init__(self, call: Call, serving: Serving) -> None:
        self.call = call
        self.key = ""
        self.started = time.time()
        self.is_looking_up = False
        self.served: Served | None = None
        self.is_hit = False
        self.obstacle: Json | None = None
        """Why an entry that may well exist was not served."""
        self.earlier: Json | None = None
        """What the history said of this very key, before this request."""
        self.load_seconds = 0.0
        self.compile_seconds: float | None = None
        self.outcome: str | None = None
        """"stored", or why not."""
        self.detail: str | None = None
        self.record: Record | None = None
        self.held = contextlib.ExitStack()
        self._serving = serving

    @cached_property
    def components(self) -> Components:
        return self.call.components(self.key)

    def capture(self) -> Record:
        if self.record is None:
            self.record = self._serving.session.make_record(self)
        return self.record

    def look_up(self, key: str, load: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        self.key, self.is_looking_up, started = key, True, time.monotonic()
        try:
            result = load()
        except Exception as error:
            if self.served is None:
                raise
            with self._serving.session.failing_open():
                self._serving.reject(self, self.served, f"it does not load ({str(error).strip()[:200]})")
            result = None, None
        finally:
            self.is_looking_up, self.load_seconds = False, time.monotonic() - started
        self.is_hit = result[0] is not None
        if not self.is_hit:
            self.served = None
            with self._serving.session.failing_open():
                self.capture()
            if self._serving.is_read_only:
                with self._serving.session.failing_open():
                    self.call.stop_xla_writing()
        return result

    def decoded(self, data: bytes) -> bytes | None:
        return self.served.plain if self.served and self.served.data is data else None

    def compiled(self, seconds: float) -> None:
        self.compile_seconds = seconds

    def never_stored(self) -> str | None:
        """Why this program will not be stored, however long it takes to compile."""
        if self.call.callbacks and not jax_internals.stores_callbacks():
            return "host-callback"
        if jax_internals.rank() != 0:
            return "not-writer"
        return "read-only" if self._serving.is_read_only else None

    def _settle_outcome(self) -> None:
        """JAX never called `put`."""
        seconds = self.compile_seconds
        least_seconds, least_bytes = setting(TIME_THRESHOLD, 0), setting(SIZE_THRESHOLD, 0)
        self.outcome = self.never_stored()
        if self.outcome is None and seconds is not None and (seconds < least_seconds or least_bytes > 0):
            self.outcome = "below-threshold"
            self.detail = (
                f"{TIME_THRESHOLD}={least_seconds:g}" if seconds < least_seconds else f"{SIZE_THRESHOLD}={least_bytes}"
            )
        elif self.outcome is None:
            self.outcome = "failed"
            self.detail = "it did not compile" if seconds is None else "JAX could not serialize it"

    def finish(self) -> None:
        with self._serving.session.failing_open(), self.held:
            if self.key and self.is_hit:
                self._serving.finish_hit(self)
            elif self.key:
                if self.outcome is None:
                    self._settle_outcome()
                self._serving.finish_miss(self)
