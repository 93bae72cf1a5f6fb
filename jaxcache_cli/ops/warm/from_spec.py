"""`warm SPEC`."""

from __future__ import annotations

import functools
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...errors import JaxCacheError
from ...hooks.jax.capabilities import Capability
from ...hooks.launcher import add_hooks, plain_environment
from ...keys.names import module_of
from ...runs.events import Hit, Miss
from ...settings import DIRECTORY_VARIABLE, Location
from ...store.parallel import Progress, no_progress
from ...workers.client import Worker, describe_exit, last_line, relay_debug_lines
from ...workers.interpreter import probe
from ...workers.protocol import VALIDATE, WARM, Compilable, Mistake, Settings, ValidateArguments, WarmArguments, Warmed
from ..open import open_local
from ..run.command import Launch
from ..run.opening import Opening
from .jobs import Job, WarmResult, begin, run_jobs
from .spec import Item, Program, Spec, as_variable

_DIRECTORY_SETTING = DIRECTORY_VARIABLE.lower()


@dataclass(frozen=True)
class WarmOptions:
    python: str
    check: bool = False
    required_platform: str | None = None
    processes: int = 1


def directory_in(spec: Spec) -> str | None:
    directory = spec.config.get(_DIRECTORY_SETTING) or spec.environment.get(DIRECTORY_VARIABLE)
    return str(directory) if directory else None


def _group(compilable: Compilable) -> str:
    reference = compilable["target"] if compilable["kind"] == "function" else compilable["inputs"]
    return (reference or "").partition(":")[0]


def _validate(spec: Spec, config: Settings, options: WarmOptions) -> None:
    jobs: list[Job[Mistake]] = []
    for item in spec.items:
        if item.definition["kind"] != "command":
            asked = ValidateArguments(folder=spec.folder, config=config, item=item.definition, cases=item.cases)
            perform = functools.partial(Worker.run, task=VALIDATE, arguments=asked)
            jobs.append(Job(item.label, _group(item.definition), plain_environment() | spec.environment, perform))
    pairs = zip(jobs, run_jobs(jobs, options.python, spec.folder, options.processes, no_progress), strict=True)
    if mistakes := [f"{job.label}, {found['mistake']}" for job, finished in pairs for found in finished.results]:
        raise JaxCacheError(f"{spec.path}: {' '.join(mistakes)}")


def _run_command(
    label: str, program: Program, spec: Spec, environment: dict[str, str], python: str, launch: Launch, _: Worker
) -> Iterator[Warmed]:
    words = program["run"]
    # JAX reads each setting's default from the variable of the same name.
    settings = {name.upper(): as_variable(value) for name, value in spec.config.items() if name != _DIRECTORY_SETTING}
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.call(
                [python if words[0] == "python" else words[0], *words[1:]],
                env=add_hooks(environment | settings),
                cwd=spec.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            yield {"status": "failed", "reason": f"cannot run {words[0]}: {error.strerror}"}
            return
        relay_debug_lines(output)
        processes = [process for process in launch.own_part().processes if process.start.get("item") == label]
        requests = [request.event for process in processes for request in process.requests]
        yield from map(_request_result, requests)
        if status:
            yield {"status": "failed", "reason": f"it {describe_exit(status)}{last_line(output)}"}
        elif not requests:
            yield {"status": "skipped", "reason": "it compiled nothing under the hooks"}


def _unchecked(_: Worker) -> list[Warmed]:
    return [{"status": "skipped", "reason": "a command cannot be checked without running it"}]


def _request_result(request: Hit | Miss) -> Warmed:
    if request["event"] == "hit":
        return {"status": "cached"}
    if request["stored"]:
        return {"status": "compiled", "seconds": request["seconds"]}
    reason = f"{module_of(request['key'])} was not stored: {request.get('outcome')}"
    return {"status": "skipped" if request["not_stored"] else "failed", "reason": reason, "key": request["key"]}


def _jobs(
    spec: Spec, config: Settings, options: WarmOptions, launch: Launch, location: Location
) -> Iterator[Job[Warmed]]:
    own = spec.environment | {DIRECTORY_VARIABLE: location.spelled}
    for item in spec.items:
        if item.definition["kind"] == "command":
            environment = launch.environment(with_hooks=False, item=item.label) | own
            run = functools.partial(
                _run_command, item.label, item.definition, spec, environment, options.python, launch
            )
            yield Job(item.label, None, environment, _unchecked if options.check else run)
        else:
            yield from _case_jobs(
                item, item.definition, spec, config, launch.environment(with_hooks=False) | own, options
            )


def _case_jobs(
    item: Item, compilable: Compilable, spec: Spec, config: Settings, environment: dict[str, str], options: WarmOptions
) -> Iterator[Job[Warmed]]:
    for case in item.cases:
        asked = WarmArguments(folder=spec.folder, config=config, item=compilable, case=case, check=options.check)
        label = f"{item.label} with {case['label']}" if case["label"] else item.label
        yield Job(label, _group(compilable), environment, functools.partial(Worker.run, task=WARM, arguments=asked))


def carry_out(
    jobs: list[Job[Warmed]],
    launch: Launch,
    result: WarmResult,
    options: WarmOptions,
    folder: str | None,
    progress: Progress,
) -> None:
    status = 1
    try:
        for job, done in zip(jobs, run_jobs(jobs, options.python, folder, options.processes, progress), strict=True):
            for warmed in done.results:
                result.add(job.label, warmed)
            if done.failure is not None:
                result.add(job.label, {"status": "failed", "reason": done.failure})
            elif not done.results:
                result.add(job.label, {"status": "skipped", "reason": "its inputs yielded nothing"})
        status = int(bool(result.failed))
    finally:
        launch.finish(status)
    result.warnings += dict.fromkeys(notice["message"] for notice in launch.own_part().notices)


def warm(spec: Spec, location: Location, options: WarmOptions, progress: Progress) -> WarmResult:
    if not spec.items:
        raise JaxCacheError(f"{spec.path} has no [[function]], [[exported]] or [[command]] to warm.")
    open_local(location, "warm", may_be_missing=True)
    config = {name: value for name, value in spec.config.items() if name != _DIRECTORY_SETTING}
    has_only_commands = all(item.definition["kind"] == "command" for item in spec.items)
    if options.check and has_only_commands:
        raise JaxCacheError(
            f"--check has nothing to check: {spec.path} has only commands, which cannot be checked without running "
            "them. Use `jaxcache run --read-only --fail-on-miss -- CMD`."
        )
    needed: Capability = "counting" if has_only_commands else "previews"
    try:
        probed = probe(
            options.python, environment=spec.environment, config=config, needing=needed, processes=options.processes
        )
    except JaxCacheError as error:
        raise JaxCacheError(f"{spec.path}: {error}") from None
    result = begin(options.python, probed, options.required_platform, options.processes)
    options = replace(options, processes=probed.processes)
    _validate(spec, config, options)
    launch = Launch(Opening(location, "jaxcache warm", read_only=options.check))
    carry_out(list(_jobs(spec, config, options, launch, location)), launch, result, options, spec.folder, progress)
    return result
