"""The wrappers around JAX's private functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from ..errors import JaxCacheError, ProgramInterrupt
from ..formats import entry
from .jax_internals import LEADING_PARAMETERS, Call, UnrecognisedError, private_module, setting, stock_codec

_WRAPPED = (
    ("compiler", "compile_or_get_cached"),
    ("compiler", "_cache_write"),
    ("cache_key", "_log_cache_key_hash"),
    ("compilation_cache", "get_cache_key"),
    ("compilation_cache", "get_file_cache"),
    ("compilation_cache", "get_executable_and_time"),
    ("compilation_cache", "compress_executable"),
    ("compilation_cache", "decompress_executable"),
)
_READ = (
    ("compilation_cache", "_cache"),
    ("compilation_cache", "_cache_initialized"),
    ("compilation_cache", "_cache_initialized_mutex"),
    ("dispatch", "log_elapsed_time"),
    ("distributed", "global_state"),
)


class Observer(Protocol):
    """Follows one request. No method may raise."""

    def look_up(self, key: str, load: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]: ...
    def decoded(self, data: bytes) -> bytes | None: ...
    def compiled(self, seconds: float) -> None: ...
    def finish(self) -> None: ...


class Handler(Protocol):
    def begin(self, call: Call) -> Observer | None: ...
    def open_cache(self, path: str) -> Any: ...


class _KeyComputed(BaseException):
    """Ends a preview. JAX catches `Exception` around the cache."""


class _Current(threading.local):
    call: Call | None = None
    describe: Callable[[Call, str], Any] | None = None
    """Set during a preview."""


class Patches:
    """The wrappers. With no handler they only serve previews."""

    def __init__(self) -> None:
        self.handler: Handler | None = None
        self._current = _Current()
        self._applied: list[tuple[Any, str, Any]] = []
        self._users = 0
        self._lock, self._preview_lock = threading.Lock(), threading.Lock()

    def attach(self) -> None:
        with self._lock:
            if not self._applied:
                check_recognised()
                for owner, name in _WRAPPED:
                    self._wrap(private_module(owner), name)
            self._users += 1

    def _wrap(self, owner: Any, name: str) -> None:
        original, replacement = getattr(owner, name), getattr(self, "_" + name.lstrip("_"))
        wrapper = functools.update_wrapper(functools.partial(replacement, original), original)
        setattr(owner, name, wrapper)
        self._applied.append((owner, name, wrapper))

    def detach(self) -> None:
        with self._lock:
            self._users -= 1
            # If somebody has wrapped one of ours since, all stay: without a handler they do nothing.
            if not self._users and all(getattr(owner, name) is ours for owner, name, ours in self._applied):
                for owner, name, ours in self._applied:
                    setattr(owner, name, ours.__wrapped__)
                self._applied = []

    @property
    def observer(self) -> Any:
        return self._current.call and self._current.call.observer

    def _compile_or_get_cached(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        call, outer = Call(args, kwargs, sys._getframe(1)), self._current.call
        is_preview = self._current.describe is not None
        if is_preview and not call.uses_cache():
            raise JaxCacheError("JAX's compilation cache is disabled, or this backend has none, so there is no key.")
        if self.handler and not is_preview:
            call.observer = self.handler.begin(call)
        self._current.call = call
        try:
            return original(*args, **kwargs)
        except ProgramInterrupt as interrupt:
            raise interrupt.error from None
        finally:
            self._current.call = outer
            if call.observer:
                call.observer.finish()
            # These lead back to the program's frames, and would keep its arrays alive until the next collection.
            call.observer = call.frame = None

    def _log_cache_key_hash(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (call := self._current.call) and len(args) == 3:
            call.pending.append(args[1:])
        return original(*args, **kwargs)

    def _get_cache_key(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = original(*args, **kwargs)
        if call := self._current.call:
            call.hashers[key], call.pending = call.pending, []
            if describe := self._current.describe:
                raise _KeyComputed(describe(call, key))
        return key

    def _get_file_cache(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None:
            return original(*args, **kwargs)
        path = args[0] if args else kwargs["path"]
        cache = self.handler.open_cache(os.fspath(path))
        if cache is None:
            return original(*args, **kwargs)
        if setting("jax_compilation_cache_check_contents"):
            cache = private_module("compilation_cache").VerificationCache(cache)
        return cache, path

    def _get_executable_and_time(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (observer := self.observer) and args:
            return observer.look_up(args[0], lambda: original(*args, **kwargs))
        return original(*args, **kwargs)

    def _cache_write(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (observer := self.observer) and len(args) > 1:
            observer.compiled(args[1])
        return original(*args, **kwargs)

    def _compress_executable(self, original: Any, /, executable: bytes) -> Any:
        if self.handler and stock_codec() == entry.ZSTD:
            return entry.compress(executable, entry.ZSTD)
        return original(executable)

    def _decompress_executable(self, original: Any, /, executable: bytes) -> Any:
        if self.handler is None or entry.codec_of(executable) is None:
            return original(executable)
        return (self.observer and self.observer.decoded(executable)) or entry.decompress(executable)

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        """JAX would otherwise log the preview, and report it to monitoring, as a compilation."""
        dispatch, previewer = private_module("dispatch"), threading.get_ident()

        def timer(*args: Any, **kwargs: Any) -> Any:
            return contextlib.nullcontext() if threading.get_ident() == previewer else original(*args, **kwargs)

        with self._preview_lock:
            original, dispatch.log_elapsed_time = dispatch.log_elapsed_time, timer
            try:
                yield
            finally:
                dispatch.log_elapsed_time = original

    def preview(self, compile_now: Callable[[], object], describe: Callable[[Call, str], Any]) -> Any:
        """Follow JAX's own path as far as the key, and return what `describe` makes of it."""
        self.attach()
        self._current.describe = describe
        try:
            with self._untimed():
                compile_now()
        except _KeyComputed as computed:
            return computed.args[0]
        finally:
            self._current.describe = None
            self.detach()
        raise UnrecognisedError("JAX computed no key for this program.")


patches = Patches()


def check_recognised() -> None:
    try:
        missing = [name for owner, name in _WRAPPED + _READ if not hasattr(private_module(owner), name)]
        if missing:
            raise UnrecognisedError(f"it has no {missing[0]}")
        parameters = list(inspect.signature(private_module("compiler").compile_or_get_cached).parameters)
    except (ImportError, TypeError, ValueError) as error:
        raise UnrecognisedError(str(error)) from None
    # A program may have wrapped it before us, with (*args, **kwargs).
    if parameters[: len(LEADING_PARAMETERS)] != LEADING_PARAMETERS and len(parameters) > 2:
        raise UnrecognisedError("its compile_or_get_cached takes other arguments")
