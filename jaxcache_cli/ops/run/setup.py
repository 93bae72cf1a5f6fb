"""All that has to be done before a command starts its program. It imports little, since the program waits."""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import sys

from ...errors import MissingError
from ...hooks.launcher import add_hooks, plain_environment
from ...projects import find_project
from ...runs.commands import Interpreter, open_journal, start_command
from ...settings import (
    DIRECTORY_VARIABLE,
    FROM_DEFAULT,
    PARENT_VARIABLE,
    READ_ONLY_VARIABLE,
    REMOTE_VARIABLE,
    TEST_VARIABLE,
    Location,
    check_programs_variables,
    locate_remote,
    read_only_by_default,
)
from ...store.backends.folder import FolderStore


class RunSetup:
    """A run that has just begun: its settings, its open journal, and the environment for its processes."""

    def __init__(
        self,
        location: Location,
        program: str,
        *,
        max_size: int | None = None,
        read_only: bool = False,
        remote: str | None = None,
    ) -> None:
        self.location, self.max_size, self.read_only, self._remote = location, max_size, read_only, remote
        test = os.environ.get(TEST_VARIABLE)
        self.command = start_command() | {"location": location, "max_size": max_size, "test": test}
        self.command["interpreter"] = _own_interpreter()
        with contextlib.suppress(OSError):
            self.command["project"] = find_project(os.getcwd())
        self.journal = open_journal(self.command, program, is_root=True, is_launcher=True)

    def environment(self, *, with_hooks: bool, item: str | None = None) -> dict[str, str]:
        """A child's environment. A worker turns the hooks on itself, and any other gets them through PYTHONPATH."""
        environment = plain_environment() | {
            PARENT_VARIABLE: json.dumps(self.command | {"item": item} if item else self.command),
            DIRECTORY_VARIABLE: self.location.spelled,
            READ_ONLY_VARIABLE: str(int(self.read_only)),
        }
        environment |= {REMOTE_VARIABLE: self._remote} if self._remote else {}
        return add_hooks(environment) if with_hooks else environment


def set_up_program(
    location: Location, program: str, max_size: int | None, read_only: bool = False, remote: str | None = None
) -> RunSetup:
    """Begin the run of a user's program, once its settings have been checked. Variables fill in what is not given."""
    check_programs_variables()
    if not location.is_url and location.origin != FROM_DEFAULT:  # A fault in what nobody chose stops no program.
        with contextlib.suppress(MissingError):
            FolderStore(location.place).check()
    read_only = read_only or read_only_by_default()
    return RunSetup(location, program, max_size=max_size, read_only=read_only, remote=locate_remote(remote))


def _own_interpreter() -> Interpreter | None:
    """Our Python, if it has obstore. The hooks reach a bucket through it, so that the program's need not."""
    # The first is the script's folder or the working directory, where a file of the user's could hide a module.
    path = [folder for folder in sys.path[not sys.flags.safe_path :] if isinstance(folder, str)]
    return {"python": sys.executable, "path": path} if importlib.util.find_spec("obstore") else None
