"""A command's side of the conversation with a worker."""

from __future__ import annotations

import contextlib
import logging
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO, Any, Literal

from .. import debug
from ..clock import time
from ..encoding import to_json
from ..errors import JaxCacheError
from ..hooks.launcher import child_command
from ..schema import fits, from_json
from .protocol import A, Order, R, Reply, Task

BACKEND_SECONDS = 120.0
SLOW_BACKEND_SECONDS = 15.0

_EXIT_SECONDS = 30
_REPLY: Any = Reply


class TaskError(JaxCacheError):
    pass


class BadSettingError(TaskError):
    """JAX refused a setting of the spec's."""


class NoBackendError(JaxCacheError):
    """A worker waited for its devices in vain. That is no fault of one task's, and the next would wait as long."""


class WorkerDiedError(TaskError):
    def __init__(self, message: str, how: Literal["crash", "killed", "hang"]) -> None:
        super().__init__(message)
        self.how = how
        """Killed is as for want of memory."""


def describe_exit(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"crashed ({signal.strsignal(-status) or -status})"


def last_line(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
    lines = output.read().decode(errors="replace").strip().split("\n")
    line = next((line for line in reversed(lines) if not line.startswith(debug.PREFIX)), "")[-300:]
    return f": {line}" if line else ""


def relay_debug_lines(output: IO[bytes]) -> None:
    """A child's output is not shown, but for what JAXCACHE_DEBUG asked for."""
    if debug.is_on():
        output.seek(0)
        debug.relay(
            b"".join(line for line in output if line.startswith(debug.PREFIX.encode())).decode(errors="replace")
        )


class Worker:
    """Starts on its first request, and again after it has died."""

    def __init__(self, python: str, environment: dict[str, str], folder: str | None = None) -> None:
        self._command, self._folder = child_command(python, "workers.main"), folder
        # Several workers may share a GPU, and JAX would give the first one most of its memory.
        self._environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **environment}
        self.backend_seconds = BACKEND_SECONDS
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)

    def run(self, task: Task[A, R], arguments: A, *, later_timeout: float | None = None) -> Iterator[R]:
        """Yield the task's results. `later_timeout` bounds each wait after the first result."""
        # Before it starts, or the last words of one that dies at once could be cleared too.
        relay_debug_lines(self._output)
        self._output.seek(0)
        self._output.truncate()
        if self._process is None:
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._output,
                env=self._environment,
                cwd=self._folder,
            )
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(to_json(Order(task=task.name, arguments=arguments)) + b"\n")
            self._process.stdin.flush()
        for reply in self._replies(self._process, later_timeout):
            if reply and reply["kind"] == "done":
                return
            if reply and (reply["kind"] == "error" or reply["kind"] == "bad-setting"):
                raise (BadSettingError if reply["kind"] == "bad-setting" else TaskError)(reply["message"])
            if not reply or reply["kind"] != "result" or not fits(result := reply["result"], task.result):
                self.kill()
                self.stop()
                raise TaskError("its worker gave an answer that is not known")
            yield result

    def _replies(self, process: subprocess.Popen[bytes], later_timeout: float | None) -> Iterator[Reply | None]:
        assert process.stdout
        received, deadline, waiting_since, has_said = b"", None, None, False
        while True:
            is_readable = select.select([process.stdout], [], [], 0.25)[0]
            chunk = os.read(process.stdout.fileno(), 65536) if is_readable else b""
            *lines, received = (received + chunk).split(b"\n")
            for line in lines:
                reply = from_json(line, _REPLY)
                if reply and reply["kind"] in ("starting-backend", "started-backend"):
                    waiting_since = time.monotonic() if reply["kind"] == "starting-backend" else None
                    continue
                deadline = None if later_timeout is None else time.monotonic() + later_timeout
                yield reply
            if not chunk and (is_readable or process.poll() is not None):
                self.stop()
                message = describe_exit(process.returncode) + last_line(self._output)
                raise WorkerDiedError(message, "killed" if process.returncode == -signal.SIGKILL else "crash")
            if deadline and time.monotonic() > deadline:
                self.kill()
                self.stop()
                raise WorkerDiedError(f"hung for {later_timeout:g} s", "hang")
            waited = time.monotonic() - waiting_since if waiting_since else 0
            if waited > self.backend_seconds:
                self.kill()
                self.stop()
                raise NoBackendError(
                    f"JAX's backend did not start in {self.backend_seconds:g} s{last_line(self._output)}. Another "
                    "process may hold the device. On a pod, run this on all hosts at once."
                )
            if waited > SLOW_BACKEND_SECONDS and not has_said:
                has_said = True
                message = "jaxcache: waiting for JAX's backend to start, for at most %g s."
                logging.getLogger("jaxcache").warning(message, self.backend_seconds)

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def stop(self) -> None:
        """It has let go of its device when this returns."""
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                try:
                    # End of input lets it exit in order, which flushes its uploads and settles its cap.
                    process.communicate(timeout=_EXIT_SECONDS)
                except (subprocess.TimeoutExpired, KeyboardInterrupt):
                    process.kill()

    def close(self) -> None:
        self.stop()
        relay_debug_lines(self._output)
        self._output.close()
