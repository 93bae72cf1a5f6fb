"""Sees which attributes of the program's objects a trace reads or sets, whatever code does so.

For the length of the trace, their classes have taps in the place of `object`'s own methods.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from sys import _getframe
from types import (
    CodeType,
    FrameType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    WrapperDescriptorType,
)
from typing import Any

from ..capture.introspection import defined_as
from .jax import values
from .layouts import is_native
from .lookahead import ANYWHERE, may_swap_a_helper, paths_in, read_through_super, variable
from .reads import TAPPED
from .shortcut import SUBCLASSES, Fact
from .walk import Intrusion
from .watch_findings import TraceFindings, is_for_watched

_TAKING_ALL = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__", "__sizeof__"})
_PAST_THE_TAPS = frozenset({*TAPPED, *_TAKING_ALL, "__get__", "__set__", "__delete__"})
_OWN_WAYS_PAST = frozenset({"__getattribute__", "__get__", "__set__", "__delete__"})
_NATIVE_METHODS = (WrapperDescriptorType, MethodDescriptorType, MethodWrapperType, type(object().__reduce__))
_FIELD_DESCRIPTORS = (MemberDescriptorType, GetSetDescriptorType)
_INSIDE_FUNCTIONS = frozenset({"__closure__", "co_code", "co_consts", "co_names"})
_SIGNATURE_OF_PARTIAL = vars(inspect)["_signature_get_partial"].__code__
_CACHED_PROPERTY = functools.cached_property.__get__.__code__


class _Tap(Intrusion):
    """A descriptor and no function, so that code which lists a class's methods finds the same ones as ever."""

    def __init__(self, watch: ObjectWatch, kind: Any, name: str) -> None:
        self.watch: ObjectWatch | None = watch
        self._kind, self._name, self._original = kind, name, vars(object)[name]
        self._names = watch.reads.names

    def __get__(self, instance: object, kind: Any) -> object:
        if kind is not self._kind and any(base is self._kind for base in kind.__mro__):
            bound = getattr(super(self._kind, kind if instance is None else instance), self._name)
        else:
            bound = self._original.__get__(instance, kind)
        return bound if self._names.get(id(instance)) is None else functools.partial(self._tapped, instance, bound)

    def _tapped(self, instance: object, bound: Callable[..., object], name: str, *value: object) -> object:
        if (watch := self.watch) and watch.findings.is_here():
            frame, is_read = _getframe(1), self._name == "__getattribute__"
            # The tap of a derived class has seen to it.
            if frame.f_code is not _TAPPED_CODE and (not is_read or watch.is_news(instance, name, frame)):
                watch.findings.guarded(watch.touched, instance, name, frame, is_read)
        return bound(name, *value)


_TAPPED_CODE = _Tap._tapped.__code__


def is_own_lookup(frame: FrameType, function: Any) -> bool:
    """Whether a `__getattribute__` is calling `super()`'s. No instance of such a class is ever partial."""
    is_bound = type(function) is MethodWrapperType and (code := frame.f_code).co_name == "__getattribute__"
    return is_bound and code.co_argcount > 0 and variable(frame, code.co_varnames[0]) is function.__self__


class ObjectWatch:
    def __init__(self, findings: TraceFindings) -> None:
        self.findings, self.reads = findings, findings.baseline.reads
        self._taps: list[tuple[type, str, _Tap]] = []
        self._settled: dict[tuple[Any, ...], object] = {}
        """The reads of which there is no more to learn. That of a record goes by its instruction."""

    def start(self) -> None:
        self.reads.on_class = self._tap
        for kind in filter(None, list(self.reads.classes.values())):
            self._tap(kind)

    def _tap(self, kind: type) -> None:
        # A method of the class's own must end in `object`'s, and `calling` sees that.
        for name in (name for name in TAPPED if getattr(kind, name) is vars(object)[name]):
            self._taps.append((kind, name, tap := _Tap(self, kind, name)))
            type.__setattr__(kind, name, tap)

    def stop(self) -> None:
        self.reads.on_class = None
        while self._taps:
            kind, name, tap = self._taps.pop()
            tap.watch = None
            if vars(kind).get(name) is tap:
                type.__delattr__(kind, name)

    def probes(self) -> dict[CodeType, Callable[[FrameType], object]]:
        return {
            inspect.getattr_static.__code__: self._looking_statically,
            _SIGNATURE_OF_PARTIAL: self._listing_keywords,
        }

    def is_news(self, instance: object, name: str, frame: FrameType) -> bool:
        settled, read = self._settled, (id(instance), name)
        return read not in settled and (*read, id(frame.f_code), frame.f_lasti) not in settled

    def touched(self, instance: object, name: str, frame: FrameType, is_read: bool) -> None:
        reads = self.reads
        # A `cached_property` goes to `__dict__` only for the name that it was just asked for.
        if frame.f_code is _CACHED_PROPERTY and name == "__dict__":
            name, is_read = frame.f_locals["self"].attrname, False
        if not reads.is_partial(instance):
            return
        if not self.findings.is_in_trace(frame):
            if name == "__dict__" or not is_read:
                reads.written_aside.add(id(instance))
            return
        is_dict = is_read and name == "__dict__"
        if type(name) is not str or (name in _TAKING_ALL and not is_dict):
            reads.read_all(instance)
        elif is_dict or reads.is_followed(value := reads.read(instance, name, is_followed=is_read)):
            paths, is_constant = paths_in(frame, name) if is_read else (ANYWHERE, False)
            reads.follow(instance if is_dict else value, paths, is_as_dict=is_dict)
            if is_constant:
                self._settled[id(instance), name, id(frame.f_code), frame.f_lasti] = frame.f_code
        else:
            self._settled[id(instance), name] = None
        self.findings.catch_up()

    def _looking_statically(self, frame: FrameType) -> None:
        name: Any = variable(frame, "attr")
        self.touched(variable(frame, "obj"), name, frame, False)

    def _listing_keywords(self, frame: FrameType) -> None:
        if is_for_watched(frame):
            self.reads.read_keywords()
            self.findings.catch_up()

    def _listing_subclasses(self, base: Any, frame: FrameType) -> None:
        module, name = base.__module__, base.__qualname__
        if base is defined_as(module, name):
            self.findings.note_value(Fact("global", module, name + SUBCLASSES), frame)
        else:
            self.findings.refuse(f"it lists the subclasses of {name}", frame)

    def started(self, frame: FrameType, is_own: bool) -> None:
        """Note code that is about to run for the first time."""
        code = frame.f_code
        words = {*code.co_names, *(each for each in code.co_consts if type(each) is str)}
        self.reads.run(code.co_qualname)
        if words & _INSIDE_FUNCTIONS or (is_own and "__code__" in words):
            self.reads.run_all()
        if "__closure__" in words or (is_own and words & _OWN_WAYS_PAST) or may_swap_a_helper(frame):
            self.reads.go_blind()
        if "keywords" in words:
            self.reads.read_keywords()
        if "super" in code.co_names:
            self.reads.bypass_slots(read_through_super(code))
        self.findings.catch_up()

    def is_idle(self, function: Any, first: object) -> bool:
        """Whether a call gets or sets an attribute of something whole. Some libraries make one for each of theirs."""
        if (kind := type(function)) is MethodWrapperType:
            first = function.__self__
        elif kind is not WrapperDescriptorType:
            return False
        return function.__name__ in TAPPED and self.reads.names.get(id(first)) is None

    def calling(self, frame: FrameType, offset: int, function: Any, first: object) -> bool:
        """Note a call, and return whether the next one from there matters as well."""
        called = function.__func__ if type(function) is MethodType else function
        self.findings.note_call(frame.f_code, offset, is_jitted=values.is_jitted(called))
        if frame.f_globals.get("__package__") == "optree" and "namespace" in frame.f_code.co_varnames:
            if (fact := Fact("tree-order", str(variable(frame, "namespace")))) not in self.findings.sources:
                self.findings.guarded(self.findings.note, fact, frame)
            return True
        if type(function) not in _NATIVE_METHODS:
            return False
        if function.__name__ == "__subclasses__":
            self.findings.guarded(self._listing_subclasses, getattr(function, "__self__", first), frame)
            return True
        if function.__name__ not in _PAST_THE_TAPS:
            return False
        for each in (first, getattr(function, "__self__", None)):
            if self.reads.is_partial(each):
                self.findings.guarded(self.touched, each, "__dict__", frame, False)
            elif type(each) in _FIELD_DESCRIPTORS and not is_native(each.__objclass__):  # type: ignore[union-attr]
                self.findings.guarded(self._go_blind, frame)  # Its instance is the next argument, which is not told.
        return True

    def _go_blind(self, frame: FrameType) -> None:
        if self.findings.is_in_trace(frame):
            self.reads.go_blind()
            self.findings.catch_up()
