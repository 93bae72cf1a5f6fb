"""The user's interpreter, which may not be ours, and what its JAX puts in keys."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass

from ..errors import JaxCacheError
from ..formats import options
from ..keys.describe import describe_backend, describe_components, describe_devices
from ..keys.record import Json, Record, digest, to_json
from ..keys.rekey import LABELS, Target
from ..settings import Location, locate
from .workers import TaskError, Worker, plain_environment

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
    must_recognise: bool = True,
) -> Json:
    with contextlib.closing(Worker(python, plain_environment() | (environment or {}))) as worker:
        try:
            [found] = worker.request("probe", config=config or {}, with_devices=with_devices)
        except TaskError as error:
            is_config = str(error).startswith("[config]")
            raise JaxCacheError(str(error) if is_config else f"JAX does not start in {python}: {error}") from None
    if found["unrecognised"] and must_recognise:
        raise JaxCacheError(f"JAX {found['jax']} in {python} is not one that we recognise: {found['unrecognised']}.")
    return found


def choose_target(
    location: Location, python: str | None, codec: str | None, for_path: str | None
) -> tuple[Target, str | None]:
    """Also return the interpreter that was asked, if one was."""
    directory = location.spelled if for_path is None else locate(for_path, "--for").spelled
    if codec is not None:
        return Target(directory, LABELS[codec], codec), None
    python = choose_python(python)
    found = probe(python, with_devices=False)
    return Target(directory, found["label"], found["codec"]), python


@dataclass(frozen=True)
class Fingerprint:
    fingerprint: str
    parts: dict[str, str]
    python: str


def fingerprint(python: str, environment: dict[str, str], config: Json) -> Fingerprint:
    found = probe(python, with_devices=True, environment=environment, config=config)
    record = Record.decode(bytes.fromhex(found["record"]))
    # The path is left out because `unpack` and the hooks see past it.
    hashed = record.components | {"compile_options": options.with_cache_path(record.components["compile_options"], ".")}
    everything = to_json([[digest(value) for value in hashed.values()], found["devices"]["kinds"], found["codec"]])
    summaries = describe_components(record)
    parts = {
        "jaxlib": found["jaxlib"],
        "backend": describe_backend(record),
        "devices": describe_devices(found["devices"]),
        "accelerator_config": record.header["digests"]["accelerator_config"],
        "xla_flags": summaries["xla_flags"],
        "compile_options": summaries["compile_options"].partition("; cache path")[0],
        "codec": found["codec"],
    }
    version = re.sub(r"[^\w.]", "_", found["jaxlib"])
    return Fingerprint(f"jaxlib{version}-{found['platform']}-{digest(everything)[:16]}", parts, python)
