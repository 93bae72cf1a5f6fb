"""`warm SPEC`."""

from __future__ import annotations

import functools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass

from ...encoding import Json
from ...errors import JaxCacheError
from ...keys.names import module_of
from ...settings import DIRECTORY_VARIABLE, PARENT_VARIABLE, Location
from ...store.parallel import Progress, no_progress
from ...workers.client import Worker, describe_exit, last_line, plain_environment
from ...workers.interpreter import probe
from ..open import open_local
from ..run.command import Command, add_hooks
from .jobs import Job, WarmResult, begin, run_jobs
from .spec import Item, Spec, as_variable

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


def _group(item: Item) -> str:
    return str((item.definition.get("target") or item.definition.get("inputs") or "").partition(":")[0])


def _validate(spec: Spec, config: Json, options: WarmOptions) -> None:
    def job(item: Item) -> Job:
        arguments: Json = {"folder": spec.folder, "config": config, "item": item.definition, "cases": item.cases}
        return Job(
            item.label,
            _group(item),
            plain_environment() | spec.environment,
            lambda w: w.request("validate", **arguments),
        )

    jobs = [job(item) for item in spec.items if item.definition["kind"] != "command"]
    found = run_jobs(jobs, options.python, spec.folder, options.processes, no_progress)
    pairs = zip(jobs, found, strict=True)
    if mistakes := [f"{job.label}, {r['mistake']}" for job, results in pairs for r in results if "mistake" in r]:
        raise JaxCacheError(f"{spec.path}: {' '.join(mistakes)}")


def _run_command(
    item: Item, spec: Spec, environment: dict[str, str], python: str, command: Command, _: Worker
) -> Iterator[Json]:
    words = item.definition["run"]
    # JAX reads each setting's default from the variable of the same name.
    settings = {name.upper(): as_variable(value) for name, value in spec.config.items() if name != _DIRECTORY_SETTING}
    parent = json.dumps(json.loads(environment[PARENT_VARIABLE]) | {"item": item.label})
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.call(
                [python if words[0] == "python" else words[0], *words[1:]],
                env=add_hooks(environment | settings | {PARENT_VARIABLE: parent}),
                cwd=spec.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        except OSError as error:
            yield {"status": "failed", "reason": f"cannot run {words[0]}: {error.strerror}"}
            return
        processes = [process for process in command.own_part().processes if process.start.get("item") == item.label]
        requests = [request for process in processes for request in process.requests]
        yield from map(_request_result, requests)
        if status:
            yield {"status": "failed", "reason": f"it {describe_exit(status)}{last_line(output)}"}
        elif not requests:
            yield {"status": "skipped", "reason": "it compiled nothing under the hooks"}


def _unchecked(_: Worker) -> list[Json]:
    return [{"status": "skipped", "reason": "a command cannot be checked without running it"}]


def _request_result(request: Json) -> Json:
    if request["event"] == "hit":
        return {"status": "cached"}
    if request["stored"]:
        return {"status": "compiled", "seconds": request["seconds"]}
    reason = f"{module_of(request['key'])} was not stored: {request['outcome']}"
    return {"status": "skipped" if request["not_stored"] else "failed", "reason": reason, "key": request["key"]}


def _jobs(spec: Spec, config: Json, options: WarmOptions, command: Command, location: Location) -> Iterator[Job]:
    environment = command.environment(with_hooks=False) | spec.environment | {DIRECTORY_VARIABLE: location.spelled}
    for item in spec.items:
        if item.definition["kind"] == "command":
            perform = functools.partial(_run_command, item, spec, environment, options.python, command)
            yield Job(item.label, None, environment, _unchecked if options.check else perform)
            continue
        for case in item.cases:
            arguments: Json = {"folder": spec.folder, "config": config, "item": item.definition, "case": case}
            label = f"{item.label} with {case['label']}" if case["label"] else item.label
            yield Job(
                label,
                _group(item),
                environment,
                functools.partial(Worker.request, task="warm", check=options.check, **arguments),
            )


def carry_out(
    jobs: list[Job], command: Command, result: WarmResult, options: WarmOptions, folder: str | None, progress: Progress
) -> None:
    status = 1
    try:
        for job, results in zip(jobs, run_jobs(jobs, options.python, folder, options.processes, progress), strict=True):
            for found in results or [{"status": "skipped", "reason": "its inputs yielded nothing"}]:
                result.add(job.label, found)
        status = int(bool(result.failed))
    finally:
        command.finish(status)
    result.warnings += dict.fromkeys(notice["message"] for notice in command.own_part().notices)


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
    needed = "counting" if has_only_commands else "previews"
    try:
        probed = probe(options.python, with_devices=True, environment=spec.environment, config=config, needing=needed)
    except JaxCacheError as error:
        raise JaxCacheError(f"{spec.path}: {error}") from None
    result = begin(options.python, probed, options.required_platform)
    _validate(spec, config, options)
    command = Command(location, "jaxcache warm", read_only=options.check)
    carry_out(list(_jobs(spec, config, options, command, location)), command, result, options, spec.folder, progress)
    return result
