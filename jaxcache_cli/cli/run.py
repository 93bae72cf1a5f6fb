"""`run`: its options, and what it does before and after its program.

The program waits for all that is imported at the top, so that is little, and not Typer.
"""

import functools
import importlib
import math
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from .. import settings
from ..debug import swallowing
from ..errors import JaxCacheError, from_os_error
from ..hooks.launcher import add_hooks, plain_environment
from ..ops.output_files import check_writable, replacing
from ..ops.run.setup import RunSetup, set_up_program
from ..ops.run.supervise import Ended, run_program, take_signal
from ..runs.commands import program_name
from ..units import parse_size
from . import output, project

if TYPE_CHECKING:
    from ..ops.run.baseline import BaselineGate
    from ..ops.run.handle import RunHandle
    from ..ops.why import RunReport
    from ..runs.run import Run

_NOTHING_REPORTED = (
    "jaxcache: warning: no process reported. The program did not import JAX, or failed to, "
    "or its Python ignores PYTHONPATH (-I, -E, or a cleared environment)."
)
_SHOWN_CAUSES = 10
_LONGEST_EXPLAINING = 1.0
_LOOK_EVERY_SECONDS = 0.5
_IMPORT_AFTER_SECONDS = 0.15
"""When the summary's modules are imported. A program that ends sooner has had no time for JAX, and needs none."""


class Help(NamedTuple):
    """What `--help` says of an option of `run`."""

    text: str
    metavar: str | None = None
    minimum: int | None = None
    """Set for an option that takes a whole number."""


class RunOptions(NamedTuple):
    """What `run` was asked to do. Each field after the first is the option of its name, for Typer and `parse_plain`."""

    command: list[str]
    dir: str | None = None
    debug: bool = False
    max_size: Annotated[str | None, Help("Keep the counted size under this, like 5G.", "SIZE")] = None
    read_only: Annotated[bool, Help("Write nothing to the cache or the remote.")] = False
    remote: Annotated[str | None, Help("A shared store: s3://, gs:// or a folder.", "URL")] = None
    no_load_ahead: Annotated[bool, Help("Load nothing before the program asks for it.")] = False
    direct: Annotated[tuple[str, ...], Help("Skip tracing for functions of this name. Repeatable.", "GLOB")] = ()
    direct_check: Annotated[bool, Help("Trace those all the same, and exit 1 if a shortcut is stale.")] = False
    fail_on_miss: Annotated[bool, Help("Exit 1 if anything had to be compiled.")] = False
    fail_on_retrace: Annotated[bool, Help("Exit 1 if a function was traced again to the same program.")] = False
    max_variants: Annotated[int | None, Help("Exit 1 if a function has more keys than this.", "N", minimum=1)] = None
    baseline: Annotated[str | None, Help("Exit 1 if a function has grown since this profile.", "FILE")] = None
    max_growth: Annotated[str | None, Help("What --baseline allows. Default: 10.", "PERCENT")] = None
    allow_module: Annotated[tuple[str, ...], Help("Let these modules pass every gate. Repeatable.", "GLOB")] = ()
    allow_reason: Annotated[tuple[str, ...], Help("Accept misses with this reason. Repeatable.", "REASON")] = ()
    report: Annotated[str | None, Help("Write the run report here, as JSON.", "FILE")] = None
    quiet: Annotated[bool, Help("Print only warnings, and why a gate fails.")] = False
    verbose: Annotated[bool, Help("Print the whole summary, even after a warm run.")] = False

    @property
    def needs_report(self) -> bool:
        """Whether a gate or a file depends on the run's report."""
        is_gated = self.fail_on_miss or self.fail_on_retrace or self.max_variants or self.direct_check
        return bool(is_gated) or self.report is not None or self.baseline is not None

    @property
    def needs_reasons(self) -> bool:
        """Whether each miss is to be explained, however long that takes."""
        return self.needs_report or self.verbose or bool(os.environ.get(settings.STEP_SUMMARY_VARIABLE))


OWN_OPTIONS: dict[str, tuple[Any, Help]] = {
    name: (hint.__origin__, hint.__metadata__[0])
    for name, hint in RunOptions.__annotations__.items()
    if hasattr(hint, "__metadata__")
}
"""The type and the help of each option but those that all commands have."""


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def parse_plain(arguments: list[str]) -> RunOptions | None:
    """Read a usual command line without Typer, whose import takes longer than all else that `run` does.

    None leaves help, or any mistake, to Typer.
    """
    given: dict[str, Any] = dict(RunOptions._field_defaults)
    names, words = {flag_of(name): name for name in given} | {"-d": "dir"}, list(arguments)
    while words and words[0].startswith("-") and (word := words.pop(0)) != "--":
        flag, equals, text = word.partition("=") if word.startswith("--") else (word, "", "")
        if (name := names.get(flag)) is None or (equals and isinstance(given[name], bool)):
            return None
        if isinstance(given[name], bool):
            given[name] = True
        elif equals or words:
            value: Any = text if equals else words.pop(0)
            if name in OWN_OPTIONS and (minimum := OWN_OPTIONS[name][1].minimum) is not None:
                if not (value.isdecimal() and len(value) < 10 and int(value) >= minimum):
                    return None
                value = int(value)
            given[name] = (*given[name], value) if isinstance(given[name], tuple) else value
    return RunOptions(words, **given) if words else None


def run(options: RunOptions) -> int:
    """Run an unmodified program with the hooks."""
    try:
        status = _run_without_hooks(options) if settings.is_disabled() else _run(_with_direct_variables(options))
    except KeyboardInterrupt:  # It came before the program, or after.
        status = -signal.SIGINT
    if status < 0:
        take_signal(-status)  # The signal that ended the program ends us too, or a shell's loop would go on.
    return _as_in_a_shell(status)


def _as_in_a_shell(status: int) -> int:
    return status if status >= 0 else 128 - status


def _with_direct_variables(options: RunOptions) -> RunOptions:
    if not all(map(settings.direct_patterns, options.direct)):
        raise JaxCacheError("--direct is empty. Give a function's name, or a pattern like 'train_*'.")
    patterns = project.configuration().direct_asked(options.direct)
    return options._replace(direct=patterns, direct_check=options.direct_check or settings.direct_check_by_default())


def _read_baseline(options: RunOptions) -> "BaselineGate | None":
    """Read it first, so that a mistake costs no run."""
    if options.baseline is None:
        if options.max_growth is not None:
            raise JaxCacheError("--max-growth goes with --baseline FILE.")
        return None
    from ..ops.run.baseline import BaselineGate

    return BaselineGate(options.baseline, options.max_growth)


def _set_up(options: RunOptions) -> RunSetup:
    """Begin the run, unless an option is wrong."""
    if options.quiet and options.verbose:
        raise JaxCacheError("give --quiet or --verbose, not both.")
    location = project.locate_cache(options.dir)
    limit = None if options.max_size is None else parse_size(options.max_size, refuse_small_bare=True)
    if options.allow_reason:
        from ..ops.run.gates import check_allowed_reasons

        check_allowed_reasons(options.allow_reason)
    if options.report is not None:
        check_writable(options.report, "the report")
    name = program_name(options.command)
    return set_up_program(project.configuration(), location, name, limit, options.read_only, options.remote)


def _variables(options: RunOptions) -> dict[str, str]:
    """The options that reach the hooks as variables of their own."""
    variables = {
        settings.LOAD_AHEAD_VARIABLE: "0" * options.no_load_ahead,
        settings.DIRECT_VARIABLE: ",".join(options.direct),
        settings.DIRECT_CHECK_VARIABLE: "1" * options.direct_check,
    }
    return {name: value for name, value in variables.items() if value}


def _run_without_hooks(options: RunOptions) -> int:
    """Run the program as it is, but for `import jaxcache_cli`, which it may count on."""
    if options._replace(direct_check=options.direct_check or settings.direct_check_by_default()).needs_report:
        raise JaxCacheError(f"a gate or a report needs the hooks, and {settings.DISABLE_VARIABLE} is set. Unset it.")
    return run_program(options.command, add_hooks(plain_environment()), lambda: None, lambda: None).status


class _Summarizer:
    """Gets the summary ready while the program runs, and then while its Python shuts down, which takes a while."""

    def __init__(self, handle: Callable[[], "RunHandle"], options: RunOptions) -> None:
        self.thread = threading.Thread(target=self._work)
        self._handle, self._options = handle, options
        self._has_ended, self.is_ending = threading.Event(), threading.Event()
        self._early: tuple[Run, RunReport] | None = None

    def _work(self) -> None:
        with swallowing(Exception):  # It will show again at the end.
            if not self._has_ended.wait(_IMPORT_AFTER_SECONDS):
                importlib.import_module("..ops.run.summary", __package__).prepare()
                self._await_ending()
                if not self._has_ended.is_set():
                    if not (self._options.needs_reasons or self._options.quiet):
                        self._early = (part := self._handle().own_part()), self.report(part)
                    self._handle().expire_old_runs()

    def _await_ending(self) -> None:
        """Wait and meanwhile, on a terminal, tell of each slow step."""
        if self._options.quiet or not sys.stderr.isatty():
            self.is_ending.wait()
            return
        slow = self._handle().slow_steps()
        while not self.is_ending.wait(_LOOK_EVERY_SECONDS):
            with swallowing(Exception):
                for line in slow.news():
                    output.interject(f"jaxcache: {line}")

    def finish(self) -> None:
        self._has_ended.set()
        self.is_ending.set()
        if self.thread.is_alive():
            self.thread.join()

    def report(self, part: "Run") -> "RunReport":
        from dataclasses import replace

        from ..ops.why import build_report

        if self._early and (self._early[0].hooked, self._early[0].is_damaged) == (part.hooked, part.is_damaged):
            return replace(self._early[1], state=part.state)
        seconds = min(0.02 + part.counters.seconds_compiling / 200, _LONGEST_EXPLAINING)
        return build_report(part, self._handle().reports, seconds=math.inf if self._options.needs_reasons else seconds)


def _run(options: RunOptions) -> int:
    """Return the exit status, or minus the signal that ended the program."""
    baseline = _read_baseline(options)
    setup, ended = _set_up(options), Ended(2)

    @functools.cache
    def handle() -> "RunHandle":
        from ..ops.run.handle import RunHandle

        return RunHandle(setup)

    summarizer = _Summarizer(handle, options)

    def meanwhile() -> None:
        handle()
        with swallowing(RuntimeError):  # With no thread, all is done at the end.
            summarizer.thread.start()

    try:
        environment = setup.environment(with_hooks=True) | _variables(options)
        ended = run_program(options.command, environment, meanwhile, summarizer.is_ending.set)
    finally:
        summarizer.finish()
        handle().note_ending(ended)
        handle().finish(_as_in_a_shell(status := ended.status))
    is_report_due = options.needs_report or os.environ.get(settings.STEP_SUMMARY_VARIABLE) or handle().notes
    if not is_report_due and handle().is_alone():
        output.note(_NOTHING_REPORTED)
        return status
    if not is_report_due and options.quiet and not options.direct:
        return status
    return _conclude(handle(), summarizer, status, options, baseline)


def _conclude(
    handle: "RunHandle", summarizer: _Summarizer, status: int, options: RunOptions, baseline: "BaselineGate | None"
) -> int:
    """Give the summary and the report, and return the exit status."""
    from ..ops.run.summary import RunSummary
    from ..ops.why import build_report

    try:
        part = handle.own_part()
        summary = RunSummary(report := summarizer.report(part))
        if not report.processes:
            output.note(_NOTHING_REPORTED)
        project.refer_to(report.directory)
        lines = (
            []
            if options.quiet or not report.processes
            else summary.for_run(part, options.direct, is_verbose=options.verbose)
        )
        for line in filter(None, [*lines, summary.warning(part, options.direct), *handle.notes]):
            output.note(f"jaxcache: {line}")
        output.add_to_step_summary(summary.for_step)
        if options.report is not None:
            whole = handle.whole_run()
            with replacing(options.report) as file:
                is_all = len(whole.processes) == len(part.processes)
                file.write(output.to_json(report if is_all else build_report(whole, handle.reports)).encode())
    except Exception as error:
        # The program's own status matters more than our account of it.
        if status == 0 and (options.needs_report or options.debug):
            raise
        cause = from_os_error(error, "read it") if isinstance(error, OSError) else error
        output.note(f"jaxcache: warning: no report: {cause}")
        return status
    return status or _judge(report, part, options, baseline, handle.reports)


def _judge(report: "RunReport", part: "Run", options: RunOptions, baseline: "BaselineGate | None", reports: str) -> int:
    """Return 1 if a gate fails. One that passes with nothing to judge by is an error."""
    from ..ops.run import gates

    verdicts: dict[str, gates.GateFailure | None] = {}
    if options.fail_on_miss:
        verdicts["--fail-on-miss"] = gates.judge_misses(report, options.allow_module, options.allow_reason)
    if options.fail_on_retrace:
        verdicts["--fail-on-retrace"] = gates.judge_retraces(report, options.allow_module)
    if options.max_variants:
        verdicts["--max-variants"] = gates.judge_variants(report, options.allow_module, options.max_variants)
    growth = baseline.judge(part, report, options.allow_module, reports) if baseline else None
    if growth:
        verdicts["--baseline"] = growth.failure
        output.add_to_step_summary(growth.for_step)
    stale = gates.judge_shortcuts(report) if options.direct_check else None
    failures = {flag: failure for flag, failure in (verdicts | {"--direct-check": stale}).items() if failure}
    for flag, failure in failures.items():
        for line in [f"jaxcache: {flag}: {failure.headline}", *failure.causes[:_SHOWN_CAUSES]]:
            output.note(line)
    if failures:
        return 1
    if options.direct_check and (gap := gates.direct_gap(part, report, project.configuration().direct(options.direct))):
        raise JaxCacheError(f"--direct-check had nothing to check, because {gap}.")
    for flag in verdicts:
        if gap := gates.blind_spot(part, report) or (
            gates.timing_gap(part, report) if flag != "--fail-on-miss" else None
        ):
            raise JaxCacheError(f"{flag} has nothing to judge by, because {gap}.")
    if growth and growth.gap:
        raise JaxCacheError(f"--baseline has nothing to judge by, because {growth.gap}.")
    return 0
