"""Two faults of JAX that show only after a hit, and that its 1 s threshold mostly hides."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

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


class _Row(NamedTuple):
    options: Any
    reread: Callable[[], bytes]


class _Loaded:
    """On CPU, an executable that was loaded serializes to bytes without its code. It gets its entry's bytes instead.

    An executable takes no weak reference and no attribute, and holding it would keep the program's callbacks alive.
    So each is known by its id, which is forgotten when a client makes another executable at the same address.
    """

    def __init__(self) -> None:
        self._table: dict[int, _Row] = {}
        self._is_patched = False
        self._requests_since_sweep = 0

    def add(self, executable: Any, options: Any, reread: Callable[[], bytes]) -> None:
        if not self._is_patched:
            self._is_patched, client = True, names.XLA.get().Client
            _patch(client, "serialize_executable", self._serialize)
            _patch(type(executable), "serialize", self._serialize)
            for method in (name for name in dir(client) if name.startswith(("compile", "deserialize", "load"))):
                _patch(client, method, self._make)
        self._table[id(executable)] = _Row(options, reread)

    def _serialize(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if (row := self._table.get(id(value))) and hasattr(value, "client"):
                return _as_loaded(value.client, *row)
        return original(*args, **kwargs)

    def _make(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        executable = original(*args, **kwargs)
        self._table.pop(id(executable), None)
        return executable

    def sweep(self) -> None:
        """Call this at each request. A row may hold an entry's bytes. It looks at about eight executables a call."""
        self._requests_since_sweep += 1
        if self._table and self._requests_since_sweep * 8 >= len(self._table):
            self._requests_since_sweep, rows = 0, self._table.copy()
            live = {id(each) for client in list(_clients) for each in client.live_executables()}
            for identity in rows.keys() - live:
                if self._table.get(identity) is rows[identity]:
                    self._table.pop(identity, None)


def _patch(owner: type, method: str, replacement: Callable[..., Any]) -> None:
    """For good: an executable may outlive the hooks."""
    if callable(original := getattr(owner, method, None)):
        setattr(
            owner, method, functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
        )


def _as_loaded(client: Any, options: Any, reread: Callable[[], bytes]) -> bytes:
    """From JAX 0.12.2 one entry serves all devices, and its bytes name those that it was compiled for."""
    from ...formats.container import for_devices

    if client.device_count() == 1:
        return reread()  # So that the usual case needs no layout that we know.
    return for_devices(reread(), assigned_devices(options.SerializeAsString()))


def serialize(executable: Any) -> bytes:
    has_method = hasattr(executable, "serialize")
    return bytes(executable.serialize() if has_method else executable.client.serialize_executable(executable))


loaded = _Loaded()
os.register_at_fork(after_in_child=_leak_thread_owners)
