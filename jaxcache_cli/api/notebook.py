"""`%load_ext jaxcache_cli`: the hooks, a line after a cell that compiled again, and the `%jaxcache` magic."""

from __future__ import annotations

import importlib
import os
import sys
from typing import Any

from ..clock import time
from ..debug import swallowing
from ..errors import JaxCacheError
from ..hooks import start
from ..units import format_seconds
from ..words import printable
from .program import install, interruptible, profile, this_run, uninstall

_WORTH_A_LINE_SECONDS = 1.0
_USAGE = "write `%jaxcache why`, `%jaxcache why FUNCTION` or `%jaxcache profile`."


@interruptible
def _what_changed(since: float) -> str | None:
    """The line for this process's misses since then, if those of programs that it had before took long enough."""
    from ..ops.find_run import RunPart
    from ..ops.why import build_report, describe_group, group_misses

    run, place = this_run()
    own = (
        each for process in run.processes if process.start["process"]["pid"] == os.getpid() for each in process.requests
    )
    missed = [each for each in own if each.event["event"] == "miss" and each.event["time"] >= since]
    again = [miss for miss in build_report(run, place, RunPart(missed, [], [])).misses if miss.reason != "new"]
    if (seconds := sum(miss.seconds for miss in again)) <= _WORTH_A_LINE_SECONDS:
        return None
    costliest, *rest = group_misses(again)
    more = " `%jaxcache why` has the rest." if rest else ""
    return f"jaxcache: {format_seconds(seconds)} compiling again. {describe_group(costliest)}{more}"


class _CellWatcher:
    def __init__(self, *, has_installed: bool) -> None:
        self.has_installed = has_installed
        self.before_cell()

    def before_cell(self, *_: object) -> None:
        self._started, self._compiled = time.time(), start.in_charge().seconds_compiling()

    def after_cell(self, *_: object) -> None:
        # Most cells compile nothing, and must not wait for the journal to be read. This is the compiler's part alone.
        if start.in_charge().seconds_compiling() - self._compiled > _WORTH_A_LINE_SECONDS / 2:
            with swallowing(JaxCacheError, OSError):
                if line := _what_changed(self._started):
                    print(printable(line), file=sys.stderr)


@interruptible
def _why(function: str | None) -> object:
    """As the library's `why`, whose bookmark it leaves alone."""
    from ..ops.find_run import part_of_function, whole_run
    from ..ops.why import build_report

    run, place = this_run()
    return build_report(run, place, part_of_function(run, whole_run(run), function) if function else None)


def _magic(line: str) -> None:
    """Show this notebook's report: `%jaxcache why`, `%jaxcache why FUNCTION` or `%jaxcache profile`."""
    command, *arguments = line.split() or [""]
    try:
        if (command, len(arguments)) not in (("why", 0), ("why", 1), ("profile", 0)):
            raise JaxCacheError(_USAGE)
        report = profile() if command == "profile" else _why(arguments[0] if arguments else None)
    except JaxCacheError as error:
        raise importlib.import_module("IPython.core.error").UsageError(printable(str(error))) from None
    importlib.import_module("IPython.display").display(report)


_watchers: dict[object, _CellWatcher] = {}


def load(shell: Any) -> None:
    hooks = start.in_charge()
    # Hooks that are on keep their settings.
    watcher = _watchers[shell] = _CellWatcher(has_installed=not (hooks.is_on() or hooks.is_coming()))
    if watcher.has_installed:
        install()
    shell.events.register("pre_run_cell", watcher.before_cell)
    shell.events.register("post_run_cell", watcher.after_cell)
    shell.register_magic_function(_magic, "line", "jaxcache")


def unload(shell: Any) -> None:
    watcher = _watchers.pop(shell)
    shell.events.unregister("pre_run_cell", watcher.before_cell)
    shell.events.unregister("post_run_cell", watcher.after_cell)
    shell.magics_manager.magics["line"].pop("jaxcache", None)
    if watcher.has_installed:
        uninstall()
