"""Sees a trace reach outside Python's objects: files, the environment, logs and warnings."""

from __future__ import annotations

import functools
import logging
import os
import sys
import warnings
from collections.abc import Callable
from sys import _getframe
from types import BuiltinFunctionType, CodeType, FrameType
from typing import Any

from ...jax.direct import origins
from ...jax.direct.call import is_beside_the_trace
from .. import allowed, libraries
from ..fingerprint.code import with_inner
from ..manifest import Fact, Kind
from . import stack
from .findings import Findings, is_pardoned

_LOOKS: dict[str, Kind] = {"open": "file", "os.listdir": "folder"}
_EFFECTS = ("os.", "ctypes.", "socket.", "subprocess.", "shutil.", "_thread.", "time.")
"""How the names of audit events begin."""
_HARMLESS = frozenset({"dup", "fspath", "listdir", "_path_normpath", "_path_splitroot_ex"})
_ASKING_ONLY_THE_TYPE = frozenset(
    {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink", "realpath", "_joinrealpath"}
)

_watch: OutsideWatch | None = None


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    is_of_note = _watch and (event in ("open", "exec", "import") or event.startswith(_EFFECTS))
    if is_of_note and (watch := _watch) and watch.findings.is_here():
        watch.findings.guarded(watch.audited, event, arguments, _getframe(1))


@functools.cache
def _add_audit_hook() -> None:
    """Python has no way to take one off."""
    sys.addaudithook(_audit)


def _is_for_watched(frame: FrameType | None) -> bool:
    asker = stack.asker(frame)
    return asker is not None and stack.origin_of(asker) in origins.WATCHED and not is_pardoned(asker, libraries.FILES)


def _is_data_for_jax(path: object, frame: FrameType) -> bool:
    """For its own ends, JAX opens only source files."""
    asker = stack.asker(frame)
    return asker is not None and stack.origin_of(asker) == "jax" and not str(path).endswith((".py", ">"))


class OutsideWatch:
    def __init__(self, findings: Findings) -> None:
        self.findings, self._filters = findings, warnings.filters

    def start(self) -> None:
        global _watch
        _add_audit_hook()
        _watch = self

    def stop(self) -> None:
        global _watch
        _watch = None

    def probes(self) -> dict[CodeType, Callable[[FrameType], object]]:
        environ: Any = type(os.environ)
        refused = {
            environ.__iter__: "it reads the whole environment",
            environ.__len__: "it reads the whole environment",
            environ.__repr__: "it reads the whole environment",
            environ.__setitem__: "it sets an environment variable",
            environ.__delitem__: "it sets an environment variable",
            logging.Logger._log: "it logs",
            logging.Logger.handle: "it logs",
        }
        configuring = logging.Logger.addHandler, logging.Logger.removeHandler
        return {
            sys.modules["jax"].config.update.__code__: self._configuring,
            **{each.__code__: functools.partial(self._set_up, "it changes a logger") for each in configuring},
            **{function.__code__: functools.partial(self._refuse, reason) for function, reason in refused.items()},
            environ.__getitem__.__code__: self._variable,
            logging.Logger.isEnabledFor.__code__: self._logger,
            logging.Logger.getEffectiveLevel.__code__: self._logger,
            logging.Logger.hasHandlers.__code__: self._logger,
            logging.getLogger.__code__: self._logger,
            warnings.simplefilter.__code__: self._filtering,
            warnings.filterwarnings.__code__: self._filtering,
            vars(warnings)["_showwarnmsg"].__code__: self._warning,
        }

    def _refuse(self, reason: str, frame: FrameType) -> None:
        if _is_for_watched(frame):
            self.findings.refuse(reason, frame)

    def _warning(self, frame: FrameType) -> None:
        """JAX's own too, which a hit would hide."""
        self.findings.refuse(f"it warns ({frame.f_locals['msg'].category.__name__})", frame)

    def _filtering(self, frame: FrameType) -> None:
        """`catch_warnings` gives it a copy to change."""
        if vars(warnings)["filters"] is self._filters:
            self._set_up("it changes the filters of warnings", frame)

    def _configuring(self, frame: FrameType) -> None:
        if frame.f_back:
            self._set_up("it changes a setting of JAX's", frame.f_back)

    def _set_up(self, reason: str, frame: FrameType) -> None:
        """A module may do this when it is imported, which a hit repeats."""
        if all(code.co_name != "<module>" for code in stack.codes_between(frame, self.findings.outer)):
            self._refuse(reason, frame)

    def _variable(self, frame: FrameType) -> None:
        if isinstance(name := frame.f_locals["key"], str | bytes):
            self.findings.note(Fact("variable", os.fsdecode(name)), frame)

    def _logger(self, frame: FrameType) -> None:
        given = frame.f_locals
        if _is_for_watched(frame):
            name = given["self"].name if "self" in given else given["name"]
            self.findings.note(Fact("logger", name or "root"), frame)

    def audited(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "exec":
            self.findings.born |= {id(code): code for code in with_inner(arguments[0])}
        elif event == "import":
            is_native = arguments[1] and origins.of_file(arguments[1]) in origins.WATCHED
            if is_native and not any(map(is_beside_the_trace, stack.codes_between(frame, self.findings.outer))):
                self.findings.refuse(f"it imports {arguments[0]}, which is native code", self.findings.outer)
        elif not (_is_for_watched(frame) or (event == "open" and _is_data_for_jax(arguments[0], frame))):
            return
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.findings.refuse("it writes a file", frame)
        elif event in _LOOKS and not isinstance(arguments[0], int):
            self.findings.note(Fact(_LOOKS[event], os.fsdecode(arguments[0] or ".")), frame)
        else:
            self.findings.refuse(allowed.not_pure(event), frame)

    def substitute(self, name: str, value: Any, frame: FrameType) -> Any:
        """Some functions of `os` raise no audit event."""
        if type(value) is not BuiltinFunctionType or name in _HARMLESS or not _is_for_watched(frame):
            return None
        if name in ("stat", "lstat"):
            return functools.partial(self._stat, value)
        if name == "getcwd":
            self.findings.note(Fact("cwd", ""), frame)
            return value
        if stack.origin_of(frame) not in origins.WATCHED:  # The walk judges what the program reads itself.
            self.findings.refuse(allowed.not_pure(f"os.{name}"), frame)
        return None

    def _stat(self, stat: Callable[..., Any], path: Any, **options: Any) -> Any:
        if self.findings.is_here():
            self.findings.guarded(self._note_stat, path, _getframe(1))
        return stat(path, **options)

    def _note_stat(self, path: Any, frame: FrameType) -> None:
        callers = (each for each in (frame, frame.f_back) if each and stack.origin_of(each) == "python")
        is_for_type = any(each.f_code.co_name in _ASKING_ONLY_THE_TYPE for each in callers)
        self.findings.note(Fact("file-type" if is_for_type else "status", os.fsdecode(path)), frame)
