"""JAXCACHE_DEBUG=1: what the hooks decide, and the errors that they keep from the program."""

from __future__ import annotations

import contextlib
import os
import sys
from types import TracebackType

from .words import printable

VARIABLE = "JAXCACHE_DEBUG"
PREFIX = "jaxcache: debug: "


def is_on() -> bool:
    return os.environ.get(VARIABLE, "").strip().lower() not in ("", "0", "false", "no", "off")


def log(message: str) -> None:
    if is_on():
        _write([message])


def log_swallowed(error: BaseException) -> None:
    if is_on():
        import traceback

        _write(["going on after this error:", *"".join(traceback.format_exception(error)).splitlines()])


def _write(lines: list[str]) -> None:
    """Write to stderr, since the program may have turned `logging` off, or sent it where nobody looks."""
    relay("".join(f"{PREFIX}[{os.getpid()}] {printable(line)}\n" for line in lines))


def relay(text: str) -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # The program may have closed stderr.
        sys.stderr.write(text)


class swallowing:
    """A `contextlib.suppress` that logs, for an error that means that something went wrong."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if is_swallowed := isinstance(error, self._kinds):
            log_swallowed(error)
        return is_swallowed
