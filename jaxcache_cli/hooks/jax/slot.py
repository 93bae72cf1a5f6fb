"""The one cache object that JAX holds, and how ours gets there."""

from __future__ import annotations

import contextlib
import functools
import importlib
import pathlib
import types
from collections.abc import Callable
from typing import Any

from . import capabilities, names, state

PUBLIC_MODULE = "jax.experimental.compilation_cache.compilation_cache"


def open_stock_cache(path: str) -> Any:
    return names.call(names.OPEN, unwrapped=True, path=path)[0]


def path_of(stock_cache: Any) -> Any:
    """As etils or pathlib has it."""
    return stock_cache._path


def _is_stock(cache: object) -> bool:
    return type(cache).__module__.startswith("jax._src.")


class CacheSlot:
    """Our object stays the same whatever the directory, since JAX's test cases fail a test in which it changes."""

    def __init__(self, get: Callable[[str], bytes | None], put: Callable[[str, bytes], None]) -> None:
        self._methods: dict[str, Callable[..., Any]] = {"get": get, "put": put}

    @functools.cached_property
    def ours(self) -> Any:
        members = {
            **{name: staticmethod(method) for name, method in self._methods.items()},
            "_path": property(lambda _: pathlib.Path(state.setting(state.DIRECTORY) or "")),
            "__module__": "jaxcache",
        }
        bases = () if names.INTERFACE.problem else (names.INTERFACE.get(),)
        return types.new_class("HookedCache", bases, exec_body=lambda namespace: namespace.update(members))()

    def holds_ours(self) -> bool:
        """With nothing around it."""
        return not names.SLOT.problem and names.SLOT.get() is self.ours

    def as_configured(self) -> Any:
        if state.setting(state.CHECKS_CONTENTS) and not names.VERIFIER.problem:
            return names.call(names.VERIFIER, base_cache=self.ours)
        return self.ours

    def occupy(self) -> None:
        """Take the place of a cache that JAX made, or would make. One that the program put there stays."""
        self._replace(lambda held: held is None or _is_stock(held), self.as_configured())

    def reconsider(self, *, is_opener_ours: bool) -> None:
        """At the first request, which is when JAX would make its cache from the settings of that moment."""
        wanted = self.as_configured() if is_opener_ours else None
        if wanted is not self.ours and not capabilities.slot_problem():
            self._replace(lambda held: held is self.ours, wanted)

    def vacate(self) -> None:
        self._replace(lambda held: held is self.ours or _is_stock(held), None)

    def _replace(self, is_replaceable: Callable[[object], bool], cache: object) -> None:
        if capabilities.slot_problem():
            # JAX then asks `get_file_cache` again. It also fires an event a second time, so this is the second choice.
            with contextlib.suppress(ImportError, AttributeError):
                importlib.import_module(PUBLIC_MODULE).reset_cache()
            return
        with contextlib.nullcontext() if names.SLOT_LOCK.problem else names.SLOT_LOCK.get():
            if is_replaceable(names.SLOT.get()):
                names.SLOT.set(cache)
                names.IS_OPENED.set(cache is not None)
