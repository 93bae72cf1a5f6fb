"""Loads jaxcache into an interpreter that may not have it installed.

`jaxcache run` puts this folder, and nothing else, on PYTHONPATH: our site-packages would bring zstandard along and so
change the program's keys. Run as a script, it starts the worker module that it is given. Any Python may import it.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_PRIVATE_NAME = "_jaxcache"
_HERE = os.path.dirname(os.path.abspath(__file__))


def _execute(spec: importlib.machinery.ModuleSpec | None) -> None:
    if spec and spec.loader:
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _load(name: str) -> ModuleType:
    if _PRIVATE_NAME not in sys.modules:
        package = os.path.dirname(os.path.dirname(_HERE))
        _execute(importlib.util.spec_from_file_location(_PRIVATE_NAME, os.path.join(package, "__init__.py")))
    return importlib.import_module(f"{_PRIVATE_NAME}.{name}")


def _start() -> None:
    try:
        if sys.hexversion >= 0x030A0000:
            _load("hooks.start").install_from_environment()
    except Exception as error:
        import contextlib

        sys.stderr.write(f"jaxcache: warning: the hooks could not start, so JAX runs without them: {error}\n")
        with contextlib.suppress(Exception):  # What could not be loaded may be this very package.
            _load("debug").log_swallowed(error)
    # This file hides the environment's own, which still has to run.
    _execute(importlib.machinery.PathFinder.find_spec("sitecustomize"))


sys.path[:] = [folder for folder in sys.path if os.path.realpath(folder) != os.path.realpath(_HERE)]
if "_jaxcache_enabled" in vars(sys):  # A command is in charge here, and may be of another installation.
    vars(sys)["_jaxcache_enabled"].stand_down()
if __name__ == "__main__":
    _load(sys.argv.pop(1)).main()
else:
    _start()
