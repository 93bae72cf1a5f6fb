"""Whether a session ran all of its test suite. `prune --unused` may go only by one that did."""

from __future__ import annotations

import fnmatch
import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

_NARROWING = {"lf": "--lf", "stepwise": "--sw", "setuponly": "--setup-only", "pyargs": "--pyargs"}
_DISCOVERY = ("testpaths", "norecursedirs", "python_files", "python_classes", "python_functions")
_FROM_WORKER = "jaxcache_has_deselected"


class Completeness:
    """A plugin that counts the tests which were collected, chosen and run."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected = self._finished = 0
        self._has_deselected = False

    def pytest_itemcollected(self) -> None:
        self._collected += 1

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        # By counting, since a plugin that splits a suite need not say what it drops.
        self._has_deselected = len(session.items) < self._collected
        getattr(self._config, "workeroutput", {})[_FROM_WORKER] = self._has_deselected

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._has_deselected |= getattr(node, "workeroutput", {}).get(_FROM_WORKER, True)

    def pytest_runtest_logfinish(self) -> None:
        self._finished += 1

    def left_out(self, session: pytest.Session) -> str | None:
        """How the session fell short of the whole suite, if it did."""
        for option, flag in _NARROWING.items():
            if self._config.getoption(option, None):
                return f"it had {flag}"
        for setting in self._config.getoption("override_ini", None) or ():
            if (name := setting.partition("=")[0]) in _DISCOVERY:
                return f"it had -o {name}"
        if self._has_deselected:
            return "some tests were deselected"
        if self._finished < session.testscollected:
            return "some tests were not run"
        passed_by = next((file for file in self._test_files() if not self._is_chosen(file)), None)
        return f"it left out tests of {os.path.relpath(passed_by, self._root())}" if passed_by else None

    def _absolute(self, paths: list[str] | None) -> list[Path]:
        return [Path(os.path.abspath(self._config.invocation_params.dir / path)) for path in paths or ()]

    def _is_chosen(self, file: Path) -> bool:
        """Whether the arguments choose all of the file. One that names a single test is no path, and so does not."""
        option, places = self._config.option, (file, *file.parents)
        is_ignored = any(path in places for path in self._absolute(option.ignore)) or any(
            fnmatch.filter(map(str, places), str(pattern)) for pattern in self._absolute(option.ignore_glob)
        )
        return not is_ignored and any(path in places for path in self._absolute(self._config.args))

    def _root(self) -> Path:
        """The top of the project. With no ini file pytest takes the directory that it is run in, which may be deep."""
        root = self._config.rootpath
        above = () if self._config.inipath else (root, *root.parents)
        return next((folder for folder in above if os.path.exists(folder / ".git")), root)

    def _test_files(self) -> Iterator[Path]:
        """The files that a bare `pytest` in the root directory would look at."""
        config, root = self._config, self._root()
        patterns = [*config.getini("python_files"), *(config.getoption("doctestglob", None) or ())]
        patterns += ["*.py"] if config.getoption("doctestmodules", None) else []
        named = (glob.glob(path, root_dir=root, recursive=True) for path in config.getini("testpaths"))
        for top in [Path(os.path.abspath(root / path)) for paths in named for path in paths] or [root]:
            yield from [top] if top.is_file() else ()
            for folder, inner, files in os.walk(top):
                inner[:] = sorted(name for name in inner if self._is_searched(Path(folder, name)))
                paths = (Path(folder, name) for name in sorted(files))
                yield from (path for path in paths if any(map(path.match, patterns)))

    def _is_searched(self, folder: Path) -> bool:
        is_environment = any(os.path.exists(folder / mark) for mark in ("pyvenv.cfg", "conda-meta"))
        return not (is_environment or any(map(folder.match, ["__pycache__", *self._config.getini("norecursedirs")])))
