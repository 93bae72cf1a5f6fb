"""The one module that knows JAX's private names, and how they differ between releases."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple, Protocol

from ..errors import JaxCacheError, ProgramInterrupt
from ..formats import entry
from ..units import version_tuple

_COMPONENT_NAMES = {
    "jax_lib version": "jaxlib_version",
    "backend version": "backend_version",
    "XLA flags": "xla_flags",
}
_LEADING_PARAMETERS = ["backend", "computation", "devices", "compile_options", "host_callbacks"]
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
    ("compilation_cache", "is_cache_used"),
    ("compilation_cache", "_cache_initialized_mutex"),
    ("dispatch", "log_elapsed_time"),
    ("distributed", "global_state"),
)


class UnrecognisedError(JaxCacheError):
    pass


def _module(name: str) -> Any:
    return sys.modules.get(f"jax._src.{name}") or importlib.import_module(f"jax._src.{name}")


def setting(name: str, default: Any = None) -> Any:
    return getattr(sys.modules["jax"].config, name, default)


def set_setting(name: str, value: Any) -> None:
    sys.modules["jax"].config.update(name, value)


class Versions(NamedTuple):
    jax: str
    jaxlib: str
    build: str | None


@functools.cache
def versions() -> Versions:
    jaxlib = importlib.import_module("jaxlib.version")
    return Versions(sys.modules["jax"].__version__, jaxlib.__version__, getattr(jaxlib, "_git_hash", None))


def writes_suffix() -> bool:
    return version_tuple(versions().jax) >= (0, 4, 31)


@functools.cache
def stores_callbacks() -> bool:
    return "host_callbacks" not in inspect.signature(_module("compiler")._cache_write).parameters


@functools.cache
def stock_codec() -> str | None:
    """What this environment's JAX writes and can read."""
    return entry.codec_of(inspect.unwrap(_module("compilation_cache").compress_executable)(b""))


def codec_label() -> str:
    """The name that JAX hashes, which on Python 3.14 is not that of the codec it writes."""
    return "zlib" if getattr(_module("compilation_cache"), "zstandard", None) is None else "zstandard"


def open_stock_cache(path: str) -> Any:
    return inspect.unwrap(_module("compilation_cache").get_file_cache)(path)[0]


def rank() -> int:
    return int(_module("distributed").global_state.process_id)


def forget_cache() -> None:
    """Make JAX ask for its cache again. Its own reset_cache() would fire a monitoring event a second time."""
    cache = _module("compilation_cache")
    with cache._cache_initialized_mutex:
        cache._cache, cache._cache_initialized = None, False


class _Chunks(list[bytes]):
    update = list.append


class Call:
    """One call of `compile_or_get_cached`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None) -> None:
        given = {**dict(zip(_LEADING_PARAMETERS, args, strict=False)), **kwargs}
        self.backend, self.module, self.devices, self.options, self.callbacks = map(given.get, _LEADING_PARAMETERS)
        self.frame = frame
        self.hashers: dict[str, list[tuple[str, Callable[[Any], None]]]] = {}
        """By key: PGLE computes two."""
        self.pending: list[tuple[str, Callable[[Any], None]]] = []
        self.observer: Observer | None = None

    backend: Any
    module: Any
    devices: Any
    options: Any
    callbacks: Any

    def components(self, key: str) -> dict[str, list[bytes]]:
        """Each component's bytes, in the pieces in which JAX hashes them. This serializes the module again."""
        found = {}
        for name, hasher in self.hashers.get(key, ()):
            hasher(chunks := _Chunks())
            found[_COMPONENT_NAMES.get(name, name)] = list(chunks)
        if next(iter(found), None) != "computation" or not found.keys() >= {"compile_options", "compression"}:
            raise UnrecognisedError("its keys have other components")
        return found

    def is_multi_process(self) -> bool:
        return len(self.backend.devices()) > len(self.backend.local_devices()) > 0 or rank() > 0

    def stop_xla_writing(self) -> None:
        """On a GPU, XLA writes its autotuning results into the cache. The mode is not part of the key."""
        debug = self.options.executable_build_options.debug_options
        if getattr(debug, "xla_gpu_per_fusion_autotune_cache_dir", None):
            debug.xla_gpu_experimental_autotune_cache_mode = _module("lib").xla_client.AutotuneCacheMode.READ

    def traced(self) -> Traced:
        """What only JAX's own frames know."""
        found: dict[str, Any] = {}
        frame, inside = self.frame, os.path.dirname(_module("compiler").__file__)
        while frame is not None and frame.f_code.co_filename.startswith(inside) and "cache_miss" not in found:
            if frame.f_code.co_name in ("from_hlo", "cache_miss"):
                found.setdefault(frame.f_code.co_name, frame.f_locals)
            frame = frame.f_back
        lowering, call = found.get("from_hlo", {}), found.get("cache_miss", {})
        debug = getattr(lowering.get("all_args_info"), "debug_info", None)
        names, types = getattr(debug, "arg_names", None), getattr(lowering.get("all_args_info"), "in_avals", ())
        used = lowering.get("kept_var_idx", ())
        names = [f"argument {index}" for index in range(len(types))] if names is None else names
        arguments = None
        if lowering.get("all_args_info") and len(names) == len(types):
            arguments = [
                (name, kind, index in used) for index, (name, kind) in enumerate(zip(names, types, strict=True))
            ]
        function = call.get("fun") or getattr(call.get("jit_info"), "fun", None)
        return Traced(getattr(debug, "func_src_info", None), arguments, function, _static_values(call))


class Traced(NamedTuple):
    source: str | None
    """Like "step at model.py:12"."""
    arguments: list[tuple[str, Any, bool]] | None
    """Name, abstract value, and whether the program uses it."""
    function: object
    statics: dict[str, object] | None


def _static_values(call: dict[str, Any]) -> dict[str, object] | None:
    info, args, kwargs = call.get("jit_info"), call.get("args"), call.get("kwargs")
    if info is None or args is None or kwargs is None:
        return None
    names = list(getattr(info.fun_signature, "parameters", ()))
    positions = [index % len(args) for index in info.static_argnums if -len(args) <= index < len(args)]
    values = {names[index] if index < len(names) else f"number {index}": args[index] for index in positions}
    return values | {name: kwargs[name] for name in info.static_argnames if name in kwargs}


def static_parameters(jitted: Any) -> tuple[tuple[int, ...], tuple[str, ...]] | None:
    """A jitted function's static positions and names, or None if this release hides them."""
    try:
        info = inspect.getclosurevars(inspect.unwrap(jitted._cache_miss)).nonlocals["jit_info"]
        return info.static_argnums, info.static_argnames
    except (AttributeError, KeyError, TypeError):
        return None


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
                    self._wrap(_module(owner), name)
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
        if is_preview and not _module("compilation_cache").is_cache_used(call.backend):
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
            cache = _module("compilation_cache").VerificationCache(cache)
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
        dispatch, previewer = _module("dispatch"), threading.get_ident()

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
        missing = [name for owner, name in _WRAPPED + _READ if not hasattr(_module(owner), name)]
        if missing:
            raise UnrecognisedError(f"it has no {missing[0]}")
        parameters = list(inspect.signature(_module("compiler").compile_or_get_cached).parameters)
    except (ImportError, TypeError, ValueError) as error:
        raise UnrecognisedError(str(error)) from None
    # A program may have wrapped it before us, with (*args, **kwargs).
    if parameters[: len(_LEADING_PARAMETERS)] != _LEADING_PARAMETERS and len(parameters) > 2:
        raise UnrecognisedError("its compile_or_get_cached takes other arguments")


def compile_afresh(lowered: Any) -> Callable[[], object]:
    """A way to compile `lowered` that passes JAX's in-memory caches by, and leaves it as it was."""
    lowering = copy.copy(getattr(lowered, "_lowering", None))
    if lowering is None or not hasattr(lowering, "compile_args"):
        raise JaxCacheError(f"expected the result of jax.jit(f).lower(...), not a {type(lowered).__name__}.")
    lowering._executable = None
    # This argument is part of the in-memory key, and only PGLE looks at it.
    lowering.compile_args = {**lowering.compile_args, "pgle_profiler": object()}
    compile_now: Callable[[], object] = lowering.compile
    return compile_now


def set_custom_hook(value: str) -> None:
    _module("cache_key").custom_hook = lambda: value


def add_flag_prefixes(prefixes: list[str]) -> None:
    _module("cache_key").add_flag_prefixes(prefixes)


def get_backend(platform: str | None = None) -> Any:
    return _module("xla_bridge").get_backend(platform)


def parse_options(serialized: bytes) -> Any:
    return _module("lib").xla_client.CompileOptions.ParseFromString(serialized)


def _device_list(devices: list[Any]) -> Any:
    return _module("lib").xla_client.DeviceList(tuple(devices))


def _takes_device_list() -> bool:
    return "executable_devices" in inspect.signature(_module("compiler").compile_or_get_cached).parameters


def load_executable(backend: Any, executable: bytes, devices: list[Any], options: Any) -> None:
    backend.deserialize_executable(executable, *([_device_list(devices)] if _takes_device_list() else []), options)


def compile_bytecode(backend: Any, bytecode: bytes, devices: list[Any], serialized_options: bytes) -> None:
    """Ask for a recorded module as JAX would have. The options are as hashed, so what JAX blanked is put back."""
    import numpy

    options = parse_options(serialized_options)
    if cuda := getattr(_module("lib"), "cuda_path", None):
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = cuda
    with _module("interpreters.mlir").make_ir_context():
        module = _module("lib.mlir").ir.Module.parse(bytecode)
        extra = [_device_list(devices)] if _takes_device_list() else []
        _module("compiler").compile_or_get_cached(backend, module, numpy.array(devices), options, [], *extra)


def walk_operations(module: Any, visit: Callable[[Any], None]) -> None:
    advance = _module("lib.mlir").ir.WalkResult.ADVANCE

    def step(operation: Any) -> Any:
        visit(operation)
        return advance

    module.operation.walk(step)
