"""Starts `python -m jaxcache_cli` from a process that has done the importing, which is most of a command's time.

Each command is still a process of its own. Those that a test starts with a pipe, a terminal or a shell import for
themselves.
"""

import contextlib
import multiprocessing
import os
import pkgutil
import runpy
import sys
import tempfile
from pathlib import Path

import typer

from jaxcache_cli import cli, ops

_context = multiprocessing.get_context("forkserver")
_OURS = [module.name for top in (cli, ops) for module in pkgutil.walk_packages(top.__path__, f"{top.__name__}.")]
_context.set_forkserver_preload([__name__, "concurrent.futures.thread", "logging", "msgspec", "zstandard", *_OURS])

# Typer imports the rest of what it needs as it runs a first command.
_app = typer.Typer()
_app.command()(lambda number=0: None)
with contextlib.suppress(SystemExit):
    _app([])


def _python_path(environment):
    return [path for path in environment.get("PYTHONPATH", "").split(os.pathsep) if path]


def _become_the_command(arguments, environment, folder, outputs):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), descriptor)
    sys.argv, sys.path = ["jaxcache", *arguments], [os.getcwd(), *_python_path(environment), *sys.path]
    runpy.run_module("jaxcache_cli", run_name="__main__")


def suits(environment, folder):
    """Not if it differs in what Python reads only as it starts, or if `python -m` would find another copy of us."""
    if Path(folder, "jaxcache_cli").exists():
        return False
    names = {name for name in {*environment, *os.environ} if name.startswith(("PYTHON", "LC_", "LANG"))}
    # Another JAX hides nothing that is imported already, so it can join the path late.
    if (added := Path(environment.get("PYTHONPATH", ""))).is_absolute() and list(added.glob("*")) == [added / "jax"]:
        names.remove("PYTHONPATH")
    return all(environment.get(name) == os.environ.get(name) for name in names)


def run_command(arguments, environment, folder, seconds):
    """Return its status, stdout and stderr."""
    with tempfile.TemporaryDirectory() as scratch:
        outputs = [Path(scratch, name) for name in ("stdout", "stderr")]
        process = _context.Process(target=_become_the_command, args=(arguments, environment, folder, outputs))
        process.start()
        process.join(seconds)
        status = process.exitcode
        process.kill()
        assert status is not None, f"{arguments} did not end"
        return status, *(path.read_text() for path in outputs)
