"""Resolves each setting: an option wins over a variable, that over the project's file, and that over the default."""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

from . import settings
from .projects import Project
from .settings import FROM_DEFAULT, Location
from .settings_file import SettingsFile, as_variable


class Setting(NamedTuple):
    value: Any
    origin: str
    """An option, a variable, a file's path, or the default."""


class Limit(NamedTuple):
    """A cap."""

    size: int
    project: Project | None = None
    """Set if it counts and evicts only the entries that this project alone has used."""


_VARIABLES: dict[str, tuple[str, Callable[[str], object], object]] = {
    "max_size": (settings.JAX_MAX_SIZE_VARIABLE, settings.parse_size_variable, None),
    "remote": (settings.REMOTE_VARIABLE, settings.remote_at, None),
    "read_only": (settings.READ_ONLY_VARIABLE, lambda text: settings.switch(settings.READ_ONLY_VARIABLE, text), False),
    "load_ahead": (
        settings.LOAD_AHEAD_VARIABLE,
        lambda text: settings.switch(settings.LOAD_AHEAD_VARIABLE, text),
        True,
    ),
    "direct": (settings.DIRECT_VARIABLE, settings.direct_patterns, ()),
}
"""Each setting but `dir`, with its variable, the way to read that, and its default."""
NAMES = tuple(_VARIABLES)
_OFF_WHEN_EMPTY = ("remote", "direct")


class Configuration:
    """The settings, given a project's file. Variables are read when they are asked for."""

    def __init__(self, file: SettingsFile) -> None:
        self.file = file
        self.env, self.config = file.get("env", {}), file.get("config", {})

    def setting(self, name: str) -> Setting:
        """A setting that no option has given."""
        variable, read, default = _VARIABLES[name]
        for variables, origin in ((os.environ, variable), (self.env, self.file.get("path", ""))):
            if variable in variables and (variables[variable].strip() or name in _OFF_WHEN_EMPTY):
                return Setting(read(variables[variable]), origin)
        if (value := self.file.get(name)) is not None:
            return Setting(None if value == -1 else value, self.file["path"])
        return Setting(default, FROM_DEFAULT)

    def location(self, given: str | os.PathLike[str] | None = None, origin: str = "--dir") -> Location:
        if given is not None:
            return settings.locate(given, origin)
        if text := os.environ.get(settings.DIRECTORY_VARIABLE):
            return settings.locate(text, settings.DIRECTORY_VARIABLE)
        if "dir" in self.file:
            spelled, place = self.file["dir"]
            return settings.locate(place, self.file["path"])._replace(spelled=spelled)
        return settings.locate(settings.default_place(), FROM_DEFAULT)

    def remote(self, given: str | os.PathLike[str] | None = None) -> str | None:
        remote: str | None = self.setting("remote").value if given is None else settings.remote_at(given)
        return remote

    @property
    def read_only(self) -> bool:
        return bool(self.setting("read_only").value)

    @property
    def load_ahead(self) -> bool:
        return bool(self.setting("load_ahead").value)

    def direct(self, given: Iterable[str] = ()) -> tuple[str, ...]:
        """The patterns for direct mode. Those that are given add to the variable's, and replace the file's."""
        asked = self.direct_asked(given)
        return asked or tuple(self.setting("direct").value)

    def direct_asked(self, given: Iterable[str] = ()) -> tuple[str, ...]:
        """Those that are meant for this very program. A file's are for all of a project's, so they need not match."""
        return settings.direct_patterns([*given, os.environ.get(settings.DIRECT_VARIABLE, "")])

    def is_own_directory(self, place: str) -> bool:
        return "dir" in self.file and settings.locate(self.file["dir"][1]).place == place

    def limit(self, place: str, project: Project | None) -> Limit | None:
        """The cap on the cache at `place`, for a program of this project.

        A file may cap the whole of a directory that it names. In any other, it answers only for the projects under it.
        """
        size, origin = self.setting("max_size")
        if size is None or origin == settings.JAX_MAX_SIZE_VARIABLE or self.is_own_directory(place):
            return None if size is None else Limit(size)
        folder = os.path.realpath(os.path.dirname(origin))
        return Limit(size, project) if project and os.path.commonpath([folder, project.path]) == folder else None

    def variables(self) -> dict[str, str]:
        """All that the file would set. JAX reads each setting's default from the variable of the same name."""
        return self.env | {name.upper(): as_variable(value) for name, value in self.config.items()}

    def unset_config(self, ignoring: Container[str] = ()) -> dict[str, Any]:
        """The part of [config] that no variable overrides."""
        given = {name for name in os.environ if os.environ[name] != self.env.get(name) and name not in ignoring}
        return {name: value for name, value in self.config.items() if name.upper() not in given}

    def describe_overrides(self) -> str | None:
        """Say which variables have won over the file with another value. The values may be secrets."""
        wanted = self.env | {name.upper(): value for name, value in self.config.items()}
        names = [name for name, value in wanted.items() if _differs(os.environ.get(name), value)]
        if not names:
            return None
        verb = "is set already, and differs" if len(names) == 1 else "are set already, and differ"
        return f"{', '.join(names)} {verb} from {self.file['path']}. What is set wins."


def _differs(text: str | None, value: object) -> bool:
    """A program may well have added a flag of its own to the file's, which is no difference."""
    if text is None:
        return False
    if (wanted := str(value)).startswith("--"):
        return f" {wanted} " not in f" {text} "
    return settings.TRUTH.get(text.lower(), text) != settings.TRUTH.get(wanted.lower(), wanted)
