"""Loading ahead for one program on one backend: the list that it goes by, its loaders, and the list that it leaves."""

from __future__ import annotations

import sys
import threading
from typing import Any

from ...debug import log, swallowing
from ...keys.names import module_of
from ...keys.rekey import equivalent_keys
from ...store.load_lists import LoadList
from ..caches.folder import FolderCache
from ..request import Candidate, FoundIn, Request
from .loader import Loader, Supply
from .program import Program
from .shelf import Shelf
from .supplies import FromCache, FromRemote
from .usage import MAX_FAILURES, Usage, has_our_keys, placement

Placement = tuple[tuple[int, ...], bytes]


class Forecast:
    def __init__(self, cache: FolderCache, program: Program) -> None:
        self._cache, self._program = cache, program
        self._shelf = Shelf(cache, program)
        self._last, is_from_here = self._shelf.find()
        self._saved = self._last if is_from_here else None
        self._failures = self._saved.failures if self._saved else 0
        self._usage = Usage(cache, self._last)
        self._loaders: dict[FoundIn, Loader] = {}
        self._remote: FromRemote | None = None
        self._asked: set[str] = set()
        self._open: dict[Request, Placement] = {}
        """First requests for their keys, until they end."""
        self._has_needed_remote = False
        self._lock = threading.RLock()

    def start(self, backend: Any) -> None:
        if self._last is None:
            self._start_fetching(backend)
        elif self._failures >= MAX_FAILURES:
            log(f"not loading ahead: the last {self._failures} runs had little use for it")
        elif has_our_keys(self._cache, self._last):
            self._start("cache", FromCache(self._cache, self._last), backend, [])

    def _start(self, origin: FoundIn, supply: Supply, backend: Any, asked: list[str]) -> None:
        try:
            self._loaders[origin] = Loader(supply, self._shelf, backend, self._cache, asked)
        except RuntimeError:  # No thread can be started.
            supply.close()

    def _start_fetching(self, backend: Any) -> None:
        """Not in a job, where each rank would list the remote."""
        cache = self._cache
        if self._remote or cache.job or backend.process_index() > 0 or not self._shelf.is_safe:
            return
        if (remote := cache.remote()) and (client := remote.for_fetching_ahead()):
            self._remote = FromRemote(cache, self._program, client, remote)
            self._start("remote", self._remote, backend, [item.portable for item in self._usage.items.values()])

    def _running(self, request: Request) -> list[tuple[Loader, str]]:
        """Each with its name for that request."""
        named = ((each, each.supply.name_for(request)) for each in list(self._loaders.values()) if each.is_running)
        return [(loader, name) for loader, name in named if name]

    def began(self, request: Request) -> None:
        with self._lock:
            if request.key in self._asked or not (request.key in request.call.keys or request.call.known):
                return
            self._asked.add(request.key)
        self._open[request] = placement(self._cache, request)  # Now, since a miss may change the options.
        request.held.callback(self._close, request)
        for loader, name in self._running(request):
            loader.note_request(name, module_of(request.key))

    def _close(self, request: Request) -> None:
        self._open.pop(request, None)
        if request.call.known and not request.is_hit:
            self._asked.discard(request.key)  # The trace that follows asks again.

    def take(self, origin: FoundIn, request: Request) -> Candidate | None:
        loader, placed = self._loaders.get(origin), self._open.get(request)
        if not (loader and loader.is_running and placed and (name := loader.supply.name_for(request))):
            return None
        guess, waited = loader.take(name)
        if not (guess and (found := guess.found) and (prepared := found.prepared)):
            return None
        item, call = guess.item, request.call
        if not self._is_for(request, found.key) or not loader.supply.confirm(found):
            return None
        is_exact = item.key == request.key and (item.devices, item.options) == placed
        if prepared.executable is not None and not (is_exact and call.takes_executable and not call.callbacks):
            return found._replace(prepared=None)
        return found._replace(prepared=prepared._replace(seconds=max(prepared.seconds - waited, 0.0)))

    def _is_for(self, request: Request, key: str) -> bool:
        """By hashing, since a list may say anything. It only suggests a path to try."""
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
            if self._usage.add(request, *placed) is None:
                return
            self._has_needed_remote |= is_from_remote or not request.is_hit
            if is_from_remote:
                self._start_fetching(request.call.backend)
            is_blamed = bool(self._saved and self._saved.failures)
            if self._usage.is_worth_saving() or (is_blamed and not self._failures_now()):
                self._save(is_complete=False)

    def _failures_now(self) -> int:
        guessed = self._last or self._remotes_list()
        return min(self._failures + 1, MAX_FAILURES) if guessed and not self._usage.has_borne_out(guessed) else 0

    def _remotes_list(self) -> LoadList | None:
        return self._remote.list if self._remote else None

    def _save(self, *, is_complete: bool) -> None:
        if not self._shelf.is_keeper:
            return
        load_list = self._usage.take_list(self._failures_now(), is_complete=is_complete)
        if load_list == self._saved:
            return
        self._saved = load_list
        with swallowing(OSError):
            name = self._shelf.save(load_list)
            if self._is_news_to_remote() and (remote := self._cache.remote()):
                remote.upload_list(name)

    def _is_news_to_remote(self) -> bool:
        theirs, cache = self._remotes_list(), self._cache
        listed = {item.portable for item in theirs.items} if theirs and not theirs.failures else set()
        is_news = any(item.portable not in listed for item in self._usage.items.values())
        return is_news and self._has_needed_remote and not cache.is_read_only and not cache.job

    def let_go(self) -> None:
        for loader in list(self._loaders.values()):
            loader.let_go()

    def stop(self) -> None:
        for loader in list(self._loaders.values()):
            loader.stop()

    def close(self) -> None:
        self.stop()
        with self._lock:
            # After an uncaught exception, the rest of the last list may be right all the same.
            has_failed = hasattr(sys, "last_value")
            if self._usage.has_news() if has_failed else self._usage.items:
                self._save(is_complete=not has_failed)
        for loader in list(self._loaders.values()):
            loader.finish()
