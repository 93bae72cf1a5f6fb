"""JAX's global state in this process: its settings, its rank, its backend, and the one cache object that it holds."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pathlib
import sys
import types
from collections.abc import Callable
from typing import Any

from ...errors import JaxCacheError
from ...settings import TRUTH
from ...settings_file import as_variable, unknown_key
from . import names
from .versions import slot_problem

CHECKS_CONTENTS = "jax_compilation_cache_check_contents"
DIRECTORY = "jax_compilation_cache_dir"
ENABLED = "jax_enable_compilation_cache"
MAX_SIZE = "jax_compilation_cache_max_size"
REMOVES_POINTERS = "jax_remove_custom_partitioning_ptr_from_cache_key"
TIME_THRESHOLD = "jax_persistent_cache_min_compile_time_secs"
SIZE_THRESHOLD = "jax_persistent_cache_min_entry_size_bytes"

_DEFINED_LATER = ("jax_pallas_", "jax_mosaic_", "jax2tf_")
"""How the options begin that exist only once a part of JAX has been imported."""

PUBLIC_MODULE = "jax.experimental.compilation_cache.compilation_cache"


def setting(name: str, default: Any = None) -> Any:
    return getattr(sys.modules["jax"].config, name, default)


def set_setting(name: str, value: Any) -> None:
    sys.modules["jax"].config.update(name, value)


def set_from_file(name: str, value: object) -> None:
    """Set an option of [config]. JAX would take the string "false" for true, so text is read as its variable is."""
    known = sys.modules["jax"].config.values
    if name not in known and not name.startswith(_DEFINED_LATER):
        raise unknown_key(name, known)
    try:
        if isinstance(known.get(name), bool) and not isinstance(value, bool):
            value = TRUTH[str(value).lower()]
        elif type(known.get(name)) in (int, float) and isinstance(value, str):
            value = type(known[name])(value)
        if name in known:
            set_setting(name, value)
    except KeyError:
        raise JaxCacheError(f"{name}: must be true or false, not {value!r}.") from None
    except (TypeError, ValueError) as error:
        raise JaxCacheError(f"{name}: {str(error).rstrip('.')}.") from None
    os.environ[name.upper()] = as_variable(value)  # For children, and for an option that is yet to be defined.


def uses_pgle() -> bool:
    return bool(setting("jax_enable_pgle") or setting("jax_compilation_cache_expect_pgle"))


def rank() -> int:
    # The public function would start the default backend, which a program that only compiles may not want.
    return int(sys.modules["jax"].process_index() if names.RANK.problem else names.RANK.get())


def get_backend(platform: str | None = None) -> Any:
    return sys.modules["jax"].local_devices(backend=platform)[0].client


def around_first_backend(block: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
    """Run `block` around the making of the first backend. Call this only in a worker.

    Starting the backend ourselves would come before the user's module has set it up.
    """
    if names.BACKENDS.problem:
        return
    original, has_started = names.BACKENDS.get(), False

    def backends() -> Any:
        nonlocal has_started
        with contextlib.nullcontext() if has_started else block():
            made, has_started = original(), True
            return made

    names.BACKENDS.set(backends)


def open_stock_cache(path: str) -> Any:
    return names.call(names.OPEN, unwrapped=True, path=path)[0]


def path_of(stock_cache: Any) -> Any:
    """The cache's directory, as etils or pathlib has it."""
    return stock_cache._path


def _is_stock(cache: object) -> bool:
    return type(cache).__module__.startswith("jax._src.")


class CacheSlot:
    """Puts our cache object where JAX holds its own.

    Ours stays the same whatever the directory, since JAX's test cases fail a test in which it changes.
    """

    def __init__(self, get: Callable[[str], bytes | None], put: Callable[[str, bytes], None]) -> None:
        self._methods: dict[str, Callable[..., Any]] = {"get": get, "put": put}

    @functools.cached_property
    def ours(self) -> Any:
        members = {
            **{name: staticmethod(method) for name, method in self._methods.items()},
            "_path": property(lambda _: pathlib.Path(setting(DIRECTORY) or "")),
            "__module__": "jaxcache",
        }
        bases = () if names.INTERFACE.problem else (names.INTERFACE.get(),)
        return types.new_class("HookedCache", bases, exec_body=lambda namespace: namespace.update(members))()

    def holds_ours(self) -> bool:
        """Whether JAX holds our object, with nothing around it."""
        return not names.SLOT.problem and names.SLOT.get() is self.ours

    def as_configured(self) -> Any:
        if setting(CHECKS_CONTENTS) and not names.VERIFIER.problem:
            return names.call(names.VERIFIER, base_cache=self.ours)
        return self.ours

    def occupy(self) -> None:
        """Take the place of a cache that JAX made, or would make. One that the program put there stays."""
        self._replace(lambda held: held is None or _is_stock(held), self.as_configured())

    def reconsider(self, *, is_opener_ours: bool) -> None:
        """Choose the object again at the first request, when JAX would make its own from that moment's settings."""
        wanted = self.as_configured() if is_opener_ours else None
        if wanted is not self.ours and not slot_problem():
            self._replace(lambda held: held is self.ours, wanted)

    def vacate(self) -> None:
        self._replace(lambda held: held is self.ours or _is_stock(held), None)

    def _replace(self, is_replaceable: Callable[[object], bool], cache: object) -> None:
        if slot_problem():
            # JAX then asks `get_file_cache` again. It also fires an event a second time, so this is the second choice.
            with contextlib.suppress(ImportError, AttributeError):
                importlib.import_module(PUBLIC_MODULE).reset_cache()
            return
        with contextlib.nullcontext() if names.SLOT_LOCK.problem else names.SLOT_LOCK.get():
            if is_replaceable(names.SLOT.get()):
                names.SLOT.set(cache)
                names.IS_OPENED.set(cache is not None)
