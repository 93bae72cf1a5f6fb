"""Whose a piece of code is. It goes by where the file is, since a program's module may have any name."""

from __future__ import annotations

import functools
import os
import re
import sys
from types import CodeType, FunctionType, ModuleType
from typing import Any, Literal

from ..spellings import jax_folder

Origin = Literal["own", "library", "jax", "numpy", "python", "jaxcache"]
"""`numpy` includes the few other packages that JAX computes with."""
WATCHED = frozenset({"own", "library"})

OUR_FOLDER = os.path.abspath(os.path.join(__file__, "../../../..")) + "/"
_PYTHON_FOLDER = os.path.dirname(os.__file__) + "/"
_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_PACKAGES: dict[str, Origin] = {
    **dict.fromkeys(("jax", "jaxlib", "jax_plugins"), "jax"),
    **dict.fromkeys(("numpy", "ml_dtypes", "opt_einsum"), "numpy"),
    "typing_extensions": "python",
}


def package_of(file: str) -> tuple[str, str] | None:
    """The folder that it is installed in, and its top-level name there."""
    found = _INSTALLED.match(file)
    return (found[1], found[2]) if found else None


@functools.cache
def of_file(file: str) -> Origin:
    if file.startswith(OUR_FOLDER):
        return "jaxcache"
    if file.startswith(jax_folder()):
        return "jax"
    if package := package_of(file):
        return _PACKAGES.get(package[1], "library")
    return "python" if file.startswith((_PYTHON_FOLDER, "<frozen ")) else "own"


def namespace_of(module: object) -> dict[str, Any]:
    """It wakes no lazy module, and no watcher sees it."""
    found: dict[str, Any] = ModuleType.__getattribute__(module, "__dict__")
    return found


def module_named(name: object) -> dict[str, Any] | None:
    module = sys.modules.get(name) if type(name) is str else None
    return namespace_of(module) if issubclass(type(module), ModuleType) else None


def is_plain_module(value: object) -> bool:
    """The watch gives each such module a class of its own, and can see what is read from no other."""
    kind = type(value)
    return kind is ModuleType or (issubclass(kind, ModuleType) and of_module_named(kind.__module__) == "jaxcache")


def file_of(namespace: dict[str, Any]) -> str | None:
    """A native extension's inner modules have none of their own."""
    if type(file := namespace.get("__file__")) is str:
        return file
    name = namespace.get("__name__")
    parent = module_named(name.rpartition(".")[0]) if type(name) is str and "__path__" not in namespace else None
    return file_of(parent) if parent and str(parent.get("__file__", ".so")).endswith(".so") else None


def of_namespace(namespace: dict[str, Any]) -> Origin:
    if file := file_of(namespace):
        return of_file(file)
    name = str(namespace.get("__name__"))
    return "python" if name in sys.builtin_module_names or name.startswith("namedtuple_") else "own"


def of_module_named(name: object) -> Origin | None:
    namespace = module_named(name)
    return None if namespace is None else of_namespace(namespace)


def of_code(code: CodeType, namespace: dict[str, Any]) -> Origin:
    """Code that was made from a string, such as a dataclass's methods, belongs to the module that it runs in."""
    file = code.co_filename
    return of_namespace(namespace) if file.startswith("<") and not file.startswith("<frozen ") else of_file(file)


def of_function(function: FunctionType) -> Origin:
    return of_code(function.__code__, function.__globals__)


def registered_name(namespace: dict[str, Any]) -> str | None:
    """The name under which a later run can find these globals."""
    name = namespace.get("__name__")
    return name if module_named(name) is namespace else None
