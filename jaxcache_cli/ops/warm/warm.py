"""`warm`: makes jobs of a spec's items, or with --from of recorded programs, and carries them out."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ...configuration import Configuration
from ...errors import JaxCacheError
from ...explainer.components import describe_devices
from ...formats.wire import Message
from ...hooks.jax.jax_patterns import CUSTOM_PARTITIONING
from ...hooks.jax.versions import Capability
from ...hooks.launcher import plain_environment
from ...keys.names import module_of, short_name
from ...keys.record import Record
from ...keys.rekey import portable_id
from ...runs.events import HitEvent, MissEvent
from ...settings import Location, locate
from ...store.bundle import open_bundle
from ...store.parallel import Progress, no_progress
from ...units import version_tuple
from ...workers.interpreter import JaxRuntime, probe, with_host_devices
from ...workers.protocol import (
    REPLAY,
    VALIDATE,
    WARM,
    Compilable,
    JaxConfig,
    ReplayArguments,
    ValidateArguments,
    WarmArguments,
    WarmOutcome,
)
from ...workers.worker import Worker, run_program
from ..resolve import open_cache, open_local
from ..run.handle import RunHandle
from ..run.setup import RunSetup
from .jobs import WarmJob, WarmResult, run_jobs
from .spec import Spec

_CALLBACKS_REPLAY_FROM = (0, 11, 2)
_NO_RECORD = "it has no record: run it once under the hooks first"
_UNCHECKED = WarmOutcome(status="skipped", reason="a command cannot be checked without running it")


@dataclass(frozen=True)
class WarmOptions:
    python: str
    configuration: Configuration
    """Its [env] is in our own environment by now."""
    check: bool = False
    required_platform: str | None = None
    processes: int = 1


def _begin(options: WarmOptions, here: JaxRuntime) -> tuple[WarmOptions, WarmResult]:
    """The options as this machine allows them, and an empty result."""
    platform, devices = here.backend["platform"], describe_devices(here.backend["devices"])
    names = (platform, "gpu") if platform in ("cuda", "rocm") else (platform,)
    if options.required_platform and options.required_platform not in names:
        raise JaxCacheError(
            f"--require-platform {options.required_platform}, but {options.python} has only {platform}: {devices}. "
            "Nothing was compiled. Warm on the hardware that will run the program."
        )
    result = WarmResult(options.python, platform, devices)
    result.warnings += filter(None, [options.configuration.describe_overrides()])
    if here.processes < options.processes:
        result.warnings.append(f"-j {options.processes} was not used, since the device serves one process at a time.")
    return replace(options, processes=here.processes), result


def _carry_out(
    jobs: list[WarmJob[WarmOutcome]],
    handle: RunHandle,
    result: WarmResult,
    options: WarmOptions,
    folder: str | None,
    progress: Progress,
) -> None:
    status = 1
    try:
        for job, done in zip(jobs, run_jobs(jobs, options.python, folder, options.processes, progress), strict=True):
            for outcome in done.results:
                result.add(job.label, outcome)
            if done.failure is not None:
                result.add(job.label, {"status": "failed", "reason": done.failure})
            elif not done.results:
                result.add(job.label, {"status": "skipped", "reason": "its inputs yielded nothing"})
        status = int(bool(result.failed))
    finally:
        handle.finish(status)
    part = handle.own_part()
    result.seconds_compiling = round(part.counters.seconds_compiling, 4)
    notices = (notice["message"] for notice in part.notices)
    result.warnings = list(dict.fromkeys([*result.warnings, *notices]))


def warm(spec: Spec, location: Location, options: WarmOptions, progress: Progress) -> WarmResult:
    """Compile what a spec lists."""
    if not spec.items:
        raise JaxCacheError(f"{spec.path} has no [[function]], [[exported]] or [[command]] to warm.")
    open_local(location, "warm", may_be_missing=True)
    config = options.configuration.unset_config()
    has_only_commands = all(item.definition["kind"] == "command" for item in spec.items)
    if options.check and has_only_commands:
        raise JaxCacheError(
            f"--check has nothing to check: {spec.path} has only commands, which cannot be checked without running "
            "them. Use `jaxcache run --read-only --fail-on-miss -- CMD`."
        )
    needed: Capability = "counting" if has_only_commands else "previews"
    try:
        here = probe(options.python, config=config, needing=needed, processes=options.processes)
    except JaxCacheError as error:
        raise JaxCacheError(f"{options.configuration.file.get('path', spec.path)}: {error}") from None
    options, result = _begin(options, here)
    _validate(spec, config, options)
    handle = RunHandle(RunSetup(options.configuration, location, "jaxcache warm", read_only=options.check))
    _carry_out(list(_spec_jobs(spec, config, options, handle)), handle, result, options, spec.folder, progress)
    return result


def _module_of_item(item: Compilable) -> str:
    reference = item["target"] if item["kind"] == "function" else item["inputs"]
    return (reference or "").partition(":")[0]


def _validate(spec: Spec, config: JaxConfig, options: WarmOptions) -> None:
    """Raise for the mistakes that it takes JAX to find, before anything is compiled."""
    jobs: list[WarmJob[str]] = []
    for label, item, cases in spec.items:
        if item["kind"] != "command":
            asked = ValidateArguments(folder=spec.folder, config=config, item=item, cases=cases)
            perform = partial(Worker.run, task=VALIDATE, arguments=asked)
            jobs.append(WarmJob(label, _module_of_item(item), plain_environment(), perform))
    pairs = zip(jobs, run_jobs(jobs, options.python, spec.folder, options.processes, no_progress), strict=True)
    if mistakes := [f"{job.label}, {mistake}" for job, done in pairs for mistake in done.results]:
        raise JaxCacheError(f"{spec.path}: {' '.join(mistakes)}")


def _spec_jobs(
    spec: Spec, config: JaxConfig, options: WarmOptions, handle: RunHandle
) -> Iterator[WarmJob[WarmOutcome]]:
    for label, item, cases in spec.items:
        if item["kind"] == "command":
            environment = handle.environment(with_hooks=True, item=label)
            program, *arguments = item["run"]
            command = [options.python if program == "python" else program, *arguments]
            run = partial(_run_command, label, command, environment, spec.folder, handle)
            yield WarmJob(label, None, environment, (lambda _: [_UNCHECKED]) if options.check else run)
            continue
        environment = handle.environment(with_hooks=False)
        for case in cases:
            asked = WarmArguments(folder=spec.folder, config=config, item=item, case=case, check=options.check)
            name = f"{label} with {case['label']}" if case["label"] else label
            yield WarmJob(name, _module_of_item(item), environment, partial(Worker.run, task=WARM, arguments=asked))


def _run_command(
    label: str, command: list[str], environment: dict[str, str], folder: str, handle: RunHandle, _: Worker
) -> Iterator[WarmOutcome]:
    failure = run_program(command, environment, folder)
    processes = [process for process in handle.own_part().processes if process.start.get("item") == label]
    requests = [request.event for process in processes for request in process.requests]
    yield from map(_request_outcome, requests)
    if failure:
        yield {"status": "failed", "reason": f"it {failure}"}
    elif not requests:
        yield {"status": "skipped", "reason": "it compiled nothing under the hooks"}


def _request_outcome(request: HitEvent | MissEvent) -> WarmOutcome:
    if request["event"] == "hit":
        return {"status": "cached"}
    if request["stored"]:
        return {"status": "compiled"}
    reason = f"{module_of(request['key'])} was not stored: {request.get('outcome')}"
    return {"status": "skipped" if request["not_stored"] else "failed", "reason": reason, "key": request["key"]}


def replay(source: str, location: Location, options: WarmOptions, progress: Progress) -> WarmResult:
    """Compile again, for this machine, the programs that a bundle or a cache has records of."""
    open_local(location, "warm", may_be_missing=True)
    here = probe(options.python, needing="replaying", processes=options.processes)
    options, result = _begin(options, here)
    with tempfile.TemporaryDirectory() as scratch:
        chosen: dict[str, tuple[str, dict[str, str], object]] = {}
        for key, record in _records(source):
            if record is None:
                result.add(short_name(key), {"status": "skipped", "reason": _NO_RECORD, "key": key})
            elif reason := _why_not_replayable(record, here):
                result.add(short_name(key), {"status": "skipped", "reason": reason, "key": key})
            elif (path := os.path.join(scratch, portable_id(record))) not in chosen:
                Path(path).write_bytes(record.encode())
                chosen[path] = key, _recorded_variables(record), tuple(record.facts["flags"].get("argv", ()))
        if not chosen and not result.skipped:
            raise JaxCacheError(f"{source} holds nothing to replay.")
        handle = RunHandle(RunSetup(options.configuration, location, "jaxcache warm", read_only=options.check))
        base, jobs = handle.environment(with_hooks=False), []
        base.pop("JAX_NUM_CPU_DEVICES", None)
        for path, (key, variables, arguments) in chosen.items():
            perform = partial(Worker.run, task=REPLAY, arguments=ReplayArguments(record_path=path, check=options.check))
            jobs.append(WarmJob(short_name(key), (*variables.values(), arguments), base | variables, perform))
        _carry_out(jobs, handle, result, options, None, progress)
    return result


def _records(source: str) -> Iterator[tuple[str, Record | None]]:
    location = locate(source, "--from")
    if os.path.isfile(location.place):
        with open_bundle(location.place) as bundle:
            yield from ((key, bundle.record(key)) for key in bundle.keys)
    else:
        cache = open_cache(location)
        cache.require_known_format()
        yield from ((key, cache.usable_record(key)) for key in sorted(cache.keys()))


def _why_not_replayable(record: Record, here: JaxRuntime) -> str | None:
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


def _recorded_variables(record: Record) -> dict[str, str]:
    """The program's own flags and CPU count, without which its keys would not come out."""
    flags = {name: " ".join(record.facts["flags"].get(name, ())) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")}
    is_cpu = record.header["platform"] == "cpu"
    return with_host_devices(flags, sum(record.facts["devices"]["kinds"].values())) if is_cpu else flags
