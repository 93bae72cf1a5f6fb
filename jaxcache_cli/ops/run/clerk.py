"""Drafts a run's report while its program shuts down, which with JAX takes longer than the report does."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from ...debug import swallowing
from ...runs.commands import LEAVING
from ...runs.crashes import Ending
from ...runs.journal import is_alive
from ...runs.run import Run
from .command import Launch

if TYPE_CHECKING:
    from ..why.report import RunReport

_SURELY_BUSY_SECONDS = 0.15
_MOST_DRAFTS = 3
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT, signal.SIGTRAP)


def _reported(run: Run) -> Run:
    return replace(run, processes=[each for each in run.processes if not each.start.get("is_launcher")])


class Clerk:
    def __init__(self, launch: Launch, prepare: Callable[[], object]) -> None:
        self.launch, self._prepare = launch, prepare
        self._signals: set[int] = set()
        self._draft: tuple[Run, RunReport] | None = None
        self._has_news, self._is_over = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def start(self) -> None:
        with swallowing(RuntimeError):  # With no thread, all is done at the end.
            self._thread.start()

    def note_signal(self, number: int) -> None:
        self._signals.add(number)
        if number == LEAVING:
            self._has_news.set()

    def _work(self) -> None:
        # A program that ends at once has had no time for JAX, and needs no explainer.
        if self._is_over.wait(_SURELY_BUSY_SECONDS):
            return
        with swallowing(Exception):  # It will show again at the end.
            self._prepare()
            for _ in range(_MOST_DRAFTS):
                if not self._await_quiet():
                    return
                self._draft = self._account()

    def _await_quiet(self) -> bool:
        while not self._is_over.is_set() and self._has_news.wait() and not self._is_over.is_set():
            self._has_news.clear()
            processes = _reported(self.launch.own_part()).processes
            if all(each.end or not is_alive(each.start["process"]) for each in processes):
                return True
        return False

    def _account(self) -> tuple[Run, RunReport]:
        from ..why.report import build_report

        part = self.launch.own_part()
        if self._draft and _reported(self._draft[0]) == _reported(part):
            return part, replace(self._draft[1], state=part.state)
        return part, build_report(part, self.launch.reports)

    def finish(self, status: int) -> None:
        self._is_over.set()
        self._has_news.set()
        self.launch.blame_entries(self._ending(status - 128))
        self.launch.finish(status)

    def _ending(self, number: int) -> Ending | None:
        """A shell passes on its child's signal as a status."""
        if number in _FAULTS:
            return "sent-fault" if number in self._signals else "crash"
        return "kill" if number in signal.valid_signals() else None

    def account(self) -> tuple[Run, RunReport]:
        """The command's own part of its run, once it has finished, and the report of that."""
        if self._thread.is_alive():
            self._thread.join()
        return self._account()
