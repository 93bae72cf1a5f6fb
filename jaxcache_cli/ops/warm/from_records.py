"""`warm --from`: compiles recorded programs again, for this machine."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace

from ...errors import JaxCacheError
from ...formats.wire import Message
from ...hooks.jax.spellings import CUSTOM_PARTITIONING
from ...keys.names import short_name
from ...keys.record import Record
from ...keys.rekey import portable_id
from ...settings import Location, locate
from ...store.bundle import open_bundle
from ...store.parallel import Progress
from ...units import version_tuple
from ...workers.client import Worker
from ...workers.interpreter import Machine, probe, with_host_devices
from ...workers.protocol import REPLAY, ReplayArguments
from ..open import open_cache, open_local
from ..run.command import Launch
from ..run.opening import Opening
from .from_spec import WarmOptions, carry_out
from .jobs import Job, WarmResult, begin

_CALLBACKS_REPLAY_FROM = (0, 11, 2)
_NO_RECORD = "it has no record: run it once under the hooks first"


def _records(source: str) -> Iterator[tuple[str, Record | None]]:
    location = locate(source, "--from")
    if os.path.isfile(location.place):
        with open_bundle(location.place) as bundle:
            yield from ((key, bundle.record(key)) for key in bundle.keys)
    else:
        cache = open_cache(location)
        cache.require_known_format()
        yield from ((key, cache.usable_record(key)) for key in sorted(cache.keys()))


def _objection(record: Record, here: Machine) -> str | None:
    header, facts = record.header, record.facts
    if not record.has_module:
        return "its record lacks the module, which was too large"
    if header["jaxlib"] != here.jax["jaxlib"]:
        return f"it is from jaxlib {header['jaxlib']}, and this is {here.jax['jaxlib']}"
    if header["platform"] not in (here.backend["platform"], "cpu"):
        return f"it is for the platform {header['platform']}, and this is {here.backend['platform']}"
    if facts["callbacks"] and version_tuple(here.jax["jax"]) < _CALLBACKS_REPLAY_FROM:
        return "it has a host callback, and before JAX 0.11.2 a replayed one crashes the program"
    if CUSTOM_PARTITIONING.encode() in b"".join(record.module()):
        return "it uses custom partitioning, which needs the program's own code"
    if facts["devices"]["processes"] > 1:
        return "it is from a multi-process job"
    if Message(record.components["compile_options"]).child(3).size(14):
        return "it was optimized with a profile, which the record does not hold"
    return None


def _environment(record: Record, base: dict[str, str]) -> dict[str, str]:
    """The program's own flags and CPU count, or its keys would not come out."""
    facts = record.facts
    flags = {name: " ".join(facts["flags"].get(name, ())) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}
    is_cpu = record.header["platform"] == "cpu"
    return with_host_devices(base | flags, sum(facts["devices"]["kinds"].values())) if is_cpu else base | flags


def replay(source: str, location: Location, options: WarmOptions, progress: Progress) -> WarmResult:
    open_local(location, "warm", may_be_missing=True)
    here = probe(options.python, needing="replaying", processes=options.processes)
    result = begin(options.python, here, options.required_platform, options.processes)
    with tempfile.TemporaryDirectory() as scratch:
        chosen: dict[str, tuple[str, dict[str, str], object]] = {}
        for key, record in _records(source):
            if record is None:
                result.add(short_name(key), {"status": "skipped", "reason": _NO_RECORD, "key": key})
            elif objection := _objection(record, here):
                result.add(short_name(key), {"status": "skipped", "reason": objection, "key": key})
            elif (portable := portable_id(record)) not in chosen:
                with open(os.path.join(scratch, portable), "wb") as file:
                    file.write(record.encode())
                chosen[portable] = key, _environment(record, {}), tuple(record.facts["flags"].get("argv", ()))
        if not chosen and not result.skipped:
            raise JaxCacheError(f"{source} holds nothing to replay.")
        launch = Launch(Opening(location, "jaxcache warm", read_only=options.check))
        base = {
            name: value for name, value in launch.environment(with_hooks=False).items() if name != "JAX_NUM_CPU_DEVICES"
        }
        jobs = [
            Job(
                short_name(key),
                (*flags.values(), arguments),
                base | flags,
                functools.partial(
                    Worker.run,
                    task=REPLAY,
                    arguments=ReplayArguments(path=os.path.join(scratch, portable), check=options.check),
                ),
            )
            for portable, (key, flags, arguments) in chosen.items()
        ]
        carry_out(jobs, launch, result, replace(options, processes=here.processes), None, progress)
    return result
