"""Asks JAX to compile, load and serialize executables, and keeps those that were loaded working."""

from __future__ import annotations

import copy
import functools
import hashlib
import importlib
import inspect
import math
import os
import threading
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, Generic, NamedTuple, TypeVar

from ...errors import JaxCacheError
from ...formats.options import assigned_devices, with_devices
from . import names, versions
from .frames import compile_with_source

T = TypeVar("T")

_WAIT_FOR_A_COMPILE = 5.0


class _NoProfiler:
    """Stands where PGLE's profiler would."""

    def disable(self) -> None:
        """Do nothing. JAX calls this when the cache has the optimized program."""


def compile_afresh(lowered: Any) -> Callable[[], object]:
    """A way to compile `lowered` that passes JAX's in-memory caches by, and leaves it as it was."""
    versions.require("previews")
    # Flax's NNX and Equinox wrap JAX's own.
    lowering = copy.copy(getattr(getattr(lowered, "lowered", lowered), "_lowering", None))
    if lowering is None or not hasattr(lowering, "compile_args"):
        raise JaxCacheError(f"expected the result of jax.jit(f).lower(...), not a {type(lowered).__name__}.")
    lowering._executable = None
    # This argument is part of the in-memory key.
    lowering.compile_args = {**lowering.compile_args, "pgle_profiler": _NoProfiler()}
    compile_now: Callable[[], object] = lowering.compile
    source = _source_under_equinox(lowered)
    return functools.partial(compile_with_source, compile_now, source) if source else compile_now


def _source_under_equinox(lowered: object) -> str | None:
    """The user's function as JAX would word it, where JAX knows only that of `filter_jit`."""
    match getattr(lowered, "info", None):
        case (_, _, ((FunctionType() as function,), tree), *_) if getattr(tree, "num_nodes", None) == 1:
            code = getattr(inspect.unwrap(function), "__code__", function.__code__)
            return f"{function.__name__} at {code.co_filename}:{code.co_firstlineno}"
    return None


def hash_as_recorded(custom_hook: str, flag_prefixes: list[str]) -> None:
    names.CUSTOM_HOOK.set(lambda: custom_hook)
    names.call(names.FLAG_PREFIXES, flag_prefixes=flag_prefixes)


def parse_options(serialized: bytes) -> Any:
    return names.XLA.get().CompileOptions.ParseFromString(serialized)


def device_list(devices: list[Any]) -> Any:
    return names.XLA.get().DeviceList(tuple(devices))


def load_executable(backend: Any, executable: bytes, devices: list[Any], options: Any) -> Any:
    load = backend.deserialize_executable
    # A native function has no signature but the one in its documentation.
    placed = {"executable_devices": device_list(devices)} if "executable_devices" in load.__doc__ else {}
    return load(executable, compile_options=options, **placed)


def hardware_digest(backend: Any) -> str:
    """A digest of what JAX hashes into a key about the machine."""
    import numpy

    hashed = hashlib.sha256()
    names.call(names.HARDWARE, hash_obj=hashed, accelerators=numpy.array(backend.devices()), backend=backend)
    return hashed.hexdigest()


def compile_bytecode(backend: Any, bytecode: bytes, devices: list[Any], serialized_options: bytes) -> None:
    """Ask for a recorded module as JAX would have. The options are as hashed, so what JAX blanked is put back."""
    import numpy

    options = parse_options(with_devices(serialized_options, [device.id for device in devices]))
    if not names.CUDA_PATH.problem and (cuda := names.CUDA_PATH.get()):
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = cuda
    with names.call(names.IR_CONTEXT):
        names.call(
            names.REQUEST,
            backend=backend,
            computation=importlib.import_module("jaxlib.mlir.ir").Module.parse(bytecode),
            compile_options=options,
            host_callbacks=[],
            devices=numpy.array(devices),
            executable_devices=device_list(devices),
        )


def serialize(executable: Any) -> bytes:
    has_method = hasattr(executable, "serialize")
    return bytes(executable.serialize() if has_method else executable.client.serialize_executable(executable))


# Two faults of JAX show only after a hit, and its 1 s threshold mostly hides them: at a fork, and in a pickle.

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
    """Keep a forked child from freeing what owns threads. Joining those, it would hang or crash as it exits."""
    if _clients:
        _inherited.update(_clients)
        for owner in (*_clients, *([] if names.THREAD_POOL.problem else [names.THREAD_POOL.get()])):
            leak(owner)


class _FirstLoad:
    """Keeps loading ahead apart from compiles, until LLVM is set up for the CPU.

    The first load or compile adds to LLVM's list of options. A compile reads that list with no lock, and can crash.
    """

    def __init__(self) -> None:
        self._is_over = False
        self.forget_threads()

    def forget_threads(self) -> None:
        self._changed, self._compiles = threading.Condition(), 0

    def compile(self, original: Callable[..., T], client: Any, *args: Any, **kwargs: Any) -> T:
        if self._is_over:
            return original(client, *args, **kwargs)
        try:
            with self._changed:
                self._compiles += 1
            executable = original(client, *args, **kwargs)
            self._is_over |= client.platform == "cpu"
            return executable
        finally:
            with self._changed:
                self._compiles -= 1
                self._changed.notify_all()

    def load(self, load: Callable[[], T]) -> T:
        with self._changed:
            if not self._changed.wait_for(lambda: self._is_over or self._compiles <= 0, _WAIT_FOR_A_COMPILE):
                raise TimeoutError("the first compile is still under way")
            if not self._is_over:
                executable, self._is_over = load(), True
                return executable
        return load()


first_load = _FirstLoad()


class ByExecutable(Generic[T]):
    """A row for each of some executables, which goes soon after its executable does.

    An executable takes no weak reference and no attribute, and holding it would keep the program's callbacks alive.
    So each is known by its id.
    """

    def __init__(self) -> None:
        self.rows: dict[int, T] = {}
        _tables.add(self)

    def forget(self, identity: int) -> None:
        self.rows.pop(identity, None)


_tables: weakref.WeakSet[ByExecutable[Any]] = weakref.WeakSet()
_requests_since_sweep = 0.0


def sweep_soon() -> None:
    global _requests_since_sweep
    _requests_since_sweep = math.inf


def sweep() -> None:
    """Forget dead executables. Call it at each request, for which it looks at about eight."""
    global _requests_since_sweep
    _requests_since_sweep += 1
    tables = [table for table in _tables if table.rows]
    if tables and _requests_since_sweep * 8 >= max(len(table.rows) for table in tables):
        _requests_since_sweep, copies = 0, [table.rows.copy() for table in tables]
        live = {id(each) for client in list(_clients) for each in client.live_executables()}
        for table, rows in zip(tables, copies, strict=True):
            for identity in rows.keys() - live:
                if table.rows.get(identity) is rows[identity]:
                    table.forget(identity)


class _LoadedFrom(NamedTuple):
    options: Any
    reread: Callable[[], bytes]


class _LoadedExecutables(ByExecutable[_LoadedFrom]):
    """Makes a loaded executable serialize to its entry's bytes. On CPU it would leave out its code.

    A row is forgotten as soon as a client makes another executable at the same address.
    """

    def __init__(self) -> None:
        super().__init__()
        self._patched: set[type] = set()
        self._patching = threading.RLock()

    def watch(self) -> None:
        """Follow what clients make. Call it before any request, since a compile that is under way would go unseen."""
        if (client := names.XLA.get().Client) not in self._patched:
            makers = {name: self._make for name in dir(client) if name.startswith(("deserialize", "load"))}
            compilers = {name: self._compile for name in dir(client) if name.startswith("compile")}
            self._patch_once(client, {"serialize_executable": self._serialize, **makers, **compilers})

    def _patch_once(self, owner: type, replacements: dict[str, Callable[..., Any]]) -> None:
        if owner not in self._patched:
            with self._patching:
                for method, replacement in () if owner in self._patched else replacements.items():
                    _patch(owner, method, replacement)
                self._patched.add(owner)

    def add(self, executable: Any, options: Any, reread: Callable[[], bytes]) -> None:
        self.watch()
        self._patch_once(type(executable), {"serialize": self._serialize})
        self.rows[id(executable)] = _LoadedFrom(options, reread)

    def _serialize(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            if (row := self.rows.get(id(value))) and hasattr(value, "client"):
                return _as_loaded(value.client, *row)
        return original(*args, **kwargs)

    def _make(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        executable = original(*args, **kwargs)
        self.forget(id(executable))
        return executable

    def _compile(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self._make(first_load.compile, original, *args, **kwargs)


def _patch(owner: type, method: str, replacement: Callable[..., Any]) -> None:
    """Wrap a method for good, since an executable may outlive the hooks."""
    if callable(original := getattr(owner, method, None)):
        setattr(
            owner, method, functools.wraps(original)(lambda *args, **kwargs: replacement(original, *args, **kwargs))
        )


def _as_loaded(client: Any, options: Any, reread: Callable[[], bytes]) -> bytes:
    """The entry's executable, for the devices that it was loaded onto. From JAX 0.12.2 one entry serves all."""
    from ...formats.container import for_devices

    if client.device_count() == 1:
        return reread()  # So that the usual case needs no layout that we know.
    return for_devices(reread(), assigned_devices(options.SerializeAsString()))


loaded = _LoadedExecutables()
os.register_at_fork(after_in_child=_leak_thread_owners)
os.register_at_fork(after_in_child=first_load.forget_threads)
