"""`verify --load`: loads each entry in a child process, so that a crash or a hang is pinned on that entry."""

from __future__ import annotations

import contextlib
import re
import sys
from collections import Counter
from typing import NamedTuple

from ...encoding import Json
from ...errors import JaxCacheError
from ...formats import releases
from ...formats.executable import Executable, platforms_differ, read_executable, targets_differ
from ...formats.options import assigned_devices
from ...keys.record import Record
from ...store.entries import Entry
from ...store.local import LocalEntryStore
from ...store.parallel import Progress
from ...workers.client import TaskError, Worker, WorkerDiedError, plain_environment
from ...workers.interpreter import probe, with_host_devices
from ..inspect.artifact import open_entry
from .verify import Verification

# JAX numbers the CPU devices of the next process from here on.
_MOST_HOST_DEVICES = 2048
_NOT_ITS_FAULT = re.compile(
    r"RESOURCE_EXHAUSTED|MemoryError|bad_alloc|out of memory|allocate memory|No FFI handler|No registered impl", re.I
)


class _Loadable(NamedTuple):
    entry: Entry
    devices: list[int]
    hardware: Json
    options: str
    """In hex."""


def _misfit(facts: Executable, record: Record | None, here: Json, own: Record) -> str | None:
    if platforms_differ(facts.platform or "", here["platform"]) or not facts.options or not facts.devices:
        return "for another backend" if facts.platform and facts.devices else "in a format that is not known"
    if record:
        builds = record.header["build"], here["build"]
        if record.header["jaxlib"] != here["jaxlib"] or (all(builds) and builds[0] != builds[1]):
            return "from another jaxlib"
        if record.facts["devices"]["processes"] > 1:
            return "for a multi-process job"
    elif releases.estimate_release(facts.options) != releases.estimate_release(own.components["compile_options"]):
        return "from another jaxlib, by estimate"
    if any("callback" in call or "Partitioning" in call for call in facts.custom_calls or ()):
        return "tied to the program's own callbacks"
    if facts.platform == "cpu" and max(_devices(facts)) >= _MOST_HOST_DEVICES:
        return "for a multi-process job"
    return None


def _devices(facts: Executable) -> list[int]:
    return assigned_devices(facts.options or b"") or list(range(facts.devices or 1))


def _hardware(facts: Executable, devices: Json | None) -> Json:
    """As far as it is known. `devices` is what a record says of them."""
    return {**(facts.target or {}), **({"kinds": sorted(devices["kinds"]), "model": devices["cpu"]} if devices else {})}


def _own_hardware(worker: Worker, here: Json) -> Json:
    try:
        [sample] = worker.request("sample")
    except TaskError as error:
        raise JaxCacheError(f"JAX cannot compile in {here['python']}: {error}") from None
    return _hardware(read_executable(memoryview(bytes.fromhex(sample["executable"]))), here["devices"])


def load_entries(
    cache: LocalEntryStore, verification: Verification, python: str, timeout: float, progress: Progress
) -> None:
    here = probe(python, with_devices=True, needing="loading")
    own = Record.decode(bytes.fromhex(here["record"]))
    skipped: Counter[str] = Counter()
    fitting: list[_Loadable] = []
    for entry, _ in verification.sound:
        try:
            artifact = open_entry(cache, entry)
            facts = read_executable(artifact.content)
            misfit = _misfit(facts, artifact.record, here, own)
        except JaxCacheError:
            misfit = "in a format that is not known"
        if not misfit and artifact.codec == "zstd" and here["codec"] != "zstd":
            misfit = "compressed with zstd, which that interpreter cannot read"
        if misfit:
            skipped[misfit] += 1
        else:
            recorded = artifact.record.facts["devices"] if artifact.record else None
            # Most entries have the same options, which need be held only once.
            options = sys.intern((facts.options or b"").hex())
            fitting.append(_Loadable(entry, _devices(facts), _hardware(facts, recorded), options))
    host_devices = max((max(item.devices) + 1 for item in fitting), default=1) if here["platform"] == "cpu" else 1
    environment = with_host_devices(plain_environment(), host_devices)
    failed: set[str] = set()
    loaded = 0
    with contextlib.closing(Worker(python, environment)) as worker:
        own_hardware = _own_hardware(worker, here) if fitting else {}
        for done, item in enumerate(fitting, 1):
            # A shared cache holds sound entries that would fail here, and --fix must not take them.
            if targets_differ(own_hardware, item.hardware):
                outcome, message = "skipped", "for other hardware"
            else:
                outcome, message = _load(worker, cache, item, timeout)
            if outcome in ("load-crash", "load-error"):
                # What earlier entries left in that process may be to blame, and --fix removes this one.
                with contextlib.closing(Worker(python, environment)) as alone:
                    outcome, message = _load(alone, cache, item, timeout)
            loaded += outcome == "loaded"
            if outcome == "skipped":
                skipped[message] += 1
            elif outcome != "loaded":
                verification.report_damage(item.entry, outcome, message)
                failed.add(item.entry.name)
            progress(done, len(fitting))
    verification.sound = [pair for pair in verification.sound if pair[0].name not in failed]
    verification.result.loaded, verification.result.not_loaded = loaded, dict(skipped)


def _load(worker: Worker, cache: LocalEntryStore, item: _Loadable, timeout: float) -> tuple[str, str]:
    task = {"place": cache.place, "name": item.entry.name, "devices": item.devices, "options": item.options}
    has_started = False
    try:
        # The clock starts once JAX is up and the entry is read, so neither is held against it.
        for reply in worker.request("load", later_timeout=timeout, **task):
            has_started = reply["has_devices"]
    except TaskError as error:
        if not has_started:
            return "skipped", f"not readable by that interpreter ({error})"
        if _NOT_ITS_FAULT.search(str(error)):
            return "skipped", "in need of memory or FFI targets that this process lacks"
        if isinstance(error, WorkerDiedError):
            return f"load-{error.how}", f"loading it {error}"
        return "load-error", f"it does not load: {error}"
    return ("loaded", "") if has_started else ("skipped", "for devices that are not here")
