"""What a manifest's facts about the world outside Python's objects come to now."""

from __future__ import annotations

import hashlib
import logging
import os
import stat
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from ...jax.direct import origins
from ...jax.direct.support import RefusalError
from ..manifest import Fact
from .packages import releases_of

_MAX_FILE_BYTES = 2 << 30


def _contents(path: str) -> object:
    found = os.stat(path)
    if stat.S_ISDIR(found.st_mode):
        return None
    if not stat.S_ISREG(found.st_mode) or found.st_size > _MAX_FILE_BYTES:
        raise RefusalError(f"it reads {path}, which is not a plain file of under 2 GiB")
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _status(path: str) -> object:
    return [(*found[:7], found.st_mtime_ns, found.st_ctime_ns) for found in (os.lstat(path), os.stat(path))]


def _file_type(path: str) -> object:
    return stat.S_IFMT(os.lstat(path).st_mode), os.path.exists(path) and stat.S_IFMT(os.stat(path).st_mode)


def find_module(name: str) -> ModuleSpec | None:
    """Unlike `importlib.util.find_spec`, it imports no parent."""
    path: Any = None
    if parent := name.rpartition(".")[0]:
        loaded = origins.module_named(parent)
        path = loaded.get("__path__") if loaded else getattr(find_module(parent), "submodule_search_locations", None)
        if path is None:
            return None
    return next(filter(None, (finder.find_spec(name, path) for finder in sys.meta_path)), None)


def _source(name: str) -> object:
    if sys.modules.get(name, True) is None or (spec := find_module(name)) is None:
        return "absent"
    if not (spec.has_location and spec.origin) or origins.of_file(spec.origin) == "python":
        return "present"
    package = origins.package_of(spec.origin)
    return _contents(spec.origin) if spec.origin.endswith(".py") or not package else None, package and releases_of(
        *package
    )


def _level(name: str) -> object:
    """Asking for the logger would make it."""
    known, nearest = logging.root.manager.loggerDict, name
    while nearest and not isinstance(known.get(nearest), logging.Logger):
        nearest = nearest.rpartition(".")[0]
    logger = logging.getLogger(nearest)
    if nearest != name and name != "root":
        logger = logging.Logger(name)
        logger.parent = logging.getLogger(nearest)
    return describe_logger(logger)


def describe_logger(logger: logging.Logger) -> tuple[object, ...]:
    """A record that gets past its level is refused, so of its handlers only what can be asked counts."""
    handlers = tuple((type(each).__qualname__, each.level) for each in logger.handlers)
    levels = logger.level, logger.getEffectiveLevel(), logger.disabled, logger.manager.disable
    return *levels, logger.propagate, len(logger.filters), logger.hasHandlers(), handlers


_PROBES: dict[str, tuple[str, Callable[[str], object]]] = {
    "variable": ("the environment variable {}", os.environ.get),
    "file": ("the file {}", _contents),
    "status": ("the file {}", _status),
    "file-type": ("the file {}", _file_type),
    "folder": ("the folder {}", os.listdir),
    "cwd": ("the working directory", lambda _: os.getcwd()),
    "hash-seed": ("PYTHONHASHSEED", lambda _: hash("any string")),
    "logger": ("the level of the logger {}", _level),
    "import": ("the module {}", lambda name: sys.modules.get(name) is not None),
    "first-import": ("the module {}", _source),
}


def probe(fact: Fact) -> tuple[str, object]:
    """A label, and a token."""
    if fact.kind not in _PROBES:
        raise RefusalError("a later release of jaxcache recorded it")
    label, look = _PROBES[fact.kind]
    try:
        found = look(fact.subject)
    except OSError as error:
        found = ["error", error.errno]
    return label.format(fact.subject), found
