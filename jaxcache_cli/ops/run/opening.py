"""All that has to be done before a command starts its program."""

from __future__ import annotations

import importlib.util
import json
import os
import sys

from ...hooks.launcher import add_hooks, plain_environment
from ...runs.commands import Interpreter, open_journal, start_command
from ...settings import (
    DIRECTORY_VARIABLE,
    PARENT_VARIABLE,
    READ_ONLY_VARIABLE,
    REMOTE_VARIABLE,
    TEST_VARIABLE,
    Location,
)


class Opening:
    def __init__(
        self,
        location: Location,
        program: str,
        *,
        max_size: int | None = None,
        read_only: bool = False,
        remote: str | None = None,
        listens: bool = False,
    ) -> None:
        self.location, self.max_size, self.read_only, self._remote = location, max_size, read_only, remote
        test = os.environ.get(TEST_VARIABLE)
        self.command = start_command() | {"location": location, "max_size": max_size, "test": test, "listens": listens}
        self.command["interpreter"] = _own_interpreter()
        self.journal = open_journal(self.command, program, is_root=True, is_launcher=True)

    def environment(self, *, with_hooks: bool, item: str | None = None) -> dict[str, str]:
        """A worker turns the hooks on itself. Any other program gets them through PYTHONPATH."""
        environment = plain_environment() | {
            PARENT_VARIABLE: json.dumps(self.command | {"item": item} if item else self.command),
            DIRECTORY_VARIABLE: self.location.spelled,
            READ_ONLY_VARIABLE: str(int(self.read_only)),
        }
        environment |= {REMOTE_VARIABLE: self._remote} if self._remote else {}
        return add_hooks(environment) if with_hooks else environment


def _own_interpreter() -> Interpreter | None:
    """The hooks reach a bucket through it, so that the program's environment needs no obstore."""
    # The first is the script's folder or the working directory, where a file of the user's could hide a module.
    path = [folder for folder in sys.path[not sys.flags.safe_path :] if isinstance(folder, str)]
    return {"python": sys.executable, "path": path} if importlib.util.find_spec("obstore") else None
