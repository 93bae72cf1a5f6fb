"""What this process's JAX is, and how it is set."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ...debug import swallowing
from ...formats import entry
from ...units import version_tuple
from . import names

CHECKS_CONTENTS = "jax_compilation_cache_check_contents"
DIRECTORY = "jax_compilation_cache_dir"
ENABLED = "jax_enable_compilation_cache"
MAX_SIZE = "jax_compilation_cache_max_size"
REMOVES_POINTERS = "jax_remove_custom_partitioning_ptr_from_cache_key"
TIME_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
SIZE_THRESHOLD = "jax_persistent_cache_min_entry_size_bytes"

_STORES_CALLBACKS_FROM = (0, 11, 2)


def setting(name: str, default: Any = None) -> Any:
    return getattr(sys.modules["jax"].config, name, default)


def set_setting(name: str, value: Any) -> None:
    sys.modules["jax"].config.update(name, value)


def uses_pgle() -> bool:
    return bool(setting("jax_enable_pgle") or setting("jax_compilation_cache_expect_pgle"))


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
    if names.WRITE.problem:
        return version_tuple(versions().jax) >= _STORES_CALLBACKS_FROM
    return "host_callbacks" not in names.parameters_of(names.WRITE)


def rank() -> int:
    # The public function would start the default backend, which a program that only compiles may not want.
    return int(sys.modules["jax"].process_index() if names.RANK.problem else names.RANK.get())


def get_backend(platform: str | None = None) -> Any:
    return sys.modules["jax"].local_devices(backend=platform)[0].client


def around_first_backend(block: Callable[[], AbstractContextManager[None]]) -> None:
    """Call this only in a worker. Starting the backend ourselves would come before the user's module has set it up."""
    if names.BACKENDS.problem:
        return
    original, has_started = names.BACKENDS.get(), False

    def backends() -> Any:
        nonlocal has_started
        with nullcontext() if has_started else block():
            made, has_started = original(), True
            return made

    names.BACKENDS.set(backends)


@functools.cache
def stock_codec() -> str | None:
    """What this environment's JAX writes and can read. None if it is not a codec that we know."""
    if not names.uncallable(names.COMPRESS, "executable"):
        return entry.codec_of(names.call(names.COMPRESS, unwrapped=True, executable=b""))
    for codec in (entry.ZSTD, entry.ZLIB):
        with swallowing(Exception):
            if names.call(names.DECOMPRESS, unwrapped=True, executable=entry.compress(b"?", codec)) == b"?":
                return codec
    return None


def codec_label() -> str:
    """The name that JAX hashes, which need not be that of the codec it writes. Call this only in a worker."""
    original, bind = names.KEY.get(), names.binder(names.KEY)
    names.KEY.set(lambda *args, **kwargs: bind(args, kwargs)["compression_algorithm"])
    try:
        return str(names.LABELLED_KEY.get()(**dict.fromkeys(names.required_parameters(names.LABELLED_KEY))))
    finally:
        names.KEY.set(original)
