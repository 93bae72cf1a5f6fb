"""`verify --load`: loads each entry in a child process, so that a crash or a hang is pinned on that entry."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...errors import JaxCacheError
from ...formats import releases
from ...formats.executable import Executable, platforms_differ, read_executable, targets_differ
from ...formats.options import assigned_devices
from ...hooks.jax.jax_patterns import calls_the_program
from ...hooks.launcher import plain_environment
from ...keys.fields import Devices
from ...keys.record import Record
from ...store.entries import EntryStore
from ...store.listing import Entry
from ...store.parallel import Progress
from ...workers.interpreter import JaxRuntime, probe, with_host_devices
from ...workers.protocol import LOAD, SAMPLE, LoadArguments
from ...workers.worker import TaskError, Worker, WorkerDiedError
from ..inspect import open_entry
from .checks import Fault, ProblemKind

# JAX numbers the CPU devices of the next process from here on.
_MOST_HOST_DEVICES = 2048
# XLA raises one class for everything.
_NOT_ITS_FAULT = re.compile(
    r"RESOURCE_EXHAUSTED|MemoryError|bad_alloc|out of memory|allocate memory|No FFI handler|No registered impl", re.I
)
_DEATHS: dict[str, ProblemKind] = {"crash": "load-crash", "killed": "load-killed", "hang": "load-hang"}


@dataclass
class LoadResults:
    loaded: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    failed: dict[Entry, Fault] = field(default_factory=dict)


class _Skipped(NamedTuple):
    reason: str


class _Loadable(NamedTuple):
    entry: Entry
    hardware: dict[str, str]
    arguments: LoadArguments


def _why_not_loadable(facts: Executable, record: Record | None, here: JaxRuntime, own: Record) -> str | None:
    if platforms_differ(facts.platform or "", here.backend["platform"]) or not facts.options or not facts.devices:
        return "for another backend" if facts.platform and facts.devices else "in a format that is not known"
    if record:
        builds = record.header["build"], here.jax["build"]
        if record.header["jaxlib"] != here.jax["jaxlib"] or (all(builds) and builds[0] != builds[1]):
            return "from another jaxlib"
        if record.facts["devices"]["processes"] > 1:
            return "for a multi-process job"
    elif releases.estimate_release(facts.options) != releases.estimate_release(own.components["compile_options"]):
        return "from another jaxlib, by estimate"
    if any(map(calls_the_program, facts.custom_calls or ())):
        return "tied to the program's own callbacks"
    if facts.platform == "cpu" and max(_devices(facts)) >= _MOST_HOST_DEVICES:
        return "for a multi-process job"
    return None


def _devices(facts: Executable) -> list[int]:
    return assigned_devices(facts.options or b"") or list(range(facts.devices or 1))


def _hardware(facts: Executable, devices: Devices | None) -> dict[str, str]:
    """The hardware that it is for, as far as that is known. `devices` is what a record says of them."""
    named = {"kinds": ",".join(sorted(devices["kinds"])), "model": devices["cpu"] or ""} if devices else {}
    return {**(facts.target or {}), **named}


def _own_hardware(worker: Worker, here: JaxRuntime) -> dict[str, str]:
    try:
        [sample] = worker.run(SAMPLE, None)
    except TaskError as error:
        raise JaxCacheError(f"JAX cannot compile in {here.jax['python']}: {error}") from None
    return _hardware(read_executable(memoryview(sample)), here.backend["devices"])


@functools.lru_cache(maxsize=256)
def _interned(options: bytes) -> bytes:
    """One copy of these bytes. Most entries have the same options, which need be held only once."""
    return options


def _examine(cache: EntryStore, entry: Entry, here: JaxRuntime, own: Record) -> _Loadable | _Skipped:
    try:
        artifact = open_entry(cache, entry)
        facts = read_executable(artifact.content)
        if reason := _why_not_loadable(facts, artifact.record, here, own):
            return _Skipped(reason)
    except JaxCacheError:
        return _Skipped("in a format that is not known")
    if artifact.codec == "zstd" and here.jax["codec"] != "zstd":
        return _Skipped("compressed with zstd, which that interpreter cannot read")
    options = _interned(facts.options or b"")
    hardware = _hardware(facts, artifact.record.facts["devices"] if artifact.record else None)
    platform, devices = here.backend["platform"], _devices(facts)
    arguments = LoadArguments(platform=platform, place=cache.place, name=entry.name, devices=devices, options=options)
    return _Loadable(entry, hardware, arguments)


def load_entries(
    cache: EntryStore, entries: Sequence[Entry], python: str, timeout: float, progress: Progress
) -> LoadResults:
    here, loads = probe(python, needing="loading"), LoadResults()
    own = here.trivial_record()
    examined = [_examine(cache, entry, here, own) for entry in entries]
    loads.skipped.update(each.reason for each in examined if isinstance(each, _Skipped))
    fitting = [each for each in examined if isinstance(each, _Loadable)]
    most_devices = max((max(each.arguments["devices"]) + 1 for each in fitting), default=1)
    environment = with_host_devices(plain_environment(), most_devices if here.backend["platform"] == "cpu" else 1)
    with Worker(python, environment) as worker:
        own_hardware = _own_hardware(worker, here) if fitting else {}
        for done, (entry, hardware, arguments) in enumerate(fitting, 1):
            # A shared cache holds sound entries that would fail here, and --fix must not take them.
            is_foreign = targets_differ(own_hardware, hardware)
            trouble = _Skipped("for other hardware") if is_foreign else _load(worker, arguments, timeout)
            if isinstance(trouble, Fault) and trouble.kind in ("load-crash", "load-error"):
                # What earlier entries left in that process may be to blame, and --fix removes this one.
                worker.stop()
                trouble = _load(worker, arguments, timeout)
            if trouble is None:
                loads.loaded += 1
            elif isinstance(trouble, Fault):
                loads.failed[entry] = trouble
            else:
                loads.skipped[trouble.reason] += 1
            progress(done, len(fitting))
    return loads


def _load(worker: Worker, arguments: LoadArguments, timeout: float) -> Fault | _Skipped | None:
    has_started = False
    try:
        # The clock starts once JAX is up and the entry is read, so neither is held against it.
        for has_devices in worker.run(LOAD, arguments, later_timeout=timeout):
            has_started = has_devices
    except TaskError as error:
        if not has_started:
            return _Skipped(f"not readable by that interpreter ({error})")
        if _NOT_ITS_FAULT.search(str(error)):
            return _Skipped("in need of memory or FFI targets that this process lacks")
        if isinstance(error, WorkerDiedError):
            return Fault(_DEATHS[error.how], f"loading it {error}")
        return Fault("load-error", f"it does not load: {error}")
    return None if has_started else _Skipped("for devices that are not here")
