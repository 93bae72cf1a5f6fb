"""The plugin once it is on: it makes the session a run, and gives its summary and its gate."""

from __future__ import annotations

import os
import shutil
import sys
from dataclasses import replace
from typing import Any

import pytest

from ..clock import time
from ..configuration import Configuration
from ..debug import log_swallowed, swallowing
from ..errors import JaxCacheError
from ..hooks import start
from ..ops.find_run import Bookmark, RunPart, bookmark, part_since, whole_run
from ..ops.run.gates import blind_spot, describe_misses
from ..ops.run.handle import RunHandle
from ..ops.run.setup import set_up_program
from ..ops.run.summary import RunSummary
from ..ops.why import RunReport, build_report
from ..runs.commands import outer_command
from ..runs.journal import this_process
from ..runs.reader import Runs
from ..runs.run import LoggedRequest, Run
from ..settings import DISABLE_VARIABLE, Location, is_disabled
from ..settings_file import FoundSettings, find_settings
from ..store.user import user_store
from ..words import count, wrapped
from .completeness import Completeness

_GATE = "--jaxcache-fail-on-miss"
_WORKER_VARIABLE = "JAXCACHE_PYTEST_WORKER"
_SHOWN_TESTS = 5
_SHOWN_FAILURES = 10
_SHOWN_CAUSES = 3


def register(config: pytest.Config) -> None:
    if is_disabled():
        if config.known_args_namespace.jaxcache_fail_on_miss:
            raise pytest.UsageError(f"jaxcache: {_GATE} needs the hooks, and {DISABLE_VARIABLE} is set. Unset it.")
        return
    # A pytest that one of the worker's tests starts is a session of its own.
    is_worker = os.environ.pop(_WORKER_VARIABLE, None)
    completeness = Completeness(config)
    config.pluginmanager.register(completeness)
    try:
        config.pluginmanager.register(WorkerPlugin() if is_worker else ControllerPlugin(config, completeness))
    except JaxCacheError as error:
        raise pytest.UsageError(f"jaxcache: {error}") from None


class WorkerPlugin:
    """The plugin in a worker of pytest-xdist, which has the hooks from its environment like any other child."""

    def pytest_runtest_logstart(self) -> None:
        _keep_hooks_on(None)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        start.in_charge().flush()


class ControllerPlugin:
    """The plugin in the process that was started, which has the run."""

    def __init__(self, config: pytest.Config, completeness: Completeness) -> None:
        given = config.known_args_namespace
        self._completeness, self._is_gate = completeness, given.jaxcache_fail_on_miss
        self._shown = _SHOWN_TESTS if given.jaxcache_durations is None else given.jaxcache_durations
        if self._shown < 0:
            raise JaxCacheError(f"--jaxcache-durations is {self._shown}. Give a number of tests, or 0 for all.")
        self._run = InProcessRun(given.jaxcache_dir)
        self._status: int = pytest.ExitCode.USAGE_ERROR  # Where no session follows.
        self._left_out: str | None = None
        self._summary: list[str] = []
        self._failure: list[str] = []
        """Why the gate fails, if it does."""
        config.add_cleanup(self._finish)

    def pytest_runtest_logstart(self) -> None:
        _keep_hooks_on(self._run.directory)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        os.environ[_WORKER_VARIABLE] = "1"

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            return  # A worker on another machine, whose journal the controller cannot read.
        self._status, self._left_out = int(session.exitstatus), self._completeness.left_out(session)
        try:
            run, part = self._run.so_far()
            # To explain each miss of a large suite would take long, and only a few are shown.
            report = build_report(run, self._run.reports, part, seconds=0)
            columns = shutil.get_terminal_size().columns
            self._summary = RunSummary(report).for_pytest(part.requests, self._shown or None, columns)
            self._summary += [_fitted(f"warning: {self._run.warning}")] if self._run.warning else []
            self._failure = _gate_failure(run, part, report, self._run.reports) if self._is_gate else []
        except Exception as error:
            # The tests' own result matters more than our account of it.
            log_swallowed(error)
            self._summary = [_fitted(f"warning: no report: {error}")]
            self._failure = _nothing_to_judge_by("there is no report") if self._is_gate else []
        if self._failure and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary:
            terminalreporter.section("jaxcache")
            for line in self._summary:
                terminalreporter.line(line)

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        # After pytest's own last line, which may say that all passed, and even with --no-summary.
        if self._failure and (terminal := config.pluginmanager.get_plugin("terminalreporter")):
            for index, line in enumerate(self._failure):
                terminal.line(line, red=not index, bold=not index)

    def _finish(self) -> None:
        os.environ.pop(_WORKER_VARIABLE, None)
        self._run.finish(self._status, self._left_out)


class InProcessRun:
    """A run whose program is this very process. It and its children have the hooks until `finish`."""

    def __init__(self, directory: str | None) -> None:
        self._hooks = start.in_charge()
        self._hooks.leave_enabled_run()
        outer = outer_command()
        file, mistakes, warnings = FoundSettings(outer.get("settings", {})) if outer else find_settings()
        self.warning = " ".join([*mistakes, *warnings])
        configuration = Configuration(file)
        location = configuration.location(directory, "--jaxcache-dir")
        if directory is None and outer and (chosen := outer.get("location")) and chosen[0] == location.spelled:
            location = Location(*chosen)  # Its path may be relative to another directory.
        max_size = outer.get("max_size") if outer else None
        self._handle = RunHandle(set_up_program(configuration, location, "pytest", max_size, is_wrapper=False))
        self.reports = self._handle.reports
        self._is_nested = outer is not None
        self._mark: Bookmark | None = None
        with swallowing(JaxCacheError):  # With no journal to read, the tests must still run.
            self._mark = bookmark(self._read(), time.time()) if outer else None
        changed = self._handle.environment(with_hooks=True).items() - os.environ.items()
        self._replaced = {name: os.environ.get(name) for name, _ in changed}
        os.environ.update(changed)
        self.directory = None if directory is None else location.spelled
        self._hooks.install(self.directory)

    def _read(self) -> Run:
        """The run so far. If the hooks were on already, this process reports to the command that turned them on."""
        self._hooks.flush()
        part, current = self._handle.own_part(), self._hooks.current_run()
        joined = Runs(user_store(current[1])).get(current[0]) if current and self._is_nested else None
        own = (each for each in (joined.processes if joined else ()) if each.start["process"] == this_process())
        listed = [process.start for process in part.processes]
        return replace(part, processes=part.processes + [each for each in own if each.start not in listed])

    def so_far(self) -> tuple[Run, RunPart]:
        self._stop_hooks()
        run = self._read()
        return run, part_since(run, self._mark) if self._mark else whole_run(run)

    def _stop_hooks(self) -> None:
        """Turn off the hooks that we turned on. That also waits for uploads, and says what is left of them."""
        if not self._is_nested:
            self._hooks.uninstall()

    def finish(self, status: int, left_out: str | None) -> None:
        self._stop_hooks()
        for name, value in self._replaced.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        self._handle.finish(status, left_out)


def _keep_hooks_on(directory: str | None) -> None:
    """Undo a test's `uninstall()`, or what later tests compile would be unseen by the gate, and by `prune`."""
    hooks = start.in_charge()
    if "jax" in sys.modules and not hooks.is_on():
        hooks.install(directory)


def _gate_failure(run: Run, part: RunPart, report: RunReport, reports: str) -> list[str]:
    """The lines that say why the gate fails, by test. Empty if it passes."""
    missed: dict[str | None, list[LoggedRequest]] = {}
    for request in part.requests:
        if request.event["event"] == "miss":
            missed.setdefault(request.event.get("test"), []).append(request)
    if not missed:
        return _nothing_to_judge_by(gap) if (gap := blind_spot(run, report)) else []
    tests = sorted(missed, key=lambda test: -sum(each.event["seconds"] for each in missed[test]))[:_SHOWN_FAILURES]
    chosen = RunPart([request for test in tests for request in missed[test]], [], [])
    misses = build_report(run, reports, chosen).misses
    lines = [_fitted(f"{_GATE}: {count(report.requests - report.hits, 'compilation')} missed the cache")]
    for test in tests:
        causes = describe_misses([miss for miss in misses if miss.test == test]).causes
        more = [f"And {len(causes) - _SHOWN_CAUSES:,} more."] if len(causes) > _SHOWN_CAUSES else []
        lines.append(_fitted(test or "(outside any test)"))
        lines += [_fitted(cause, indent="  ") for cause in [*causes[:_SHOWN_CAUSES], *more]]
    if rest := len(missed) - len(tests):
        lines.append(_fitted(f"And {count(rest, 'more test')}. `jaxcache why --all` has every miss."))
    return lines


def _nothing_to_judge_by(gap: str) -> list[str]:
    return [_fitted(f"{_GATE} has nothing to judge by, because {gap}.")]


def _fitted(text: str, indent: str = "") -> str:
    return wrapped(text, indent, indent + "  ", shutil.get_terminal_size().columns)
