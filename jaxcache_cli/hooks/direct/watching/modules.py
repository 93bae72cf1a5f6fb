"""Sees what is read from a module and what is imported, however that is spelled.

For the length of the trace, each module has a class that reports its attributes. The import system makes new modules
with the class of `sys`, so those have it too.
"""

from __future__ import annotations

import builtins
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterable
from itertools import accumulate
from sys import _getframe
from types import FrameType, ModuleType
from typing import Any

from ...jax.direct import origins
from ...jax.direct.call import is_beside_the_trace
from ...jax.direct.sweep import is_inside_jax
from ..manifest import Fact
from . import stack
from .findings import Findings

Substitute = Callable[[str, Any, FrameType], Any]
"""Given a name in `os`, its value and the frame that asks, what that frame is to get."""

_get, _set, _delete = object.__getattribute__, ModuleType.__setattr__, ModuleType.__delattr__
_OURS = __name__.partition(".")[0] + "."
_watch: ModuleWatch | None = None


class _OwnFallback:
    """Python then calls the module's own with no frame of ours below it, so its warnings name the right line."""

    def __get__(self, owner: ModuleType | None, kind: type) -> object:
        if owner is None:
            return self
        return origins.namespace_of(owner).get("__getattr__") or functools.partial(ModuleType.__getattribute__, owner)


class module(ModuleType):
    """Error messages have its name."""

    __slots__ = ()
    __getattr__: Any = _OwnFallback()

    def __getattribute__(self, name: str) -> Any:
        if (watch := _watch) is None:
            return _get(self, name)
        frame = _getframe(1)
        if (id(self), name, id(frame.f_code)) in watch.settled or not watch.findings.is_here():
            return _get(self, name)
        substitute = watch.findings.guarded(watch.read, self, name, frame)
        return substitute if callable(substitute) else _get(self, name)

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
    return origins.of_module_named(name.partition(".")[0]) in (None, "own")


class ModuleWatch:
    def __init__(self, findings: Findings, substitute: Substitute) -> None:
        self.findings, self._substitute = findings, substitute
        self.settled: dict[tuple[int, str, int], object] = {}
        """A module, a name, and code that reads it, of which there is no more to learn. It keeps those ids taken."""
        self._import = builtins.__import__

    def start(self) -> None:
        global _watch
        builtins.__import__ = self._importing
        _set_class(ModuleType, module)
        _watch = self

    def stop(self) -> None:
        global _watch
        _watch = None
        _set_class(module, ModuleType)
        if builtins.__import__ == self._importing:
            builtins.__import__ = self._import

    def read(self, owner: ModuleType, name: str, frame: FrameType) -> object:
        namespace, reader = origins.namespace_of(owner), stack.origin_of(frame)
        if namespace.get("__name__") == "os" and (substitute := self._substitute(name, namespace.get(name), frame)):
            return substitute
        # Native code asks for these on each import, in the name of whatever frame is running.
        if name == "__spec__" or (owner is builtins and name == "__import__"):
            return None
        if owner is sys and name == "modules" and reader == "own":
            self._note_stand_ins(filter(_may_be_the_programs, list(sys.modules)), frame)
        is_of_watched = origins.of_namespace(namespace) in origins.WATCHED
        is_computed = is_of_watched and name not in namespace and "__getattr__" in namespace
        # Python's own code may read on the program's behalf, as `inspect.getmembers` and `str.format` do.
        if reader in origins.WATCHED or is_computed or (is_of_watched and not name.startswith("__")):
            if is_of_watched and name not in namespace:
                self.findings.note_global(namespace, "__getattr__", frame)
            is_settled = self.findings.note_global(namespace, name, frame) and name in namespace
        else:
            is_settled = True
        if is_settled and (namespace.get("__name__") != "os" or reader == "jax"):
            self.settled[id(owner), name, id(frame.f_code)] = owner, frame.f_code
        return None

    def changed(self, owner: ModuleType, name: str, frame: FrameType) -> None:
        if stack.origin_of(frame) in origins.WATCHED and frame.f_code.co_name != "<module>":
            self.findings.refuse(f"it sets {origins.namespace_of(owner).get('__name__')}.{name}", frame)

    def _importing(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if self.findings.is_here():
            self.findings.guarded(self._note_import, name, level, _getframe(1))
        return self._import(name, globals, locals, fromlist, level)

    def _note_import(self, name: str, level: int, frame: FrameType) -> None:
        if stack.origin_of(frame) in origins.WATCHED:
            absolute = importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__"))
            self.findings.note(Fact("import", absolute), frame)
            self._note_stand_ins(accumulate(absolute.split("."), "{}.{}".format), frame)

    def _note_stand_ins(self, names: Iterable[str], frame: FrameType | None) -> None:
        """What is read from an object that is no plain module cannot be seen, so all of it counts."""
        for name in names:
            found = sys.modules.get(name)
            is_watched = origins.of_module_named(name) in (None, *origins.WATCHED)
            if found is not None and is_watched and not origins.is_plain_module(found):
                self.findings.note_value(Fact("global", name), frame)

    def searching(self, frame: FrameType) -> None:
        """The import system is about to look for a module."""
        name, caller = frame.f_locals["name"], frame.f_back
        while caller and stack.origin_of(caller) in ("python", "jaxcache") and caller.f_code.co_name != "<module>":
            if is_beside_the_trace(caller.f_code):
                return
            caller = caller.f_back
        only_asks = "?" * (frame.f_code.co_name == "find_spec")
        if sys.modules.get(name) is not None:
            self.findings.note(Fact("import", name), caller)
            if caller and stack.origin_of(caller) in origins.WATCHED:
                self._note_stand_ins([name], caller)
        elif self.findings.note(
            Fact("first-import", name, f"{len(self.findings.first_imports):05}{only_asks}"), caller
        ):
            self.findings.first_imports.add(name)
