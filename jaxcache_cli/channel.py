"""The channel to a child process of this package: starting it, talking to it within deadlines, and stopping it.

A message is a TypedDict, sent as a line of JSON. Each `bytes` value in it follows the line, as it is. A deadline is a
time of `time.monotonic`. After an error or an interruption the two ends may be out of step, so stop the child.
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import signal
import subprocess
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any, TypedDict

from .clock import time
from .descriptors import KeptDescriptor
from .schema import T, fits

NEVER = float("inf")

_BOOT_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hooks", "boot", "sitecustomize.py")
_BYTES = "\0bytes"
"""In the line, an object with this key stands for so many bytes."""
_POLL_SECONDS = 0.25


class ChannelError(Exception):
    """The other end reported a failure, or one of the subclasses happened. The message says which, for a person."""


class ChannelTimeoutError(ChannelError):
    def __init__(self) -> None:
        super().__init__("it did not answer in time")


class ChannelClosedError(ChannelError):
    def __init__(self) -> None:
        super().__init__("its helper process ended")


class UnexpectedMessageError(ChannelError):
    def __init__(self) -> None:
        super().__init__("its helper process answered out of turn")


class _Failure(TypedDict):
    """The other end's error, which may come in the place of any message."""

    error: str


def child_command(python: str, module: str, *, flags: Sequence[str] = ()) -> list[str]:
    """The command that calls `main()` of `module`, which is named from the top of this package.

    `python` need not have this package installed.
    """
    return [python, *flags, _BOOT_SCRIPT, module]


class Channel:
    """One end of a pair of pipes. Only one thread at a time may send, and only one receive."""

    def __init__(self) -> None:
        # Bare descriptors: a file object would hold a lock and a buffer, which a forked child would inherit.
        self._pipes: list[KeptDescriptor] = []
        self._received = bytearray()

    def _open(self, reading: int, writing: int) -> None:
        os.set_blocking(writing, False)
        self._pipes = [KeptDescriptor(reading), KeptDescriptor(writing)]

    def _close(self) -> None:
        while self._pipes:
            self._pipes.pop().close()
        self._received = bytearray()

    def _peer_has_exited(self) -> bool:
        return False

    def _wait_for(self, pipe: KeptDescriptor, event: int, deadline: float) -> None:
        poller = select.poll()  # `select` fails in a program that has more than 1,024 files open.
        poller.register(pipe, event)
        while (remaining := deadline - time.monotonic()) > 0:
            has_exited = self._peer_has_exited()
            if poller.poll(min(remaining, _POLL_SECONDS) * 1000):
                return
            if has_exited:
                raise ChannelClosedError
        raise ChannelTimeoutError

    def send(self, message: object, deadline: float = NEVER) -> None:
        attached: list[bytes] = []

        def attach(data: bytes) -> dict[str, int]:
            attached.append(data)
            return {_BYTES: memoryview(data).nbytes}

        line = json.dumps(message, separators=(",", ":"), default=attach).encode() + b"\n"
        for data in (line, *attached):
            self.write(data, deadline)

    def write(self, data: bytes | memoryview, deadline: float = NEVER) -> None:
        """Send bare bytes, for a body that is streamed after a message which gave its size."""
        rest = memoryview(data)
        while rest:
            self._wait_for(self._pipes[1], select.POLLOUT, deadline)
            try:
                rest = rest[os.write(self._pipes[1].fileno(), rest) :]
            except BrokenPipeError:
                raise ChannelClosedError from None

    def _fill(self, deadline: float) -> None:
        self._wait_for(self._pipes[0], select.POLLIN, deadline)
        if not (chunk := os.read(self._pipes[0].fileno(), 1 << 20)):
            raise ChannelClosedError
        self._received += chunk

    def receive(self, kind: type[T], deadline: float = NEVER) -> T:
        """The next message, which must be of this type."""
        searched = 0
        while (end := self._received.find(b"\n", searched)) < 0:
            searched = len(self._received)
            self._fill(deadline)

        def detach(fields: dict[str, Any]) -> object:
            return self.read(fields[_BYTES], deadline) if _BYTES in fields else fields

        try:
            message = json.loads(self.read(end + 1), object_hook=detach)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise UnexpectedMessageError from None
        if fits(message, _Failure) and len(message) == 1:
            raise ChannelError(message["error"])
        if not fits(message, kind):
            raise UnexpectedMessageError
        return message

    def read(self, size: int, deadline: float = NEVER, *, bonus: float = 0, longest_stall: float = NEVER) -> bytes:
        """The next `size` bare bytes. Each share of them that arrives earns that share of `bonus` as extra seconds."""
        while len(self._received) < size:
            self._fill(min(deadline + bonus * len(self._received) / size, time.monotonic() + longest_stall))
        taken = bytes(memoryview(self._received)[:size])
        del self._received[:size]
        return taken


class Child(Channel):
    """The parent's end. It can be started again after it has been stopped."""

    def __init__(
        self,
        command: Sequence[str],
        *,
        environment: dict[str, str] | None = None,
        folder: str | None = None,
        stderr: int | IO[bytes] | None = subprocess.DEVNULL,
    ) -> None:
        super().__init__()
        self._command = command
        self._options: dict[str, Any] = {"env": environment, "cwd": folder, "stderr": stderr}
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_started(self) -> bool:
        return self._process is not None

    def start(self, **options: Any) -> None:
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        try:
            self._open(our_input, our_output)
            self._process = subprocess.Popen(
                self._command, stdin=their_input, stdout=their_output, **self._options, **options
            )
        except BaseException:
            self._close()
            raise
        finally:
            os.close(their_input)
            os.close(their_output)

    def _peer_has_exited(self) -> bool:
        # A process that it forked may hold the pipes open.
        return self._process is not None and self._process.poll() is not None

    def kill(self) -> None:
        """Kill it, from any thread. One that waits for a message then sees the channel close."""
        if process := self._process:
            process.kill()

    def stop(self, grace: float = 0) -> int | None:
        """Close the channel, give it `grace` seconds to exit in order, and kill it. Return its exit status."""
        if (process := self._process) is None:
            return None
        self._close()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(grace)
        finally:
            process.kill()
            self._process = None
        return process.wait()


class DetachedChild(Child):
    """A child for the user's program to have, whose `main` calls `ParentChannel.detach` first.

    It is in a session of its own, so the terminal's signals pass it by. It forks and leaves at once, so a program which
    waits for all its children does not wait for ours.
    """

    def start(self, seconds: float = 5.0, **options: Any) -> None:
        """Start it, on the program's own thread: that may otherwise be in `os.wait`, and take it for its child."""
        super().start(start_new_session=True, **options)
        assert self._process
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise ChannelTimeoutError from None

    def _peer_has_exited(self) -> bool:
        return False

    def kill(self) -> None:
        if process := self._process:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)

    def stop(self, grace: float = 0) -> None:
        """Kill it at once. It is no child of ours by now, so there is no waiting for it, and no status."""
        self.kill()
        self.abandon()

    def abandon(self) -> None:
        """Let go of it without killing it. In a forked process it is the parent's."""
        self._close()
        self._process = None


class ParentChannel(Channel):
    """The child's end, made once by its `main`."""

    def __init__(self) -> None:
        super().__init__()
        # Other code may read and print, so the channel moves to descriptors of its own.
        self._open(os.dup(0), os.dup(1))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

    def detach(self, linger: float) -> None:
        """Go on in a fork, as `DetachedChild` expects, and for at most `linger` seconds after the parent has gone."""
        if os.fork():
            os._exit(0)
        threading.Thread(target=self._exit_when_orphaned, args=(linger,), daemon=True).start()

    def _exit_when_orphaned(self, linger: float) -> None:
        poller = select.poll()
        poller.register(self._pipes[0], select.POLLHUP)
        poller.poll()
        time.sleep(linger)
        os._exit(0)

    def messages(self, kind: type[T]) -> Iterator[T]:
        """Yield the parent's messages, until it closes the channel."""
        with contextlib.suppress(ChannelClosedError):
            while True:
                yield self.receive(kind)

    def fail(self, error: str) -> None:
        """Make the parent's next `receive` raise `ChannelError(error)`, and return once it has closed the channel."""
        with contextlib.suppress(ChannelClosedError):
            self.send(_Failure(error=error))
            while True:  # So that the parent reads the error, and meets no broken pipe.
                self._fill(NEVER)
                self._received.clear()
