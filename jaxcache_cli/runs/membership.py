"""A process's place in a run: which run, whether it started it, and where it reports."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import sys
from collections.abc import Sequence

from ..encoding import Json
from ..errors import JaxCacheError, MissingError
from ..settings import PARENT_VARIABLE, RUN_ID_VARIABLE
from ..store.user.folder import user_store
from .journal import Journal, is_alive, new_run_id, run_folder, this_process

_log = logging.getLogger("jaxcache")


def program_name(arguments: Sequence[str]) -> str:
    """The command and its script or module. Other arguments may be secrets."""
    names = [os.path.basename(arguments[0])] if arguments else ["python"]
    for previous, argument in itertools.pairwise(arguments[:8]):
        is_module = previous == "-m" and names[0].startswith("python")
        if is_module or (argument.endswith(".py") and not argument.startswith("-") and previous != "-c"):
            return f"{names[0]} {'-m ' if is_module else ''}{os.path.basename(argument)}"
    return names[0]


def start_command() -> Json:
    """What the first process of a command hands down to the rest. Inside another command, it is part of that one."""
    own = {"command": os.urandom(6).hex(), "root": this_process()}
    run_id, outer = os.environ.get(RUN_ID_VARIABLE), _inherited()
    # A shell that outlives the command which started it still has the variable.
    if outer and is_alive(outer["root"]) is not False:
        within = [*outer.get("within", ()), outer["command"]]
        return own | {"run": run_id or outer["run"], "reports": outer["reports"], "within": within}
    user = user_store()
    try:
        user.make_folder()
        if not os.access(user.place, os.W_OK):
            raise PermissionError
    except OSError:
        import tempfile

        user = user_store(os.path.join(tempfile.gettempdir(), f"jaxcache-cli-{os.geteuid()}"))
    return own | {"run": run_id or new_run_id(), "reports": user.place}


def open_journal(command: Json, program: str, *, is_root: bool, is_launcher: bool = False) -> Journal:
    """A launcher is `jaxcache run` or `warm` itself, which asks JAX for nothing."""
    inherited = {name: command.get(name) for name in ("command", "root", "item", "within")}
    own = {"is_root": is_root, "is_launcher": is_launcher, "program": program}
    journal = Journal(command["run"], **inherited, **own, python=None if is_launcher else sys.executable)
    with contextlib.suppress(OSError):
        journal.keep_in(user_store(command["reports"]))
    return journal


def close_journal(journal: Journal, status: int) -> None:
    from .reader import Runs

    journal.write("end", status=status)
    for folder in journal.folders:
        with contextlib.suppress(OSError, JaxCacheError):
            Runs(folder).expire()


def _inherited() -> Json | None:
    try:
        parent: Json = json.loads(os.environ[PARENT_VARIABLE])
        is_whole = parent.keys() >= {"run", "command", "root", "reports"}
    except (KeyError, ValueError, AttributeError):
        return None
    return parent if is_whole else None


class Membership:
    def __init__(self) -> None:
        inherited = _inherited()
        self._is_root = inherited is None
        self.command = inherited or start_command()
        self.id: str = self.command["run"]
        self.user_place: str = self.command["reports"]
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

    def forked(self) -> None:
        self._journal, self._is_root = None, False

    def leave(self, status: int) -> None:
        if self._journal:
            close_journal(self._journal, status)
        if self._is_root:
            os.environ.pop(PARENT_VARIABLE, None)

    def notice(self, kind: str, message: str, **fields: object) -> None:
        """Something for the summary and for `doctor`."""
        self.journal.note(kind=kind, message=message, **fields)

    def notice_once(self, kind: str, message: str, **fields: object) -> bool:
        if kind in self._noticed:
            return False
        self._noticed.add(kind)
        self.notice(kind, message, **fields)
        return True

    def _marker(self, name: str) -> str:
        return f"{run_folder(self.id)}/{self.command['command']}-{name}.marker"

    def warn(self, kind: str, message: str, **fields: object) -> None:
        """Once for each kind in a whole command. Through logging, since `-W error` would make a warning fatal."""
        if not self.notice_once(kind, message, **fields):
            return
        try:
            os.close(self._user.create(self._marker(kind), os.O_WRONLY | os.O_EXCL))
        except FileExistsError:
            return
        except OSError:
            pass
        _log.warning("jaxcache: warning: %s", message)

    def add_seconds_lost(self, seconds: float) -> None:
        with contextlib.suppress(OSError):
            self._user.append(self._marker("seconds-lost"), b"%f\n" % seconds)

    def seconds_lost(self) -> float:
        """What the remote has cost this command's other processes."""
        with contextlib.suppress(OSError, MissingError, ValueError):
            return sum(map(float, self._user.read(self._marker("seconds-lost")).split()))
        return 0.0
