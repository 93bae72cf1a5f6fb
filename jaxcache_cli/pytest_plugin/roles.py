"""What the plugin does in the process that was started, and in each of pytest-xdist's workers."""

from __future__ import annotations

import os
from typing import Any

import pytest

from ..debug import log_swallowed
from ..errors import JaxCacheError
from ..hooks import start
from ..ops.run.hosting import Hosted, keep_hooks_on
from .extent import Extent
from .summary import Summary, summarise

_WORKER_VARIABLE = "JAXCACHE_PYTEST_WORKER"
_SHOWN_TESTS = 5


def take_role(config: pytest.Config) -> None:
    # A pytest that one of the worker's tests starts is a session of its own.
    is_worker = os.environ.pop(_WORKER_VARIABLE, None)
    extent = Extent(config)
    config.pluginmanager.register(extent)
    try:
        config.pluginmanager.register(Worker() if is_worker else Leader(config, extent))
    except JaxCacheError as error:
        raise pytest.UsageError(f"jaxcache: {error}") from None


class Worker:
    """It has the hooks from its environment, like any other child."""

    def pytest_runtest_logstart(self) -> None:
        keep_hooks_on(None)

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        start.flush_in_charge()


class Leader:
    def __init__(self, config: pytest.Config, extent: Extent) -> None:
        given = config.known_args_namespace
        self._extent, self._is_gate = extent, given.jaxcache_fail_on_miss
        self._shown = _SHOWN_TESTS if given.jaxcache_durations is None else given.jaxcache_durations
        if self._shown < 0:
            raise JaxCacheError(f"--jaxcache-durations is {self._shown}. Give a number of tests, or 0 for all.")
        self._hosted = Hosted(given.jaxcache_dir, "--jaxcache-dir", "pytest")
        self._status: int = pytest.ExitCode.USAGE_ERROR  # Where no session follows.
        self._left_out: str | None = None
        self._summary = Summary([], [])
        config.add_cleanup(self._finish)

    def pytest_runtest_logstart(self) -> None:
        keep_hooks_on(self._hosted.directory)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self) -> None:
        os.environ[_WORKER_VARIABLE] = "1"

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            return  # A worker on another machine, whose journal the leader cannot read.
        self._status, self._left_out = int(session.exitstatus), self._extent.left_out(session)
        try:
            self._summary = summarise(self._hosted, self._shown or None, is_gate=self._is_gate)
        except Exception as error:
            # The tests' own result matters more than our account of it.
            log_swallowed(error)
            failure = ["--jaxcache-fail-on-miss has nothing to judge by, because there is no report."]
            self._summary = Summary([f"warning: no report: {error}"], failure if self._is_gate else [])
        if self._summary.failure and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._summary.lines:
            terminalreporter.section("jaxcache")
            for line in self._summary.fitted(self._summary.lines):
                terminalreporter.line(line)

    def pytest_unconfigure(self, config: pytest.Config) -> None:
        """After pytest's own last line, which may say that all passed, and even with --no-summary."""
        if self._summary.failure and (terminal := config.pluginmanager.get_plugin("terminalreporter")):
            for index, line in enumerate(self._summary.fitted(self._summary.failure)):
                terminal.line(line, red=not index, bold=not index)

    def _finish(self) -> None:
        os.environ.pop(_WORKER_VARIABLE, None)
        self._hosted.finish(self._status, self._left_out)
