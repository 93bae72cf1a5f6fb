"""Finds and reads a project's settings: `[tool.jaxcache]` in pyproject.toml, or the top of jaxcache.toml."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypedDict, cast

from .errors import JaxCacheError, from_os_error
from .settings import DIRECTORY_VARIABLE, JAX_MAX_SIZE_VARIABLE, direct_patterns, locate, remote_at, size_limit
from .units import parse_size
from .words import listing

OWN_FILE, SHARED_FILE = "jaxcache.toml", "pyproject.toml"
ITEMS = ("function", "exported", "command")
"""What jaxcache.toml may hold beside settings, for `warm`."""

# Most projects have no settings, and a fault in their pyproject.toml is none of our business.
_MAY_BE_OURS = re.compile(rb"""tool["']?\s*\.\s*["']?jax[-_]?cache|\[\s*tool\s*\]""", re.IGNORECASE)
_LISTED_KEYS = 12
_HINTS = {
    "\0": "NUL bytes, as UTF-16 does. Save it as UTF-8",
    "\xa0": "a no-break space, as pasted text often does",
    "\u201c": "curly quotes, as pasted text often does",
    "```": "a Markdown fence, as pasted text often does",
}


class SettingsFile(TypedDict, total=False):
    """What a file sets, once it has been checked. It is JSON, so that a process can hand it to its children."""

    path: str
    dir: tuple[str, str]
    """As JAX is to be given it, and where that is."""
    max_size: int
    """-1 is no cap."""
    remote: str
    read_only: bool
    load_ahead: bool
    direct: list[str]
    env: dict[str, str]
    config: dict[str, Any]


class FoundSettings(NamedTuple):
    file: SettingsFile
    """Empty if there is none. It lacks the keys that are mistaken."""
    mistakes: tuple[str, ...] = ()
    """They stop a command, but not a program."""
    warnings: tuple[str, ...] = ()


def read_toml(path: str) -> dict[str, Any]:
    if sys.version_info < (3, 11):
        raise JaxCacheError(f"Python 3.10 cannot read {path}. Start the program with `jaxcache run -- CMD`.")
    import tomllib

    try:
        with open(path, encoding="utf-8-sig") as file:
            return tomllib.loads(text := file.read())
    except OSError as error:
        raise from_os_error(error, f"read {path}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise JaxCacheError(f"{path} is not UTF-8 at line {line}. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        hint = next((f" It holds {what}." for mark, what in _HINTS.items() if mark in text), "")
        raise JaxCacheError(f"{path} is not valid TOML: {error}.{hint}") from None


def unknown_key(name: str, known: Collection[str]) -> JaxCacheError:
    import difflib

    near = difflib.get_close_matches(name.lower(), known, 1) or [each for each in known if each in name.lower()]
    advice = f"Did you mean {near[0]}?" if near else f"Use {listing(list(known), ', ', _LISTED_KEYS)}."
    return JaxCacheError(f"{name}: unknown key. {advice}")


def check_encodable(field: str, text: str) -> None:
    """Raise unless it can go into a child's environment or arguments."""
    try:
        os.fsencode(text)
    except UnicodeEncodeError as error:
        raise JaxCacheError(
            f"{field}: this locale is {error.encoding}, and cannot pass U+{ord(text[error.start]):04X} to a program. "
            "Set LC_ALL=C.UTF-8."
        ) from None


def as_variable(value: object) -> str:
    """A TOML value as the text of an environment variable."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _wrong_type(wanted: str, value: object) -> JaxCacheError:
    return JaxCacheError(f"must be {wanted}, not {as_variable(value) if isinstance(value, bool) else repr(value)}.")


def _place(value: object, folder: str) -> str:
    if not isinstance(value, str):
        raise _wrong_type("a string", value)
    check_encodable("the path", value)
    if variable := re.search(r"\$\{?\w+\}?", value):
        raise JaxCacheError(f"{variable[0]} is not expanded here. Write ~ for your home, or set a variable instead.")
    location = locate(value, "this file")
    return location.place if location.is_url else os.path.normpath(os.path.join(folder, location.spelled))


def _size(value: object, _: str) -> int | None:
    if isinstance(value, bool) or not isinstance(value, (str, int, float)):
        raise _wrong_type('a size like "5G"', value)
    limit = size_limit(value)
    return -1 if limit is None else parse_size(value if isinstance(value, str) else str(limit), refuse_small_bare=True)


def _switch(value: object, _: str) -> bool:
    if not isinstance(value, bool):
        raise _wrong_type("true or false", value)
    return value


def _patterns(value: object, _: str) -> list[str]:
    if not isinstance(value, (str, list)) or not all(isinstance(each, str) for each in value):
        raise _wrong_type('an array of names, like ["train_step"]', value)
    return list(direct_patterns(value))


def _table(value: object, _: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise _wrong_type("a table", value)
    return dict(value)


_READERS: dict[str, Callable[[object, str], object]] = {
    "dir": lambda value, folder: (place := _place(value, folder), place),
    "max_size": _size,
    "remote": lambda value, folder: remote_at(_place(value, folder)),
    "read_only": _switch,
    "load_ahead": _switch,
    "direct": _patterns,
    "env": _table,
    "config": _table,
}


def _check_not_misplaced(section: str, name: str) -> None:
    if name in _READERS:
        raise JaxCacheError(f"{section}, {name}: this is a setting of its own. Move it above that heading.")


def _add_variable(file: dict[str, Any], section: str, name: str, value: object) -> None:
    """Add a line of [env] or [config]. JAX's own names for the directory and the cap count as ours."""
    field, folder = f"[{section}], {name}", os.path.dirname(file["path"])
    _check_not_misplaced(f"[{section}]", name)
    if not re.fullmatch(r"\w+", name) or not isinstance(value, (str, int, float)) or "\0" in str(value):
        raise JaxCacheError(f"{field}: must be a plain name with a string, a number or a boolean.")
    check_encodable(field, f"{name}={value}")
    try:
        if name.upper() == DIRECTORY_VARIABLE and value:
            # It keeps its spelling, which some releases hash.
            file.setdefault("dir", (locate(str(value), "this file").spelled, _place(str(value), folder)))
        elif name.upper() == JAX_MAX_SIZE_VARIABLE:
            file.setdefault("max_size", -1 if (limit := size_limit(str(value))) is None else limit)
        elif name.upper() != DIRECTORY_VARIABLE:
            file[section][name] = as_variable(value) if section == "env" else value
    except JaxCacheError as error:
        raise JaxCacheError(f"{field}: {error}") from None


def check_settings(path: str, table: dict[str, Any], others: Collection[str] = ()) -> FoundSettings:
    """The settings in a table of that file. `others` are the keys beside them that are no mistakes."""
    file: dict[str, Any] = {"path": os.path.abspath(path)}
    mistakes: list[str] = []

    @contextlib.contextmanager
    def noting(field: str = "") -> Iterator[None]:
        try:
            yield
        except JaxCacheError as error:
            mistakes.append(f"{path}: {field}{error}")

    for name, value in table.items():
        with noting(f"{name}: " * (name in _READERS)):
            if name in _READERS:
                file[name] = _READERS[name](value, os.path.dirname(file["path"]))
            elif name == "tool" and others:
                raise JaxCacheError(f"only {SHARED_FILE} has the heading [tool.jaxcache]. Here, leave it out.")
            elif name in ITEMS and not others:
                raise JaxCacheError(f"{name}: items to warm go in {OWN_FILE}.")
            elif name not in others:
                raise unknown_key(name, [*_READERS, *others])
            for item in value if name in others and isinstance(value, list) else ():
                for key in item if isinstance(item, dict) else ():
                    _check_not_misplaced(f"[[{name}]]", key)
    for section in file.keys() & {"env", "config"}:
        lines, file[section] = file[section], {}
        for name, value in lines.items():
            with noting():
                _add_variable(file, section, name, value)
    return FoundSettings(cast(SettingsFile, file), tuple(sorted(mistakes)))


def _settings_in(path: str) -> FoundSettings | None:
    """None if the file has no settings, and no mistake that may be meant as one."""
    try:
        if not os.path.isfile(path):
            return None
        if os.path.basename(path) == OWN_FILE:
            found = check_settings(path, read_toml(path), ITEMS)
            return found if found.mistakes or len(found.file) > 1 else None
        with open(path, "rb") as file:
            if not _MAY_BE_OURS.search(file.read().replace(b"\0", b"")):
                return None
        tools = read_toml(path).get("tool")
        for name, table in tools.items() if isinstance(tools, dict) else ():
            if re.fullmatch(r"jax[-_]?cache([-_]cli)?", name.lower()):
                if name != "jaxcache" or not isinstance(table, dict):
                    raise JaxCacheError(f"{path}: tool.{name}: write it as the heading [tool.jaxcache].")
                return check_settings(path, table)
    except JaxCacheError as error:
        return FoundSettings({"path": path}, (str(error),))
    except OSError:  # Whether it has any is unknown, and most do not.
        pass
    return None


def folders_upward(start: str | None = None) -> Iterator[str]:
    """A folder, by default the working directory, and those above it. There are none if that has been removed."""
    with contextlib.suppress(OSError):
        yield (folder := start or os.getcwd())
        while folder != (folder := os.path.dirname(folder)):
            yield folder


def distrust(path: str, start: str | None = None) -> str | None:
    """Why a file that was found above the working directory is not obeyed. Anybody may put one in /tmp."""
    with contextlib.suppress(OSError):
        if os.path.dirname(path) == (start or os.getcwd()) or {os.lstat(path).st_uid, os.stat(path).st_uid} == {
            os.geteuid()
        }:
            return None
    return f"{path} belongs to another user, so it is not obeyed. If you trust it, start from its folder."


def find_settings(start: str | None = None) -> FoundSettings:
    """Those of the nearest file that has any, at or above a folder that is by default the working directory."""
    for folder in folders_upward(start):
        own, shared = (_settings_in(os.path.join(folder, name)) for name in (OWN_FILE, SHARED_FILE))
        if not (found := own or shared):
            continue
        if warning := distrust(found.file["path"], start):
            return FoundSettings({}, (), (warning,))
        if own and shared and (hidden := [name for name in shared.file if name not in own.file]):
            advice = (
                f"{own.file['path']} has settings, so {SHARED_FILE}'s {', '.join(hidden)} went unread. Keep one file."
            )
            return own._replace(warnings=(advice,))
        return found
    return FoundSettings({})
