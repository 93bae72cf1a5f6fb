"""The user's interpreter, which may not be ours, and what its JAX puts in keys."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

from ..clock import time
from ..debug import swallowing
from ..errors import JaxCacheError
from ..hooks.jax.capabilities import Capability, explain_loss
from ..hooks.launcher import plain_environment
from ..keys.record import Record
from ..keys.rekey import LABELS, Destination
from ..settings import Location, check_jax_size_variable, locate
from .client import BadSettingError, TaskError, Worker
from .protocol import PROBE, Backend, Probe, ProbeArguments, Settings

_HAS_JAX = "import importlib.util, sys; sys.exit(importlib.util.find_spec('jax') is None)"


def has_jax(python: str) -> bool:
    try:
        command = [python, "-c", _HAS_JAX]
        return (
            subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, cwd="/", check=False).returncode == 0
        )
    except OSError:
        return False


def choose_python(given: str | None) -> str:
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
    """JAX leaves this flag out of the key."""
    flags = re.sub(r"--xla_force_host_platform_device_count=\S*", "", environment.get("XLA_FLAGS", ""))
    environment = {name: value for name, value in environment.items() if name != "JAX_NUM_CPU_DEVICES"}
    return environment | {"XLA_FLAGS": f"{flags} --xla_force_host_platform_device_count={devices}".strip()}


class Machine(NamedTuple):
    """An interpreter's JAX, with its backend started."""

    jax: Probe
    backend: Backend
    processes: int = 1
    """How many may use the backend at once, of those that were wanted."""

    def trivial_record(self) -> Record:
        """It is there if previews work."""
        return Record.decode(bytes.fromhex(self.backend["record"] or ""))


def _ask(
    worker: Worker, python: str, config: Settings, needing: Capability | None, *, with_devices: bool = True
) -> Probe:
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


def _gets_the_same(second: Worker, python: str, config: Settings, first: Backend) -> bool:
    """Beside a process that holds an exclusive device, a second one fails, waits, or falls back to the CPU."""
    with contextlib.closing(second), swallowing(JaxCacheError):
        backend = _ask(second, python, config, None)["backend"]
        return backend is not None and backend["devices"] == first["devices"]
    return False


def probe(
    python: str,
    *,
    environment: dict[str, str] | None = None,
    config: Settings | None = None,
    needing: Capability | None = None,
    processes: int = 1,
) -> Machine:
    """`needing` is what the caller cannot do without, and `processes` how many it would like to have at once."""
    environment, started = plain_environment() | (environment or {}), time.monotonic()
    with contextlib.closing(Worker(python, environment)) as worker:
        found = _ask(worker, python, config or {}, needing)
        assert found["backend"]
        if needing and (problem := found["backend"]["uncacheable"]):
            raise JaxCacheError(f"in {python}, {problem}.")
        if processes > 1:
            second = Worker(python, environment)
            second.backend_seconds = min(second.backend_seconds, 10 + 2 * round(time.monotonic() - started))
            processes = processes if _gets_the_same(second, python, config or {}, found["backend"]) else 1
    return Machine(found, found["backend"], processes)


def choose_destination(
    location: Location, python: str | None, codec: str | None, for_path: str | None
) -> tuple[Destination, str | None]:
    """Also return the interpreter that was asked, if one was."""
    directory = location.spelled if for_path is None else locate(for_path, "--for").spelled
    if codec is not None:
        return Destination(directory, LABELS[codec], codec), None
    python = choose_python(python)
    with contextlib.closing(Worker(python, plain_environment())) as worker:
        found = _ask(worker, python, {}, "rekeying", with_devices=False)
    assert found["label"] and found["codec"]
    return Destination(directory, found["label"], found["codec"]), python
