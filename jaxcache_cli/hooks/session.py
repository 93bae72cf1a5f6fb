"""The hooks' state in one process, from `install` to exit."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .. import settings
from ..errors import JaxCacheError
from ..keys.record import Record
from ..runs.membership import Membership
from ..settings import DIRECTORY_VARIABLE, Location
from .caches.base import Serving
from .caches.folder import LocalServing
from .caches.url import UrlServing
from .jax import capabilities, executables, signals, slot, state
from .jax.call import Call
from .jax.names import UnrecognisedError
from .jax.patches import patches
from .jax.state import DIRECTORY, ENABLED, MAX_SIZE, TIME_THRESHOLD, set_setting, setting
from .request import Request

_STOCK_TIME_THRESHOLD = 1.0


class Session:
    def __init__(self) -> None:
        self.run = Membership()
        self.on_request: Callable[[Request], None] | None = None
        self.record_template: Record | None = None
        """Set while a record is replayed, which has no Python function behind it."""
        self._explicit: Location | None = None
        self._max_size: int | None = None
        self._read_only = False
        self._remote: str | None = None
        self._locations: dict[str, Location] = {}
        self._servings: dict[str, Serving] = {}
        self._serving: Serving | None = None
        self._announced: Serving | None = None
        self._used_directory: str | None = None
        """The one that JAX has last turned to, since its cache was reset."""
        self._changed_settings: dict[str, tuple[object, object]] = {}
        self._is_hooked = self._is_closed = False
        self._variable_at_hook: str | None = None
        self._lock = threading.RLock()
        if parent := self.run.command.get("location"):
            # The parent fixed the place, so that a child in another directory shares it.
            self._locations[parent[0]] = Location(*parent)
        atexit.register(self.close)
        os.register_at_fork(after_in_child=self._forked)

    def configure(self, directory: str | None, max_size: int | None, read_only: bool, remote: str | None) -> None:
        wanted = (
            self.run.command.get("max_size") if max_size is None else max_size,
            read_only or settings.read_only_by_default(),
            settings.locate_remote(remote),
        )
        self._explicit = None if directory is None else settings.locate(directory, "install()")
        if self._explicit:
            self._locations.setdefault(self._explicit.spelled, self._explicit)
        if wanted != (self._max_size, self._read_only, self._remote):
            self._close_servings()
            self._max_size, self._read_only, self._remote = wanted

    def hook(self) -> None:
        """JAX has been imported."""
        self._variable_at_hook = os.environ.get(DIRECTORY_VARIABLE)
        if not self._is_hooked:
            patches.start(self)
            self._is_hooked = True
        is_untouched = setting(TIME_THRESHOLD) == _STOCK_TIME_THRESHOLD and TIME_THRESHOLD.upper() not in os.environ
        if is_untouched and TIME_THRESHOLD not in self._changed_settings:
            self._change(TIME_THRESHOLD, 0.0)
        self._choose_directory()
        self.run.journal  # noqa: B018 (opening it is what reports this process)
        if lost := capabilities.losses():
            self._report_losses(lost)
        self._announce_if_blind()
        if self._read_only and not capabilities.has("store"):
            # JAX's own store has no such mode, but it keeps to its thresholds.
            self._change(TIME_THRESHOLD, math.inf)

    def _report_losses(self, lost: dict[str, str]) -> None:
        self.run.warn("degraded", capabilities.describe(lost), lost=sorted(lost))

    def _announce_if_blind(self) -> None:
        """No request will bring our journal to the cache, and `prune --unused` must not go by an earlier run."""
        with self.failing_open():
            if self._is_hooked and not capabilities.has("counting") and (directory := self._directory()):
                self.serving_for(directory).announce()

    def _choose_directory(self) -> None:
        configured = setting(DIRECTORY)
        location = self._explicit
        if location is None and (not configured or configured == self._variable_at_hook):
            location = settings.locate(None)
        if location:
            self._locations.setdefault(location.spelled, location)
            if configured != location.spelled:
                self._change(DIRECTORY, location.spelled)

    def _change(self, name: str, value: object) -> None:
        original = self._changed_settings.get(name, (setting(name),))[0]
        set_setting(name, value)
        self._changed_settings[name] = original, value

    def _restore(self, name: str) -> None:
        if (change := self._changed_settings.pop(name, None)) and setting(name) == change[1]:
            set_setting(name, change[0])

    def unhook(self) -> None:
        if self._is_hooked:
            self._is_hooked = False
            patches.stop()
        self._restore(TIME_THRESHOLD)
        self._restore(DIRECTORY)
        self.close()
        atexit.unregister(self.close)

    @contextlib.contextmanager
    def failing_open(self) -> Iterator[None]:
        """Nothing that goes wrong in a cache may reach the program."""
        try:
            yield
        except UnrecognisedError as error:
            # Only a key shows this, so it could not be known at the start.
            self._report_losses(capabilities.without_keys(str(error)))
        except OSError as error:
            place = self._serving.location.place if self._serving else "the cache"
            self.run.warn("fault", f"cannot use {place}: {error.strerror or error}. The program goes on.")
        except Exception as error:
            problem = error if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {error}"
            self.run.warn("fault", f"the cache failed ({problem}). The program goes on.")

    def size_limit(self) -> int | None:
        if self._max_size is not None:
            return settings.size_limit(self._max_size)
        configured = setting(MAX_SIZE, -1)
        return int(configured) if configured >= 0 else settings.size_limit_by_default()

    @property
    def is_cap_jaxs(self) -> bool:
        """Whether the cap comes from JAX's own setting, and not from `run` or `install`."""
        return self._max_size is None

    def serving_for(self, spelled: str) -> Serving:
        with self._lock:
            if spelled not in self._locations:
                self._locations[spelled] = settings.locate(spelled, "the program")._replace(spelled=spelled)
            if spelled not in self._servings:
                self._servings[spelled] = self._open(self._locations[spelled])
            return self._servings[spelled]

    def _open(self, location: Location) -> Serving:
        remote = self._remote
        if location.is_url:
            try:
                stock = slot.open_stock_cache(location.spelled)
                return UrlServing(self, location, stock, read_only=self._read_only)
            except Exception:
                # JAX cannot reach it by itself, so it becomes the remote of the default local cache.
                remote, location = location.place, location._replace(place=settings.default_place())
        serving = LocalServing(self, location, remote, read_only=self._read_only)
        serving.prepare()
        return serving

    def _directory(self) -> str | None:
        """JAX keeps a cache that it has opened, even if the setting is then cleared."""
        configured = setting(DIRECTORY)
        return os.fspath(configured) if configured else self._used_directory

    def get(self, key: str) -> bytes | None:
        """Outside any request that we follow."""
        with self.failing_open():
            if directory := self._directory():
                return self.serving_for(directory).peek(key)
        return None

    def put(self, key: str, value: bytes) -> None:
        with self.failing_open():
            if directory := self._directory():
                self.serving_for(directory).put(None, key, value)

    def was_reset(self) -> None:
        self._used_directory = None

    def begin(self, call: Call) -> Request | None:
        with self.failing_open():
            signals.watch()
            executables.loaded.sweep()
            executables.survive_forks(call.backend)
            if (directory := self._directory()) is None:
                return None
            if not setting(ENABLED, True):
                self.run.notice_once("off-ignored", "JAX ignores turning its cache off after the first compilation.")
            if os.environ.get(DIRECTORY_VARIABLE) not in (self._variable_at_hook, directory, None):
                self.run.notice_once("late-variable", f"{DIRECTORY_VARIABLE} was set after `import jax`, and ignored.")
            return Request(call, self._switch_to(directory))
        return None

    def passed_by(self, call: Call) -> None:
        with self.failing_open():
            executables.survive_forks(call.backend)
            if call.has_asked and self._directory():
                self.run.notice_once("uncounted", "some compilations could not be counted.")
            else:
                self.run.notice_once("cache-off", "JAX's compilation cache was turned off for some compilations.")

    def _switch_to(self, spelled: str) -> Serving:
        serving = self._serving = self.serving_for(spelled)
        if self._used_directory not in (None, spelled):
            message = f"the program changed its cache to {spelled} after first use, which stock JAX ignores."
            self.run.notice_once("late-change", message)
        self._used_directory = spelled
        with self._lock:
            if serving is not self._announced:
                serving.announce()
                self._announced = serving
        return serving

    def make_record(self, request: Request) -> Record:
        from .capture.record import make_record

        now = time.time()
        seen = {"time": now, "first": now, "run": self.run.id, "process": self.run.journal.id}
        seen |= {"rank": state.rank(), "outcome": "stored", "detail": None}
        return make_record(request.call, request.key, seen, self.record_template)

    def observe(self, request: Request) -> None:
        if self.on_request:
            self.on_request(request)

    def _forked(self) -> None:
        self._lock = threading.RLock()
        self._announced = None
        self.run.forked()
        for serving in self._servings.values():
            serving.forked()

    def _close_servings(self) -> None:
        servings, self._servings = self._servings, {}
        for serving in servings.values():
            with self.failing_open():
                serving.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            signals.shielded(self._close)

    def _close(self) -> None:
        self._announce_if_blind()
        self._close_servings()
        # An uncaught exception is the only failure that a process can see in itself.
        is_interactive = hasattr(sys, "ps1") or "IPython" in sys.modules
        with self.failing_open():
            self.run.leave(int(hasattr(sys, "last_value") and not is_interactive))
