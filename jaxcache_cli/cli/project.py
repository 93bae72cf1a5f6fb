"""The project's settings and the cache's location, as one command has them. It does without Typer, for `run`."""

from __future__ import annotations

import contextlib
import functools
import os

from ..configuration import Configuration
from ..errors import JaxCacheError
from ..settings import Location
from ..settings_file import SettingsFile, find_settings, folders_upward
from . import output


@functools.cache
def configuration(start: str | None = None) -> Configuration:
    file, mistakes, warnings = find_settings(start)
    if mistakes:
        raise JaxCacheError(" ".join(mistakes))
    for warning in warnings:
        output.note(f"jaxcache: warning: {warning}")
    return Configuration(file)


def with_spec(spec: SettingsFile) -> Configuration:
    """The settings, under a spec's own. The project is the spec's or, if that has no settings, the caller's."""
    file, folder = configuration().file, os.path.realpath(os.path.dirname(spec["path"]))
    if folder not in folders_upward() and (theirs := configuration(folder).file).get("path") != spec["path"]:
        file = theirs or file
    if len(spec) == 1:
        return Configuration(file)
    merged = file | spec
    merged["env"] = file.get("env", {}) | spec.get("env", {})
    merged["config"] = file.get("config", {}) | spec.get("config", {})
    return Configuration(merged)


def adopt_variables(chosen: Configuration | None = None) -> None:
    """Set [env] for the workers and the remote's client. A command that only looks does not."""
    for name, text in (chosen or configuration()).env.items():
        os.environ.setdefault(name, text)


def locate_cache(given: str | None, chosen: Configuration | None = None) -> Location:
    location = (chosen or configuration()).location(given)
    refer_to(location.place)
    return location


def refer_to(place: str | None) -> None:
    """Have the commands that messages advise name this cache, unless they would find it by themselves."""
    with contextlib.suppress(JaxCacheError):
        output.refer_to(None if place == configuration().location().place else place)
