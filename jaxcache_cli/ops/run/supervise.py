"""Runs a program as if we were not in between: it keeps our streams, gets our signals once, and ends when we do."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from ...clock import time
from ...errors import CannotRunError, from_os_error

_CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_SECOND_SEND_SECONDS = 0.1
"""`timeout` signals us, and only then the group."""
_ANSWER_SECONDS = 10.0
# It answers each line with all the signals that it has had. Its input ends when we do.
_WITNESS = """
program=$1; shift
for n do trap "got=\\"\\$got $n\\" cut=1" $n; done
while cut=; do
  if read line; then echo $got; elif [ -z "$cut" ]; then kill -KILL $program; exit; fi
done
"""


class Ended(NamedTuple):
    status: int
    """The exit status, or minus the signal that ended the program."""
    signals: Set[int] = frozenset()
    """Those that we got meanwhile."""
    pid: int | None = None


class _Arrivals(deque[tuple[int, float]]):
    """Our signals in order, each with its time. Left pending, two of a kind would become one."""

    def collect(self) -> None:
        while signal.sigpending():
            # For any, since a stop takes the place of a pending SIGCONT, and the other way round.
            self.append((signal.sigwait(_CATCHABLE), time.monotonic()))

    def take(self) -> tuple[int, float]:
        return self.popleft() if self else (signal.sigwait(_CATCHABLE), time.monotonic())

    def first(self, number: int) -> tuple[int, float] | None:
        self.collect()
        return next((each for each in self if each[0] == number), None)


class _Witness:
    """An idle shell beside the program. It notes the signals that are sent to all of us, and ends an orphaned program.

    A terminal, `timeout` and a job scheduler signal the whole group. The program then has the signal already, and may
    take a second one to mean "give up the checkpoint". A fork of ours would have our name, and so `pkill`'s signals.
    """

    def __init__(self, program: int) -> None:
        self._pid: int | None = None
        self._told: list[bytes] = []
        # Our holding the end that it reads spares us a SIGPIPE, which would pass for the program's.
        self._pipes = questions, self._ask, self._answers, answer = [*os.pipe(), *os.pipe()]
        command = ["sh", "-c", _WITNESS, "sh", *map(str, [program, *map(int, _CATCHABLE - {signal.SIGCHLD})])]
        actions = [(os.POSIX_SPAWN_DUP2, questions, 0), (os.POSIX_SPAWN_DUP2, answer, 1), (os.POSIX_SPAWN_CLOSE, 2)]
        with contextlib.suppress(OSError):
            self._pid = os.posix_spawn(
                "/bin/sh", command, {}, file_actions=actions, setsigmask=(), setsigdef=_CATCHABLE
            )
        os.close(self._pipes.pop())
        self._has_had(0)  # Its first answer shows that its traps are set.

    def _has_had(self, number: int, *, is_peeking: bool = False) -> bool | None:
        """Whether it got that signal since this was last asked. None if it has died or been stopped."""
        received = b""
        if self._pid:
            os.write(self._ask, b"\n")
        while not received.endswith(b"\n"):
            is_ready = select.select([self._answers], [], [], _ANSWER_SECONDS)[0]
            if not is_ready or not (chunk := os.read(self._answers, 1 << 16)):
                return None
            received += chunk
        name = b"%d" % number
        news = received.splitlines()[-1].split().count(name) - self._told.count(name)
        self._told += [] if is_peeking else [name] * news
        return news > 0

    def got_it_too(self, number: int, since: float, later: _Arrivals) -> bool:
        while (has_had := self._has_had(number)) is False and time.monotonic() < since + _SECOND_SEND_SECONDS:
            later.collect()
            time.sleep(0.002)
        if has_had and (again := later.first(number)):
            later.remove(again)  # It was sent to us and to the group, or twice to the group.
            self._has_had(number)
        # Stopping and going on cancel each other where they are pending, so either of us may never hear of one.
        for opposite in _STOPPING if number == signal.SIGCONT else [signal.SIGCONT] if number in _STOPPING else ():
            # It is asked first, or one that is sent to all of us in between would pass for cancelled.
            while (had_opposite := self._has_had(opposite, is_peeking=True)) and not later.first(opposite):
                self._told.append(b"%d" % opposite)
            has_had = has_had or had_opposite
        return bool(has_had)

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        for descriptor in self._pipes:
            os.close(descriptor)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)


def _become(arguments: Sequence[str], environment: dict[str, str]) -> None:
    try:
        os.execvpe(arguments[0], list(arguments), environment)
    except OSError as error:
        import shutil

        if error.errno == errno.ENOEXEC and (script := shutil.which(arguments[0])) and not _is_binary(script):
            os.execve("/bin/sh", ["/bin/sh", script, *arguments[1:]], environment)  # As env, nohup and timeout do.
        raise


@contextlib.contextmanager
def _starting(arguments: Sequence[str], environment: dict[str, str], prepare: Callable[[], None]) -> Iterator[int]:
    """Yield the pid of a child that becomes the program once the block has ended.

    `posix_spawn` could not wait, nor hand on an ignored SIGCHLD, and glibc's leaves two more signals ignored.
    """
    (held, release), (failures, report) = os.pipe(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(release)
            if os.read(held, 1):
                prepare()
                _become(arguments, environment)
        except (OSError, ValueError) as error:
            os.write(report, bytes([getattr(error, "errno", errno.ENOENT)]))
        finally:
            os._exit(127)
    os.close(report)
    with open(held, "rb"), open(release, "wb", buffering=0) as starter, open(failures, "rb") as file:
        yield child
        starter.write(b"!")
        failure = file.read()
    if failure and failure[0] == errno.ENOENT:
        raise CannotRunError(f"cannot run {arguments[0]!r}: there is no such command. Check it, and PATH.", 127)
    if failure:
        refusal = OSError(failure[0], os.strerror(failure[0]))
        raise CannotRunError(str(from_os_error(refusal, f"run {arguments[0]}")), 126)


def _restore_signals(mask: Iterable[int], is_child_ignored: bool) -> None:
    """Put signals back as our caller gave them to us."""
    # Python has ignored SIGPIPE and SIGXFSZ since, and kept no note of how they were.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN if is_child_ignored else signal.SIG_DFL)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def take_signal(number: int) -> None:
    """Let a signal do to this process what it does by default. A container's first process is immune, and goes on."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Ours would take the place of the program's.
    if number in _CATCHABLE:
        signal.signal(number, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _await_end(
    child: int, witness: _Witness, arrivals: _Arrivals, received: set[int], on_news: Callable[[], None]
) -> int:
    asked_to_stop, is_stopped, was_stopped = 0, False, False
    while True:
        has_changed, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if has_changed and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            return os.waitstatus_to_exitcode(status)
        if signal.SIGCHLD in received and not (has_changed or is_stopped or was_stopped):
            on_news()
        is_stopped = os.WIFSTOPPED(status) if has_changed else is_stopped
        was_stopped |= is_stopped  # Its SIGCHLD is then no sign of its end.
        # Not if it alone was told to stop, since then it alone will be told to go on.
        if is_stopped and asked_to_stop:
            take_signal(asked_to_stop)
            asked_to_stop = 0
        number, since = arrivals.take()
        received.add(number)
        if number == signal.SIGCHLD:
            continue
        asked_to_stop = number if number in _STOPPING else 0 if number == signal.SIGCONT else asked_to_stop
        with contextlib.suppress(ProcessLookupError, PermissionError):  # It has just ended, or is another user's now.
            is_ours_alone = not witness.got_it_too(number, since, arrivals) or os.getpgid(child) != os.getpgrp()
            if is_ours_alone or (number == signal.SIGCONT and is_stopped):
                os.kill(child, number)


def run_program(
    arguments: Sequence[str], environment: dict[str, str], meanwhile: Callable[[], None], on_news: Callable[[], None]
) -> Ended:
    """Run the program to its end.

    `meanwhile` is called once it has started, and must be brief, since signals wait for it. So must
    `on_news`, which follows a SIGCHLD from a program that goes on.
    """
    with contextlib.ExitStack() as stack:
        # Some systems drop an ignored signal even while it is blocked.
        handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _CATCHABLE)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        with _starting(arguments, environment, lambda: _restore_signals(mask, handler is signal.SIG_IGN)) as child:
            witness = stack.enter_context(contextlib.closing(_Witness(child)))
        meanwhile()
        arrivals, received = _Arrivals(), set[int]()
        status = _await_end(child, witness, arrivals, received, on_news)
        arrivals.collect()
    return Ended(status, received | {number for number, _ in arrivals}, child)
