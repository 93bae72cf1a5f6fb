"""All that has to be done before a command starts its program. It imports little, since the program waits."""

from __future__ import annotations

import contextlib
import json
import os

from ...configuration import Configuration
from ...errors import MissingError
from ...hooks.launcher import add_hooks, plain_environment
from ...projects import find_project
from ...runs.commands import Command, open_journal, own_interpreter, start_command, with_obstore
from ...settings import (
    DIRECTORY_VARIABLE,
    FROM_DEFAULT,
    PARENT_VARIABLE,
    READ_ONLY_VARIABLE,
    REMOTE_VARIABLE,
    TEST_VARIABLE,
    Location,
    check_programs_variables,
)
from ...store.backends.folder import FolderStore


class RunSetup:
    """A run that has just begun: its settings, its open journal, and the environment for its processes."""

    def __init__(
        self,
        configuration: Configuration,
        location: Location,
        program: str,
        *,
        max_size: int | None = None,
        read_only: bool = False,
        remote: str | None = None,
        is_wrapper: bool = True,
    ) -> None:
        """`is_wrapper` is false where the program is this very process. Its hooks then set [env] and [config]."""
        self._variables = configuration.variables() if is_wrapper else {}
        self.location, self.max_size, self.read_only, self._remote = location, max_size, read_only, remote
        test = os.environ.get(TEST_VARIABLE)
        self.command = start_command() | {"location": location, "max_size": max_size, "test": test}
        self.command |= {"settings": configuration.file, "has_variables": is_wrapper}
        self.command["interpreter"] = with_obstore(own_interpreter())
        with contextlib.suppress(OSError):
            self.command["project"] = find_project(os.getcwd())
        self.journal = open_journal(self.command, program, is_root=True, is_launcher=True)

    def environment(self, *, with_hooks: bool, item: str | None = None) -> dict[str, str]:
        """A child's environment. A worker turns the hooks on itself, and any other gets them through PYTHONPATH."""
        command: Command = self.command | {"item": item} if item else self.command
        if not with_hooks:  # A worker gets [env] from its command's own environment, and [config] with each task.
            command = command | {"settings": command["settings"] | {"env": {}, "config": {}}}
        environment = (self._variables if with_hooks else {}) | plain_environment()
        environment |= {
            PARENT_VARIABLE: json.dumps(command),
            DIRECTORY_VARIABLE: self.location.spelled,
            READ_ONLY_VARIABLE: str(int(self.read_only)),
        }
        environment |= {} if self._remote is None else {REMOTE_VARIABLE: self._remote}
        return add_hooks(environment) if with_hooks else environment


def set_up_program(
    configuration: Configuration,
    location: Location,
    program: str,
    max_size: int | None,
    read_only: bool = False,
    remote: str | None = None,
    *,
    is_wrapper: bool = True,
) -> RunSetup:
    """Begin the run of a user's program, once its settings have been checked. They fill in what is not given."""
    check_programs_variables()
    if not location.is_url and location.origin != FROM_DEFAULT:  # A fault in what nobody chose stops no program.
        with contextlib.suppress(MissingError):
            FolderStore(location.place).check()
    return RunSetup(
        configuration,
        location,
        program,
        max_size=max_size,
        read_only=read_only or configuration.read_only,
        remote=configuration.remote(remote) or remote,
        is_wrapper=is_wrapper,
    )
