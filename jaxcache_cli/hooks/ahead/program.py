"""Tells one program from another, without a word of its arguments."""

from __future__ import annotations

import os
import re
import sys
from typing import Any, NamedTuple

from ...encoding import digest, short_digest, to_json
from ..jax import compiling, state
from ..launcher import LAUNCHER

# Of Python's own options, these take a value.
_OPTION_WITH_VALUE = re.compile(r"-[a-zA-Z]*?([cmWX])(.*)|--(check-hash-based-pycs)()", re.DOTALL)

_forks = [0]
"""Which child this process is of each ancestor, and then how many it has had itself."""


def _count_fork() -> None:
    _forks[-1] += 1


os.register_at_fork(before=_count_fork, after_in_child=lambda: _forks.append(0))


class Program(NamedTuple):
    id: str
    """The same on any machine that could use the same executables."""
    home: str
    """Tells two projects' `train.py` apart, where both have been run."""


def started_with(arguments: list[str]) -> tuple[str, str]:
    """`m` and a module, `c` and code, or `script` and its path. That is empty at a prompt."""
    words = iter(arguments[1:])
    for word in words:
        if option := _OPTION_WITH_VALUE.fullmatch(word):
            value = option[2] or next(words, "")
            if option[1] in ("c", "m"):
                return option[1], value
        elif word == "-" or not word.startswith("-"):
            return "script", word
    return "script", ""


def is_our_worker() -> bool:
    """It does whatever a command asks, and must load nothing else."""
    return started_with(sys.orig_argv) == ("script", LAUNCHER)


def _name_and_home() -> tuple[list[object], str]:
    kind, subject = started_with(sys.orig_argv)
    home = os.getcwd()
    if kind == "script":
        home, subject = os.path.split(getattr(sys.modules["__main__"], "__file__", None) or subject)
    multiprocessing = sys.modules.get("multiprocessing")
    child = multiprocessing.current_process().name if multiprocessing else "MainProcess"
    if child != "MainProcess" and kind == "c":
        subject = os.path.basename(sys.argv[0])  # The code that starts a child differs each time.
    # A worker's own children inherit the variable.
    worker = os.environ.get("PYTEST_XDIST_WORKER") if "xdist" in sys.modules else None
    notebook = os.path.basename(os.environ.get("JPY_SESSION_NAME", ""))
    return [kind, subject, child, worker, notebook, _forks[:-1]], home


def identify(backend: Any) -> Program:
    name, home = _name_and_home()
    versions = state.versions()
    software = [versions.jaxlib, versions.build, backend.platform, backend.platform_version]
    hardware = [compiling.hardware_digest(backend), backend.device_count(), os.environ.get("XLA_FLAGS", "").split()]
    return Program(digest(to_json([name, software, hardware]))[:32], short_digest(home))
