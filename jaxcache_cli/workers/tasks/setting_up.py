"""What the tasks share: setting JAX up as the command asks, and saying what went wrong."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from ...errors import JaxCacheError
from ...hooks.jax.state import around_first_backend, set_setting
from ..protocol import Settings, Starting


class SettingError(JaxCacheError):
    pass


listeners: list[Callable[[Starting], object]] = []


@contextlib.contextmanager
def _starting_backend() -> Iterator[None]:
    for listener in listeners:
        listener({"kind": "starting-backend"})
    try:
        yield
    finally:
        for listener in listeners:
            listener({"kind": "started-backend"})


@functools.cache
def import_jax() -> ModuleType:
    """Collecting among JAX's modules, as they load and again at exit, would take a quarter of a short task's time."""
    is_pausing = "jax" not in sys.modules and gc.isenabled()
    try:
        if is_pausing:
            gc.disable()
        jax = importlib.import_module("jax")
    finally:
        if is_pausing:
            gc.freeze()  # Before the user's code is imported, so its objects are still finalised.
            gc.enable()
    around_first_backend(_starting_backend)
    return jax


def apply_config(config: Settings) -> None:
    import_jax()
    for name, value in config.items():
        try:
            set_setting(name, value)
        except (AttributeError, TypeError, ValueError) as error:
            raise SettingError(f"[config], {name}: {error}") from None


def describe_error(error: BaseException) -> str:
    text = " ".join(str(error).strip().split("\n")[:2])[:400]
    return text if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {text}"
