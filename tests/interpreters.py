"""The interpreters that tests start. Each is a copy, made of links, of an environment that has JAX."""

import atexit
import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import distributions
from pathlib import Path

import pytest

from jaxcache_cli.units import version_tuple

from .fork_client import TURNS_VARIABLE as TURNS

REAL_START = {TURNS: None}
"""The variables under which a program imports JAX for itself. `pytest.mark.real_start` does that for a whole test."""

# Python's last collection walks all of JAX's modules, which is a quarter of a short program's time. A program whose
# exit is under test takes that back with `atexit.unregister`. Some Pythons run these lines twice.
_START_UP = f"""
import atexit, gc; atexit.register(gc.freeze)
import os, sys; "{TURNS}" not in os.environ or "fork_client" in sys.modules or __import__("fork_client").start()
"""


_NEEDED_BY_JAX = ("jax", "jaxlib", "ml_dtypes", "numpy", "opt_einsum", "scipy")


def _scratch():
    """One folder for the session, which its workers share."""
    if "PYTEST_XDIST_WORKER" not in os.environ or "JAXCACHE_TEST_SCRATCH" not in os.environ:
        os.environ["JAXCACHE_TEST_SCRATCH"] = os.path.realpath(tempfile.mkdtemp(prefix="jaxcache-tests-"))
        atexit.register(shutil.rmtree, os.environ["JAXCACHE_TEST_SCRATCH"], ignore_errors=True)
    return Path(os.environ["JAXCACHE_TEST_SCRATCH"])


SCRATCH = _scratch()


def _link_environment(python, scripts, packages, prefix):
    subprocess.run([python, "-m", "venv", "--without-pip", prefix], check=True)
    [site] = prefix.glob("lib/*/site-packages")
    for source, links in [(scripts, prefix / "bin"), (packages, site)]:
        for path in source.iterdir():
            # `import jax` parses the metadata of every package, and our tools bring a hundred. JAX and pytest find
            # their plugins by it, and pluggy its version.
            is_spare = path.suffix == ".dist-info" and not path.name.startswith(("jax", "pytest", "pluggy"))
            if not is_spare and not (links / path.name).exists():
                (links / path.name).symlink_to(path)
    helpers = [shutil.copy(Path(__file__).with_name(name), site) for name in ("fork_client.py", "fork_server.py")]
    (site / "__pycache__").unlink(missing_ok=True)
    subprocess.run([python, "-m", "py_compile", *helpers], check=True)
    (site / "zz-start-up.pth").write_text(_START_UP)  # After the others, which may add to the path.


class Python:
    """An interpreter with JAX. Beside each that `.ci/run` makes are folders of packages that a test can add."""

    def __init__(self, path, build=None):
        self._source, self._build = Path(path).absolute().parent.parent, build or path
        self._packages = next(self._source.glob("lib/*/site-packages"))
        self.version = next(iter(distributions(name="jax", path=[str(self._packages)]))).version

    @functools.cached_property
    def prefix(self):
        prefix = SCRATCH / hashlib.sha256(f"{self._source} {self._build}".encode()).hexdigest()[:8]
        if not prefix.exists():
            draft = Path(tempfile.mkdtemp(dir=SCRATCH))
            _link_environment(self._build, self._source / "bin", self._packages, draft)
            with contextlib.suppress(OSError):  # Another worker was quicker.
                draft.rename(prefix)
        return prefix

    @property
    def path(self):
        return str(self.prefix / "bin" / "python")

    def bare(self, prefix, *packages):
        """A new environment that has only JAX and these packages, and starts each program for real."""
        subprocess.run([self._build, "-m", "venv", "--without-pip", prefix], check=True)
        [site] = prefix.glob("lib/*/site-packages")
        for path in self._packages.iterdir():
            if re.split(r"[-.]", path.name)[0] in (*_NEEDED_BY_JAX, *packages):
                (site / path.name).symlink_to(path)
        (site / "quick-exit.pth").write_text("import atexit, gc; atexit.register(gc.freeze)")
        return prefix / "bin" / "python"

    def at_least(self, version):
        return version_tuple(self.version) >= version_tuple(version)

    @property
    def hashes_path(self):
        return self.at_least("0.4.38") and not self.at_least("0.11.0")

    def with_package(self, name):
        if self is OWN_PYTHON and name in ("zstandard", "pytest"):
            return {}
        if not (self._source / name).is_dir():
            pytest.skip(f"this environment has no {name} to add")
        return {"PYTHONPATH": str(self._source / name)}


def _listed(variable):
    return [Python(path) for path in os.environ.get(variable, "").split(os.pathsep) if path] or [OWN_PYTHON]


# A distribution's build of the same Python is optimised, and takes a fifth less time than one from pyenv.
OWN_PYTHON = Python(sys.executable, shutil.which(f"/usr/bin/python{sysconfig.get_python_version()}"))
RELEASES = _listed("JAXCACHE_TEST_PYTHONS")
EVERY_RELEASE = _listed("JAXCACHE_TEST_EVERY_PYTHON")
FIRST_WITH_DIRECT_MODE = "0.12.1"
DIRECT_RELEASES = [python for python in RELEASES if python.at_least(FIRST_WITH_DIRECT_MODE)]


def allow_forks(is_allowed):
    """For the programs that this process starts from now on, and theirs. The server needs Linux."""
    os.environ.pop(TURNS, None)
    if is_allowed and sys.platform == "linux" and "JAXCACHE_TEST_REAL_STARTS" not in os.environ:
        descriptor, os.environ[TURNS] = tempfile.mkstemp(prefix=f"{os.getpgrp()}-", dir=SCRATCH)
        os.close(descriptor)
