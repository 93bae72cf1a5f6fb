"""The user's interpreter, which may not be ours, and what its JAX puts in keys."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys

from ..encoding import Json
from ..errors import JaxCacheError
from ..hooks.jax.capabilities import explain_loss
from ..keys.rekey import LABELS, Target
from ..settings import Location, check_jax_size_variable, locate
from .client import TaskError, Worker, plain_environment

_HAS_JAX = "import importlib.util, sys; sys.exit(importlib.util.find_spec('jax') is None)"


def _has_jax(python: str) -> bool:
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
        return os.path.abspath(found) if found and _has_jax(os.path.abspath(found)) else sys.executable
    found = shutil.which(os.path.expanduser(given))
    if found is None:
        raise JaxCacheError(f"--python {given} is not a program that can be run. Give the path of an interpreter.")
    if not _has_jax(os.path.abspath(found)):
        raise JaxCacheError(f"--python {given} has no JAX. Give the interpreter that runs your program.")
    return os.path.abspath(found)


def with_host_devices(environment: dict[str, str], devices: int) -> dict[str, str]:
    """JAX leaves this flag out of the key."""
    flags = re.sub(r"--xla_force_host_platform_device_count=\S*", "", environment.get("XLA_FLAGS", ""))
    environment = {name: value for name, value in environment.items() if name != "JAX_NUM_CPU_DEVICES"}
    return environment | {"XLA_FLAGS": f"{flags} --xla_force_host_platform_device_count={devices}".strip()}


def probe(
    python: str,
    *,
    with_devices: bool,
    environment: dict[str, str] | None = None,
    config: Json | None = None,
    needing: str | None = None,
) -> Json:
    """`needing` is a capability that the caller cannot do without."""
    check_jax_size_variable()
    with contextlib.closing(Worker(python, plain_environment() | (environment or {}))) as worker:
        try:
            [found] = worker.request("probe", config=config or {}, with_devices=with_devices)
        except TaskError as error:
            is_config = str(error).startswith("[config]")
            raise JaxCacheError(str(error) if is_config else f"JAX does not start in {python}: {error}") from None
    if needing and (problem := found["lost"].get(needing)):
        raise JaxCacheError(f"in {python}, {explain_loss(found['jax'], needing, problem)}")
    return found


def choose_target(
    location: Location, python: str | None, codec: str | None, for_path: str | None
) -> tuple[Target, str | None]:
    """Also return the interpreter that was asked, if one was."""
    directory = location.spelled if for_path is None else locate(for_path, "--for").spelled
    if codec is not None:
        return Target(directory, LABELS[codec], codec), None
    python = choose_python(python)
    found = probe(python, with_devices=False, needing="rekeying")
    return Target(directory, found["label"], found["codec"]), python
