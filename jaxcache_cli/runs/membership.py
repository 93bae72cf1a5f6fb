"""A process's place in a run: which run, whether it started it, and where it reports."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import sys
from collections.abc import Sequence
from typing import TypedDict

from ..debug import log, log_swallowed, swallowing
from ..errors import JaxCacheError, MissingError
from ..schema import from_json
from ..settings import PARENT_VARIABLE, RUN_ID_VARIABLE
from ..store.backends.folder import FolderStore
from ..store.user.folder import user_store
from .current_test import current_test
from .events import End, Joined, Notice, NoticeKind, ProcessId, Role
from .journal import Journal, is_alive, new_run_id, run_folder, this_process
from .reader import Runs


class _FirstCommand(TypedDict):
    run: str
    command: str
    root: ProcessId
    reports: str
    """The user's folder, which gets a copy of each journal."""


class Interpreter(TypedDict):
    python: str
    path: list[str]


class Command(_FirstCommand, total=False):
    """What the first process of a `run`, a `warm` or an `install()` hands down to the rest, in a variable."""

    within: list[str]
    item: str
    location: tuple[str, str, str]
    max_size: int | None
    test: str | None
    """The test that the command was started in, which is none of its own."""
    interpreter: Interpreter | None
    """jaxcache's own, if that can reach a bucket."""


def program_name(arguments: Sequence[str]) -> str:
    """The command and its script or module. Other arguments may be secrets."""
    names = [os.path.basename(arguments[0])] if arguments else ["python"]
    for previous, argument in itertools.pairwise(arguments[:8]):
        is_module = previous == "-m" and names[0].startswith("python")
        if is_module or (argument.endswith(".py") and not argument.startswith("-") and previous != "-c"):
            return f"{names[0]} {'-m ' if is_module else ''}{os.path.basename(argument)}"
    return names[0]


def outer_command() -> Command | None:
    """A shell that outlives the command which started it still has the variable."""
    outer = _inherited()
    return outer if outer and is_alive(outer["root"]) is not False else None


def start_command() -> Command:
    """Inside another command, it is part of that one."""
    command, root = os.urandom(6).hex(), this_process()
    run_id = os.environ.get(RUN_ID_VARIABLE)
    if outer := outer_command():
        within = [*outer.get("within", ()), outer["command"]]
        return Command(run=run_id or outer["run"], command=command, root=root, reports=outer["reports"], within=within)
    user = user_store()
    try:
        user.make_folder()
        if not os.access(user.place, os.W_OK):
            raise PermissionError
    except OSError as error:
        import tempfile

        log_swallowed(error)
        user = user_store(os.path.join(tempfile.gettempdir(), f"jaxcache-cli-{os.geteuid()}"))
    return Command(run=run_id or new_run_id(), command=command, root=root, reports=user.place)


def open_journal(command: Command, program: str, *, is_root: bool, is_launcher: bool = False) -> Journal:
    role = Role(
        command=command["command"],
        root=command["root"],
        item=command.get("item"),
        within=command.get("within"),
        is_root=is_root,
        is_launcher=is_launcher,
        program=program,
        python=None if is_launcher else sys.executable,
    )
    journal = Journal(command["run"], role)
    with swallowing(OSError):
        journal.keep_in(user_store(command["reports"]))
    return journal


def close_journal(command: Command, journal: Journal, status: int, left_out: str | None = None) -> None:
    if journal.start["is_root"]:
        # First, since a run that has ended is one that `prune --unused` goes by.
        with swallowing(OSError):
            Runs(user_store(command["reports"])).complete_copies(command["run"], command["command"])
    is_partial = left_out and not status
    journal.close(End(event="end", status=1, left_out=left_out) if is_partial else End(event="end", status=status))
    for folder in journal.folders:
        with swallowing(OSError, JaxCacheError):
            Runs(folder).expire()


def _inherited() -> Command | None:
    return from_json(os.environ.get(PARENT_VARIABLE, ""), Command)


class Membership:
    def __init__(self) -> None:
        inherited = _inherited()
        self._is_root = inherited is None
        self.command = inherited or start_command()
        self.id = self.command["run"]
        self.shared_id = self.id
        """What caches know the run by. The ranks of a multi-process job have the same."""
        self.user_place = self.command["reports"]
        self._user = user_store(self.user_place)
        self._journal: Journal | None = None
        self._noticed: set[str] = set()
        if self._is_root:
            os.environ[PARENT_VARIABLE] = json.dumps(self.command)

    @property
    def journal(self) -> Journal:
        if self._journal is None:
            self._journal = open_journal(self.command, program_name(sys.orig_argv), is_root=self._is_root)
        return self._journal

    def current_test(self) -> str:
        return current_test(self.command.get("test"))

    def flush(self) -> None:
        if self._journal:
            self._journal.flush()

    def join(self, job: Joined) -> None:
        self.shared_id = job["run"]
        self.journal.join(job)

    def keys_in_use(self, cache: FolderStore) -> tuple[set[str], set[str]]:
        return Runs(cache).keys_in_use(self.id, Runs(self._user))

    def forked(self) -> None:
        self._journal, self._is_root, self.shared_id = None, False, self.id

    def leave(self, status: int) -> None:
        if self._journal:
            close_journal(self.command, self._journal, status)
        if self._is_root:
            os.environ.pop(PARENT_VARIABLE, None)

    def add_notice(self, notice: Notice) -> bool:
        """Something for the summary and for `doctor`. False if this process has given one of that kind."""
        log(f"notice {notice['kind']}: {notice['message']}")
        if notice["kind"] in self._noticed and notice["kind"] != "uploads-left":  # Those add up.
            return False
        self._noticed.add(notice["kind"])
        self.journal.write(notice)
        return True

    def notice(self, kind: NoticeKind, message: str) -> None:
        self.add_notice({"event": "notice", "kind": kind, "message": message})

    def _marker(self, name: str) -> str:
        return f"{run_folder(self.id)}/{self.command['command']}-{name}.marker"

    def warn(self, kind: NoticeKind, message: str) -> None:
        self.warn_of({"event": "notice", "kind": kind, "message": message})

    def warn_of(self, notice: Notice) -> None:
        """Once for each kind in a whole command. Through logging, since `-W error` would make a warning fatal."""
        if not self.add_notice(notice):
            return
        try:
            os.close(self._user.create(self._marker(notice["kind"]), os.O_WRONLY | os.O_EXCL))
        except FileExistsError:
            return
        except OSError as error:
            log_swallowed(error)
        import logging  # Only now, since `run` has no other use for it.

        logging.getLogger("jaxcache").warning("jaxcache: warning: %s", notice["message"])

    def add_seconds_lost(self, seconds: float) -> None:
        with swallowing(OSError):
            self._user.append(self._marker("seconds-lost"), b"%f\n" % seconds)

    def seconds_lost(self) -> float:
        """What the remote has cost this command's other processes."""
        with swallowing(OSError, ValueError), contextlib.suppress(MissingError):
            return sum(map(float, self._user.read(self._marker("seconds-lost")).split()))
        return 0.0
