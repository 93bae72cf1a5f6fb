"""Child processes of the user's interpreter, in which all loading and compiling happens."""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import IO, Any

from ..encoding import Json, to_json
from ..errors import JaxCacheError
from ..hooks.start import BOOT_FOLDER, LAUNCHER
from ..settings import PARENT_VARIABLE

_EXIT_SECONDS = 30


class TaskError(JaxCacheError):
    pass


class WorkerDiedError(TaskError):
    def __init__(self, message: str, how: str) -> None:
        super().__init__(message)
        self.how = how
        """One of crash, killed (as for want of memory) and hang."""


def plain_environment() -> dict[str, str]:
    """Ours, less what would turn the hooks on in a child."""
    environment = {name: value for name, value in os.environ.items() if name != PARENT_VARIABLE}
    paths = [path for path in environment.pop("PYTHONPATH", "").split(os.pathsep) if path and path != BOOT_FOLDER]
    return environment | ({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})


def describe_exit(status: int) -> str:
    return f"exited with status {status}" if status >= 0 else f"crashed ({signal.strsignal(-status) or -status})"


def last_line(output: IO[bytes]) -> str:
    output.seek(max(0, output.seek(0, os.SEEK_END) - 2000))
    line = output.read().decode(errors="replace").strip().rpartition("\n")[2][-300:]
    return f": {line}" if line else ""


class Worker:
    """Starts on its first request, and again after it has died."""

    def __init__(self, python: str, environment: dict[str, str], folder: str | None = None) -> None:
        self._command, self._folder = [python, LAUNCHER, "workers.main"], folder
        # Several workers may share a GPU, and JAX would give the first one most of its memory.
        self._environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **environment}
        self._process: subprocess.Popen[bytes] | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the worker)

    def request(self, task: str, *, later_timeout: float | None = None, **arguments: Any) -> Iterator[Json]:
        """Yield the task's results. `later_timeout` bounds each wait after the first result."""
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
        self._output.seek(0)
        self._output.truncate()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(to_json({"task": task, **arguments}) + b"\n")
            self._process.stdin.flush()
        for reply in self._replies(self._process, later_timeout):
            if "error" in reply:
                raise TaskError(reply["error"])
            if "done" in reply:
                return
            yield reply["result"]

    def _replies(self, process: subprocess.Popen[bytes], later_timeout: float | None) -> Iterator[Json]:
        assert process.stdout
        received, deadline = b"", None
        while True:
            is_readable = select.select([process.stdout], [], [], 0.25)[0]
            chunk = os.read(process.stdout.fileno(), 65536) if is_readable else b""
            *lines, received = (received + chunk).split(b"\n")
            for line in lines:
                deadline = None if later_timeout is None else time.monotonic() + later_timeout
                yield json.loads(line)
            if not chunk and (is_readable or process.poll() is not None):
                self._stop()
                how = "killed" if process.returncode == -signal.SIGKILL else "crash"
                raise WorkerDiedError(describe_exit(process.returncode) + last_line(self._output), how)
            if deadline and time.monotonic() > deadline:
                self.kill()
                self._stop()
                raise WorkerDiedError(f"hung for {later_timeout:g} s", "hang")

    def kill(self) -> None:
        if process := self._process:
            process.kill()

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                try:
                    # End of input lets it exit in order, which flushes its uploads and settles its cap.
                    process.communicate(timeout=_EXIT_SECONDS)
                except (subprocess.TimeoutExpired, KeyboardInterrupt):
                    process.kill()

    def close(self) -> None:
        self._stop()
        self._output.close()
