"""What the tasks share: setting JAX up as the command asks, and saying what went wrong."""

from __future__ import annotations

import gc
import importlib
import sys
from types import ModuleType

from ...errors import JaxCacheError
from ...hooks.jax.state import set_setting
from ..protocol import Settings


class SettingError(JaxCacheError):
    pass


def import_jax() -> ModuleType:
    """Collecting among JAX's modules, as they load and again at exit, would take a quarter of a short task's time."""
    if "jax" in sys.modules or not gc.isenabled():
        return importlib.import_module("jax")
    gc.disable()
    try:
        return importlib.import_module("jax")
    finally:
        gc.freeze()  # Before the user's code is imported, so its objects are still finalised.
        gc.enable()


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
