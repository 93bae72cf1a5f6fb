"""Learns the compile options of a jaxlib that is newer than our table, from an interpreter that has it."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from itertools import islice

from ..errors import JaxCacheError
from ..formats import releases
from ..formats.descriptors import read_option_names
from ..hooks.launcher import plain_environment
from ..runs.reader import Runs
from ..store.user.folder import user_store
from .client import Worker
from .protocol import DEFAULT_OPTIONS, Nothing

_RUNS_SEARCHED = 20
_VERSION = "import jaxlib.version; print(jaxlib.version.__version__)"


def _environment() -> dict[str, str]:
    """Without the settings that would pass for defaults."""
    plain = {name: value for name, value in plain_environment().items() if not name.startswith(("XLA_", "JAX_"))}
    return plain | {"JAX_PLATFORMS": "cpu"}


def learn_from(python: str) -> str:
    """Add its jaxlib to the table for as long as this process lives, and return the version."""
    with contextlib.closing(Worker(python, _environment())) as worker:
        [found] = worker.run(DEFAULT_OPTIONS, Nothing())
    names = read_option_names(found["libraries"])
    if not names.levels["debug"]:
        raise JaxCacheError(f"the names of the options were not found in the jaxlib of {python}.")
    releases.add_release(found["jaxlib"], names, bytes.fromhex(found["options"]))
    return found["jaxlib"]


def _interpreters() -> Iterator[str | None]:
    # Only this user's own journals: a shared cache must not choose what we run.
    for run in islice(Runs(user_store()).recent(), _RUNS_SEARCHED):
        yield from (process.start.get("python") for process in run.processes)
    yield from (shutil.which("python"), sys.executable)


def _jaxlib_of(python: str) -> str:
    command = [python, "-c", _VERSION]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=_environment(), cwd="/")
    return done.stdout.decode(errors="replace").strip()


def learn(version: str | None, python: str | None = None) -> bool:
    """Look for an interpreter with this jaxlib or, for None, with any that the table lacks."""
    for candidate in dict.fromkeys(filter(None, [python] if python else _interpreters())):
        with contextlib.suppress(OSError, JaxCacheError):
            found = _jaxlib_of(os.path.abspath(candidate))
            if found and version in (found, None) and not releases.is_known(found):
                return bool(learn_from(os.path.abspath(candidate)))
    return False


def ensure_known(version: str, python: str | None = None) -> str | None:
    """Return a caveat if it could not be learned."""
    if releases.is_known(version) or learn(version, python):
        return None
    return (
        f"No interpreter with jaxlib {version} was found to ask for its defaults, so those of the nearest releases "
        "stand in. --python names one."
    )
