"""A command, such as one `jaxcache run`: how it starts, and what it hands down to its processes."""

from __future__ import annotations

import os
import signal
import sys
from typing import TypedDict

from ..debug import swallowing
from ..schema import from_json
from ..settings import PARENT_VARIABLE, RUN_ID_VARIABLE, user_folder
from ..store.user.folder import user_store
from .events import ProcessId, Role
from .journal import Journal, is_alive, new_run_id, this_process

LEAVING = signal.SIGCHLD
"""A process that does not expect this one ignores it, and it is the only one that `run` does not pass on."""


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
    listens: bool
    """Whether its first process wants `LEAVING` from each other one, as that closes its journal."""
    interpreter: Interpreter | None
    """jaxcache's own, if that can reach a bucket."""


def outer_command() -> Command | None:
    """A shell that outlives the command which started it still has the variable."""
    outer = inherited_command()
    return outer if outer and is_alive(outer["root"]) is not False else None


def start_command() -> Command:
    """Inside another command, it is part of that one."""
    command, root = os.urandom(6).hex(), this_process()
    run_id = os.environ.get(RUN_ID_VARIABLE)
    if outer := outer_command():
        within = [*outer.get("within", ()), outer["command"]]
        return Command(run=run_id or outer["run"], command=command, root=root, reports=outer["reports"], within=within)
    return Command(run=run_id or new_run_id(), command=command, root=root, reports=user_folder())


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


def inherited_command() -> Command | None:
    return from_json(os.environ.get(PARENT_VARIABLE, ""), Command)
