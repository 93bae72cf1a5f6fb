"""What the watch on one trace has found so far."""

from __future__ import annotations

import re
from collections.abc import Callable
from threading import get_ident  # Reading it from its module would call the watch.
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ....debug import log, log_swallowed
from ...jax.direct import origins
from ...jax.signals import shielded
from .. import allowed, libraries
from ..fingerprint.baseline import Baseline
from ..manifest import Fact, Manifest
from . import stack

_URL = re.compile(r":/.*[@?]")
"""One with credentials or a query, also where pathlib has made one slash of its two."""


class Objection(NamedTuple):
    reason: str
    source: str
    """File and line, if they are known."""


class Halt(BaseException):
    """Ends our own extra trace before it does what it was about to."""


class Findings:
    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self.outer: FrameType | None = None
        """The frame that calls JAX."""
        self.is_halting = self.have_others_run = self._has_objected = False
        self._thread = get_ident()
        self.is_paused = False
        self.sources: dict[Fact, str] = {}
        self.ran: dict[int, tuple[CodeType, str]] = {}
        self.born: dict[int, CodeType] = {}
        """Code that was compiled or imported during the trace."""
        self.tested: set[str] = set()
        self.used: set[str] = set()
        """Names whose values went anywhere but into an `in`."""
        self.lines: dict[str, str] = {}
        """Where the program first used each name."""
        self.first_imports: set[str] = set()
        self._in_baseline: dict[Fact, bool] = {}
        """Whether it could take each."""
        self.objection: Objection | None = None

    def is_here(self) -> bool:
        """Other threads go about their own business. A trace can reach nothing by which to give them work."""
        return get_ident() == self._thread and not self.is_paused

    def is_its_thread(self) -> bool:
        return get_ident() == self._thread

    def guarded(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """An error of ours would otherwise surface in the program's trace."""
        result = shielded(self._guarded, function, args)
        has_objected, self._has_objected = self._has_objected, False
        if self.is_halting and has_objected:
            raise Halt  # Its `finally` clauses run, until they come to such a thing themselves.
        return result

    def _guarded(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        was_paused, self.is_paused = self.is_paused, True
        try:
            return function(*args)
        except Exception as error:
            log_swallowed(error)
            self.objection = self.objection or Objection(f"jaxcache could not watch it ({type(error).__name__})", "")
            self._has_objected = True
            return True
        finally:
            self.is_paused = was_paused

    def source(self, frame: FrameType | None) -> str | None:
        return stack.source_of(frame, self.outer)

    def note(self, fact: Fact, frame: FrameType | None) -> bool:
        """False if that frame is no part of the trace."""
        if _URL.search(fact.subject):
            return self.refuse("it takes a URL for a path, and a URL may hold a secret", frame)
        if fact not in self.sources:
            if (source := self.source(frame)) is None:
                return False
            self.sources[fact] = source
        return True

    def refuse(self, reason: str, frame: FrameType | None) -> bool:
        if (source := self.source(frame)) is not None:
            log(f"direct: {reason}, in {frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else reason)
            self.objection, self._has_objected = self.objection or Objection(reason, source), True
        return source is not None

    def note_global(self, namespace: dict[str, Any], name: str, frame: FrameType) -> bool:
        """The walk takes the globals of a module that has no name along with its functions."""
        module = origins.registered_name(namespace) or (None if name in namespace else "builtins")
        if module is None or is_pardoned(frame, name):
            return True
        if module in allowed.RANDOM_MODULES and frame.f_code.co_name != "<module>":
            return self.refuse(allowed.not_pure(f"{module}.{name}"), frame)
        value = namespace.get(name, frame.f_builtins.get(name))
        is_varying = any(value is each for each in allowed.NOT_FOR_OWN_CODE)
        if is_varying and stack.origin_of(frame) == "own" and frame.f_code.co_name != "__hash__":
            return self.refuse(f"it uses {name}, whose result differs from run to run", frame)
        return self.note_value(Fact("global", module, name), frame)

    def note_value(self, fact: Fact, frame: FrameType | None) -> bool:
        is_in_trace = self.note(fact, frame)
        if is_in_trace and fact not in self._in_baseline and not self._is_still_being_made(fact, frame):
            self._in_baseline[fact] = self.baseline.add_global(fact)
        self._has_objected |= is_in_trace and not self._in_baseline.get(fact, True)
        return is_in_trace

    def _follows_from_import(self, fact: Fact) -> bool:
        is_its = fact.subject in self.first_imports or f"{fact.subject}.{fact.detail}" in self.first_imports
        return is_its and fact.kind in ("global", "import")

    def _is_still_being_made(self, fact: Fact, frame: FrameType | None) -> bool:
        codes = stack.codes_between(frame, self.outer)
        return self._follows_from_import(fact) and any(code.co_name == "<module>" for code in codes)

    def split(self) -> tuple[Manifest, list[Fact]]:
        """The manifest, and the globals that are not in it because the trace itself imported their modules."""
        later = sorted(filter(self._follows_from_import, self.sources))
        tested = {Fact("tested", name) for name in self.tested - self.used}
        return Manifest(self.sources.keys() - later | tested), [fact for fact in later if fact.kind == "global"]


def is_pardoned(frame: FrameType, name: str) -> bool:
    reader = frame.f_globals.get("__name__"), frame.f_code.co_qualname, name
    return reader in libraries.PARDONED_READS and stack.origin_of(frame) == "library"
