"""`config`: each setting's value, and where it comes from."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from ..configuration import NAMES, Configuration
from ..keys.masking import masked_by_name
from ..settings import Location


@dataclass(frozen=True)
class ShownSetting:
    name: str
    value: Any
    origin: str


def _line(section: str, name: str, variable: str, value: object, path: str) -> ShownSetting:
    value, origin = (os.environ[variable], variable) if variable in os.environ else (value, path)
    return ShownSetting(f"{section}.{name}", masked_by_name(name, value) if section == "env" else value, origin)


def list_settings(configuration: Configuration, location: Location) -> list[ShownSetting]:
    path = configuration.file.get("path", "")
    return [
        ShownSetting("dir", location.place, location.origin),
        *(ShownSetting(name, *configuration.setting(name)) for name in NAMES),
        *(_line("env", name, name, text, path) for name, text in configuration.env.items()),
        *(_line("config", name, name.upper(), value, path) for name, value in configuration.config.items()),
    ]
