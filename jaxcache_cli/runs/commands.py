"""A command, such as one `jaxcache run`: how it starts, what it is called, and what it hands down to its processes."""

from __future__ import annotations

import importlib.machinery
import itertools
import os
import re
import sys
from collections.abc import Sequence
from typing import TypedDict

from ..clock import time
from ..debug import swallowing
from ..encoding import digest
from ..projects import Project, machine_id
from ..schema import from_json
from ..settings import PARENT_VARIABLE, RUN_ID_VARIABLE, user_folder
from ..settings_file import SettingsFile
from ..store.user import user_store
from .events import ProcessId, Role
from .journal import Journal, is_alive, new_run_id, process_id, this_process

MAIN_PROCESS = "MainProcess"

_SHELL = re.compile(r"(?:a|ba|c|da|fi|k|mk|pw|s|tc|z)?sh|su")
_CODE_OPTION = re.compile(r"-[A-Za-z]*c.*", re.DOTALL)
_OPTIONS = re.compile(r"(?:-[A-Zabd-ln-z]*[WX] ?\S+ ?|-[A-Zabd-ln-z]+ ?)*")
"""Python's own options, which come before the program."""
_PLAIN_WORD = re.compile(r"[\w./+~-]+")


class _RequiredCommand(TypedDict):
    run: str
    command: str
    root: ProcessId
    reports: str
    """The user's folder, which gets a copy of each journal."""


class Interpreter(TypedDict):
    python: str
    path: list[str]


class _RequiredEnabled(TypedDict):
    version: int
    package: str
    projects: list[str]
    """The folders whose settings are trusted."""
    interpreter: Interpreter


class Enabled(_RequiredEnabled, total=False):
    """What `jaxcache enable` has written into an environment."""

    top: str
    """Added by `hooks/site_hook.py`: the pid, the group, the start and the folder of the top-level process."""
    variables: list[str]
    """Added likewise: the names of those that this process started with."""


class Command(_RequiredCommand, total=False):
    """What the first process of a `run`, a `warm` or an `install()` hands down to the rest, in a variable."""

    within: list[str]
    item: str
    location: tuple[str, str, str]
    max_size: int | None
    project: tuple[str | None, str]
    """That of the working directory, for a Python that cannot read its name."""
    settings: SettingsFile
    has_variables: bool
    """Whether its processes start with the variables of [env] and [config]."""
    is_enabled: bool
    """Whether it is only a process of an enabled environment, which nobody has started as a run."""
    test: str | None
    """The test that the command was started in, which is none of its own."""
    interpreter: Interpreter | None
    """jaxcache's own Python, if that can reach a bucket."""


def outer_command() -> Command | None:
    """The live command that this process is inside. A shell that outlives one still has its variable."""
    outer = inherited_command()
    return outer if outer and is_alive(outer["root"]) is not False else None


def start_command() -> Command:
    """A new command. Inside another, it is part of that one."""
    command, root = os.urandom(6).hex(), this_process()
    run_id = os.environ.get(RUN_ID_VARIABLE)
    if outer := outer_command():
        within = [*outer.get("within", ()), outer["command"]]
        return Command(run=run_id or outer["run"], command=command, root=root, reports=outer["reports"], within=within)
    return Command(run=run_id or new_run_id(time.time_ns(), command), command=command, root=root, reports=user_folder())


def enabled_command(enabled: Enabled) -> Command:
    """The command of an enabled environment's top-level process. That may never import JAX, so each child makes it."""
    pid, _, started_ns = map(int, enabled["top"].split()[:3])
    name = digest(os.fsencode(enabled["top"]))[:12]
    run_id = os.environ.get(RUN_ID_VARIABLE) or new_run_id(started_ns, name)
    command = Command(run=run_id, command=name, root=process_id(pid), reports=user_folder(), is_enabled=True)
    return command | {"interpreter": with_obstore(enabled["interpreter"])}


def own_interpreter() -> Interpreter:
    # The first is the script's folder or the working directory, where a file of the user's could hide a module.
    path = sys.path[not getattr(sys.flags, "safe_path", False) :]
    return {"python": sys.executable, "path": [folder for folder in path if isinstance(folder, str)]}


def with_obstore(ours: Interpreter) -> Interpreter | None:
    """Our Python, if it has obstore. The hooks reach a bucket through it, so that the program's need not."""
    return ours if importlib.machinery.PathFinder.find_spec("obstore", ours["path"]) else None


def worker_names() -> tuple[str | None, str | None]:
    """What pytest-xdist and `multiprocessing` call this process. Each is None unless it is a worker of theirs."""
    # A worker's own children inherit the variable.
    tester = os.environ.get("PYTEST_XDIST_WORKER") if "xdist" in sys.modules else None
    current = getattr(sys.modules.get("multiprocessing"), "current_process", None)
    child = str(current().name) if current else MAIN_PROCESS
    return tester, None if child == MAIN_PROCESS else child


def open_journal(
    command: Command, program: str, *, is_root: bool, is_launcher: bool = False, project: Project | None = None
) -> Journal:
    role = Role(
        command=command["command"],
        root=command["root"],
        item=command.get("item"),
        within=command.get("within"),
        is_root=is_root,
        is_launcher=is_launcher,
        program=program,
        python=None if is_launcher else sys.executable,
        project=project,
        machine=machine_id(command["reports"]),
    )
    if command.get("is_enabled"):
        role["is_enabled"] = True
    if worker := " ".join(filter(None, worker_names())):
        role["worker"] = worker
    journal = Journal(command["run"], role)
    with swallowing(OSError):
        # A plain process that only imports JAX, to print its version say, must not pass for the last run.
        journal.keep_in(user_store(command["reports"]), is_lazy=command.get("is_enabled", False))
    return journal


def inherited_command() -> Command | None:
    return from_json(os.environ.get(PARENT_VARIABLE, ""), Command)


def joined_command() -> Command | None:
    """The command that this process reports to. A shell may outlive a plain process, and is then no part of its run."""
    inherited = inherited_command()
    return outer_command() if inherited and inherited.get("is_enabled") else inherited


def _file_name(word: str) -> str | None:
    """The word's file name. None for what may be a command string, a URL or a variable."""
    return os.path.basename(word) if _PLAIN_WORD.fullmatch(word) or os.path.isfile(word) else None


def program_name(arguments: Sequence[str]) -> str:
    """What a run's program is called: the command, and its script or module. Any other word may be a secret."""
    command, is_in_python = (_file_name(arguments[0]) or "a command") if arguments else "python", False
    for place, (previous, argument) in enumerate(itertools.pairwise(arguments[:8])):
        is_in_python |= os.path.basename(previous).startswith("python")
        if _SHELL.fullmatch(os.path.basename(previous)) or (is_in_python and _CODE_OPTION.fullmatch(argument)):
            break
        if previous == "-m" and command.startswith("python") and _OPTIONS.fullmatch(" ".join(arguments[1:place])):
            return without_command_string(f"{command} -m {argument}")
        if argument.endswith(".py") and not argument.startswith("-") and (script := _file_name(argument)):
            return without_command_string(f"{command} {script}")
        if not place and command.startswith("python") and "/bin/" in argument and os.path.isfile(argument):
            return os.path.basename(argument)  # An installed command, such as pytest.
    return command


def without_command_string(name: str) -> str:
    """A program's name, less any code. Older journals took any word that ends in .py, or follows -m, for a name."""
    command, _, rest = name.partition(" ")
    if rest.startswith("-m ") and command.startswith("python"):
        return name if re.fullmatch(r"[\w.-]+", rest[3:]) else command
    is_code = re.search(r"""[=;'"]""" if command.startswith("python") else r"""[=;'"\s]""", rest)
    is_suspect = "=" in command or (rest.endswith(".py") and (is_code or _SHELL.fullmatch(command)))
    return command.partition("=")[0] if is_suspect else name
