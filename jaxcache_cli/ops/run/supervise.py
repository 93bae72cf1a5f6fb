"""Runs a program as if we were not in between: it keeps our streams, and gets each of our signals once."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence

from ...errors import JaxCacheError, from_os_error
from ...runs.commands import LEAVING

_FORWARDED = {signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
_WITNESS_SECONDS = 0.1


class _Witness:
    """An idle process beside the program, which dies of any signal that is sent to all of us.

    A terminal, `timeout` and a job scheduler signal the whole group. The program then has the signal already, and may
    take a second one to mean "give up the checkpoint".
    """

    def __init__(self, mask: Iterable[int]) -> None:
        self._mask = mask
        self._input, self._keep_alive = os.pipe()
        self._pid = self._spawn()

    def _spawn(self) -> int | None:
        with contextlib.suppress(OSError):
            # It ends when its input does, which is when we do.
            command, actions = ["sh", "-c", "ulimit -c 0; read _"], [(os.POSIX_SPAWN_DUP2, self._input, 0)]
            return os.posix_spawn(
                "/bin/sh", command, {}, file_actions=actions, setsigmask=self._mask, setsigdef=_FORWARDED
            )
        return None

    def got_it_too(self) -> bool:
        deadline = time.monotonic() + _WITNESS_SECONDS
        while self._pid and time.monotonic() < deadline:
            if os.waitpid(self._pid, os.WNOHANG)[0]:
                self._pid = self._spawn()
                return True
            time.sleep(0.002)
        return False

    def close(self) -> None:
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        os.close(self._input)
        os.close(self._keep_alive)


def _is_binary(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" in file.readline(256)


def _spawn(arguments: Sequence[str], environment: dict[str, str], mask: Iterable[int]) -> int:
    # Python ignores these two, and a child would inherit that.
    defaults = [signal.SIGPIPE, signal.SIGXFSZ]
    try:
        return os.posix_spawnp(arguments[0], list(arguments), environment, setsigmask=mask, setsigdef=defaults)
    except (FileNotFoundError, ValueError):
        raise JaxCacheError(f"cannot run {arguments[0]!r}: there is no such command. Check it, and PATH.") from None
    except OSError as error:
        import shutil

        if error.errno == errno.ENOEXEC and (script := shutil.which(arguments[0])) and not _is_binary(script):
            return _spawn(["/bin/sh", script, *arguments[1:]], environment, mask)  # As env, nohup and timeout do.
        raise from_os_error(error, f"run {arguments[0]}") from None


def run_program(
    arguments: Sequence[str], environment: dict[str, str], meanwhile: Callable[[], None], on_leaving: Callable[[], None]
) -> int:
    """Return its exit status as a shell would. The two functions must be brief, since signals wait for them."""
    watched = {*_FORWARDED, signal.SIGCHLD, LEAVING}
    with contextlib.ExitStack() as stack:
        for ignored in (signal.SIGCHLD, LEAVING):  # Some systems drop an ignored signal even while it is blocked.
            stack.callback(signal.signal, ignored, signal.signal(ignored, lambda *_: None))
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        witness = stack.enter_context(contextlib.closing(_Witness(mask)))
        child = _spawn(arguments, environment, mask)
        meanwhile()
        while not (ended := os.waitpid(child, os.WNOHANG))[0]:
            number = signal.sigwait(watched)
            if number == LEAVING:
                on_leaving()
            elif number != signal.SIGCHLD and (not witness.got_it_too() or os.getpgid(child) != os.getpgrp()):
                os.kill(child, number)
        while pending := signal.sigpending() & watched:
            signal.sigwait(pending)
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status
