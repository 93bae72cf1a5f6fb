"""Carries an exception from the program's signal handler past everything that fails open, in our code and in JAX's.

A deadline or a preemption can strike anywhere, and a `TimeoutError` is an `OSError`: no `except` clause can tell it
from a fault of the cache. So each handler is wrapped, and under `shielded` its exception travels as a `BaseException`.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")

# `signal.signal` looks this module's function up at each call, so replacing it also catches `from signal import ...`.
_native: Any = __import__("_signal")
_register, _registered = _native.signal, _native.getsignal
_SIGACTION_BYTES = 512
# How the function that calls XLA's compiler begins its name.
_COMPILING = "backend_compile"


_undelivered: dict[FrameType, Exception] = {}
"""Each handler's exception, by the shield that is to raise it. Native code may turn the carrier into another one."""


class _Carried(BaseException):
    pass


def _inside(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Call `function`. This frame proves that the shield is within its `try`, as the shield's own does not."""
    return function(*args)


def shielded(function: Callable[..., T], /, *args: Any) -> T:
    """Call `function`, and raise here any exception that a signal handler raised inside it."""
    try:
        result = _inside(function, args)
        if sys._getframe() not in _undelivered:
            return result
    except (Exception, _Carried):
        if sys._getframe() not in _undelivered:
            raise
    # Out here it keeps the cause and the context that the program gave it.
    raise _undelivered.pop(sys._getframe())


def carry_on() -> None:
    """Send a handler's exception on its way. Call this before swallowing an error, which may be what became of it."""
    frame: FrameType | None = sys._getframe()
    while frame and _undelivered:
        if frame in _undelivered:
            raise _Carried
        frame = frame.f_back


class _SignalHandler:
    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> object:
        try:
            return self.handler(number, frame)
        except Exception as error:
            shield = None
            # XLA's compiler runs without us too, and may call the program, which must get its own exception.
            while frame and not frame.f_code.co_name.startswith(_COMPILING):
                shield, frame = frame.f_back if frame.f_code is _inside.__code__ else shield, frame.f_back
            if shield is None:
                raise
            _undelivered[shield] = error
            raise _Carried from None


def _wrapped(handler: Any) -> Any:
    is_programs = callable(handler) and handler is not _native.default_int_handler
    return _SignalHandler(handler) if is_programs and not isinstance(handler, _SignalHandler) else handler


def _unwrapped(handler: Any) -> Any:
    return handler.handler if isinstance(handler, _SignalHandler) else handler


def _signal(number: int, handler: Any, /) -> Any:
    return _unwrapped(_register(number, _wrapped(handler)))


def _getsignal(number: int, /) -> Any:
    return _unwrapped(_registered(number))


def _convert_registered(convert: Callable[[Any], Any]) -> None:
    for number in range(1, _native.NSIG):
        if (handler := convert(old := _registered(number))) is not old:
            import ctypes

            # Registering also resets the process's own action, over which C code may have put another.
            sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
            if sigaction(number, None, action) == 0:
                _register(number, handler)
                sigaction(number, action, None)


_has_adopted = False


def watch() -> None:
    """Wrap the program's signal handlers. Only the main thread can wrap those there already, so call this often."""
    global _has_adopted
    if _native.signal is _register:
        _native.signal, _native.getsignal = _signal, _getsignal
    if not _has_adopted and threading.current_thread() is threading.main_thread():
        _convert_registered(_wrapped)
        _has_adopted = True


def unwatch() -> None:
    global _has_adopted
    if _native.signal is _signal and threading.current_thread() is threading.main_thread():
        _convert_registered(_unwrapped)
        _native.signal, _native.getsignal, _has_adopted = _register, _registered, False


def watched(function: Callable[..., T], /, *args: Any) -> T:
    """As `shielded`, but where the hooks are off it wraps the handlers itself, for as long as the call lasts."""
    if _native.signal is _signal or threading.current_thread() is not threading.main_thread():
        return shielded(function, *args)
    try:
        watch()
        return shielded(function, *args)
    finally:
        unwatch()
