"""Sees a trace read modules, import, and reach files, environment variables, logs and warnings, however it does so.

For the length of the trace, each module has a class that reports its attributes. The import system makes new modules
with the class of `sys`, so those have it too.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable
from itertools import accumulate
from sys import _getframe
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ...clock import time
from ..capture.introspection import (
    is_plain_module,
    namespace_of,
    nested_code,
    owner_of_file,
    owner_of_frame,
    owner_of_module,
    owner_of_namespace,
)
from . import allowlist
from .allowlist import WATCHED
from .jax.jit_call import is_beside_the_trace
from .jax.patch_scan import FunctionEdits, is_inside_jax
from .shortcut import Fact, FactKind
from .watch_findings import TraceFindings, asking_frame, codes_between, is_for_watched
from .watch_output import OutputWatch

_get, _set, _delete = object.__getattribute__, ModuleType.__setattr__, ModuleType.__delattr__
_OURS = __name__.partition(".")[0] + "."
_LOOKS: dict[str, FactKind] = {"open": "file", "os.listdir": "folder"}
_EFFECTS = ("os.", "ctypes.", "socket.", "subprocess.", "shutil.", "_thread.", "time.")
"""How the names of audit events begin."""
_HARMLESS = frozenset({"dup", "fspath", "listdir", "_path_normpath", "_path_splitroot_ex"})
_ASKING_ONLY_THE_TYPE = frozenset(
    {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink", "realpath", "_joinrealpath"}
)

_SAMPLES = 30

_watch: EnvironmentWatch | None = None


class _OwnFallback:
    """Gives a module's own `__getattr__`, so that no frame of ours is below it and its warnings name their line."""

    def __get__(self, owner: ModuleType | None, kind: type) -> object:
        if owner is None:
            return self
        return namespace_of(owner).get("__getattr__") or functools.partial(ModuleType.__getattribute__, owner)


class module(ModuleType):
    """The class that each module has during a trace. It has this name because error messages show it."""

    __slots__ = ()
    __getattr__: Any = _OwnFallback()

    def __getattribute__(self, name: str) -> Any:
        # Native code on another thread may have no frame to ask for.
        if (watch := _watch) is None or not watch.findings.is_here():
            return _get(self, name)
        frame = _getframe(1)
        watch.findings.spent += watch.read_seconds
        if (id(self), name, id(frame.f_code)) in watch.settled:
            return _get(self, name)
        substitute = watch.findings.guarded(watch.read, self, name, frame)
        return substitute if substitute not in (None, True) else _get(self, name)

    def __setattr__(self, name: str, value: object) -> None:
        _note_change(self, name)
        _set(self, name, value)

    def __delattr__(self, name: str) -> None:
        _note_change(self, name)
        _delete(self, name)


def _note_change(changed: ModuleType, name: str) -> None:
    if (watch := _watch) and watch.findings.is_here():
        watch.findings.guarded(watch.changed, changed, name, _getframe(2))


def _set_class(old: type, new: type) -> None:
    for name, each in list(sys.modules.items()):
        if type(each) is old and not (new is module and (is_inside_jax(name) or name.startswith(_OURS))):
            _set(each, "__class__", new)


def _may_be_the_programs(name: str) -> bool:
    return owner_of_module(name.partition(".")[0]) in (None, "own")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in FunctionEdits.EVENTS and type(arguments[0]) is FunctionType:
        FunctionEdits.count = (FunctionEdits.count or 0) + 1
    if watch := _watch:
        watch.findings.spent += watch.audit_seconds
        if (event in ("open", "exec", "import") or event.startswith(_EFFECTS)) and watch.findings.is_here():
            watch.findings.guarded(watch.audited, event, arguments, _getframe(1))


@functools.cache
def _add_audit_hook() -> None:
    """Add the hook, once, since Python has no way to take one off."""
    sys.addaudithook(_audit)
    _audit.__defaults__ = None  # The count starts, unless another hook has kept ours out.


def _is_data_for_jax(path: object, frame: FrameType) -> bool:
    """Whether JAX opens this file for the program. For its own ends, it opens only source files."""
    asker = asking_frame(frame)
    return asker is not None and owner_of_frame(asker) == "jax" and not str(path).endswith((".py", ">"))


class EnvironmentWatch:
    def __init__(self, findings: TraceFindings, output: OutputWatch) -> None:
        self.findings, self._output, self._filters = findings, output, warnings.filters
        self.settled: dict[tuple[int, str, int], object] = {}
        """A module, a name, and code that reads it, of which there is no more to learn. It keeps those ids taken."""
        self._import = builtins.__import__
        self.audit_seconds = self.read_seconds = 0.0
        """What each audit event and each read of a module costs. They are too many and too short to time one by one."""

    def start(self) -> None:
        global _watch
        _add_audit_hook()
        builtins.__import__ = self._importing
        _set_class(ModuleType, module)
        _watch = self
        self.audit_seconds = self._cost_of(lambda: id(self))
        self.read_seconds = self._cost_of(lambda: sys.maxsize)

    def _cost_of(self, action: Callable[[], object]) -> float:
        """The seconds that it takes, beyond those that are counted already."""
        costs = []
        for _ in range(4):
            started = time.perf_counter() - self.findings.spent
            for _ in range(_SAMPLES):
                action()
            costs.append(time.perf_counter() - self.findings.spent - started)
        return max(min(costs[1:]), 0.0) / _SAMPLES

    def stop(self) -> None:
        global _watch
        _watch = None
        _set_class(module, ModuleType)
        if builtins.__import__ == self._importing:
            builtins.__import__ = self._import

    def probes(self) -> dict[CodeType, Callable[[FrameType], object]]:
        environ: Any = type(os.environ)
        refused = {
            environ.__iter__: "it reads the whole environment",
            environ.__len__: "it reads the whole environment",
            environ.__repr__: "it reads the whole environment",
            environ.__setitem__: "it sets an environment variable",
            environ.__delitem__: "it sets an environment variable",
            logging.Logger.handle: "it hands a record to a logger",
        }
        configuring = logging.Logger.addHandler, logging.Logger.removeHandler
        searches = vars(sys.modules["_frozen_importlib"])["_find_and_load"], importlib.util.find_spec
        return {
            **{each.__code__: self._searching for each in searches},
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

    # Modules.

    def read(self, owner: ModuleType, name: str, frame: FrameType) -> object:
        namespace, reader = namespace_of(owner), owner_of_frame(frame)
        if namespace.get("__name__") == "os" and (substitute := self._substitute(name, namespace.get(name), frame)):
            return substitute
        if owner is sys and reader in WATCHED and (stream := self._output.substitute(name, frame)):
            return stream
        # Native code asks for these on each import, in the name of whatever frame is running.
        if name == "__spec__" or (owner is builtins and name == "__import__"):
            return None
        if owner is sys and name == "modules" and reader == "own":
            self._note_stand_ins(filter(_may_be_the_programs, list(sys.modules)), frame)
        is_of_watched = owner_of_namespace(namespace) in WATCHED
        is_computed = is_of_watched and name not in namespace and "__getattr__" in namespace
        # Python's own code may read on the program's behalf, as `inspect.getmembers` and `str.format` do.
        if reader in WATCHED or is_computed or (is_of_watched and not name.startswith("__")):
            if is_of_watched and name not in namespace:
                self.findings.note_global(namespace, "__getattr__", frame)
            is_settled = self.findings.note_global(namespace, name, frame) and name in namespace
            is_settled = is_settled and not self.findings.baseline.reads.is_followed(namespace[name])
        else:
            is_settled = True
        if is_settled and (namespace.get("__name__") != "os" or reader == "jax"):
            self.settled[id(owner), name, id(frame.f_code)] = owner, frame.f_code
        return None

    def changed(self, owner: ModuleType, name: str, frame: FrameType) -> None:
        if owner_of_frame(frame) in WATCHED and frame.f_code.co_name != "<module>":
            self.findings.refuse(f"it sets {namespace_of(owner).get('__name__')}.{name}", frame)

    def _importing(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if self.findings.is_here():
            self.findings.guarded(self._note_import, name, level, _getframe(1))
        return self._import(name, globals, locals, fromlist, level)

    def _note_import(self, name: str, level: int, frame: FrameType) -> None:
        if owner_of_frame(frame) in WATCHED:
            absolute = importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__"))
            self.findings.note(Fact("import", absolute), frame)
            self._note_stand_ins(accumulate(absolute.split("."), "{}.{}".format), frame)

    def _note_stand_ins(self, names: Iterable[str], frame: FrameType | None) -> None:
        """Note the whole of each that is no plain module, since what is read from it cannot be seen."""
        for name in names:
            found = sys.modules.get(name)
            is_watched = owner_of_module(name) in (None, *WATCHED)
            if found is not None and is_watched and not is_plain_module(found):
                self.findings.note_value(Fact("global", name), frame)

    def _searching(self, frame: FrameType) -> None:
        """Note that the import system is about to look for a module."""
        name, caller = frame.f_locals["name"], frame.f_back
        while caller and owner_of_frame(caller) in ("python", "jaxcache") and caller.f_code.co_name != "<module>":
            if is_beside_the_trace(caller.f_code):
                return
            caller = caller.f_back
        place = f"{len(self.findings.first_imports):05}" + "?" * (frame.f_code.co_name == "find_spec")
        if sys.modules.get(name) is not None:
            self.findings.note(Fact("import", name), caller)
            if caller and owner_of_frame(caller) in WATCHED:
                self._note_stand_ins([name], caller)
        elif self.findings.note(Fact("first-import", name, place), caller):
            self.findings.first_imports.add(name)

    # Files, environment variables, logs and warnings.

    def _refuse(self, reason: str, frame: FrameType) -> None:
        if is_for_watched(frame):
            self.findings.refuse(reason, frame)

    def _warning(self, frame: FrameType) -> None:
        """Refuse any warning, even JAX's own, which a hit would hide."""
        self.findings.refuse(f"it warns ({frame.f_locals['msg'].category.__name__})", frame)

    def _filtering(self, frame: FrameType) -> None:
        """Refuse a change to the filters, unless `catch_warnings` has given it a copy to change."""
        if vars(warnings)["filters"] is self._filters:
            self._set_up("it changes the filters of warnings", frame)

    def _configuring(self, frame: FrameType) -> None:
        if frame.f_back:
            self._set_up("it changes a setting of JAX's", frame.f_back)

    def _set_up(self, reason: str, frame: FrameType) -> None:
        """Refuse a change of configuration, unless a module makes it on import, which a hit repeats."""
        if not self.findings.is_importing(frame):
            self._refuse(reason, frame)

    def _variable(self, frame: FrameType) -> None:
        if isinstance(name := frame.f_locals["key"], str | bytes):
            self.findings.note(Fact("variable", os.fsdecode(name)), frame)

    def _logger(self, frame: FrameType) -> None:
        given = frame.f_locals
        if is_for_watched(frame):
            name = given["self"].name if "self" in given else given["name"]
            self.findings.note(Fact("logger", name or "root"), frame)

    def audited(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "exec":
            self.findings.born |= {id(code): code for code in nested_code(arguments[0])}
        elif event == "import":
            is_native = arguments[1] and owner_of_file(arguments[1]) in WATCHED
            if is_native and not any(map(is_beside_the_trace, codes_between(frame, self.findings.outer))):
                self.findings.refuse(f"it imports {arguments[0]}, which is native code", self.findings.outer)
        elif not (is_for_watched(frame) or (event == "open" and _is_data_for_jax(arguments[0], frame))):
            return
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.findings.refuse("it writes a file", frame)
        elif event in _LOOKS and not isinstance(arguments[0], int):
            self.findings.note(Fact(_LOOKS[event], os.fsdecode(arguments[0] or ".")), frame)
        else:
            self.findings.refuse(allowlist.not_pure(event), frame)

    def _substitute(self, name: str, value: Any, frame: FrameType) -> Any:
        """What a frame is to get in the place of a function of `os`, some of which raise no audit event."""
        if type(value) is not BuiltinFunctionType or name in _HARMLESS or not is_for_watched(frame):
            return None
        if name in ("stat", "lstat"):
            return functools.partial(self._stat, value)
        if name == "getcwd":
            self.findings.note(Fact("cwd", ""), frame)
            return value
        if owner_of_frame(frame) not in WATCHED:  # The walk judges what the program reads itself.
            self.findings.refuse(allowlist.not_pure(f"os.{name}"), frame)
        return None

    def _stat(self, stat: Callable[..., Any], path: Any, **options: Any) -> Any:
        if self.findings.is_here():
            self.findings.guarded(self._note_stat, path, _getframe(1))
        return stat(path, **options)

    def _note_stat(self, path: Any, frame: FrameType) -> None:
        callers = (each for each in (frame, frame.f_back) if each and owner_of_frame(each) == "python")
        is_for_type = any(each.f_code.co_name in _ASKING_ONLY_THE_TYPE for each in callers)
        self.findings.note(Fact("file-type" if is_for_type else "status", os.fsdecode(path)), frame)
