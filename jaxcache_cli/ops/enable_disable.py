"""`enable` and `disable`: the one file that turns the hooks on for every process of an environment."""

from __future__ import annotations

import ast
import contextlib
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from ..errors import JaxCacheError, NewerFormatError, from_os_error
from ..hooks.launcher import plain_environment
from ..runs.commands import Enabled, own_interpreter
from ..schema import Versioned, fits, from_json
from .output_files import replacing

FILE_NAME = "jaxcache-enabled.pth"
VERSION = 1

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_HEADING = "# `jaxcache enable` wrote this, and `jaxcache disable` removes it.\n"
# Python executes a line that starts with `import`. If jaxcache has gone, nothing may show.
_LOADER = """\
try:
    from _frozen_importlib_external import SourceFileLoader
    exec(SourceFileLoader("hook", enabled["package"] + "/hooks/site_hook.py").get_code("hook"))
    start(enabled)
except Exception:
    pass
"""
# Any Python at all may be asked, and its start-up may print.
_QUESTIONS = """
import importlib.machinery, json, os, sys, sysconfig
print("\\n" + json.dumps({
    "version": sys.version_info[:2],
    "packages": sysconfig.get_path("purelib"),
    "is_managed": sys.prefix == sys.base_prefix and "EXTERNALLY-MANAGED" in os.listdir(sysconfig.get_path("stdlib")),
    "has_jax": importlib.machinery.PathFinder.find_spec("jax") is not None,
    "active": getattr(getattr(sys, "_jaxcache_enabled", None), "enabled", None),
}))
"""
_ANSWER_SECONDS = 60


class _Answers(TypedDict):
    version: tuple[int, int]
    packages: str
    is_managed: bool
    """Whether it is marked as the system's, as by PEP 668."""
    has_jax: bool
    active: Enabled | None


@dataclass(frozen=True)
class Switched:
    python: str
    file: str
    enabled: bool
    changed: bool
    projects: list[str]
    """Those whose `dir`, `remote` and [env] it obeys."""
    notes: list[str]


class Environment:
    """An interpreter's environment."""

    def __init__(self, python: str) -> None:
        self.python = python
        self._answers = _ask(python)
        self.file = os.path.join(self._answers["packages"], FILE_NAME)
        self.active = self._answers["active"]
        """What has come into force as it started. That may be from its base environment's file."""

    def written(self) -> Enabled | None:
        """What its own file says, even if the jaxcache that wrote it has gone."""
        found: Any = None
        with contextlib.suppress(FileNotFoundError, ValueError, SyntaxError, LookupError, AttributeError, TypeError):
            statement: Any = ast.parse(Path(self.file).read_bytes()).body[-1]
            found = ast.literal_eval(statement.value.args[1])["enabled"]
        if fits(found, Versioned) and found["version"] > VERSION:
            raise NewerFormatError(self.file, found["version"], VERSION)
        return found if fits(found, Enabled) else None

    @property
    def can_be_enabled(self) -> bool:
        with contextlib.suppress(JaxCacheError):
            self._check_suitable()
            return True
        return False

    def _check_suitable(self) -> None:
        if tuple(self._answers["version"]) < (3, 11):
            raise JaxCacheError(
                f"{self.python} is older than Python 3.11, and cannot read a project's settings. "
                "With 3.10, start each program with `jaxcache run -- CMD`."
            )
        if self._answers["is_managed"]:
            problem = "belongs to the system"
        elif not os.access(self._answers["packages"], os.W_OK):
            problem = f"keeps its packages in {self._answers['packages']}, which you cannot write"
        else:
            return
        remedy = "Activate your project's virtual environment, or give its interpreter with --python"
        if os.access(".venv/bin/python", os.X_OK) and os.path.abspath(".venv/bin/python") != self.python:
            remedy = "Run `jaxcache enable --python .venv/bin/python`"
        raise JaxCacheError(
            f"{self.python} {problem}, so nothing was changed. {remedy}. `jaxcache run -- CMD` works with any Python."
        )

    def enable(self, projects: list[str]) -> Switched:
        """Write the file, or add these projects to it."""
        self._check_suitable()
        before = self.written()
        trusted = list(dict.fromkeys([*(before["projects"] if before else ()), *projects]))
        now = Enabled(version=VERSION, package=_PACKAGE, projects=trusted, interpreter=own_interpreter())
        with replacing(self.file) as file:
            os.fchmod(file.fileno(), 0o644)  # Whoever else uses the environment reads it too.
            file.write(f"{_HEADING}import sys; exec({_LOADER!a}, { ({'enabled': now})!a})\n".encode())
        notes = []
        if (active := _ask(self.python)["active"]) is None:
            os.unlink(self.file)
            raise JaxCacheError(f"{self.python} does not read {self.file}. Use `jaxcache run -- CMD` there.")
        if active != now:
            notes.append("Another enabled environment is on its path, and that one's file counts.")
        if not self._answers["has_jax"]:
            notes.append("It has no JAX yet. If that is not your program's environment, give another with --python.")
        return Switched(self.python, self.file, True, before != now, trusted, notes)

    def disable(self) -> Switched:
        try:
            os.unlink(self.file)
            changed = True
        except FileNotFoundError:
            changed = False
        except OSError as error:
            raise from_os_error(error, f"remove {self.file}") from None
        active = _ask(self.python)["active"] if changed else self.active
        notes = ["It still sees the packages of an environment that is enabled. Disable that one too."] * bool(active)
        return Switched(self.python, self.file, bool(active), changed, active["projects"] if active else [], notes)

    def advise(self, command: str) -> str:
        return f"`jaxcache {command} --python {shlex.quote(self.python)}`"


def _ask(python: str) -> _Answers:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        printed = subprocess.check_output(
            [python, "-c", _QUESTIONS],
            # Starting leaves the hook's bytecode with jaxcache, which halves what each later start pays.
            env=plain_environment() | {"PYTHONDONTWRITEBYTECODE": ""},
            cwd="/",
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_ANSWER_SECONDS,
        )
        if answers := next(filter(None, (from_json(line, _Answers) for line in printed.splitlines())), None):
            return answers
    raise JaxCacheError(f"{python} does not run as Python 3. Give your program's interpreter with --python.")


def find_environment(given: str | None) -> Environment:
    """That of the interpreter that was given, or else of the one on PATH. Ours is never the user's by default."""
    found = (
        shutil.which(os.path.expanduser(given))
        if given is not None
        else shutil.which("python") or shutil.which("python3")
    )
    if found is None:
        problem = "there is no `python` on PATH" if given is None else f"{given} is not a program that can be run"
        raise JaxCacheError(f"{problem}. Give your program's interpreter with --python, like .venv/bin/python.")
    return Environment(os.path.abspath(found))
