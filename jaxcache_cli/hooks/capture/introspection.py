"""Whose code something is, what a function wraps, and what it closes over, found without running the program's code."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import re
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Literal

from ...debug import swallowing
from ...encoding import short_digest
from ..jax.jax_patterns import is_generated, jax_folder

# Whose code it is. That goes by where the file is, since a program's module may have any name.

Owner = Literal["own", "library", "jax", "numpy", "python", "jaxcache"]
"""Whose some code is. `own` is the program's, and `numpy` includes the few other packages that JAX computes with."""

OUR_FOLDER = os.path.abspath(os.path.join(__file__, "../../..")) + "/"
_PYTHON_FOLDER = os.path.dirname(functools.__file__) + "/"
_INSTALLED = re.compile(r"(.*/(?:site|dist)-packages)/([^/.]+)")
_PACKAGES: dict[str, Owner] = {
    **dict.fromkeys(("jax", "jaxlib", "jax_plugins"), "jax"),
    **dict.fromkeys(("numpy", "ml_dtypes", "opt_einsum"), "numpy"),
    "typing_extensions": "python",
}
_SCRIPTS_FOLDER = os.path.dirname(sys.executable)


def package_of(file: str) -> tuple[str, str] | None:
    """The folder that a file's package is installed in, and its top-level name there."""
    found = _INSTALLED.match(file)
    return (found[1], found[2]) if found else None


@functools.cache
def owner_of_file(file: str) -> Owner:
    if file.startswith(OUR_FOLDER):
        return "jaxcache"
    if file.startswith(jax_folder()):
        return "jax"
    if package := package_of(file):
        return _PACKAGES.get(package[1], "library")
    return "python" if file.startswith((_PYTHON_FOLDER, "<frozen ")) else "own"


def is_elsewhere(file: str) -> bool:
    """Whether a function of this file is not the program's own."""
    return not file or owner_of_file(file) != "own" or is_from_a_program(file)


@functools.lru_cache(maxsize=1024)
def is_from_a_program(file: str) -> bool:
    """Whether it is generated code. `python -c` and a script in a temporary file are the user's all the same."""
    script = (module_named("__main__") or {}).get("__file__")
    return is_generated(file) and file not in ("<string>", script) and not file.startswith("<frozen ")


@functools.lru_cache(maxsize=1024)
def is_users_file(file: str) -> bool:
    """Whether the user wrote it. Generated code and console scripts only lead to the program, as pytest's do."""
    is_launcher = file == "<string>" or (os.path.dirname(file) == _SCRIPTS_FOLDER and not file.endswith(".py"))
    return not is_launcher and not is_elsewhere(file)


def owner_of_namespace(namespace: dict[str, Any]) -> Owner:
    if file := file_of(namespace):
        return owner_of_file(file)
    name = str(namespace.get("__name__"))
    return "python" if name in sys.builtin_module_names or name.startswith("namedtuple_") else "own"


def owner_of_module(name: object) -> Owner | None:
    namespace = module_named(name)
    return None if namespace is None else owner_of_namespace(namespace)


def _owner_of_code(code: CodeType, namespace: dict[str, Any]) -> Owner:
    """The owner of some code. If it came from a string, as a dataclass's methods do, that of its module."""
    file = code.co_filename
    is_from_string = file.startswith("<") and not file.startswith("<frozen ")
    return owner_of_namespace(namespace) if is_from_string else owner_of_file(file)


def owner_of_function(function: FunctionType) -> Owner:
    return _owner_of_code(function.__code__, function.__globals__)


def owner_of_frame(frame: FrameType) -> Owner:
    return _owner_of_code(frame.f_code, frame.f_globals)


# Modules and files.


def namespace_of(module: object) -> dict[str, Any]:
    """A module's globals. It wakes no lazy module, and no watcher sees it."""
    found: dict[str, Any] = ModuleType.__getattribute__(module, "__dict__")
    return found


def module_named(name: object) -> dict[str, Any] | None:
    module = sys.modules.get(name) if type(name) is str else None
    return namespace_of(module) if issubclass(type(module), ModuleType) else None


def is_plain_module(value: object) -> bool:
    """Whether it is an ordinary module, which is the only kind whose reads direct mode can watch."""
    kind = type(value)
    return kind is ModuleType or (issubclass(kind, ModuleType) and owner_of_module(kind.__module__) == "jaxcache")


def file_of(namespace: dict[str, Any]) -> str | None:
    """A module's file. A native extension's inner modules have their parent's."""
    if type(file := namespace.get("__file__")) is str:
        return file
    name = namespace.get("__name__")
    parent = module_named(name.rpartition(".")[0]) if type(name) is str and "__path__" not in namespace else None
    return file_of(parent) if parent and str(parent.get("__file__", ".so")).endswith(".so") else None


def registered_name(namespace: dict[str, Any]) -> str | None:
    """The name under which a later run can find these globals."""
    name = namespace.get("__name__")
    return name if module_named(name) is namespace else None


def defined_as(module: object, qualified_name: str) -> object:
    first, *rest = qualified_name.split(".")
    found = (module_named(module) or {}).get(first)
    for name in rest:
        found = vars(found).get(name) if issubclass(type(found), type) else None
    return found


def file_version(file: str) -> object:
    """What changes when a file is edited. None if it is not there."""
    try:
        status = os.stat(file)
    except (OSError, ValueError):
        return None
    return status.st_mtime_ns, status.st_size


# Functions and their code.


def attribute(value: object, name: str) -> Any:
    """An attribute or None, past `__getattr__`. A configuration object's may raise anything, or make it."""
    with swallowing(Exception), contextlib.suppress(AttributeError):
        return type(value).__getattribute__(value, name)
    return None


def layers(function: object) -> Iterator[object]:
    """A callable, and what it wraps, from the outside in."""
    for _ in range(8):
        if function is None:
            return
        yield function
        if isinstance(function, MethodType):
            function = function.__func__
        else:
            function = function.func if isinstance(function, functools.partial) else attribute(function, "__wrapped__")


def unwrapped(function: object) -> Any:
    """The innermost of a callable's layers."""
    *_, innermost = layers(function)
    return innermost


def closure_of(function: FunctionType) -> dict[str, object]:
    """A function's free variables that are bound, by name."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: value for name, cell in cells for value in gc.get_referents(cell)}


def defining_scope(function: object) -> str | None:
    """The name of the function that this one is local to."""
    return str(attribute(function, "__qualname__")).rpartition(".<locals>")[0].rpartition(".<locals>.")[2] or None


def source_of(function: object) -> str | None:
    """A function's name and place as JAX words them. JAX has none for a called object, or an old `pmap`."""
    for layer in reversed([*layers(function)]):
        code, name = attribute(layer, "__code__"), attribute(layer, "__name__")
        if code is None:
            code, name = attribute(attribute(layer, "__call__"), "__code__"), type(layer).__name__
        if isinstance(code, CodeType):
            return f"{name} at {code.co_filename}:{code.co_firstlineno}"
    return None


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from nested_code(constant)


def bytecode_digest(code: CodeType) -> str:
    constants = [value for value in code.co_consts if isinstance(value, (int, float, str))]
    return short_digest(repr((code.co_code, code.co_names, constants)))
