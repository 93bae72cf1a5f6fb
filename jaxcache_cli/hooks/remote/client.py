"""The remote, as the program's process sees it.

A helper process does the talking. So a stalled call can be killed, a forked child never inherits obstore's threads,
and nothing that the client does can crash the program.
"""

from __future__ import annotations

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator

from ... import debug
from ...encoding import to_json
from ...keys.names import short_name
from ...keys.record import Record
from ...runs.membership import Membership
from ...schema import T, from_json
from ...store.local import LocalEntryStore
from ...store.remote import ALIAS_LENGTH
from ...store.user.told import ToldToday
from ...words import count
from ..launcher import child_command
from ..request import Candidate
from .messages import BUDGET_SECONDS, Body, Failed, Fetch, Flushed, Found, Noted, Opening, Question

ANSWER_SECONDS = 5.0

_MAX_CANDIDATES = 3
_NOTABLE_LOSS_SECONDS = 1.0
_USE_PATIENCE_SECONDS = 2.0


class _UnavailableError(Exception):
    pass


def _await(pipe: int, event: int, deadline: float) -> None:
    poller = select.poll()
    poller.register(pipe, event)
    if (remaining := deadline - time.monotonic()) <= 0 or not poller.poll(remaining * 1000):
        raise _UnavailableError("it did not answer in time")


class RemoteClient:
    def __init__(self, place: str, local_place: str, run: Membership, *, read_only: bool) -> None:
        self.place = place
        self.failure: str | None = None
        self._run = run
        self._opening: Opening = {
            "remote": place,
            "local": local_place,
            "path": [p for p in sys.path if isinstance(p, str)],
        }
        self._is_read_only = read_only
        self._used: set[str] = set()
        self._balance = self._opening_balance = BUDGET_SECONDS - run.seconds_lost()
        self._helper: subprocess.Popen[bytes] | None = None
        self._pipes: list[int] = []
        self._received = bytearray()
        self._uploads = 0
        self._overflow: str | None = None
        self._lock = threading.Lock()

    def _send(self, message: Opening | Question) -> None:
        if self._balance <= 0:
            raise _UnavailableError(f"it has used up the {BUDGET_SECONDS:g} s that it may cost this run")
        if self._helper is None:
            self._start()
        rest, deadline = to_json(message) + b"\n", time.monotonic() + min(self._balance, ANSWER_SECONDS)
        while rest:
            _await(self._pipes[0], select.POLLOUT, deadline)
            rest = rest[os.write(self._pipes[0], rest) :]

    def _start(self) -> None:
        (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
        self._pipes = [our_output, our_input]
        try:
            self._helper = subprocess.Popen(
                child_command(sys.executable, "hooks.remote.helper"),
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
        self._send(self._opening)

    def _fill(self, deadline: float) -> None:
        _await(self._pipes[1], select.POLLIN, deadline)
        if not (chunk := os.read(self._pipes[1], 1 << 20)):
            raise _UnavailableError("its helper process ended")
        self._received += chunk

    def _take(self, size: int, deadline: float, worth: float = 0) -> bytes:
        """Each share of the bytes that arrives earns that share of `worth` as extra time, but a stall earns none."""
        while len(self._received) < size:
            self._fill(min(deadline + worth * len(self._received) / size, time.monotonic() + ANSWER_SECONDS))
        taken = bytes(memoryview(self._received)[:size])
        del self._received[:size]
        return taken

    def _answer(self, kind: type[T], deadline: float) -> T:
        while (end := self._received.find(b"\n")) < 0:
            self._fill(deadline)
        line = self._take(end + 1, deadline)
        if (answer := from_json(line, kind)) is None:
            failed = from_json(line, Failed)
            raise _UnavailableError(failed["error"] if failed else "its helper process answered out of turn")
        return answer

    @contextlib.contextmanager
    def _exchange(self) -> Iterator[None]:
        with self._lock:
            started = time.monotonic()
            try:
                yield
            except (_UnavailableError, OSError, subprocess.TimeoutExpired) as error:
                debug.log_swallowed(error)
                self._fail(str(error))
            except BaseException:
                # An interrupted exchange leaves the pipe out of step. The next one starts a new helper.
                self._stop()
                raise
            finally:
                self._balance -= time.monotonic() - started

    def _fail(self, problem: str) -> None:
        self.failure = problem.rstrip(".")
        self._stop()
        self._run.add_seconds_lost(BUDGET_SECONDS)
        self._run.warn(
            "remote",
            f"going on without the remote {self.place}: {self.failure}. "
            "`jaxcache push` can upload what this run compiles.",
        )

    def candidates(self, portable: str | None, keys: list[str]) -> Iterator[Candidate]:
        """Entries for this program, not yet checked."""
        tried: list[str] = []
        while self.failure is None and len(tried) < _MAX_CANDIDATES:
            question = Fetch(kind="fetch", portable=portable and portable[:ALIAS_LENGTH], keys=keys[:16], tried=tried)
            found = None
            with self._exchange():
                found = self._fetch(question)
            if found is None:
                return
            tried.append(found.key)
            yield found

    def _fetch(self, question: Fetch) -> Candidate | None:
        deadline = time.monotonic() + min(self._balance, ANSWER_SECONDS)
        self._send(question)
        found = self._answer(Found, deadline)
        if found["key"] is None:
            return None
        saved = (found["header"]["seconds"] if found["header"] else None) or 0
        size = self._answer(Body, deadline)["size"]
        if size is None:
            return None
        data = self._take(size, deadline, saved)
        self._balance += saved
        return Candidate(found["key"], data, found["header"], "remote")

    def note_use(self, key: str) -> None:
        """For a folder, which is pruned by last use. It is told at the end, so that no hit waits for it."""
        self._used.add(key)

    def _report_uses(self) -> None:
        """Once a day for each key, so that most warm runs start no helper. A failure here costs the program nothing."""
        told = ToldToday(self._opening["local"], self.place, self._run.user_place)
        if self.failure is None and (untold := sorted(self._used - told.keys())):
            with self._lock, debug.swallowing(_UnavailableError, OSError, subprocess.TimeoutExpired):
                self._send({"kind": "note-uses", "keys": untold, "read_only": self._is_read_only})
                self._answer(Noted, time.monotonic() + _USE_PATIENCE_SECONDS)
                told.add(untold)

    def upload(self, key: str, damaged: list[str], place: str | None = None) -> None:
        debug.log(f"{short_name(key)}: queued for upload to {self.place}")
        self._uploads += 1
        if self.failure is None:
            with self._exchange():
                self._send({"kind": "upload", "key": key, "place": place, "damaged": damaged})

    def upload_unstored(self, key: str, damaged: list[str], value: bytes, record: Record | None) -> None:
        """The local cap had no room for it, but other machines may."""
        if self.failure is None:
            self._overflow = self._overflow or tempfile.mkdtemp(prefix="jaxcache-")
            LocalEntryStore(self._overflow).put(key, value, record)
            self.upload(key, damaged, self._overflow)

    def close(self) -> None:
        left = self._uploads
        if left and self.failure is None:
            with self._exchange():
                patience = max(min(self._balance, BUDGET_SECONDS), 0.5)
                self._send({"kind": "flush", "patience": patience - 0.25})
                reply = self._answer(Flushed, time.monotonic() + patience)
                left -= reply["done"]
                if left:
                    problem = (reply["problem"] or "time ran out").rstrip(".")
                    self._run.warn("remote", f"{self._left_behind(left)} ({problem}).")
        if left:
            message = self._left_behind(left)
            self._run.add_notice(
                {"event": "notice", "kind": "uploads-left", "message": message, "count": left, "remote": self.place}
            )
        if self.failure is None and self._opening_balance - self._balance > _NOTABLE_LOSS_SECONDS:
            self._run.add_seconds_lost(self._opening_balance - self._balance)
        self._report_uses()
        self._stop()
        if self._overflow:
            shutil.rmtree(self._overflow, ignore_errors=True)

    def _left_behind(self, number: int) -> str:
        return f"{count(number, 'entry')} not uploaded: `jaxcache push {self.place}` finishes the job"

    def _stop(self) -> None:
        if self._helper:
            with contextlib.suppress(OSError):
                os.killpg(self._helper.pid, signal.SIGKILL)
        self.abandon()

    def abandon(self) -> None:
        """Let go of the helper. In a forked child it is the parent's."""
        while self._pipes:
            os.close(self._pipes.pop())
        self._helper, self._received = None, bytearray()
