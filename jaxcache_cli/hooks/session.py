"""The hooks' state in one process, from `install` to exit."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from .. import settings
from ..errors import JaxCacheError
from ..keys.record import Record
from ..settings import DIRECTORY_VARIABLE, Location
from . import jax_internals
from .jax_internals import Call, UnrecognisedError, set_setting, setting
from .local_serving import LocalServing
from .membership import Membership
from .patches import patches
from .request import TIME_THRESHOLD, Request
from .serving import Serving
from .url_serving import UrlServing

DIRECTORY = "jax_compilation_cache_dir"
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
        try:
            if not self._is_hooked:
                patches.attach()
                patches.handler, self._is_hooked = self, True
                jax_internals.forget_cache()
            is_untouched = setting(TIME_THRESHOLD) == _STOCK_TIME_THRESHOLD and TIME_THRESHOLD.upper() not in os.environ
            if is_untouched and TIME_THRESHOLD not in self._changed_settings:
                self._change(TIME_THRESHOLD, 0.0)
        except UnrecognisedError as error:
            self._fall_back(error)
        self._choose_directory()
        self.run.journal  # noqa: B018 (opening it is what reports this process)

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

    def _detach(self) -> None:
        if self._is_hooked:
            patches.handler, self._is_hooked = None, False
            patches.detach()
            jax_internals.forget_cache()
        self._restore(TIME_THRESHOLD)

    def _fall_back(self, error: UnrecognisedError) -> None:
        self._detach()
        version = getattr(sys.modules["jax"], "__version__", "?")
        self.run.warn("fell-back", f"JAX {version} is not one that we recognise ({error}), so it uses its own cache.")

    def unhook(self) -> None:
        self._detach()
        self._restore(DIRECTORY)
        self.close()
        atexit.unregister(self.close)

    @contextlib.contextmanager
    def failing_open(self) -> Iterator[None]:
        """Nothing that goes wrong in a cache may reach the program."""
        try:
            yield
        except UnrecognisedError as error:
            self._fall_back(error)
        except OSError as error:
            place = self._serving.location.place if self._serving else "the cache"
            self.run.warn("fault", f"cannot use {place}: {error.strerror or error}. The program goes on.")
        except Exception as error:
            problem = error if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {error}"
            self.run.warn("fault", f"the cache failed ({problem}). The program goes on.")

    def size_limit(self) -> int | None:
        if self._max_size is not None:
            return settings.size_limit(self._max_size)
        configured = setting("jax_compilation_cache_max_size", -1)
        return int(configured) if configured >= 0 else settings.size_limit_by_default()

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
                stock = jax_internals.open_stock_cache(location.spelled)
                return UrlServing(self, location, stock, read_only=self._read_only)
            except Exception:
                # JAX cannot reach it by itself, so it becomes the remote of the default local cache.
                remote, location = location.place, location._replace(place=settings.default_place())
        serving = LocalServing(self, location, remote, read_only=self._read_only)
        serving.prepare()
        return serving

    def open_cache(self, path: str) -> Serving | None:
        with self.failing_open():
            return self.serving_for(path)
        return None

    def begin(self, call: Call) -> Request | None:
        with self.failing_open():
            directory = setting(DIRECTORY)
            if not directory or not setting("jax_enable_compilation_cache", True):
                self.run.notice_once("cache-off", "JAX's compilation cache was turned off for some compilations.")
                return None
            if os.environ.get(DIRECTORY_VARIABLE) not in (self._variable_at_hook, directory, None):
                self.run.notice_once("late-variable", f"{DIRECTORY_VARIABLE} was set after `import jax`, and ignored.")
            return Request(call, self._switch_to(os.fspath(directory)))
        return None

    def _switch_to(self, spelled: str) -> Serving:
        serving, previous = self.serving_for(spelled), self._serving
        if serving is not previous:
            if previous and previous.location.spelled != spelled:
                message = f"the program changed its cache to {spelled} after first use, which stock JAX ignores."
                self.run.notice_once("late-change", message)
            # Never under our lock: JAX holds its own while it asks us for a cache.
            jax_internals.forget_cache()
            self._serving = serving
        with self._lock:
            if serving is not self._announced:
                serving.announce()
                self._announced = serving
        return serving

    def make_record(self, request: Request) -> Record:
        from .capture import make_record

        now = time.time()
        seen = {"time": now, "first": now, "run": self.run.id, "process": self.run.journal.id}
        seen |= {"rank": jax_internals.rank(), "outcome": "stored", "detail": None}
        return make_record(request.call, request.key, request.components, seen, self.record_template)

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
            self._close_servings()
            # An uncaught exception is the only failure that a process can see in itself.
            is_interactive = hasattr(sys, "ps1") or "IPython" in sys.modules
            self.run.leave(int(hasattr(sys, "last_value") and not is_interactive))
