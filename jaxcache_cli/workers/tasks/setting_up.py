"""What the tasks share: setting JAX up as the command asks, and saying what went wrong."""

from __future__ import annotations

import importlib

from ...errors import JaxCacheError
from ...hooks.jax.state import set_setting
from ..protocol import Settings


class SettingError(JaxCacheError):
    pass


def apply_config(config: Settings) -> None:
    importlib.import_module("jax")
    for name, value in config.items():
        try:
            set_setting(name, value)
        except (AttributeError, TypeError, ValueError) as error:
            raise SettingError(f"[config], {name}: {error}") from None


def describe_error(error: BaseException) -> str:
    text = " ".join(str(error).strip().split("\n")[:2])[:400]
    return text if isinstance(error, JaxCacheError) else f"{type(error).__name__}: {text}"
