"""JAX's private names, and how they differ between releases. Only this module and `patches` know any."""

from __future__ import annotations

import copy
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ..errors import JaxCacheError
from ..formats import entry
from ..formats.options import AUTOTUNE_FOLDER, KERNEL_CACHE_FILE

_COMPONENT_NAMES = {
    "jax_lib version": "jaxlib_version",
    "backend version": "backend_version",
    "XLA flags": "xla_flags",
}
LEADING_PARAMETERS = ["backend", "computation", "devices", "compile_options", "host_callbacks"]


class UnrecognisedError(JaxCacheError):
    pass


def private_module(name: str) -> Any:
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


@functools.cache
def stores_callbacks() -> bool:
    return "host_callbacks" not in inspect.signature(private_module("compiler")._cache_write).parameters


@functools.cache
def stock_codec() -> str | None:
    """What this environment's JAX writes and can read."""
    return entry.codec_of(inspect.unwrap(private_module("compilation_cache").compress_executable)(b""))


def codec_label() -> str:
    """The name that JAX hashes, which on Python 3.14 is not that of the codec it writes."""
    return "zlib" if getattr(private_module("compilation_cache"), "zstandard", None) is None else "zstandard"


def open_stock_cache(path: str) -> Any:
    return inspect.unwrap(private_module("compilation_cache").get_file_cache)(path)[0]


def rank() -> int:
    return int(private_module("distributed").global_state.process_id)


def forget_cache() -> None:
    """Make JAX ask for its cache again. Its own reset_cache() would fire a monitoring event a second time."""
    cache = private_module("compilation_cache")
    with cache._cache_initialized_mutex:
        cache._cache, cache._cache_initialized = None, False


class _Chunks(list[bytes]):
    update = list.append


class Components(dict[str, bytes]):
    """Each component's bytes, in the order in which JAX hashes them."""

    flags: list[str]
    """The XLA flags one by one, since they are hashed with no separator."""


class Call:
    """One call of `compile_or_get_cached`."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], frame: FrameType | None) -> None:
        given = {**dict(zip(LEADING_PARAMETERS, args, strict=False)), **kwargs}
        self.backend, self.module, self.devices, self.options, self.callbacks = map(given.get, LEADING_PARAMETERS)
        self.frame = frame
        self.hashers: dict[str, list[tuple[str, Callable[[Any], None]]]] = {}
        """By key: PGLE computes two."""
        self.pending: list[tuple[str, Callable[[Any], None]]] = []
        self.observer: Any = None

    backend: Any
    module: Any
    devices: Any
    options: Any
    callbacks: Any

    def components(self, key: str) -> Components:
        """This serializes the module again."""
        found = {}
        for name, hasher in self.hashers.get(key, ()):
            hasher(chunks := _Chunks())
            found[_COMPONENT_NAMES.get(name, name)] = chunks
        if next(iter(found), None) != "computation" or not found.keys() >= {"compile_options", "compression"}:
            raise UnrecognisedError("its keys have other components")
        components = Components({name: b"".join(chunks) for name, chunks in found.items()})
        components.flags = [flag.decode(errors="replace") for flag in found.get("xla_flags", ())]
        return components

    def uses_cache(self) -> bool:
        is_used = getattr(private_module("compilation_cache"), "is_cache_used", None)  # From 0.4.31.
        return bool(is_used(self.backend) if is_used else setting("jax_enable_compilation_cache"))

    def is_multi_process(self) -> bool:
        return len(self.backend.devices()) > len(self.backend.local_devices()) > 0 or rank() > 0

    def stop_xla_writing(self) -> None:
        """On a GPU, XLA has caches of its own in the directory. Call this after the key, which may hash them."""
        debug = self.options.executable_build_options.debug_options
        if getattr(debug, "xla_gpu_per_fusion_autotune_cache_dir", "").endswith(AUTOTUNE_FOLDER):
            debug.xla_gpu_experimental_autotune_cache_mode = private_module("lib").xla_client.AutotuneCacheMode.READ
        if getattr(debug, "xla_gpu_kernel_cache_file", "").endswith(KERNEL_CACHE_FILE):
            debug.xla_gpu_kernel_cache_file = ""  # It has no mode in which it is only read.

    def traced(self) -> Traced:
        """What only JAX's own frames know."""
        found: dict[str, Any] = {}
        frame, inside = self.frame, os.path.dirname(private_module("compiler").__file__)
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
    private_module("cache_key").custom_hook = lambda: value


def add_flag_prefixes(prefixes: list[str]) -> None:
    private_module("cache_key").add_flag_prefixes(prefixes)


def get_backend(platform: str | None = None) -> Any:
    return private_module("xla_bridge").get_backend(platform)


def parse_options(serialized: bytes) -> Any:
    return private_module("lib").xla_client.CompileOptions.ParseFromString(serialized)


def _device_list(devices: list[Any]) -> Any:
    return private_module("lib").xla_client.DeviceList(tuple(devices))


def _takes_device_list() -> bool:
    return "executable_devices" in inspect.signature(private_module("compiler").compile_or_get_cached).parameters


def serialize_executable(executable: Any) -> bytes:
    has_method = hasattr(executable, "serialize")
    return bytes(executable.serialize() if has_method else get_backend().serialize_executable(executable))


def load_executable(backend: Any, executable: bytes, devices: list[Any], options: Any) -> None:
    backend.deserialize_executable(executable, *([_device_list(devices)] if _takes_device_list() else []), options)


def compile_bytecode(backend: Any, bytecode: bytes, devices: list[Any], serialized_options: bytes) -> None:
    """Ask for a recorded module as JAX would have. The options are as hashed, so what JAX blanked is put back."""
    import numpy

    options = parse_options(serialized_options)
    if cuda := getattr(private_module("lib"), "cuda_path", None):
        options.executable_build_options.debug_options.xla_gpu_cuda_data_dir = cuda
    with private_module("interpreters.mlir").make_ir_context():
        module = private_module("lib.mlir").ir.Module.parse(bytecode)
        extra = [_device_list(devices)] if _takes_device_list() else []
        private_module("compiler").compile_or_get_cached(backend, module, numpy.array(devices), options, [], *extra)


def walk_operations(module: Any, visit: Callable[[Any], None]) -> None:
    advance = private_module("lib.mlir").ir.WalkResult.ADVANCE

    def step(operation: Any) -> Any:
        visit(operation)
        return advance

    module.operation.walk(step)
