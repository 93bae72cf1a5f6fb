"""Two faults of JAX that show only after a hit, and that its 1 s threshold mostly hides."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ...formats.options import assigned_devices
from . import names

_clients: weakref.WeakSet[Any] = weakref.WeakSet()
_inherited: weakref.WeakSet[Any] = weakref.WeakSet()


def survive_forks(client: Any) -> None:
    if client is not None:
        _clients.add(client)


def is_inherited(client: Any) -> bool:
    return client in _inherited


def leak(owner: object) -> None:
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))


def _leak_thread_owners() -> None:
    """Their destructors join threads that a forked child lacks, so the child would hang or crash as it exits."""
    if _clients:
        _inherited.update(_clients)
        for owner in (*_clients, *([] if names.THREAD_POOL.problem else [names.THREAD_POOL.get()])):
            leak(owner)


class _Loaded:
    """On CPU, an executable that was loaded serializes to bytes without its code. It gets its entry's bytes instead.

    An executable takes no weak reference and no attribute, and ids are reused. So each is held here until nothing else
    refers to it.
    """

    def __init__(self) -> None:
        self._table: dict[int, tuple[Any, Callable[[], bytes]]] = {}
        self._is_patched = False
        self._requests_since_sweep = 0
        self._lock = threading.Lock()

    def add(self, executable: Any, options: Any, reread: Callable[[], bytes]) -> None:
        if not self._is_patched:
            self._is_patched = True
            self._patch(names.XLA.get().Client, "serialize_executable")
            self._patch(type(executable), "serialize")
        self._table[id(executable)] = executable, functools.partial(_as_loaded, executable.client, options, reread)

    def _patch(self, owner: type, method: str) -> None:
        """For good: an executable may outlive the hooks."""
        if (original := getattr(owner, method, None)) is None:
            return

        def serialize(*args: Any, **kwargs: Any) -> Any:
            held = next(filter(None, (self._table.get(id(value)) for value in (*args, *kwargs.values()))), None)
            return held[1]() if held else original(*args, **kwargs)

        setattr(owner, method, serialize)

    def sweep(self) -> None:
        """Call this at each request. It looks at about eight executables a call."""
        self._requests_since_sweep += 1
        if self._requests_since_sweep * 8 >= len(self._table) and self._lock.acquire(blocking=False):
            try:
                self._requests_since_sweep, unshared = 0, _references((object(), None))
                for identity in [key for key, row in self._table.copy().items() if _references(row) <= unshared]:
                    del self._table[identity]
            finally:
                self._lock.release()


def _as_loaded(client: Any, options: Any, reread: Callable[[], bytes]) -> bytes:
    """From JAX 0.12.2 one entry serves all devices, and its bytes name those that it was compiled for."""
    from ...formats.container import for_devices

    if client.device_count() == 1:
        return reread()  # So that the usual case needs no layout that we know.
    return for_devices(reread(), assigned_devices(options.SerializeAsString()))


def _references(row: tuple[Any, Any]) -> int:
    return sys.getrefcount(row[0])


def serialize(executable: Any) -> bytes:
    has_method = hasattr(executable, "serialize")
    return bytes(executable.serialize() if has_method else executable.client.serialize_executable(executable))


loaded = _Loaded()
os.register_at_fork(after_in_child=_leak_thread_owners)
