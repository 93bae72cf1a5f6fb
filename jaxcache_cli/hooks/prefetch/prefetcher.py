"""Decides whether to load ahead, starts the loaders, serves what they have prepared, and saves the next list."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from ...debug import log, swallowing
from ...keys.names import module_of
from ...keys.rekey import equivalent_keys
from ...store.sidecars.load_lists import LoadList, LoadLists
from ..cache import FolderCache
from ..jax import executables, state, versions
from ..request import Candidate, FoundIn, Listener, Request
from .load_list_builder import MAX_FAILURES, LoadListBuilder, Placement, has_our_keys, placement
from .load_list_store import LoadListStore, ProgramId, identify_program, is_our_worker
from .loader import Loader
from .readers import AheadReader, CacheReader, RemoteReader


class ProgramPrefetcher:
    """Loading ahead for one program on one backend: the list it goes by, its loaders, and the list it leaves."""

    def __init__(self, cache: FolderCache, program: ProgramId) -> None:
        self._cache, self._program = cache, program
        self._lists = LoadListStore(cache, program)
        self._last, is_from_here = self._lists.find()
        self._saved = self._last if is_from_here else None
        self._failures = self._saved.failures if self._saved else 0
        self._builder = LoadListBuilder(cache, self._last)
        self._loaders: dict[FoundIn, Loader] = {}
        self._remote: RemoteReader | None = None
        self._asked: set[str] = set()
        self._open: dict[Request, Placement] = {}
        """The requests under way that are the first for their keys."""
        self._has_needed_remote = False
        self._lock = threading.RLock()

    def start(self, backend: Any) -> None:
        if self._last is None:
            self._start_fetching(backend)
        elif self._failures >= MAX_FAILURES:
            log(f"not loading ahead: the last {self._failures} runs had little use for it")
        elif has_our_keys(self._cache, self._last):
            self._start("cache", CacheReader(self._cache, self._last), backend, [])

    def _start(self, origin: FoundIn, reader: AheadReader, backend: Any, asked: list[str]) -> None:
        try:
            self._loaders[origin] = Loader(reader, self._lists, backend, self._cache, asked)
        except RuntimeError:  # No thread can be started.
            reader.close()

    def _start_fetching(self, backend: Any) -> None:
        """Start fetching ahead from the remote, but not in a job, where each rank would list it."""
        cache = self._cache
        if self._remote or cache.job or backend.process_index() > 0 or not self._lists.is_safe:
            return
        if (remote := cache.remote()) and (helper := remote.start_second_helper()):
            self._remote = RemoteReader(cache, self._program, helper, remote)
            self._start("remote", self._remote, backend, [item.portable for item in self._builder.items.values()])

    def _running(self, request: Request) -> list[tuple[Loader, str]]:
        """The loaders that are running, each with its name for this request."""
        named = ((each, each.reader.name_for(request)) for each in self.loaders() if each.is_running)
        return [(loader, name) for loader, name in named if name]

    def began(self, request: Request) -> None:
        with self._lock:
            if request.key in self._asked or not (request.key in request.call.keys or request.call.shortcut_key):
                return
            self._asked.add(request.key)
        self._open[request] = placement(self._cache, request)  # Now, since a miss may change the options.
        for loader, name in self._running(request):
            loader.note_request(name, module_of(request.key))

    def closed(self, request: Request) -> None:
        if self._open.pop(request, None) and request.call.shortcut_key and not request.is_hit:
            self._asked.discard(request.key)  # The trace that follows asks again.

    def take(self, origin: FoundIn, request: Request) -> Candidate | None:
        loader, placed = self._loaders.get(origin), self._open.get(request)
        if not (loader and loader.is_running and placed and (name := loader.reader.name_for(request))):
            return None
        guess, waited = loader.take(name)
        if not (guess and (found := guess.found) and (prepared := found.prepared)):
            return None
        item, call = guess.item, request.call
        if not self._is_for(request, found.key) or not loader.reader.confirm(found):
            return None
        is_exact = item.key == request.key and (item.devices, item.options) == placed
        if prepared.executable is not None and not (is_exact and call.takes_executable and not call.callbacks):
            return found._replace(prepared=None)
        return found._replace(prepared=prepared._replace(seconds=max(prepared.seconds - waited, 0.0)))

    def _is_for(self, request: Request, key: str) -> bool:
        """Whether the entry `key` serves this request. That is found by hashing, since a list may say anything."""
        if key == request.key or (components := self._cache.recorder.components(request)) is None:
            return key == request.key
        paths = [each.path for each in (self._last, self._remotes_list()) if each]
        return key in equivalent_keys(request.key, components, [*paths, *self._cache.paths.known()])

    def ended(self, request: Request) -> None:
        if (placed := self._open.get(request)) is None:
            return
        for loader, name in self._running(request):
            loader.discard(name)
        is_from_remote = bool(request.served and request.served.entry.found_in == "remote")
        with self._lock:
            if self._builder.add(request, *placed) is None:
                return
            self._has_needed_remote |= is_from_remote or not request.is_hit
            if is_from_remote:
                self._start_fetching(request.call.backend)
            is_blamed = bool(self._saved and self._saved.failures)
            if self._builder.is_worth_saving() or (is_blamed and not self._failures_now()):
                self._save(is_complete=False)

    def _failures_now(self) -> int:
        guessed = self._last or self._remotes_list()
        return min(self._failures + 1, MAX_FAILURES) if guessed and not self._builder.has_used_most_of(guessed) else 0

    def _remotes_list(self) -> LoadList | None:
        return self._remote.list if self._remote else None

    def _save(self, *, is_complete: bool) -> None:
        if not self._lists.is_keeper:
            return
        load_list = self._builder.take_list(self._failures_now(), is_complete=is_complete)
        if load_list == self._saved:
            return
        self._saved = load_list
        with swallowing(OSError):
            name = self._lists.save(load_list)
            if self._is_news_to_remote() and (remote := self._cache.remote()):
                remote.upload_sidecar(LoadLists, name)

    def _is_news_to_remote(self) -> bool:
        theirs, cache = self._remotes_list(), self._cache
        listed = {item.portable for item in theirs.items} if theirs and not theirs.failures else set()
        is_news = any(item.portable not in listed for item in self._builder.items.values())
        return is_news and self._has_needed_remote and not cache.is_read_only and not cache.job

    def loaders(self) -> list[Loader]:
        return list(self._loaders.values())

    def stop(self) -> None:
        for loader in self.loaders():
            loader.stop()

    def close(self) -> None:
        self.stop()
        with self._lock:
            # After an uncaught exception, the rest of the last list may be right all the same.
            has_failed = hasattr(sys, "last_value")
            if self._builder.has_news() if has_failed else self._builder.items:
                self._save(is_complete=not has_failed)
        for loader in self.loaders():
            loader.finish()


class Prefetcher:
    """Loading ahead for one cache. A program may have several backends, and may make them anew."""

    def __init__(self, cache: FolderCache) -> None:
        self._cache = cache
        self._by_backend: weakref.WeakKeyDictionary[Any, ProgramPrefetcher | None] = weakref.WeakKeyDictionary()
        self._by_program: dict[ProgramId, ProgramPrefetcher] = {}
        self._lock = threading.RLock()

    def of(self, backend: Any) -> ProgramPrefetcher | None:
        """Loading ahead on this backend, which starts at the first call."""
        if backend is None:
            return None
        with self._lock:
            if backend not in self._by_backend:
                self._by_backend[backend] = None
                with swallowing(Exception):  # The ordinary path will meet the same fault, if it is one.
                    self._start(backend)
            return self._by_backend[backend]

    def _start(self, backend: Any) -> None:
        if problem := _problem(backend) if self._cache.settings.load_ahead else "it is turned off":
            log(f"not loading ahead: {problem}")
            return
        program = identify_program(backend)
        if ahead := self._by_program.get(program):
            ahead.stop()  # What it holds is of a backend that the program has cleared.
            self._by_backend[backend] = ahead
        else:
            ahead = self._by_backend[backend] = self._by_program[program] = ProgramPrefetcher(self._cache, program)
            ahead.start(backend)

    def let_go(self) -> None:
        for ahead in list(self._by_program.values()):
            for loader in ahead.loaders():
                loader.let_go()

    def stop(self) -> None:
        for ahead in list(self._by_program.values()):
            ahead.stop()

    def forked(self) -> None:
        self._by_backend, self._by_program, self._lock = weakref.WeakKeyDictionary(), {}, threading.RLock()

    def close(self) -> None:
        for ahead in list(self._by_program.values()):
            ahead.close()


def _problem(backend: Any) -> str | None:
    if is_our_worker():
        return "this is a worker of jaxcache's"
    if executables.is_inherited(backend):
        return "the backend's threads stayed with the parent process"
    if state.uses_pgle() or state.setting(state.CHECKS_CONTENTS):
        return "JAX is set to compile what it may have"
    return versions.loading_ahead_problem()


class PrefetchSource:
    """The source of the entries that a loader has prepared from `origin`."""

    is_at_hand = False

    def __init__(self, prefetcher: Prefetcher, origin: FoundIn, name: str) -> None:
        self._prefetcher, self._origin, self.name = prefetcher, origin, name

    def find(self, request: Request) -> Iterator[Candidate]:
        if (ahead := self._prefetcher.of(request.call.backend)) and (found := ahead.take(self._origin, request)):
            yield found


class PrefetchListener(Listener):
    """Tells loading ahead where the program has got to, and what to load next time."""

    def __init__(self, prefetcher: Prefetcher) -> None:
        self._prefetcher = prefetcher

    def began(self, request: Request) -> None:
        if ahead := self._prefetcher.of(request.call.backend):
            ahead.began(request)

    def hit(self, request: Request) -> None:
        if ahead := self._prefetcher.of(request.call.backend):
            ahead.ended(request)

    missed = hit

    def closed(self, request: Request) -> None:
        if ahead := self._prefetcher.of(request.call.backend):
            ahead.closed(request)
