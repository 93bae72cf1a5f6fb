"""The pipes to a helper process, which talks to the remote.

So a stalled call can be killed, a forked child never inherits obstore's threads, and nothing that obstore does can
crash the program.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys

from ... import debug
from ...clock import time
from ...encoding import to_json
from ...keys.fields import Header
from ...runs.commands import Interpreter
from ...schema import T, from_json
from ...store.opening import required_package
from ..launcher import child_command
from ..request import Candidate
from .messages import Body, Failed, Found, Opening, Question

ANSWER_SECONDS = 5.0

_HELPER = "hooks.remote.helper"


class UnavailableError(Exception):
    pass


FAILURES = (UnavailableError, OSError, subprocess.TimeoutExpired)


def worth(header: Header | None) -> float:
    """The seconds that its entry saves."""
    return (header["seconds"] if header else None) or 0


def _await(pipe: int, event: int, deadline: float) -> None:
    poller = select.poll()
    poller.register(pipe, event)
    if (remaining := deadline - time.monotonic()) <= 0 or not poller.poll(remaining * 1000):
        raise UnavailableError("it did not answer in time")


class Connection:
    """The helper starts with the first message."""

    def __init__(self, remote: str, local: str, ours: Interpreter | None, *, lists: bool) -> None:
        # A launcher may have passed its variables on to a machine or a container that lacks its Python.
        if ours and required_package(remote) and os.access(ours["python"], os.X_OK):
            # The program's PYTHONHOME and PYTHONPATH may be for another version.
            self._command, path = child_command(ours["python"], _HELPER, flags=("-E",)), ours["path"]
        else:
            self._command = child_command(sys.executable, _HELPER)
            path = [folder for folder in sys.path if isinstance(folder, str)]
        self._opening = Opening(remote=remote, local=local, path=path, lists=lists)
        self._helper: subprocess.Popen[bytes] | None = None
        self._pipes: list[int] = []
        self._received = bytearray()

    def send(self, message: Opening | Question, seconds: float) -> None:
        if self._helper is None:
            self.start()
        rest, deadline = to_json(message) + b"\n", time.monotonic() + seconds
        while rest:
            _await(self._pipes[0], select.POLLOUT, deadline)
            rest = rest[os.write(self._pipes[0], rest) :]

    def start(self) -> None:
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        self._pipes = [our_output, our_input]
        try:
            self._helper = subprocess.Popen(
                self._command,
                stdin=their_input,
                stdout=their_output,
                stderr=None if debug.is_on() else subprocess.DEVNULL,
                start_new_session=True,
            )
        finally:
            os.close(their_input)
            os.close(their_output)
        # It forks and leaves at once, so that a program which waits for all its children does not wait for ours.
        self._helper.wait(ANSWER_SECONDS)
        os.set_blocking(our_output, False)
        self.send(self._opening, ANSWER_SECONDS)

    def _fill(self, deadline: float) -> None:
        _await(self._pipes[1], select.POLLIN, deadline)
        if not (chunk := os.read(self._pipes[1], 1 << 20)):
            raise UnavailableError("its helper process ended")
        self._received += chunk

    def take(self, size: int, deadline: float, seconds: float = 0) -> bytes:
        """Each share of the bytes that arrives earns that share of `seconds` as extra time, but a stall earns none."""
        while len(self._received) < size:
            self._fill(min(deadline + seconds * len(self._received) / size, time.monotonic() + ANSWER_SECONDS))
        taken = bytes(memoryview(self._received)[:size])
        del self._received[:size]
        return taken

    def answer(self, kind: type[T], deadline: float) -> T:
        while (end := self._received.find(b"\n")) < 0:
            self._fill(deadline)
        line = self.take(end + 1, deadline)
        if (answer := from_json(line, kind)) is None:
            failed = from_json(line, Failed)
            raise UnavailableError(failed["error"] if failed else "its helper process answered out of turn")
        return answer

    def entry(self, deadline: float) -> Candidate | None:
        """The answer to a fetch."""
        found = self.answer(Found, deadline)
        if found["key"] is None or (size := self.answer(Body, deadline)["size"]) is None:
            return None
        return Candidate(found["key"], self.take(size, deadline, worth(found["header"])), found["header"], "remote")

    def kill(self) -> None:
        """Any thread may call this. One that waits for an answer then sees the helper end."""
        if helper := self._helper:
            with contextlib.suppress(OSError):
                os.killpg(helper.pid, signal.SIGKILL)

    def stop(self) -> None:
        self.kill()
        self.abandon()

    def abandon(self) -> None:
        """Let go of the helper. In a forked child it is the parent's."""
        while self._pipes:
            os.close(self._pipes.pop())
        self._helper, self._received = None, bytearray()
