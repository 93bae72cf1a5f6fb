"""The user's interpreter, which may not be ours: choosing it, and asking what its JAX puts in keys."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from ..clock import time
from ..debug import swallowing
from ..errors import JaxCacheError
from ..formats import releases
from ..formats.releases import read_option_names
from ..hooks.jax.versions import Capability, explain_loss
from ..hooks.launcher import plain_environment
from ..keys.record import Record
from ..keys.rekey import LABELS, Destination
from ..runs.reader import Runs
from ..settings import Location, check_jax_size_variable, locate
from ..store.user import user_store
from .protocol import DEFAULT_OPTIONS, JAXLIB_VERSION, PROBE, BackendInfo, JaxConfig, JaxInfo, ProbeArguments
from .worker import BadSettingError, TaskError, Worker, run_program

_RUNS_SEARCHED = 20
# Not a worker's task, since any Python at all may be asked.
_HAS_JAX = "import importlib.util, sys; sys.exit(importlib.util.find_spec('jax') is None)"


def has_jax(python: str) -> bool:
    with contextlib.suppress(TaskError):
        return run_program([python, "-c", _HAS_JAX], None, "/") is None
    return False


def choose_python(given: str | None) -> str:
    """The path of the interpreter that was given, or else the `python` on PATH if that has JAX, or else ours."""
    if given is None:
        found = shutil.which("python")
        return os.path.abspath(found) if found and has_jax(os.path.abspath(found)) else sys.executable
    found = shutil.which(os.path.expanduser(given))
    if found is None:
        raise JaxCacheError(f"--python {given} is not a program that can be run. Give the path of an interpreter.")
    if not has_jax(os.path.abspath(found)):
        raise JaxCacheError(f"--python {given} has no JAX. Give the interpreter that runs your program.")
    return os.path.abspath(found)


def with_host_devices(environment: dict[str, str], devices: int) -> dict[str, str]:
    """The environment, with so many CPU devices. JAX leaves this flag out of the key."""
    flags = re.sub(r"--xla_force_host_platform_device_count=\S*", "", environment.get("XLA_FLAGS", ""))
    environment = {name: value for name, value in environment.items() if name != "JAX_NUM_CPU_DEVICES"}
    return environment | {"XLA_FLAGS": f"{flags} --xla_force_host_platform_device_count={devices}".strip()}


class JaxRuntime(NamedTuple):
    """An interpreter's JAX, with its backend started."""

    jax: JaxInfo
    backend: BackendInfo
    processes: int = 1
    """How many may use the backend at once, of those that were wanted."""

    def trivial_record(self) -> Record:
        """The record of a trivial program, which is there if previews work."""
        return Record.decode(self.backend["record"] or b"")


def _ask(
    worker: Worker, python: str, config: JaxConfig, needing: Capability | None, *, with_devices: bool = True
) -> JaxInfo:
    check_jax_size_variable()
    try:
        [found] = worker.run(PROBE, ProbeArguments(config=config, with_devices=with_devices))
    except BadSettingError:
        raise
    except TaskError as error:
        raise JaxCacheError(f"JAX does not start in {python}: {error}") from None
    if needing and (problem := found["lost"].get(needing)):
        raise JaxCacheError(f"in {python}, {explain_loss(found['jax'], needing, problem)}")
    return found


def _shares_devices(second: Worker, python: str, config: JaxConfig, first: BackendInfo) -> bool:
    """Whether a second process gets the same devices. If they are exclusive it fails, waits, or takes the CPU."""
    with second, swallowing(JaxCacheError):
        backend = _ask(second, python, config, None)["backend"]
        return backend is not None and backend["devices"] == first["devices"]
    return False


def probe(
    python: str,
    *,
    config: JaxConfig | None = None,
    needing: Capability | None = None,
    processes: int = 1,
) -> JaxRuntime:
    """Start JAX in this interpreter, and say what it is.

    `needing` is what the caller cannot do without, and `processes` how many it would like to have at once.
    """
    environment, started = plain_environment(), time.monotonic()
    with Worker(python, environment) as worker:
        found = _ask(worker, python, config or {}, needing)
        assert found["backend"]
        if needing and (problem := found["backend"]["uncacheable"]):
            raise JaxCacheError(f"in {python}, {problem}.")
        if processes > 1:
            second = Worker(python, environment)
            second.backend_seconds = min(second.backend_seconds, 10 + 2 * round(time.monotonic() - started))
            processes = processes if _shares_devices(second, python, config or {}, found["backend"]) else 1
    return JaxRuntime(found, found["backend"], processes)


def choose_destination(
    location: Location, python: str | None, codec: str | None, for_path: str | None
) -> tuple[Destination, str | None]:
    """What to rekey entries for, and the interpreter that was asked, if one was."""
    directory = location.spelled if for_path is None else locate(for_path, "--for").spelled
    if codec is not None:
        return Destination(directory, LABELS[codec], codec, for_path is not None), None
    python = choose_python(python)
    with Worker(python, plain_environment()) as worker:
        found = _ask(worker, python, {}, "rekeying", with_devices=False)
    assert found["label"] and found["codec"]
    return Destination(directory, found["label"], found["codec"], for_path is not None), python


def learn_from(python: str, is_wanted: Callable[[str], bool] = bool) -> str | None:
    """Add its jaxlib to the table of releases for as long as this process lives. Return the version, if wanted."""
    # Without the settings that would pass for defaults.
    plain = {name: value for name, value in plain_environment().items() if not name.startswith(("XLA_", "JAX_"))}
    with Worker(python, plain | {"JAX_PLATFORMS": "cpu"}) as worker:
        [version] = worker.run(JAXLIB_VERSION, None)
        if not is_wanted(version):
            return None
        [found] = worker.run(DEFAULT_OPTIONS, None)
    names = read_option_names(found["libraries"])
    if not names.levels["debug"]:
        raise JaxCacheError(f"the names of the options were not found in the jaxlib of {python}.")
    releases.add_release(version, names, found["options"])
    return version


def _likely_interpreters() -> Iterator[str | None]:
    # Only this user's own journals: a shared cache must not choose what we run.
    for run in islice(Runs(user_store()).recent(), _RUNS_SEARCHED):
        yield from (process.start.get("python") for process in run.processes)
    yield from (shutil.which("python"), sys.executable)


def learn_release(version: str | None, python: str | None = None) -> bool:
    """Learn the options of this jaxlib or, for None, of any that the table lacks, if an interpreter has it."""
    for candidate in dict.fromkeys(filter(None, [python] if python else _likely_interpreters())):
        with contextlib.suppress(OSError, JaxCacheError):
            if learn_from(
                os.path.abspath(candidate), lambda its: version in (its, None) and not releases.is_known(its)
            ):
                return True
    return False


def ensure_known(version: str, python: str | None = None) -> str | None:
    """Learn this release if the table lacks it. Return a caveat if it could not be learned."""
    if releases.is_known(version) or learn_release(version, python):
        return None
    return (
        f"No interpreter with jaxlib {version} was found to ask for its defaults, so those of the nearest releases "
        "stand in. --python names one."
    )
