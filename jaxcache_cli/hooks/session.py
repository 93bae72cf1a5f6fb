"""The hooks' state in one process, from `install` to exit."""

from __future__ import annotations

import atexit
import contextlib
import math
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from .. import settings
from ..debug import log
from ..keys.record import Record
from ..runs.commands import Enabled
from ..runs.context import RunContext
from ..settings import DIRECTORY_VARIABLE, FROM_DEFAULT, FROM_INSTALL, FROM_PROGRAM, Location
from . import checks, import_timer
from .cache import CacheSettings, HookedCache
from .direct.switch import DirectSwitch
from .distributed.job import JobContext
from .faults import failing_open, report_losses
from .jax import executables, signals, versions
from .jax.call import Call, uncacheable, will_use_cache
from .jax.patches import patches
from .jax.state import DIRECTORY, ENABLED, TIME_THRESHOLD, set_setting, setting
from .profiler import Profiler
from .program_settings import ProgramSettings
from .request import Listener
from .request_flow import Pipeline, RequestFlow, open_pipeline

_STOCK_TIME_THRESHOLD = 1.0


class Session:
    """Holds the open caches, and answers the wrappers around JAX's functions."""

    def __init__(self, program: ProgramSettings, enabled: Enabled | None) -> None:
        self._program, self._configuration = program, program.configuration
        self.run = RunContext(self._configuration.file, enabled)
        self.stopwatch = Profiler(self.run)
        self._jobs = JobContext(self.run)
        self._direct = DirectSwitch(self)
        self._asked_direct: tuple[str, ...] = ()
        """The patterns that the program itself gave."""
        self._explicit: Location | None = None
        self._wanted = CacheSettings()
        self._locations: dict[str, Location] = {}
        self._pipelines: dict[str, Pipeline] = {}
        self._backends: weakref.WeakSet[Any] = weakref.WeakSet()
        self._guests: list[Listener] = []
        self._replayed: Record | None = None
        self._announced: HookedCache | None = None
        self._used_directory: str | None = None
        """The directory that JAX has last turned to, since its cache was reset."""
        self._changed_settings: dict[str, tuple[object, object]] = {}
        self._is_hooked = self._is_closed = False
        self._variable_at_hook: str | None = None
        self._lock = threading.RLock()
        if parent := self.run.command.get("location"):
            # The parent fixed the place, so that a child in another directory shares it.
            self._locations[parent[0]] = Location(*parent)
        atexit.register(self.close)
        os.register_at_fork(before=self._before_fork, after_in_child=self._forked)

    def configure(self, directory: str | None, max_size: int | None, read_only: bool, remote: str | None) -> None:
        wanted = CacheSettings(
            self.run.command.get("max_size") if max_size is None else max_size,
            read_only or self._configuration.read_only,
            self._configuration.remote(remote),
            self._configuration.load_ahead,
            self._configuration,
        )
        self._explicit = None if directory is None else settings.locate(directory, FROM_INSTALL)
        if self._explicit:
            self._locations.setdefault(self._explicit.spelled, self._explicit)
        if wanted != self._wanted:
            self._close_caches()
            self._wanted = wanted

    def _tell_of_settings(self, *, is_last: bool = False) -> None:
        # pytest drops what is logged as a passing test's module is imported.
        if is_last or not (self.run.command.get("is_enabled") and "_pytest" in sys.modules):
            with self._failing_open():
                self._program.tell(self.run)

    def ask_for_direct(self, patterns: tuple[str, ...]) -> None:
        self._asked_direct = patterns
        if self._is_hooked:
            self._apply_direct()

    def _apply_direct(self) -> None:
        patterns = self._configuration.direct(self._asked_direct)
        self._direct.apply(patterns, is_checking=settings.direct_check_by_default())

    def hook(self) -> None:
        """Put the hooks on JAX, which has been imported, and give it our settings."""
        self._variable_at_hook = os.environ.get(DIRECTORY_VARIABLE)
        self._program.after_jax()
        if self._program.was_in_time:
            self.run.hand_down(has_variables=True)
        if not self._is_hooked:
            patches.start(self)
            import_timer.start()
            self._is_hooked = True
            log(f"hooked JAX {versions.installed().jax} in run {self.run.id}")
        is_untouched = setting(TIME_THRESHOLD) == _STOCK_TIME_THRESHOLD and TIME_THRESHOLD.upper() not in os.environ
        if is_untouched and TIME_THRESHOLD not in self._changed_settings:
            self._change(TIME_THRESHOLD, 0.0)
        self._choose_directory()
        self.run.journal  # noqa: B018 (opening it is what reports this process)
        self._tell_of_settings()
        self.joined_job()
        if lost := versions.losses():
            report_losses(self.run, lost)
        self._announce_if_blind()
        if self._wanted.read_only and not versions.supports("store"):
            # JAX's own store has no such mode, but it keeps to its thresholds.
            self._change(TIME_THRESHOLD, math.inf)
        self._apply_direct()

    def _announce_if_blind(self) -> None:
        """Bring our journal to the cache if no request will, since `prune --unused` must not go by an earlier run."""
        with self._failing_open():
            if self._is_hooked and not versions.supports("counting") and (cache := self.current_cache()):
                cache.announce()

    def _choose_directory(self) -> None:
        configured = setting(DIRECTORY)
        location = self._explicit
        if location is None and (not configured or configured == self._variable_at_hook):
            location = self._configuration.location()
        if location:
            self._locations.setdefault(location.spelled, location)
            if configured != location.spelled:
                self._change(DIRECTORY, location.spelled)

    def _change(self, name: str, value: object) -> None:
        original = self._changed_settings.get(name, (setting(name),))[0]
        log(f"setting {name} to {value}")
        set_setting(name, value)
        self._changed_settings[name] = original, value

    def _restore(self, name: str) -> None:
        if (change := self._changed_settings.pop(name, None)) and setting(name) == change[1]:
            set_setting(name, change[0])

    def unhook(self) -> None:
        if self._is_hooked:
            self._is_hooked = False
            patches.stop()
            import_timer.stop()
        self._direct.turn_off()
        self._jobs.leave(goes_on=True)
        self._restore(TIME_THRESHOLD)
        self._restore(DIRECTORY)
        self.close()
        atexit.unregister(self.close)

    @contextlib.contextmanager
    def listening(self, listener: Listener, replayed: Record | None = None) -> Iterator[None]:
        """Tell `listener` of each request that begins meanwhile. `replayed` describes those that have no function."""
        self._guests.append(listener)
        self._replayed = replayed
        try:
            yield
        finally:
            self._guests.remove(listener)
            self._replayed = None

    def _failing_open(self) -> failing_open:
        return failing_open(self.run, self._announced.location.place if self._announced else "the cache")

    def pipeline_for(self, spelled: str) -> Pipeline:
        with self._lock:
            if spelled not in self._locations:
                self._locations[spelled] = settings.locate(spelled, FROM_PROGRAM)._replace(spelled=spelled)
            if spelled not in self._pipelines:
                self._pipelines[spelled] = open_pipeline(self.run, self._jobs, self._locations[spelled], self._wanted)
            return self._pipelines[spelled]

    def _directory(self) -> str | None:
        """JAX's cache directory. It keeps one that it has opened, even if the setting is then cleared."""
        configured = setting(DIRECTORY)
        return os.fspath(configured) if configured else self._used_directory

    def current_cache(self) -> HookedCache | None:
        directory = self._directory()
        return self.pipeline_for(directory).cache if directory else None

    def get(self, key: str) -> bytes | None:
        """The entry that JAX asks for outside any request that we follow."""
        with self._failing_open():
            if (cache := self.current_cache()) and (served := checks.read_checked(cache, key)):
                return checks.for_jax(served)
        return None

    def put(self, key: str, value: bytes) -> None:
        with self._failing_open():
            if cache := self.current_cache():
                cache.put(None, key, value)

    def was_reset(self) -> None:
        self._used_directory = None

    def cleared_caches(self) -> None:
        executables.sweep_soon()
        with self._failing_open():
            for pipeline in list(self._pipelines.values()):
                if pipeline.prefetcher:
                    pipeline.prefetcher.let_go()

    def has_backend(self, backend: Any) -> None:
        """Start loading ahead, or leave that to the first request. A rank must enrol first, and does so then."""
        with self._failing_open():
            if backend in self._backends:
                return
            self._backends.add(backend)
            executables.survive_forks(backend)
            directory = self._directory() if self._wanted.load_ahead and setting(ENABLED, True) else None
            is_due = directory and not self._jobs.job and self._may_open_early(directory)
            if directory and is_due and (prefetcher := self.pipeline_for(directory).prefetcher):
                prefetcher.of(backend)

    def _may_open_early(self, spelled: str) -> bool:
        """Whether it can be opened before a request. The program may yet choose another, or change directory."""
        known = self._locations.get(spelled)
        place = known.place if known else os.path.expanduser(spelled)
        return os.path.isabs(place) and (os.path.isdir(place) or bool(self._wanted.remote))

    def joined_job(self) -> None:
        with self._failing_open():
            self._jobs.join()

    @contextlib.contextmanager
    def leaving_job(self) -> Iterator[None]:
        self._enrol()
        try:
            yield
        finally:
            self._jobs.leave(goes_on=False)

    def _enrol(self) -> None:
        """Join the job's run, at the first request or, for a rank that makes none, at the end."""
        if job := self._jobs.job:
            with self._failing_open(), self._lock:
                job.enrol()

    def requested(self, call: Call) -> None:
        if job := self._jobs.job:
            with self._failing_open():
                job.take_part(bool(self._directory()) and will_use_cache(call.backend))

    def begin(self, call: Call) -> RequestFlow | None:
        with self._failing_open():
            signals.watch()
            if versions.supports("pickles") and getattr(call.backend, "platform", "cpu") == "cpu":
                executables.loaded.watch()
            executables.sweep()
            executables.survive_forks(call.backend)
            if (directory := self._directory()) is None:
                return None
            if not setting(ENABLED, True):
                self.run.notice("off-ignored", "JAX ignores turning its cache off after the first compilation.")
            if os.environ.get(DIRECTORY_VARIABLE) not in (self._variable_at_hook, directory, None):
                self.run.notice("late-variable", f"{DIRECTORY_VARIABLE} was set after `import jax`, and ignored.")
            self._enrol()
            pipeline = self._switch_to(directory)
            self.stopwatch.cache = pipeline.cache.location.place
            return RequestFlow(call, pipeline, [self.stopwatch, *self._guests], self._replayed)
        return None

    def passed_by(self, call: Call) -> None:
        with self._failing_open():
            executables.survive_forks(call.backend)
            executables.sweep()
            self.stopwatch.passed_by()
            if call.has_asked and self._directory():
                self.run.notice("uncounted", "some compilations could not be counted.")
            elif problem := uncacheable(call.backend):
                self.run.notice("uncacheable", f"{problem}.")
            else:
                self.run.notice("cache-off", "JAX's compilation cache was turned off for some compilations.")

    def _switch_to(self, spelled: str) -> Pipeline:
        pipeline = self.pipeline_for(spelled)
        if self._used_directory not in (None, spelled):
            message = f"the program changed its cache to {spelled} after first use, which stock JAX ignores."
            self.run.notice("late-change", message)
        self._used_directory = spelled
        with self._lock:
            if pipeline.cache is not self._announced:
                pipeline.cache.announce()
                self._announced, location = pipeline.cache, pipeline.cache.location
                is_usual = location.origin in (FROM_DEFAULT, DIRECTORY_VARIABLE, self._configuration.file.get("path"))
                self.run.unusual_cache = None if is_usual else location.place
                for other in self._pipelines.values():
                    if other is not pipeline and other.prefetcher:
                        other.prefetcher.stop()
        return pipeline

    def _before_fork(self) -> None:
        if not self._backends:  # Ours may be the only other thread, and Python warns of a fork beside any.
            self.stopwatch.steps.stop_watching()

    def _forked(self) -> None:
        self._lock = threading.RLock()
        self._announced = None
        self.run.forked()
        self._jobs.forked()
        self.stopwatch.steps.abandon()
        self.stopwatch = Profiler(self.run)
        for pipeline in self._pipelines.values():
            pipeline.forked()

    def _close_caches(self) -> None:
        pipelines, self._pipelines = self._pipelines, {}
        for pipeline in pipelines.values():
            with failing_open(self.run, pipeline.cache.location.place):
                pipeline.close()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            signals.shielded(self._close)

    def _close(self) -> None:
        self._wanted = self._wanted._replace(load_ahead=False)  # Nothing would stop a thread that started now.
        self._enrol()
        self.stopwatch.close()
        if self.run.is_root:  # `run` does it for its own patterns, once it has heard from every process.
            self._direct.warn_of_unmatched(self._configuration.direct_asked(self._asked_direct))
        self._tell_of_settings(is_last=True)
        self._announce_if_blind()
        self._close_caches()
        # An uncaught exception is the only failure that a process can see in itself.
        is_interactive = hasattr(sys, "ps1") or "IPython" in sys.modules
        with self._failing_open():
            self.run.leave(int(hasattr(sys, "last_value") and not is_interactive))
