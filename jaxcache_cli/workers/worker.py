"""A command's handle on a worker, and on any other program whose output matters only if it fails."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO, Literal

from .. import debug
from ..channel import NEVER, ChannelClosedError, ChannelError, ChannelTimeoutError, Child, child_command
from ..clock import time
from ..errors import JaxCacheError
from ..schema import fits
from .protocol import A, R, Task, TaskReply, TaskRequest

BACKEND_SECONDS = 120.0
SLOW_BACKEND_SECONDS = 15.0

_EXIT_SECONDS = 30


class TaskError(JaxCacheError):
    """One task failed. The next may still work."""


class BadSettingError(TaskError):
    """JAX refused a setting of the spec's."""


class NoBackendError(JaxCacheError):
    """A worker waited for its devices in vain. That is no fault of one task's, and the next would wait as long."""


class WorkerDiedError(TaskError):
    """A worker crashed, hung, or was killed, as for want of memory."""

    def __init__(self, message: str, how: Literal["crash", "killed", "hang"]) -> None:
        super().__init__(message)
        self.how = how


def _last_line(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
    lines = output.read().decode(errors="replace").strip().split("\n")
    line = next((line for line in reversed(lines) if not line.startswith(debug.PREFIX)), "")[-300:]
    return f": {line}" if line else ""


def _describe_exit(status: int, output: IO[bytes]) -> str:
    how = f"exited with status {status}" if status >= 0 else f"crashed ({signal.strsignal(-status) or -status})"
    return how + _last_line(output)


def _relay_debug_lines(output: IO[bytes]) -> None:
    """Show what JAXCACHE_DEBUG asked for, and no more of a child's output."""
    if debug.is_on():
        output.seek(0)
        lines = (line for line in output if line.startswith(debug.PREFIX.encode()))
        debug.relay(b"".join(lines).decode(errors="replace"))


def run_program(command: list[str], environment: dict[str, str] | None, folder: str) -> str | None:
    """Run it to its end. Return how it failed, like "exited with status 3: its last line", or None."""
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.call(
                command, env=environment, cwd=folder, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
        except OSError as error:
            raise TaskError(f"cannot run {command[0]}: {error.strerror}") from None
        _relay_debug_lines(output)
        return _describe_exit(status, output) if status else None


class Worker:
    """A child process that performs tasks. It starts with its first, and again after it has died."""

    def __init__(self, python: str, environment: dict[str, str], folder: str | None = None) -> None:
        self.backend_seconds = BACKEND_SECONDS
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)
        # Several workers may share a GPU, and JAX would give the first one most of its memory.
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **environment}
        command = child_command(python, "workers.tasks")
        self._child = Child(command, environment=environment, folder=folder, stderr=self._output)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        _relay_debug_lines(self._output)
        self._output.close()

    def run(self, task: Task[A, R], arguments: A, *, later_timeout: float = NEVER) -> Iterator[R]:
        """Yield the task's results. `later_timeout` bounds each wait after the first result."""
        # Before it starts, or the last words of one that dies at once could be cleared too.
        _relay_debug_lines(self._output)
        self._output.seek(0)
        self._output.truncate()
        if not self._child.is_started:
            self._child.start()
        with contextlib.suppress(ChannelClosedError):
            self._child.send(TaskRequest(task=task.name, arguments=arguments))
        for reply in self._replies(later_timeout):
            if reply["kind"] == "done":
                return
            if reply["kind"] in ("error", "bad-setting"):
                raise (TaskError if reply["kind"] == "error" else BadSettingError)(reply["value"])
            if reply["kind"] != "result" or not fits(result := reply["value"], task.result):
                break
            yield result
        self._child.stop()
        raise TaskError("its worker gave an answer that is not known")

    def _replies(self, later_timeout: float) -> Iterator[TaskReply]:
        """Yield replies until one is malformed, and keep watch on the backend's start meanwhile."""
        hung_at = backend_slow_at = backend_lost_at = NEVER
        while True:
            deadline = min(hung_at, backend_slow_at, backend_lost_at)
            try:
                reply = self._child.receive(TaskReply, deadline)
            except ChannelClosedError:
                status = self._child.stop(_EXIT_SECONDS) or 0
                message = _describe_exit(status, self._output)
                raise WorkerDiedError(message, "killed" if status == -signal.SIGKILL else "crash") from None
            except ChannelTimeoutError:
                if deadline == hung_at:
                    self._child.stop()
                    raise WorkerDiedError(f"hung for {later_timeout:g} s", "hang") from None
                if deadline == backend_lost_at:
                    self._child.stop()
                    raise NoBackendError(
                        f"JAX's backend did not start in {self.backend_seconds:g} s{_last_line(self._output)}. Another "
                        "process may hold the device. On a pod, run this on all hosts at once."
                    ) from None
                message = "jaxcache: waiting for JAX's backend to start, for at most %g s."
                logging.getLogger("jaxcache").warning(message, self.backend_seconds)
                backend_slow_at = NEVER
                continue
            except ChannelError:
                return
            now = time.monotonic()
            if reply["kind"] == "starting-backend":
                backend_slow_at, backend_lost_at = now + SLOW_BACKEND_SECONDS, now + self.backend_seconds
            elif reply["kind"] == "started-backend":
                backend_slow_at = backend_lost_at = NEVER
            else:
                hung_at = now + later_timeout
                yield reply

    def kill(self) -> None:
        """Kill it, from any thread. The task that it was at then fails."""
        self._child.kill()

    def stop(self) -> None:
        """Let it exit in order, which flushes its uploads and settles its cap. It has then let go of its device."""
        self._child.stop(_EXIT_SECONDS)
