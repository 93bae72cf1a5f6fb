"""What the watch on one trace has found so far, and how the stack tells whether something is a part of it."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from itertools import accumulate
from threading import get_ident  # Reading it from its module would call the watch.
from types import CodeType, FrameType
from typing import Any, NamedTuple

from ...clock import time
from ...debug import log, log_swallowed
from ..capture.introspection import Owner, owner_of_file, owner_of_frame, registered_name
from ..jax.signals import shielded
from . import allowlist
from .jax.jit_call import is_beside_the_trace, passes_calls_on
from .lookahead import paths_in, variable
from .output import Logged, Printed
from .shortcut import Fact, Manifest
from .side_effects import Baseline
from .watch_state import PassingState

LOG = logging.Logger._log.__code__
_IMPORT_SYSTEM = "<frozen importlib"

_URL = re.compile(r":/.*[@?]")
"""A URL with credentials or a query, also where pathlib has made one slash of its two."""


class Objection(NamedTuple):
    """Why a call is refused."""

    reason: str
    source: str = ""
    """File and line, if they are known."""


class HaltTrace(BaseException):
    """Ends our own extra trace before it does what it was about to."""


class TraceFindings:
    def __init__(self, baseline: Baseline) -> None:
        self.baseline = baseline
        self.outer: FrameType | None = None
        """The frame that calls JAX."""
        self.is_halting = self.have_others_run = self._has_objected = False
        self._thread = get_ident()
        self._is_paused = False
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
        """For each global, whether the baseline could take it."""
        self._jit_calls: dict[tuple[int, int], CodeType] = {}
        """The instructions that last called a jitted function."""
        self.output: list[Printed | Logged] = []
        self.at_records = PassingState(baseline)
        self.at_entries: PassingState | None = PassingState(baseline)
        """As each `lru_cache` of the program's got an entry. None if any of those may follow from what has passed."""
        self.spent = 0.0
        """The seconds that the watch itself has taken."""
        self.objection: Objection | None = None

    def is_here(self) -> bool:
        """Whether this is the trace's thread, outside the watch. A trace has no way to give others work."""
        return get_ident() == self._thread and not self._is_paused

    def is_its_thread(self) -> bool:
        return get_ident() == self._thread

    def guarded(self, function: Callable[..., Any], /, *args: Any) -> Any:
        """Call a function of the watch's, whose errors would otherwise surface in the program's trace."""
        without = self.spent - time.perf_counter()
        result = shielded(self._guarded, function, args)
        self.spent = without + time.perf_counter()
        has_objected, self._has_objected = self._has_objected, False
        if self.is_halting and has_objected:
            raise HaltTrace  # Its `finally` clauses run, until they come to such a thing themselves.
        return result

    def _guarded(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        was_paused, self._is_paused = self._is_paused, True
        try:
            return function(*args)
        except Exception as error:
            log_swallowed(error)
            self.objection = self.objection or Objection(f"jaxcache could not watch it ({type(error).__name__})")
            self._has_objected = True
            return True
        finally:
            self._is_paused = was_paused

    def note(self, fact: Fact, frame: FrameType | None) -> bool:
        """Note a fact, and return whether that frame is a part of the trace."""
        if _URL.search(fact.subject):
            return self.refuse("it takes a URL for a path, and a URL may hold a secret", frame)
        if fact not in self.sources:
            if (source := self.source_in_trace(frame)) is None:
                return False
            self.sources[fact] = source
        return True

    def refuse(self, reason: str, frame: FrameType | None) -> bool:
        if (source := self.source_in_trace(frame)) is not None:
            log(f"direct: {reason}, in {frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else reason)
            self.objection, self._has_objected = self.objection or Objection(reason, source), True
        return source is not None

    def note_global(self, namespace: dict[str, Any], name: str, frame: FrameType) -> bool:
        """Note the read of a global, and return whether that instruction has no more to tell.

        The walk takes the globals of a module with no name along with its functions.
        """
        module = registered_name(namespace) or (None if name in namespace else "builtins")
        if module is None or is_pardoned(frame, name):
            return True
        if module in allowlist.RANDOM_MODULES and frame.f_code.co_name != "<module>":
            return self.refuse(allowlist.not_pure(f"{module}.{name}"), frame)
        value = namespace.get(name, frame.f_builtins.get(name))
        is_varying = any(value is each for each in allowlist.NOT_FOR_OWN_CODE)
        if is_varying and owner_of_frame(frame) == "own" and frame.f_code.co_name != "__hash__":
            return self.refuse(f"it uses {name}, whose result differs from run to run", frame)
        if not self.note_value(Fact("global", module, name), frame):
            return False
        if not self.baseline.reads.is_followed(value):
            return True
        paths, is_constant = paths_in(frame, name)
        self.baseline.reads.follow(value, paths)
        self.catch_up()
        return is_constant

    def catch_up(self) -> None:
        """Add to the baseline what the trace is about to read."""
        self._has_objected |= not self.baseline.catch_up()

    def note_call(self, code: CodeType, offset: int, *, is_jitted: bool) -> None:
        if is_jitted:
            self._jit_calls[id(code), offset] = code
        else:
            self._jit_calls.pop((id(code), offset), None)

    def is_in_trace(self, frame: FrameType | None) -> bool:
        return self.source_in_trace(frame) is not None

    def is_importing(self, frame: FrameType | None) -> bool:
        return any(code.co_name == "<module>" for code in codes_between(frame, self.outer))

    def _is_aside(self, callee: FrameType, caller: FrameType, owner: Owner) -> bool:
        """Whether a logger is handling a record, or JAX seeks its own trace by a static argument of the call's."""
        code = callee.f_code
        if caller.f_code is LOG:
            return code.co_name != "make_noted_record"
        if code.co_name not in ("__hash__", "__eq__"):
            return False
        given = {id(variable(callee, name)) for name in code.co_varnames[: code.co_argcount]}
        is_about_itself = len(given) == 1 and given <= self.baseline.static_values
        return is_about_itself and (owner == "jax" or (id(caller.f_code), caller.f_lasti) in self._jit_calls)

    def source_in_trace(self, frame: FrameType | None) -> str | None:
        """The file and line that a frame works for, or None if it is no part of the trace.

        That is so in the hooks, in a listener or a handler, in the import system, and in an unwatched import.
        """
        own = innermost = None
        is_in_module, callee = False, frame
        while frame is not self.outer and frame:
            code = frame.f_code
            file = code.co_filename
            owner = owner_of_file(file)
            if callee is not frame and callee and self._is_aside(callee, frame, owner):
                return None
            if owner == "own":
                own = own or (None if file.startswith("<") and owner_of_frame(frame) != "own" else frame)
            elif owner == "library":
                innermost = innermost or frame
            elif is_beside_the_trace(code) or _is_importing(code, is_in_module):
                return None
            is_in_module, callee = is_in_module or code.co_name == "<module>", frame
            frame = frame.f_back
        found = own or innermost
        return f"{found.f_code.co_filename}:{found.f_lineno}" if found else ""

    def note_value(self, fact: Fact, frame: FrameType | None) -> bool:
        is_in_trace = self.note(fact, frame)
        if is_in_trace and fact not in self._in_baseline and not self._is_still_being_made(fact, frame):
            self._in_baseline[fact] = self.baseline.add_global(fact)
        self._has_objected |= is_in_trace and not self._in_baseline.get(fact, True)
        return is_in_trace

    def _follows_from_import(self, fact: Fact) -> bool:
        # What one of NumPy's packages goes on to import is not seen.
        packages = accumulate(f"{fact.subject}.{fact.detail}".split("."), "{}.{}".format)
        return fact.kind in ("global", "import") and not self.first_imports.isdisjoint(packages)

    def _is_still_being_made(self, fact: Fact, frame: FrameType | None) -> bool:
        return self._follows_from_import(fact) and self.is_importing(frame)

    def split(self) -> tuple[Manifest, list[Fact]]:
        """The manifest, and the globals that are not in it because the trace itself imported their modules."""
        later = sorted(filter(self._follows_from_import, self.sources))
        tested = {Fact("tested", name) for name in self.tested - self.used}
        ran = {Fact("ran", name) for name in self.baseline.reads.ran}
        return Manifest(self.sources.keys() - later | tested | ran), [fact for fact in later if fact.kind == "global"]


def is_pardoned(frame: FrameType, name: str) -> bool:
    reader = frame.f_globals.get("__name__"), frame.f_code.co_qualname, name
    return reader in allowlist.PARDONED_READS and owner_of_frame(frame) == "library"


# What the stack says: whether something happens on the trace's behalf, and at which line of the program's.


def _is_importing(code: CodeType, is_in_module: bool) -> bool:
    return code.co_name == "<module>" or (not is_in_module and code.co_filename.startswith(_IMPORT_SYSTEM))


def codes_between(frame: FrameType | None, outer: FrameType | None) -> Iterator[CodeType]:
    while frame is not outer and frame:
        yield frame.f_code
        frame = frame.f_back


def _is_go_between(frame: FrameType) -> bool:
    is_importing = frame.f_code.co_filename.startswith(_IMPORT_SYSTEM)
    return (owner_of_frame(frame) in ("python", "numpy") and not is_importing) or passes_calls_on(frame.f_code)


def is_for_watched(frame: FrameType | None) -> bool:
    asker = asking_frame(frame)
    return asker is not None and owner_of_frame(asker) in allowlist.WATCHED and not is_pardoned(asker, allowlist.FILES)


def asking_frame(frame: FrameType | None) -> FrameType | None:
    """The code that Python's own, or NumPy's, is working for."""
    while frame and _is_go_between(frame):
        frame = frame.f_back
    return frame
