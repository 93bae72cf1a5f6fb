"""The program's end of the channel to a helper process, which talks to the remote.

So a stalled call can be killed, a forked child never inherits obstore's threads, and nothing that obstore does can
crash the program.
"""

from __future__ import annotations

import os
import subprocess
import sys

from ... import debug
from ...channel import ChannelError, DetachedChild, child_command
from ...clock import time
from ...keys.fields import Header
from ...runs.commands import Interpreter
from ...store.opening import required_package
from ...store.sidecars.base import Name, SidecarStore, Value
from ..request import Candidate
from .messages import Fetched, GetSidecars, HelperSetup, Question, SidecarFiles

ANSWER_SECONDS = 5.0
FAILURES = (ChannelError, OSError)

_HELPER = "hooks.remote.helper"


def deadline_in(seconds: float | None = None) -> float:
    return time.monotonic() + (ANSWER_SECONDS if seconds is None else seconds)


def seconds_saved(header: Header | None) -> float:
    return (header["seconds"] if header else None) or 0


class HelperProcess(DetachedChild):
    """A helper, which starts with the first question. Its methods raise `FAILURES`."""

    def __init__(self, remote: str, local: str, ours: Interpreter | None, *, lists: bool) -> None:
        # A launcher may have passed its variables on to a machine or a container that lacks its Python.
        if ours and required_package(remote) and os.access(ours["python"], os.X_OK):
            # The program's PYTHONHOME and PYTHONPATH may be for another version.
            command, path = child_command(ours["python"], _HELPER, flags=("-E",)), ours["path"]
        else:
            command = child_command(sys.executable, _HELPER)
            path = [folder for folder in sys.path if isinstance(folder, str)]
        super().__init__(command, stderr=None if debug.is_on() else subprocess.DEVNULL)
        self._setup = HelperSetup(remote=remote, local=local, path=path, lists=lists)

    def connect(self) -> None:
        if not self.is_started:
            self.start(ANSWER_SECONDS)
            self.send(self._setup, deadline_in())

    def ask(self, question: Question, seconds: float | None = None) -> None:
        self.connect()
        self.send(question, deadline_in(seconds))

    def entry(self, deadline: float | None = None) -> Candidate | None:
        """The answer to a fetch. While it keeps arriving, it may take as much longer as it saves."""
        deadline = deadline or deadline_in()
        found = self.receive(Fetched, deadline)
        if found["key"] is None:
            return None
        data = self.read(found["size"], deadline, bonus=seconds_saved(found["header"]), longest_stall=ANSWER_SECONDS)
        return Candidate(found["key"], data, found["header"], "remote")

    def sidecars(
        self,
        kind: type[SidecarStore[Name, Value]],
        prefix: str,
        home: str,
        known: list[str],
        seconds: float | None = None,
    ) -> dict[Name, Value]:
        deadline = deadline_in(seconds)
        self.ask(GetSidecars(kind="get-sidecars", of_kind=kind.kind, prefix=prefix, home=home, known=known), seconds)
        return kind.decode_each(self.receive(SidecarFiles, deadline)["files"])
