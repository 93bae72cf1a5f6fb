"""Tells from the stack whether something happens on the trace's behalf, and at which line of the program's."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType, FrameType

from ...jax.direct import origins
from ...jax.direct.call import is_beside_the_trace, passes_calls_on

_IMPORT_SYSTEM = "<frozen importlib"


def origin_of(frame: FrameType) -> origins.Origin:
    return origins.of_code(frame.f_code, frame.f_globals)


def _is_importing(code: CodeType, is_in_module: bool) -> bool:
    return code.co_name == "<module>" or (not is_in_module and code.co_filename.startswith(_IMPORT_SYSTEM))


def source_of(frame: FrameType | None, outer: FrameType | None) -> str | None:
    """None in the hooks, in a listener or a signal's handler, in the import system, and in an unwatched import."""
    own = innermost = None
    is_in_module = False
    while frame is not outer and frame:
        code = frame.f_code
        file = code.co_filename
        origin = origins.of_file(file)
        if origin == "own":
            own = own or (None if file.startswith("<") and origin_of(frame) != "own" else frame)
        elif origin == "library":
            innermost = innermost or frame
        elif is_beside_the_trace(code) or _is_importing(code, is_in_module):
            return None
        is_in_module = is_in_module or code.co_name == "<module>"
        frame = frame.f_back
    found = own or innermost
    return f"{found.f_code.co_filename}:{found.f_lineno}" if found else ""


def codes_between(frame: FrameType | None, outer: FrameType | None) -> Iterator[CodeType]:
    while frame is not outer and frame:
        yield frame.f_code
        frame = frame.f_back


def _is_go_between(frame: FrameType) -> bool:
    is_importing = frame.f_code.co_filename.startswith(_IMPORT_SYSTEM)
    return (origin_of(frame) in ("python", "numpy") and not is_importing) or passes_calls_on(frame.f_code)


def asker(frame: FrameType | None) -> FrameType | None:
    """The code that Python's own, or NumPy's, is working for."""
    while frame and _is_go_between(frame):
        frame = frame.f_back
    return frame
