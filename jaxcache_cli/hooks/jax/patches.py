"""The wrappers around JAX's private functions. Each is put on only if its function is there, and fits."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn, Protocol

from ...debug import log
from ...errors import JaxCacheError
from ...formats import entry
from . import executables, names, state, versions
from .call import Call, CallObserver, ComputedKey, HashedComponent, why_uncached, will_use_cache
from .frames import mark_tracing_call
from .names import Arguments, Name, UnrecognisedError
from .signals import shielded
from .state import PUBLIC_MODULE, CacheSlot
from .timers import REQUEST_EVENT, Stopwatch, time_event, time_trace

_HIT_EVENT = "/jax/compilation_cache/cache_hits"

Proceed = Callable[[], Any]
"""Calls JAX's own function, with the arguments that it was given."""


class PatchHandler(Protocol):
    """What the wrappers report to. No method raises an error of its own."""

    @property
    def stopwatch(self) -> Stopwatch: ...

    def requested(self, call: Call) -> None:
        """Called at each request, before JAX decides whether to turn to its cache."""

    def begin(self, call: Call) -> CallObserver | None:
        """What follows the request from here on, now that JAX has turned to its cache."""

    def passed_by(self, call: Call) -> None:
        """Called when JAX has compiled without its cache."""

    def get(self, key: str) -> bytes | None: ...
    def put(self, key: str, value: bytes) -> None: ...
    def was_reset(self) -> None: ...
    def cleared_caches(self) -> None: ...
    def has_backend(self, backend: Any) -> None: ...
    def joined_job(self) -> None: ...
    def leaving_job(self) -> contextlib.AbstractContextManager[None]: ...


class _KeyComputed(BaseException):
    """Ends a preview, with its result or its error. JAX catches `Exception` around the cache."""


class _AlreadyLoaded(BaseException):
    """Carries an executable out of JAX's lookup, which would go on to load the entry."""


def _end_preview(describe: Callable[[Call, str], Any], call: Call, key: str) -> NoReturn:
    try:
        found = describe(call, key)
    except Exception as error:
        found = error
    raise _KeyComputed(found)


class _Current(threading.local):
    call: Call | None = None
    describe: Callable[[Call, str], Any] | None = None
    """What to make of the key, during a preview."""
    is_hidden = False


class Patches:
    """Puts the wrappers on and takes them off. With no handler they only serve previews."""

    def __init__(self) -> None:
        self.handler: PatchHandler | None = None
        self._current = _Current()
        self._slot = CacheSlot(lambda key: shielded(self._get, key), lambda key, value: shielded(self._put, key, value))
        self._is_slot_decided = self._has_custom_pass = False
        self._listeners: weakref.WeakValueDictionary[str, Callable[..., None]] = weakref.WeakValueDictionary()
        self._applied: list[tuple[Any, Name, Any]] = []
        self._users = 0
        self._lock, self._preview_lock = threading.Lock(), threading.Lock()

    def start(self, handler: PatchHandler) -> None:
        self._attach()
        self.handler, self._is_slot_decided = handler, False
        if versions.supports("store"):
            self._slot.occupy()

    def stop(self) -> None:
        self.handler = None
        if versions.supports("store"):
            self._slot.vacate()
        self._detach()

    def _attach(self) -> None:
        with self._lock:
            if not self._applied:
                versions.losses()  # It has to see JAX as it is.
                for name, replacement in self._replacements().items():
                    if not name.problem:
                        self._wrap(name, replacement)
                    elif replacement != self._register_pass:  # Most releases have no passes to register.
                        log(f"not wrapping {name}: {name.problem}")
                if not (names.COMPONENT.problem or names.KEY.problem):
                    self._wrap_component()
            self._users += 1

    def _replacements(self) -> dict[Name, Callable[[Proceed, Arguments, FrameType], Any]]:
        return {
            names.REQUEST: self._request,
            names.KEY: self._key,
            names.BYTECODE: self._bytecode,
            names.CLEAR: self._clear,
            names.LOOKUP: self._lookup,
            names.WRITE: self._write,
            names.OPEN: self._open,
            names.RESET: self._reset,
            names.BACKENDS: self._backends,
            names.JOIN: self._join,
            names.LEAVE: self._leave,
            names.COMPRESS: self._compress,
            names.DECOMPRESS: self._decompress,
            names.TIMER: self._timer,
            names.NEW_SIGNATURE: self._new_signature,
            names.TRACE_SCOPE: self._trace_scope,
            names.REGISTER_PASS: self._register_pass,
            names.REGISTER_PASS._replace(path=f"{names.REGISTER_PASS.path}2"): self._register_pass,
        }

    def _wrap(self, name: Name, replacement: Callable[[Proceed, Arguments, FrameType], Any]) -> None:
        original, bind = name.get(), names.binder(name)

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            proceed = functools.partial(original, *args, **kwargs)
            return shielded(replacement, proceed, bind(args, kwargs), sys._getframe(1))

        self._put_on(name, wrapper)

    def _wrap_component(self) -> None:
        """JAX calls this one eight times for each key, inside a shield already, so it is spared the rest."""
        original, bind = names.COMPONENT.get(), names.binder(names.COMPONENT)

        @functools.wraps(original, updated=())
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if call := self._current.call:
                given = bind(args, kwargs)
                call.hashed.append(HashedComponent(given["last_serialized"], given["hashfn"], given["hash_obj"].copy()))
            return original(*args, **kwargs)

        self._put_on(names.COMPONENT, wrapper)

    def _put_on(self, name: Name, wrapper: Any) -> None:
        original = wrapper.__wrapped__
        for owner in (name.owner(), *map(sys.modules.get, (PUBLIC_MODULE, "jax.extend.xla"))):
            if getattr(owner, name.attribute, None) is original:
                setattr(owner, name.attribute, wrapper)
                self._applied.append((owner, name, wrapper))

    def _is_ours(self, name: Name) -> bool:
        return all(getattr(owner, name.attribute, None) is ours for owner, each, ours in self._applied if each == name)

    def _detach(self) -> None:
        with self._lock:
            self._users -= 1
            # If somebody has wrapped one of ours since, all stay: without a handler they do nothing.
            if not self._users and all(self._is_ours(name) for _, name, _ in self._applied):
                for owner, name, ours in self._applied:
                    setattr(owner, name.attribute, ours.__wrapped__)
                self._applied = []

    def _begin(self, call: Call) -> Call:
        self._current.call, call.has_custom_pass = call, self._has_custom_pass
        if self.handler and versions.supports("counting") and (names.REQUEST.problem or names.LOOKUP.problem):
            self._listen("register_event_listener", _HIT_EVENT, self._heard_hit)
            self._listen("register_event_duration_secs_listener", REQUEST_EVENT, lambda: shielded(self._heard_end))
        if self.handler and versions.supports("store") and not self._is_slot_decided:
            self._is_slot_decided = True
            self._slot.reconsider(is_opener_ours=self._is_ours(names.OPEN))
        return call

    def _end(self, call: Call, *, has_compiled: bool) -> None:
        try:
            call.has_compiled = has_compiled
            if self._current.describe:
                return
            if call.observer:
                call.observer.finish()
            elif has_compiled and self.handler and versions.supports("counting"):
                self.handler.passed_by(call)
        finally:
            call.release()

    def _request(self, proceed: Proceed, arguments: Arguments, caller: FrameType) -> Any:
        callbacks = len(arguments["host_callbacks"] or ()) if "host_callbacks" in arguments else None
        call, outer, executable = Call(caller, callbacks), self._current.call, None
        call.backend = arguments.get("backend")
        if self._current.describe and not will_use_cache(call.backend):
            raise JaxCacheError(f"{why_uncached(call.backend)}, so there is no key.")
        try:
            if self.handler and not self._current.describe:
                self.handler.requested(call)
            self._begin(call)
            executable = proceed()
            if self.handler:
                self.handler.stopwatch.made(executable)
            return executable
        finally:
            self._current.call = outer
            self._end(call, has_compiled=executable is not None)

    def look_up(self, call: Call, key: str) -> Any:
        """The executable under this key, for a request with no program behind it. None if it does not hit."""
        outer = self._current.call
        try:
            self._begin(call)
            placed = {"backend": call.backend, "executable_devices": call.load_devices}
            executable = names.call(names.LOOKUP, cache_key=key, compile_options=call.options, **placed)[0]
            if self.handler and executable is not None:
                self.handler.stopwatch.made(executable)
            return executable
        finally:
            self._current.call = outer
            self._end(call, has_compiled=False)

    def _ongoing(self, caller: FrameType) -> Call | None:
        """The call under way. Where nothing wraps the request, it begins with the first that we see of it."""
        call = self._current.call
        if not names.REQUEST.problem or not (self._current.describe or versions.supports("counting")):
            return call
        if call and call.has_looked_up and not names.LOOKUP.problem:
            self._end(call, has_compiled=False)  # It failed, and some releases then report no end.
        elif call:
            return call
        return self._begin(Call(caller))

    def _listen(self, register: str, wanted: str, react: Callable[[], None]) -> None:
        """Follow requests through `jax.monitoring`, on a release that lacks a function which we would wrap for that.

        A listener stays, since older releases have no public way to take one back. Only JAX holds it, so one that the
        program has cleared is gone from here too.
        """

        def listen(event: str, *_: object, **__: object) -> None:
            if event == wanted:
                react()

        if register not in self._listeners:
            self._listeners[register] = listen
            getattr(sys.modules["jax"].monitoring, register)(listen)

    def _heard_hit(self) -> None:
        if names.LOOKUP.problem and (call := self._current.call) and call.observer:
            call.observer.note_hit()

    def _heard_end(self) -> None:
        if names.REQUEST.problem and not self._current.describe:
            call, self._current.call = self._current.call or Call(None), None
            self._end(call, has_compiled=True)

    def _observer(self, call: Call | None) -> CallObserver | None:
        if call and not call.has_asked and self.handler and versions.supports("counting"):
            call.has_asked, call.observer = True, self.handler.begin(call)
        return call.observer if call else None

    def _key(self, proceed: Proceed, arguments: Arguments, caller: FrameType) -> Any:
        if (call := self._ongoing(caller)) is None:
            return proceed()
        call.hashed = []
        key = proceed()
        call.keys[key] = computed = ComputedKey(key, arguments, call.hashed, call.bytecode)
        call.backend, call.options = computed.backend, computed.options
        if state.uses_pgle():
            # The key that counts is known only at the lookup, but some releases put a profile in the options only for
            # as long as they hash them.
            with contextlib.suppress(UnrecognisedError):
                computed.components  # noqa: B018
        elif describe := self._current.describe:
            _end_preview(describe, call, key)
        return key

    def _bytecode(self, proceed: Proceed, *_: object) -> Any:
        bytecode = proceed()
        if call := self._current.call:
            call.note_bytecode(bytecode)
        return bytecode

    def _clear(self, proceed: Proceed, *_: object) -> Any:
        if self.handler:
            self.handler.cleared_caches()
        return proceed()

    def _lookup(self, proceed: Proceed, arguments: Arguments, caller: FrameType) -> Any:
        if call := self._ongoing(caller):
            call.options, call.has_looked_up = arguments["compile_options"], True
            call.load_devices, call.takes_executable = arguments.get("executable_devices"), self._slot.holds_ours()
            if describe := self._current.describe:
                _end_preview(describe, call, arguments["cache_key"])
        if (observer := self._observer(call)) is None:
            return proceed()
        observer.start_lookup(arguments["cache_key"])
        try:
            found = proceed() if observer.may_hit else (None, None)
        except _AlreadyLoaded as loaded:
            found = loaded.args
        except Exception as error:
            is_ours = observer.was_served
            observer.end_lookup(None, error)
            if is_ours:
                return None, None
            raise
        observer.end_lookup(found[0], None)
        return found

    def _get(self, key: str) -> bytes | None:
        call = self._current.call
        if names.LOOKUP.problem and (call := self._ongoing(sys._getframe(1))) and (observer := self._observer(call)):
            # Any `get` may be the lookup, and the last one is.
            observer.start_lookup(key)
            if (data := observer.get(key)) is None:
                observer.end_lookup(None, None)
            return data
        if (observer := self._observer(call)) is None:
            return self.handler.get(key) if self.handler else None
        data = observer.get(key)
        if loaded := observer.already_loaded():
            raise _AlreadyLoaded(*loaded)
        return data

    def _put(self, key: str, value: bytes) -> None:
        call = self._current.call
        if target := (call and call.observer) or self.handler:
            target.put(key, value)

    def _write(self, proceed: Proceed, arguments: Arguments, _: FrameType) -> Any:
        # Its compile may have begun before the hooks did, and JAX is about to serialize it.
        executables.loaded.forget(id(arguments["executable"]))
        if (call := self._current.call) and call.observer:
            call.observer.compiled(arguments["compile_time_secs"], arguments["executable"])
        return proceed()

    def _open(self, proceed: Proceed, arguments: Arguments, _: FrameType) -> Any:
        if self.handler and versions.supports("store") and arguments["path"] == state.setting(state.DIRECTORY):
            return self._slot.as_configured(), arguments["path"]
        return proceed()

    def _reset(self, proceed: Proceed, *_: object) -> Any:
        result = proceed()
        if self.handler:
            self.handler.was_reset()
            self._is_slot_decided = False
            if versions.supports("store") and not versions.slot_problem():
                self._slot.occupy()
        return result

    def _backends(self, proceed: Proceed, *_: object) -> Any:
        backends = proceed()
        if self.handler:
            for backend in list(backends.values()):
                self.handler.has_backend(backend)
        return backends

    def _join(self, proceed: Proceed, *_: object) -> Any:
        result = proceed()
        if self.handler:
            self.handler.joined_job()
        return result

    def _leave(self, proceed: Proceed, *_: object) -> Any:
        """Stay in the job through JAX's shutdown, which waits for all ranks. One of them may need this one."""
        with self.handler.leaving_job() if self.handler else contextlib.nullcontext():
            return proceed()

    def _register_pass(self, proceed: Proceed, *_: object) -> Any:
        self._has_custom_pass = True
        return proceed()

    def _timer(self, proceed: Proceed, arguments: Arguments, _: FrameType) -> Any:
        if self._current.is_hidden:
            return contextlib.nullcontext()
        return time_event(proceed(), arguments, self.handler.stopwatch) if self.handler else proceed()

    def _new_signature(self, proceed: Proceed, _: Arguments, caller: FrameType) -> Any:
        if self.handler and not self.handler.stopwatch.is_running and not self._current.is_hidden:
            mark_tracing_call(caller)
        return proceed()

    def _trace_scope(self, proceed: Proceed, _: Arguments, caller: FrameType) -> Any:
        is_timed = self.handler and not self._current.is_hidden
        return time_trace(proceed(), caller, self.handler.stopwatch) if self.handler and is_timed else proceed()

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Keep what this thread traces and lowers meanwhile out of every log, event and profile."""
        self._current.is_hidden = True
        try:
            yield
        finally:
            self._current.is_hidden = False

    def _compress(self, proceed: Proceed, arguments: Arguments, _: FrameType) -> Any:
        if call := self._current.call:
            call.plain_size = len(arguments["executable"])
        if self.handler and versions.stock_codec() == entry.ZSTD:
            return entry.compress(arguments["executable"], entry.ZSTD)
        return proceed()

    def _decompress(self, proceed: Proceed, arguments: Arguments, _: FrameType) -> Any:
        data, call = arguments["executable"], self._current.call
        if self.handler is None or entry.codec_of(data) is None:
            return proceed()
        return call.observer.decode(data) if call and call.observer else entry.decompress(data)

    @contextlib.contextmanager
    def _untimed(self) -> Iterator[None]:
        """Keep JAX from logging a preview, and from reporting it to monitoring, as a compilation."""
        previewer: int | None = threading.get_ident()

        def timer(*args: Any, **kwargs: Any) -> Any:
            return contextlib.nullcontext() if threading.get_ident() == previewer else original(*args, **kwargs)

        with self._preview_lock:
            original = names.TIMER.get()
            names.TIMER.set(timer)
            try:
                yield
            finally:
                previewer = None
                if names.TIMER.get() is timer:  # Another thread may have entered a guard meanwhile.
                    names.TIMER.set(original)

    def preview(self, compile_now: Callable[[], object], describe: Callable[[Call, str], Any]) -> Any:
        """Follow JAX's own path as far as the key, and return what `describe` makes of it."""
        if state.uses_pgle() and names.LOOKUP.problem:
            raise UnrecognisedError(f"with PGLE this JAX's key cannot be known, because {names.LOOKUP.problem}.")
        self._attach()
        self._current.describe, outer = describe, self._current.call
        try:
            with contextlib.nullcontext() if names.TIMER.problem else self._untimed():
                self._current.call = None
                compile_now()
        except _KeyComputed as computed:
            if isinstance(computed.args[0], Exception):
                raise computed.args[0] from None
            return computed.args[0]
        finally:
            self._current.describe, self._current.call = None, outer
            self._detach()
        raise UnrecognisedError("JAX computed no key for this program.")


patches = Patches()
